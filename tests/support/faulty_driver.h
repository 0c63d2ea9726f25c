// A driver that fails on request, in front of a real one.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "server/device/driver.h"
#include "server/device/error.h"

namespace vecreduce::test {

// Any thread may change the atomics, at any time.
struct Faults {
  // Larger allocations of either kind of memory find no room.
  std::atomic<int64_t> max_allocation_bytes = INT64_MAX;
  // The device's pool finds no room past this much in all, and now holds that much.
  std::atomic<int64_t> max_device_bytes = INT64_MAX;
  std::atomic<int64_t> device_bytes = 0;
  // Cleared, the device is one without virtual memory management.
  std::atomic<bool> has_regions = true;
  // So many more kernel families run, and the next one brings the fault. Negative: never.
  std::atomic<int64_t> launches_until_lost = -1;
  std::atomic<int64_t> launches_until_stuck = -1;
  std::atomic<int64_t> launches_until_rejected = -1;
  // As after a real fault, everything fails once this is set.
  std::atomic<bool> lost = false;

  // Makes the CPU backend stage and copy as a GPU does. Set it before the device opens.
  bool separate_memory = false;
  std::atomic<int64_t> copies = 0;
};

class FaultyStream final : public device::Stream {
 public:
  FaultyStream(std::unique_ptr<device::Stream> real, Faults& faults)
      : real_(std::move(real)), faults_(faults) {}

  void Copy(void* to, const void* from, size_t bytes) override {
    ++faults_.copies;
    Real().Copy(to, from, bytes);
  }
  void Fill(void* device, uint8_t value, size_t bytes) override {
    Real().Fill(device, value, bytes);
  }
  void CheckLaunch() override {
    Real().CheckLaunch();
    if (Due(faults_.launches_until_lost)) faults_.lost = true;
    if (Due(faults_.launches_until_stuck)) stuck_ = true;
    if (Due(faults_.launches_until_rejected)) {
      throw device::Error(device::Error::Kind::kRejected, "injected bad launch");
    }
  }
  void Record(int event) override { Real().Record(event); }
  bool Reached(int event) override { return Real().Reached(event) && !stuck_; }
  std::chrono::nanoseconds Between(int first, int second) override {
    return Real().Between(first, second);
  }
  kernels::cuda::Context* cuda_context() override { return real_->cuda_context(); }

 private:
  static bool Due(std::atomic<int64_t>& countdown) {
    return countdown >= 0 && countdown.fetch_sub(1) == 0;
  }

  device::Stream& Real() {
    if (faults_.lost) throw device::Error(device::Error::Kind::kLost, "injected device fault");
    return *real_;
  }

  const std::unique_ptr<device::Stream> real_;
  Faults& faults_;
  bool stuck_ = false;
};

class FaultyDriver final : public device::Driver {
 public:
  FaultyDriver(std::unique_ptr<device::Driver> real, std::shared_ptr<Faults> faults)
      : real_(std::move(real)), faults_(std::move(faults)), properties_(real_->properties()) {
    if (faults_->separate_memory) properties_.shares_host_memory = false;
  }

  const Properties& properties() const override { return properties_; }
  std::byte* Allocate(device::Memory memory, size_t bytes) override {
    if (std::cmp_greater(bytes, faults_->max_allocation_bytes.load())) return nullptr;
    if (memory != device::Memory::kDevice) return real_->Allocate(memory, bytes);
    const std::lock_guard lock(mutex_);
    const auto size = static_cast<int64_t>(bytes);
    if (faults_->device_bytes + size > faults_->max_device_bytes) return nullptr;
    std::byte* data = real_->Allocate(memory, bytes);
    if (data != nullptr) faults_->device_bytes += sizes_[data] = size;
    return data;
  }
  void Free(device::Memory memory, std::byte* data) override {
    const std::lock_guard lock(mutex_);
    if (const auto size = sizes_.extract(data)) faults_->device_bytes -= size.mapped();
    real_->Free(memory, data);
  }
  void FillNow(device::Memory memory, std::byte* data, uint8_t value, size_t bytes) override {
    real_->FillNow(memory, data, value, bytes);
  }
  std::unique_ptr<device::Region> Reserve(size_t capacity) override {
    return faults_->has_regions ? real_->Reserve(capacity) : nullptr;
  }
  std::unique_ptr<device::Stream> NewStream(kernels::Runner& runner, bool urgent) override {
    return std::make_unique<FaultyStream>(real_->NewStream(runner, urgent), *faults_);
  }

 private:
  const std::unique_ptr<device::Driver> real_;
  const std::shared_ptr<Faults> faults_;
  Properties properties_;
  std::mutex mutex_;
  std::map<std::byte*, int64_t> sizes_;  // of device memory; guarded by mutex_
};

// For DeviceOptions::wrap_driver.
inline auto WithFaults(const std::shared_ptr<Faults>& faults) {
  return [faults](std::unique_ptr<device::Driver> real) -> std::unique_ptr<device::Driver> {
    return std::make_unique<FaultyDriver>(std::move(real), faults);
  };
}

}  // namespace vecreduce::test
