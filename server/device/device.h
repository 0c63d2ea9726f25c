#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/device/driver.h"
#include "server/device/pool.h"

namespace vecreduce::kernels::cpu {
class ThreadPool;
}

namespace vecreduce::device {

enum class Backend : uint8_t { kAuto, kCuda, kCpu };

// "auto", "cuda" or "cpu". With these two, a Backend can be a flag.
bool AbslParseFlag(absl::string_view text, Backend* backend, std::string* error);
std::string AbslUnparseFlag(Backend backend);

struct DeviceOptions {
  Backend backend = Backend::kAuto;
  // For CPU kernels. 0: the cores that this process may use.
  int cpu_threads = 0;
  // A wait for the device that takes longer than this means that the device is lost.
  std::chrono::nanoseconds stuck_timeout = std::chrono::seconds(30);

  // For tests: fills all memory with kPoison as it is handed out.
  bool poison = false;
  // For tests: puts another driver in front of the real one.
  std::function<std::unique_ptr<Driver>(std::unique_ptr<Driver>)> wrap_driver;
};

// One GPU, or the CPU, with its memory pools. It must outlive every Workspace and PooledBlock. Any
// thread may call any method.
class Device {
 public:
  // Under kAuto, logs which backend it chose and why.
  static absl::StatusOr<std::unique_ptr<Device>> Open(const DeviceOptions& options);
  ~Device();

  // Never kAuto.
  Backend backend() const { return on_gpu() ? Backend::kCuda : Backend::kCpu; }
  bool on_gpu() const { return driver_->properties().gpu; }
  const std::string& name() const { return driver_->properties().name; }
  // The card's memory that was free at the start, or HostMemoryBytes.
  int64_t memory_bytes() const { return driver_->properties().memory_bytes; }
  const DeviceOptions& options() const { return options_; }

  Pool& device_pool() { return device_pool_; }
  Pool& pinned_pool() { return pinned_pool_; }
  Driver& driver() { return *driver_; }
  kernels::cpu::ThreadPool& threads() { return *threads_; }

  // Workspaces call this when they meet Error::Kind::kLost. Only the first call counts.
  void MarkLost(const std::string& why);
  bool lost() const { return lost_.load(std::memory_order_acquire); }
  // Empty until then.
  std::string why_lost() const;

 private:
  Device(std::unique_ptr<Driver> driver, DeviceOptions options);

  const DeviceOptions options_;
  const std::unique_ptr<Driver> driver_;
  const std::unique_ptr<kernels::cpu::ThreadPool> threads_;
  Pool device_pool_;
  Pool pinned_pool_;

  std::atomic<bool> lost_ = false;
  mutable std::mutex mutex_;
  std::string why_lost_;  // guarded by mutex_
};

// What this process may use of the machine, within the limits of its cgroups and of those above
// them. Tests name a folder that stands for the root of the file system.
int64_t HostMemoryBytes(const std::string& root = "");
int HostCores(const std::string& root = "");

}  // namespace vecreduce::device
