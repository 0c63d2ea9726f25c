#pragma once

#include <cstddef>
#include <vector>

#include "server/device/pool.h"

namespace vecreduce::device {

// Small pieces of a batch are cut from blocks of this one size, so that batches of any make-up
// reuse the same blocks.
inline constexpr size_t kChunkBytes = size_t{512} << 10;

constexpr size_t RoundUp(size_t bytes, size_t multiple) {
  return (bytes + multiple - 1) / multiple * multiple;
}

// Cuts pieces from pooled blocks, one after another.
class Arena {
 public:
  struct Position {
    size_t block = 0;
    size_t offset = 0;
  };

  explicit Arena(Pool& pool) : pool_(pool) {}

  // Aligned to 256 bytes, and never null. Throws Error if there is no room.
  std::byte* Take(size_t bytes);

  Position position() const { return next_; }
  // Later pieces reuse the memory of those that were taken since `position`.
  void Rewind(Position position) { next_ = position; }

  // Returns the blocks to the pool.
  void Clear();

 private:
  Pool& pool_;
  std::vector<PooledBlock> blocks_;
  Position next_;
};

}  // namespace vecreduce::device
