#include "server/store/memory/allocator.h"

#include <algorithm>
#include <chrono>
#include <ranges>
#include <utility>

#include "server/device/error.h"

namespace vecreduce::store {
namespace {

// A region gets addresses for the largest possible tensor, and so never moves, until regions hold
// GenerousAddresses in all. Later ones get a multiple of their size, and move if they outgrow it.
constexpr int64_t kModestFactor = 4;

// Mapping memory takes about a millisecond, and a loop of calls stores results of the same size
// again and again. So dropped regions linger for this long, up to this part of the device's memory.
constexpr auto kLinger = std::chrono::seconds(1);
constexpr int64_t kLingeringPart = 64;
// A region that is used again may have up to this much more memory than its tensor needs.
constexpr int64_t kSlackBytes = kMaxPooledBytes / 4;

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
  size_t backed() const override { return block_.size(); }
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
      janitor_([this] { return FreeRetired(device_.memory_bytes() / kLingeringPart); }) {}

Extent Allocator::Allocate(int64_t bytes, bool will_grow) {
  std::unique_ptr<device::Region> region;
  if (bytes > kMaxPooledBytes) {
    if (will_grow) region = Reuse(bytes);
    if (will_grow && !region && bytes <= whole_range_ && whole_range_ <= spare_addresses_)
      region = Reserve(whole_range_);
    if (will_grow && !region) region = Reserve(bytes * kModestFactor);
    if (!region) region = Reserve(bytes);
  }
  if (!region) return std::make_shared<PooledRegion>(device_.device_pool().Take(bytes));
  const auto retire = [this](device::Region* dropped) {
    const std::lock_guard lock(mutex_);
    retired_.push_back({std::unique_ptr<device::Region>(dropped), Clock::Steady().Now() + kLinger});
    janitor_.Wake();
  };
  return {region.release(), retire};
}

void Allocator::Grow(const Extent& extent, int64_t bytes) {
  if (std::cmp_less_equal(bytes, extent->backed())) return;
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

std::unique_ptr<device::Region> Allocator::Reuse(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(retired_, [&](const Retired& each) {
    const auto backed = static_cast<int64_t>(each.region->backed());
    return backed >= bytes && backed < bytes + kSlackBytes &&
           std::cmp_greater_equal(each.region->capacity(), whole_range_);
  });
  if (found == retired_.end()) return nullptr;
  std::unique_ptr<device::Region> region = std::move(found->region);
  retired_.erase(found);
  return region;
}

Clock::Time Allocator::FreeRetired(int64_t lingering_bytes) {
  const std::lock_guard freeing(freeing_);
  std::vector<std::unique_ptr<device::Region>> regions;
  const Clock::Time now = Clock::Steady().Now();
  const std::lock_guard lock(mutex_);
  for (Retired& each : std::views::reverse(retired_)) {
    const auto bytes = static_cast<int64_t>(each.region->backed());
    if (each.due > now && bytes > 0 && bytes <= lingering_bytes) {
      lingering_bytes -= bytes;
    } else {
      spare_addresses_ += static_cast<int64_t>(each.region->capacity());
      regions.push_back(std::move(each.region));  // and it is unmapped once `mutex_` is free
    }
  }
  std::erase_if(retired_, [](const Retired& each) { return each.region == nullptr; });
  return retired_.empty() ? Chore::kWhenWoken : retired_.front().due;
}

}  // namespace vecreduce::store
