#include <sys/mman.h>

#include <array>
#include <cstdlib>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "server/device/device.h"
#include "server/device/driver.h"

namespace vecreduce::device {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;

class CpuStream final : public Stream {
 public:
  void Copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void Fill(void* device, uint8_t value, size_t bytes) override {
    std::memset(device, value, bytes);
  }
  void CheckLaunch() override {}
  void Record(int event) override { times_[event] = std::chrono::steady_clock::now(); }
  bool Reached(int /*event*/) override { return true; }
  std::chrono::nanoseconds Between(int first, int second) override {
    return times_[second] - times_[first];
  }
  kernels::cuda::Context* cuda_context() override { return nullptr; }

 private:
  std::array<std::chrono::steady_clock::time_point, kEvents> times_;
};

class CpuDriver final : public Driver {
 public:
  const Properties& properties() const override { return properties_; }

  std::byte* Allocate(Memory /*memory*/, size_t bytes) override {
    const bool huge = bytes >= 2 * kHugePageBytes;
    void* data = nullptr;
    if (posix_memalign(&data, huge ? kHugePageBytes : 256, bytes) != 0) return nullptr;
    if (huge) madvise(data, bytes, MADV_HUGEPAGE);
    return static_cast<std::byte*>(data);
  }

  void Free(Memory /*memory*/, std::byte* data) override { std::free(data); }

  void FillNow(Memory /*memory*/, std::byte* data, uint8_t value, size_t bytes) override {
    std::memset(data, value, bytes);
  }

  std::unique_ptr<Region> Reserve(size_t capacity) override { return ReserveHostRegion(capacity); }

  std::unique_ptr<Stream> NewStream(kernels::Runner& /*runner*/, bool /*urgent*/) override {
    return std::make_unique<CpuStream>();
  }

 private:
  const Properties properties_{.name = absl::StrCat("CPU (", HostCores(), " cores)"),
                               .memory_bytes = HostMemoryBytes()};
};

}  // namespace

std::unique_ptr<Driver> OpenCpuDriver() { return std::make_unique<CpuDriver>(); }

}  // namespace vecreduce::device
