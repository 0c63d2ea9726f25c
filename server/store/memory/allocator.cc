#include "server/store/memory/allocator.h"

#include <algorithm>
#include <utility>

#include "server/device/error.h"

namespace vecreduce::store {
namespace {

// A region gets addresses for the largest possible tensor, and so never moves, until regions hold
// GenerousAddresses in all. Later ones get a multiple of their size, and move if they outgrow it.
constexpr int64_t kModestFactor = 4;

// A quarter of the longest range that this process can reserve, which `ulimit -v` and some kernels
// keep short. A GPU's addresses are the process's too.
int64_t GenerousAddresses() {
  int64_t range = int64_t{32} << 40;
  while (range > kMaxPooledBytes && !device::ReserveHostRegion(range)) range /= 2;
  return range / 4;
}

// All its memory is there from the start.
class PooledRegion final : public device::Region {
 public:
  explicit PooledRegion(device::PooledBlock block) : block_(std::move(block)) {}

  std::byte* data() const override { return block_.data(); }
  size_t capacity() const override { return block_.size(); }
  void Grow(size_t /*bytes*/) override {}
  void Shrink(size_t /*bytes*/) override {}
  void DiscardFront(size_t /*bytes*/) override {}

 private:
  const device::PooledBlock block_;
};

}  // namespace

Allocator::Allocator(device::Device& device, int64_t largest_bytes)
    : device_(device),
      whole_range_(std::min(largest_bytes, device.memory_bytes())),
      spare_addresses_(GenerousAddresses()),
      janitor_([this] {
        FreeRetired();
        return Chore::kWhenWoken;
      }) {}

Extent Allocator::Allocate(int64_t bytes, bool will_grow) {
  std::unique_ptr<device::Region> region;
  if (bytes > kMaxPooledBytes) {
    if (will_grow && bytes <= whole_range_ && whole_range_ <= spare_addresses_)
      region = Reserve(whole_range_);
    if (will_grow && !region) region = Reserve(bytes * kModestFactor);
    if (!region) region = Reserve(bytes);
  }
  if (!region) return std::make_shared<PooledRegion>(device_.device_pool().Take(bytes));
  const auto retire = [this](device::Region* dropped) {
    const std::lock_guard lock(mutex_);
    retired_.emplace_back(dropped);
    janitor_.Wake();
  };
  return {region.release(), retire};
}

void Allocator::Grow(const Extent& extent, int64_t bytes) {
  if (bytes > kMaxPooledBytes) FreeRetired();  // the budget has been counting that memory as free
  try {
    extent->Grow(bytes);
  } catch (const device::Error& error) {
    if (error.kind() != device::Error::Kind::kOutOfMemory) throw;
    FreeRetired();
    device_.device_pool().MakeRoom();
    extent->Grow(bytes);
  }
}

std::unique_ptr<device::Region> Allocator::Reserve(int64_t capacity) {
  auto region = device_.driver().Reserve(capacity);
  if (region) spare_addresses_ -= static_cast<int64_t>(region->capacity());
  return region;
}

void Allocator::FreeRetired() {
  const std::lock_guard freeing(freeing_);
  std::vector<std::unique_ptr<device::Region>> regions;
  {
    const std::lock_guard lock(mutex_);
    regions.swap(retired_);
  }
  for (const auto& region : regions) spare_addresses_ += static_cast<int64_t>(region->capacity());
}

}  // namespace vecreduce::store
