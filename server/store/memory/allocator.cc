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

}  // namespace

Extent::Extent(Allocator& allocator, device::Block block)
    : allocator_(allocator), block_(std::move(block)) {}

Extent::Extent(Allocator& allocator, std::unique_ptr<device::Region> region)
    : allocator_(allocator), region_(std::move(region)) {}

Extent::~Extent() {
  if (region_) allocator_.Retire(std::move(region_));
}

std::byte* Extent::data() const { return region_ ? region_->data() : block_.data(); }

int64_t Extent::capacity() const {
  return static_cast<int64_t>(region_ ? region_->capacity() : block_.size());
}

void Extent::Grow(int64_t bytes) {
  if (!region_) return;
  allocator_.FreeRetired();  // the budget has been counting that memory as free
  try {
    region_->Grow(bytes);
  } catch (const device::Error& error) {
    if (error.kind() != device::Error::Kind::kOutOfMemory) throw;
    allocator_.device_.device_pool().Trim();
    region_->Grow(bytes);
  }
}

void Extent::Shrink(int64_t bytes) {
  if (region_) region_->Shrink(bytes);
}

void Extent::DiscardFront(int64_t bytes) {
  if (region_) region_->DiscardFront(bytes);
}

Allocator::Allocator(device::Device& device, int64_t largest_bytes)
    : device_(device),
      whole_range_(std::min(largest_bytes, device.memory_bytes())),
      spare_addresses_(GenerousAddresses()),
      janitor_([this] {
        FreeRetired();
        return Chore::kWhenWoken;
      }) {}

std::shared_ptr<Extent> Allocator::Allocate(int64_t bytes) {
  std::unique_ptr<device::Region> region;
  if (bytes > kMaxPooledBytes) {
    if (bytes <= whole_range_ && whole_range_ <= spare_addresses_) region = Reserve(whole_range_);
    if (!region) region = Reserve(bytes * kModestFactor);
    if (!region) region = Reserve(bytes);
  }
  if (region) return std::make_shared<Extent>(*this, std::move(region));
  return std::make_shared<Extent>(*this, device_.device_pool().Take(std::max<int64_t>(bytes, 1)));
}

std::unique_ptr<device::Region> Allocator::Reserve(int64_t capacity) {
  auto region = device_.driver().Reserve(capacity);
  if (region) spare_addresses_ -= static_cast<int64_t>(region->capacity());
  return region;
}

void Allocator::Retire(std::unique_ptr<device::Region> region) {
  const std::lock_guard lock(mutex_);
  retired_.push_back(std::move(region));
  janitor_.Wake();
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
