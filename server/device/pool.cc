#include "server/device/pool.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <bit>

#include "absl/strings/str_format.h"
#include "server/device/error.h"

namespace vecreduce::device {

PooledBlock::~PooledBlock() {
  if (pool_ != nullptr) pool_->Return(data_, size_);
}

Pool::Pool(Driver& driver, Memory memory, int64_t max_idle_bytes, bool poison)
    : driver_(driver), memory_(memory), max_idle_bytes_(max_idle_bytes), poison_(poison) {}

Pool::~Pool() {
  // Only a GPU can be left running, and freeing would wait for it.
  if (!driver_.properties().gpu) abandoned_ = false;
  Trim();
}

size_t Pool::SizeClass(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 4, 256);
  return std::max((bytes + step - 1) / step * step, step);
}

PooledBlock Pool::Take(size_t bytes) {
  const size_t size = SizeClass(bytes);
  PooledBlock block = TakeIdle(size);
  if (block.data() == nullptr) block = TakeNew(size);
  ASAN_UNPOISON_MEMORY_REGION(block.data(), block.size());
  if (poison_) driver_.FillNow(memory_, block.data(), kPoison, block.size());
  return block;
}

PooledBlock Pool::TakeIdle(size_t size) {
  const std::lock_guard lock(mutex_);
  if (abandoned_) throw Error(Error::Kind::kLost, "the device is lost");
  for (auto it = idle_.lower_bound(size); it != idle_.end() && it->first / 2 <= size; ++it) {
    auto& [found_size, blocks] = *it;
    if (blocks.empty()) continue;
    std::byte* data = blocks.back().data;  // the likeliest to be in cache
    blocks.pop_back();
    stats_.idle_bytes -= static_cast<int64_t>(found_size);
    stats_.used_bytes += static_cast<int64_t>(found_size);
    return {this, data, found_size};
  }
  return {};
}

PooledBlock Pool::TakeNew(size_t size) {
  std::byte* data = driver_.Allocate(memory_, size);
  if (data == nullptr) {
    MakeRoom();
    data = driver_.Allocate(memory_, size);
  }
  if (data == nullptr) {
    throw Error(Error::Kind::kOutOfMemory,
                absl::StrFormat("no room for %d bytes of %s memory", size,
                                memory_ == Memory::kDevice ? "device" : "pinned host"));
  }
  const std::lock_guard lock(mutex_);
  stats_.used_bytes += static_cast<int64_t>(size);
  ++stats_.allocations;
  return {this, data, size};
}

void Pool::Return(std::byte* data, size_t size) {
  ASAN_POISON_MEMORY_REGION(data, size);
  const auto bytes = static_cast<int64_t>(size);
  std::unique_lock lock(mutex_);
  stats_.used_bytes -= bytes;
  stats_.idle_bytes += bytes;
  // A block that is too large to keep goes first, and so does not push the others out.
  idle_[size].push_back({data, bytes > max_idle_bytes_ ? 0 : ++returns_});
  if (stats_.idle_bytes <= max_idle_bytes_) return;
  lock.unlock();
  ShrinkTo(max_idle_bytes_);
}

void Pool::Trim() { ShrinkTo(0); }

void Pool::MakeRoom() {
  if (on_shortage_) on_shortage_();
  Trim();
}

void Pool::ShrinkTo(int64_t idle_bytes) {
  const auto idle_since = [](const auto& size_class) {
    return size_class.second.empty() ? UINT64_MAX : size_class.second.front().since;
  };
  while (true) {
    std::unique_lock lock(mutex_);
    if (abandoned_ || stats_.idle_bytes <= idle_bytes) return;
    auto& [size, blocks] = *std::ranges::min_element(idle_, {}, idle_since);
    std::byte* data = blocks.front().data;
    blocks.pop_front();
    stats_.idle_bytes -= static_cast<int64_t>(size);
    lock.unlock();  // freeing can wait for the device
    driver_.Free(memory_, data);
  }
}

void Pool::Abandon() {
  const std::lock_guard lock(mutex_);
  abandoned_ = true;
}

Pool::Stats Pool::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

}  // namespace vecreduce::device
