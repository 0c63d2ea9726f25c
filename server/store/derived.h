// What a plan sees of the store's DerivedCache, through Batch::Derive.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace vecreduce::store {

// Device data that plans compute from a tensor's rows, and keep for later batches.
struct DerivedKind {
  int key = 0;  // tells a tensor's blocks apart
  int64_t fixed_bytes = 0;
  int64_t bytes_per_row = 0;  // positive
  // For a kind that plans can do without. Its block is made whole or not at all, and only in free
  // memory, and gives way to any other at once.
  bool humble = false;

  bool operator==(const DerivedKind&) const = default;
};

// One batch's view of a block of `fixed_bytes + bytes_per_row * capacity_rows` bytes, whose layout
// is the plan's own. Rows are those of the stored tensor's first axis.
//
// Other batches may be reading the current rows on other streams. So write only the bytes of rows
// that need filling, and the fixed bytes only when `current_rows` is 0. Bytes of rows from `rows`
// on may hold anything, and may change at any time.
struct Derived {
  std::byte* data = nullptr;  // aligned to 256 bytes; null if there is no block
  int64_t capacity_rows = 0;  // a multiple of 256, and fixed for as long as the contents last
  // The leading rows of the pinned version that the block covers: all, unless memory is short.
  int64_t rows = 0;
  // The leading rows that have been filled, at most `rows`. If it is 0, the fixed bytes need
  // filling too.
  int64_t current_rows = 0;
  // Those of them that have been overwritten since: on the host, rising, each once.
  std::span<const int64_t> stale_rows;

  explicit operator bool() const { return data != nullptr; }
  bool needs_filling() const { return current_rows < rows || !stale_rows.empty(); }
};

}  // namespace vecreduce::store
