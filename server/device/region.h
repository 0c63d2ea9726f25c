#pragma once

#include <cstddef>
#include <memory>

namespace vecreduce::device {

// A range of device addresses whose front is backed by memory. It grows by mapping pages, so what
// it holds never moves, and kernels may read that part meanwhile. One thread changes it at a time.
// Nothing on the device may still be using the pages that it gives back.
class Region {
 public:
  Region() = default;
  virtual ~Region() = default;
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  virtual std::byte* data() const = 0;

  // The size of the address range.
  virtual size_t capacity() const = 0;

  // How much of its front is backed, in whole pages. 0 after DiscardFront has given back any.
  virtual size_t backed() const = 0;

  // Backs the first `bytes`, at most capacity(). If it throws Error, it is as it was.
  virtual void Grow(size_t bytes) = 0;

  // Gives back memory beyond the first `bytes`.
  virtual void Shrink(size_t bytes) = 0;

  // Gives back memory within the first `bytes`, for good: for a region that is being moved.
  virtual void DiscardFront(size_t bytes) = 0;
};

// Driver::Reserve for the host, and for the current CUDA device.
std::unique_ptr<Region> ReserveHostRegion(size_t capacity);
std::unique_ptr<Region> ReserveCudaRegion(size_t capacity);

}  // namespace vecreduce::device
