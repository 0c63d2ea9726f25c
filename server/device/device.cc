#include "server/device/device.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "base/status_macros.h"
#include "kernels/core/cpu/thread_pool.h"

namespace vecreduce::device {
namespace {

// Pinned memory cannot be swapped, so little of it should lie idle.
constexpr int64_t kMaxIdlePinnedBytes = int64_t{4} << 30;

absl::StatusOr<std::unique_ptr<Driver>> OpenCudaIfBuilt() {
#ifdef VECREDUCE_WITH_CUDA
  return OpenCudaDriver();
#else
  return absl::FailedPreconditionError(
      "this program was built without CUDA: " VECREDUCE_WHY_NO_CUDA);
#endif
}

absl::StatusOr<std::unique_ptr<Driver>> OpenDriver(Backend backend) {
  if (backend == Backend::kCpu) return OpenCpuDriver();
  absl::StatusOr<std::unique_ptr<Driver>> cuda = OpenCudaIfBuilt();
  if (cuda.ok()) {
    if (backend == Backend::kAuto) {
      spdlog::info("chose the cuda backend: found {}", (*cuda)->properties().name);
    }
    return cuda;
  }
  const std::string why(cuda.status().message());
  if (backend == Backend::kCuda) {
    return absl::FailedPreconditionError("--backend=cuda: " + why);
  }
  spdlog::info("chose the cpu backend: {}", why);
  return OpenCpuDriver();
}

}  // namespace

bool AbslParseFlag(absl::string_view text, Backend* backend, std::string* error) {
  for (const Backend candidate : {Backend::kAuto, Backend::kCuda, Backend::kCpu}) {
    if (text != AbslUnparseFlag(candidate)) continue;
    *backend = candidate;
    return true;
  }
  *error = "choose auto, cuda or cpu";
  return false;
}

std::string AbslUnparseFlag(Backend backend) {
  if (backend == Backend::kAuto) return "auto";
  return backend == Backend::kCuda ? "cuda" : "cpu";
}

absl::StatusOr<std::unique_ptr<Device>> Device::Open(const DeviceOptions& options) {
  VR_ASSIGN_OR_RETURN(std::unique_ptr<Driver> driver, OpenDriver(options.backend));
  if (options.wrap_driver) driver = options.wrap_driver(std::move(driver));
  return std::unique_ptr<Device>(new Device(std::move(driver), options));
}

Device::Device(std::unique_ptr<Driver> driver, DeviceOptions options)
    : options_(std::move(options)),
      driver_(std::move(driver)),
      threads_(std::make_unique<kernels::cpu::ThreadPool>(
          on_gpu() ? 1 : (options_.cpu_threads > 0 ? options_.cpu_threads : HostCores()))),
      device_pool_(*driver_, Memory::kDevice, memory_bytes() / 8, options_.poison),
      pinned_pool_(*driver_, Memory::kPinned, std::min(HostMemoryBytes() / 16, kMaxIdlePinnedBytes),
                   options_.poison) {}

Device::~Device() = default;

void Device::MarkLost(const std::string& why) {
  const std::lock_guard lock(mutex_);
  if (lost()) return;
  why_lost_ = why;
  device_pool_.Abandon();
  pinned_pool_.Abandon();
  lost_.store(true, std::memory_order_release);
}

std::string Device::why_lost() const {
  const std::lock_guard lock(mutex_);
  return why_lost_;
}

}  // namespace vecreduce::device
