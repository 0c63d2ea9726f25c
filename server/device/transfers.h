// How a workspace moves bytes between the host and a device with memory of its own.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "server/device/device.h"
#include "server/device/workspace.h"

namespace vecreduce::device {

// Pieces up to this size travel together.
inline constexpr size_t kSmallBytes = size_t{128} << 10;

// Other streams' copies can pass between the slices.
void CopyInSlices(Stream& stream, void* to, const void* from, size_t bytes,
                  size_t slice_bytes = size_t{4} << 20);
// The same where kernels come next.
void CopyBetweenLaunches(Stream& stream, void* to, const void* from, size_t bytes);

// Bytes on their way to the device.
class Uploads {
 public:
  explicit Uploads(Device& device) : device_(device) {}

  Workspace::Mirror Add(size_t bytes);
  // Whether an unsent piece lies in this range of device memory.
  bool Touches(const void* device, size_t bytes) const;
  // Enqueues whatever was added since the last time.
  void Send(Stream& stream);
  // Once the stream is idle.
  void Clear();

 private:
  struct Range {
    Workspace::Mirror start;
    size_t bytes;
  };

  Workspace::Mirror TakeBlocks(size_t bytes);

  Device& device_;
  std::vector<PooledBlock> blocks_;
  std::vector<Range> unsent_;
  Range room_{};             // what is left of the chunk for small pieces
  bool extendable_ = false;  // whether the last unsent range ends where that room starts
};

// Results on their way to the host.
class Downloads {
 public:
  // If `mapped`, kernels write them there in the first place.
  Downloads(Device& device, bool mapped) : device_(device), mapped_(mapped) {}

  Workspace::ResultMemory Add(Stream& stream, size_t bytes);
  // Enqueues whatever was added since the last time and is still wanted.
  void Send(Stream& stream);
  bool has_small() const { return !small_.empty(); }
  // Enqueues the small results, and leaves them for Send too. True if there are no others.
  bool Preview(Stream& stream);
  // Once the stream is idle.
  void Clear();

 private:
  struct Range {
    std::shared_ptr<PooledBlock> host;
    std::byte* device;
    size_t bytes;
  };

  std::byte* SmallChunk(Stream& stream);

  Device& device_;
  const bool mapped_;
  // Kept between batches, so that its padding is initialized only once.
  PooledBlock first_chunk_;
  bool first_chunk_in_use_ = false;
  std::vector<PooledBlock> blocks_;
  std::vector<Range> small_;  // the last has room left
  std::vector<Range> large_;
  std::vector<Range> sent_;
};

}  // namespace vecreduce::device
