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

class Allocator;

// One range of device addresses. Dropping it is cheap on any thread, and one thread at a time may
// change it while others read. The methods are those of device::Region.
class Extent {
 public:
  Extent(Allocator& allocator, device::Block block);
  Extent(Allocator& allocator, std::unique_ptr<device::Region> region);
  ~Extent();

  std::byte* data() const;
  int64_t capacity() const;
  void Grow(int64_t bytes);
  void Shrink(int64_t bytes);
  void DiscardFront(int64_t bytes);

 private:
  Allocator& allocator_;
  device::Block block_;
  std::unique_ptr<device::Region> region_;
};

// Thread-safe. It must outlive its extents.
class Allocator {
 public:
  // No extent will be longer than `largest_bytes`.
  Allocator(device::Device& device, int64_t largest_bytes);

  // Room for at least `bytes`, to be used after Extent::Grow. Throws device::Error.
  std::shared_ptr<Extent> Allocate(int64_t bytes);

 private:
  friend class Extent;

  std::unique_ptr<device::Region> Reserve(int64_t capacity);
  void Retire(std::unique_ptr<device::Region> region);
  // Returns once every retired region's memory is free.
  void FreeRetired();

  device::Device& device_;
  const int64_t whole_range_;
  std::atomic<int64_t> spare_addresses_;

  std::mutex freeing_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<device::Region>> retired_;  // guarded by mutex_
  // Unmapping is slow, and the last pin of a tensor may be dropped by a thread that serves calls.
  Chore janitor_;
};

}  // namespace vecreduce::store
