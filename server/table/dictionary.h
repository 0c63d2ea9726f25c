#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/strings/string_view.h"

namespace vecreduce::table {

// Some first codes of a dictionary, in the order of their texts' bytes.
struct TextOrder {
  std::vector<int32_t> codes;
  std::vector<int32_t> ranks;  // each code's place among those
};

// Numbers distinct texts from 0 on, in the order in which they come. Nothing is ever removed or
// moved. One thread at a time may add, while any number read.
class Dictionary {
 public:
  // What it needs for a text beyond the text's own bytes, at most, but for the room of growth.
  static constexpr int64_t kBytesPerText = 32;

  int32_t size() const { return size_.load(std::memory_order_acquire); }

  // `code` must be below size(). The text lasts as long as the dictionary. Takes no lock.
  absl::string_view Text(int32_t code) const;

  std::optional<int32_t> Find(absl::string_view text) const;

  // Of every code so far. It is kept, so a later call sorts only the texts that have come since.
  std::shared_ptr<const TextOrder> Order() const;

  // The writer's: the code of `text`, which gets the next one if it has none.
  int32_t Add(absl::string_view text);
  // The writer's: the bytes of all texts, and kBytesPerText for each.
  int64_t bytes() const { return bytes_; }

 private:
  // Open addressing. Each slot has a code plus one, or 0.
  using Slots = std::vector<std::atomic<int32_t>>;

  // The slot that has `text`, or else the empty one where it belongs, and what that held.
  std::pair<size_t, int32_t> Probe(const Slots& slots, absl::string_view text) const;
  void Rehash();
  const char* Keep(absl::string_view text);

  std::atomic<int32_t> size_ = 0;
  // Where each code's text lies, behind its length. Each shelf is twice as long as the last.
  std::array<std::unique_ptr<const char*[]>, 29> shelves_;
  mutable std::mutex mutex_;  // guards the next pointer, which only the writer changes
  std::shared_ptr<Slots> slots_;
  mutable std::mutex order_mutex_;  // guards the next
  mutable std::shared_ptr<const TextOrder> order_;

  std::vector<std::unique_ptr<char[]>> chunks_;
  char* free_ = nullptr;  // the unused end of a chunk
  size_t free_bytes_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace vecreduce::table
