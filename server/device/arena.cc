#include "server/device/arena.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>

namespace vecreduce::device {

std::byte* Arena::Take(size_t bytes) {
  const size_t padded = RoundUp(std::max<size_t>(bytes, 1), 256);
  while (next_.block < blocks_.size() && next_.offset + padded > blocks_[next_.block].size()) {
    next_ = {.block = next_.block + 1};
  }
  if (next_.block == blocks_.size()) {
    blocks_.push_back(pool_.Take(std::max(padded, kChunkBytes)));
    ASAN_POISON_MEMORY_REGION(blocks_.back().data(), blocks_.back().size());
  }
  std::byte* piece = blocks_[next_.block].data() + next_.offset;
  next_.offset += padded;
  ASAN_UNPOISON_MEMORY_REGION(piece, bytes);
  return piece;
}

void Arena::Clear() {
  blocks_.clear();
  next_ = {};
}

}  // namespace vecreduce::device
