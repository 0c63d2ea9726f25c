#include "server/device/transfers.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <utility>

#include "server/device/arena.h"

namespace vecreduce::device {

void CopyInSlices(Stream& stream, void* to, const void* from, size_t bytes, size_t slice_bytes) {
  for (size_t done = 0; done < bytes; done += slice_bytes) {
    stream.Copy(static_cast<std::byte*>(to) + done, static_cast<const std::byte*>(from) + done,
                std::min(slice_bytes, bytes - done));
  }
}

void CopyBetweenLaunches(Stream& stream, void* to, const void* from, size_t bytes) {
  if (bytes <= kSmallBytes) return stream.CopyAmidKernels(to, from, bytes);
  CopyInSlices(stream, to, from, bytes);
}

Workspace::Mirror Uploads::TakeBlocks(size_t bytes) {
  std::byte* host = blocks_.emplace_back(device_.pinned_pool().Take(bytes)).data();
  std::byte* device = blocks_.emplace_back(device_.device_pool().Take(bytes)).data();
  extendable_ = false;
  return {host, device};
}

Workspace::Mirror Uploads::Add(size_t bytes) {
  if (bytes > kSmallBytes) return unsent_.emplace_back(Range{TakeBlocks(bytes), bytes}).start;

  const size_t padded = RoundUp(std::max<size_t>(bytes, 1), 256);
  if (padded > room_.bytes) room_ = {TakeBlocks(kChunkBytes), kChunkBytes};
  const Workspace::Mirror piece = room_.start;
  room_ = {{piece.host + padded, piece.device + padded}, room_.bytes - padded};
  if (!std::exchange(extendable_, true)) unsent_.push_back({piece, 0});
  unsent_.back().bytes += padded;
  return piece;
}

bool Uploads::Touches(const void* device, size_t bytes) const {
  const auto begin = reinterpret_cast<uintptr_t>(device);
  return std::ranges::any_of(unsent_, [&](const Range& range) {
    const auto start = reinterpret_cast<uintptr_t>(range.start.device);
    return begin < start + range.bytes && start < begin + bytes;
  });
}

void Uploads::Send(Stream& stream) {
  for (const Range& range : unsent_) {
    CopyBetweenLaunches(stream, range.start.device, range.start.host, range.bytes);
  }
  unsent_.clear();
  extendable_ = false;
}

void Uploads::Clear() {
  blocks_.clear();
  unsent_.clear();
  room_ = {};
  extendable_ = false;
}

// The gaps between small results are downloaded too, so they must not be uninitialized.
std::byte* Downloads::SmallChunk(Stream& stream) {
  PooledBlock& block =
      std::exchange(first_chunk_in_use_, true) ? blocks_.emplace_back() : first_chunk_;
  const bool fresh = block.data() == nullptr;
  if (fresh) block = device_.device_pool().Take(kChunkBytes);
  if (fresh || device_.options().poison) stream.Fill(block.data(), kPoison, kChunkBytes);
  return block.data();
}

Workspace::ResultMemory Downloads::Add(Stream& stream, size_t bytes) {
  if (bytes > kSmallBytes) {
    auto host = std::make_shared<PooledBlock>(device_.pinned_pool().Take(bytes));
    std::byte* device =
        mapped_ ? host->data() : blocks_.emplace_back(device_.device_pool().Take(bytes)).data();
    ASAN_POISON_MEMORY_REGION(host->data() + bytes, host->size() - bytes);
    large_.push_back({host, device, bytes});
    return {device, {host, host->data()}};
  }

  const size_t padded = RoundUp(std::max<size_t>(bytes, 1), 128);
  if (small_.empty() || small_.back().bytes + padded > kChunkBytes) {
    auto host = std::make_shared<PooledBlock>(device_.pinned_pool().Take(kChunkBytes));
    std::byte* device = mapped_ ? host->data() : SmallChunk(stream);
    if (mapped_) ASAN_POISON_MEMORY_REGION(device, kChunkBytes);
    small_.push_back({std::move(host), device, 0});
  }
  Range& chunk = small_.back();
  const size_t offset = std::exchange(chunk.bytes, chunk.bytes + padded);
  ASAN_UNPOISON_MEMORY_REGION(chunk.device + offset, bytes);
  return {chunk.device + offset, {chunk.host, chunk.host->data() + offset}};
}

void Downloads::Send(Stream& stream) {
  for (std::vector<Range>* ranges : {&small_, &large_}) {
    for (const Range& range : *ranges) {
      const bool wanted = range.host.use_count() > 1;
      sent_.push_back(range);
      if (wanted && range.device != range.host->data()) {
        CopyInSlices(stream, range.host->data(), range.device, range.bytes);
      }
    }
    ranges->clear();
  }
}

bool Downloads::Preview(Stream& stream) {
  for (const Range& range : small_) {
    if (range.device != range.host->data()) {
      stream.Copy(range.host->data(), range.device, range.bytes);
    }
  }
  return large_.empty();
}

void Downloads::Clear() {
  first_chunk_in_use_ = false;
  blocks_.clear();
  small_.clear();
  large_.clear();
  sent_.clear();
}

}  // namespace vecreduce::device
