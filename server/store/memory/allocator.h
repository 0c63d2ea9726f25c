// Where tensors' bytes lie: small ones in the device's pool, large ones in regions of their own.
// On a device without regions all lie in the pool, and move when they outgrow their block.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "server/device/device.h"
#include "server/device/region.h"
#include "server/store/chore.h"

namespace vecreduce::store {

// Above this, a region's last page wastes at most a quarter; below it, moving is cheap.
inline constexpr int64_t kMaxPooledBytes = int64_t{8} << 20;

// One range of device addresses. Dropping it is cheap on any thread.
using Extent = std::shared_ptr<device::Region>;

// Thread-safe. It must outlive its extents.
class Allocator {
 public:
  // No extent will be longer than `largest_bytes`.
  Allocator(device::Device& device, int64_t largest_bytes);

  bool on_gpu() const { return device_.on_gpu(); }

  // Addresses for at least `bytes`, of which Grow backs the first with memory. Both throw
  // device::Error.
  Extent Allocate(int64_t bytes, bool will_grow = true);
  void Grow(const Extent& extent, int64_t bytes);

  // Returns once the memory of every extent that has been dropped is free.
  void FreeRetired() { FreeRetired(/*lingering_bytes=*/0); }

 private:
  struct Retired {
    std::unique_ptr<device::Region> region;
    Clock::Time due;
  };

  std::unique_ptr<device::Region> Reserve(int64_t capacity);
  // A retired region that has just the memory for `bytes`, if there is one.
  std::unique_ptr<device::Region> Reuse(int64_t bytes);
  // Spares the latest, up to so many bytes, and returns when the first of those is due.
  Clock::Time FreeRetired(int64_t lingering_bytes);

  device::Device& device_;
  const int64_t whole_range_;
  std::atomic<int64_t> spare_addresses_;

  std::mutex freeing_;
  std::mutex mutex_;
  std::vector<Retired> retired_;  // oldest first; guarded by mutex_
  // Unmapping is slow, and the last pin of a tensor may be dropped by a thread that serves calls.
  Chore janitor_;
};

}  // namespace vecreduce::store
