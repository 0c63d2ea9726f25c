// The step of a radix sort that moves each row to the next place of its bucket.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/group/group.h"

namespace vecreduce::kernels::cpu {

// The bits of a key that one pass sorts on.
struct Digit {
  int64_t low;  // the least key
  int shift;
  int bits;

  int64_t buckets() const { return int64_t{1} << bits; }
  uint64_t AboveLow(int64_t key) const {
    return static_cast<uint64_t>(key) - static_cast<uint64_t>(low);
  }
  size_t Of(int64_t key) const { return (AboveLow(key) >> shift) & (buckets() - 1); }
};

// What all the tiles of a pass share. Both destinations are aligned as scratch is.
struct Scatter {
  Keys keys;
  Digit digit;
  const void* payloads;  // null: the rows' numbers
  int payload_bytes;     // 4 or 8

  void* to_payloads;
  // If set, gets each key less `digit.low`, in `to_key_dtype`, wrapping.
  void* to_keys;
  DType to_key_dtype;
};

// The size of ScatterRows' `buffer`.
int64_t ScatterBufferBytes(const Digit& digit);

// Moves the rows from `begin` up to `end`, and advances `places`, [buckets]. It writes no other
// places, so tiles may run at once. With a `buffer`, rows collect there and go to memory in whole
// cache lines, past the cache: faster for many buckets and more rows than the cache holds.
void ScatterRows(const Scatter& scatter, int64_t begin, int64_t end, uint32_t* places,
                 std::byte* buffer);

}  // namespace vecreduce::kernels::cpu
