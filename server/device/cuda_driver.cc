#include <cuda_runtime_api.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <type_traits>
#include <utility>

#include "absl/strings/str_format.h"
#include "kernels/core/cuda/context.h"
#include "kernels/core/cuda/probe.h"
#include "kernels/core/cuda/small_copy.h"
#include "server/device/driver.h"
#include "server/device/error.h"

namespace vecreduce::device {
namespace {

// An error that is not known to be harmless counts as fatal: a restart costs less than a server
// that looks healthy and answers nothing.
Error::Kind KindOf(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return Error::Kind::kOutOfMemory;
    case cudaErrorInvalidValue:
    case cudaErrorInvalidConfiguration:
    case cudaErrorInvalidDeviceFunction:
    case cudaErrorLaunchOutOfResources:
    case cudaErrorCooperativeLaunchTooLarge:
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorNotSupported:
      return Error::Kind::kRejected;
    default:
      return Error::Kind::kLost;
  }
}

// Otherwise this thread's next launch would report the error as its own.
void ForgetLastError() { static_cast<void>(cudaGetLastError()); }

void Check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  ForgetLastError();
  throw Error(KindOf(result), absl::StrFormat("%s: %s (%s)", doing, cudaGetErrorString(result),
                                              cudaGetErrorName(result)));
}

struct Destroy {
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};

template <typename Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy>;

Owned<cudaStream_t> CreateStream(bool urgent) {
  int least = 0;
  int greatest = 0;
  Check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
  cudaStream_t stream = nullptr;
  Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? greatest : least),
        "creating a stream");
  return Owned<cudaStream_t>(stream);
}

class CudaStream final : public Stream {
 public:
  CudaStream(kernels::Runner& runner, bool urgent, const cudaDeviceProp& card)
      : stream_(CreateStream(urgent)),
        context_{.runner = runner,
                 .stream = stream_.get(),
                 .multiprocessors = card.multiProcessorCount,
                 .compute_capability = (card.major * 10) + card.minor,
                 .max_shared_bytes = static_cast<int>(card.sharedMemPerBlockOptin)} {
    for (Owned<cudaEvent_t>& owned : events_) {
      cudaEvent_t event = nullptr;
      Check(cudaEventCreate(&event), "creating an event");
      owned.reset(event);
    }
  }

  void Copy(void* to, const void* from, size_t bytes) override {
    Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copying");
  }

  void CopyAmidKernels(void* to, const void* from, size_t bytes) override {
    if (bytes > kernels::cuda::kMostSmallCopyBytes) return Copy(to, from, bytes);
    Check(kernels::cuda::StartSmallCopy(to, from, 0, bytes, stream_.get()), "copying");
  }

  void Fill(void* device, uint8_t value, size_t bytes) override {
    Check(bytes > kernels::cuda::kMostSmallCopyBytes
              ? cudaMemsetAsync(device, value, bytes, stream_.get())
              : kernels::cuda::StartSmallCopy(device, nullptr, value, bytes, stream_.get()),
          "filling memory");
  }

  void CheckLaunch() override {
    Check(std::exchange(context_.error, cudaSuccess), "launching a kernel");
  }

  void Record(int event) override {
    Check(cudaEventRecord(events_[event].get(), stream_.get()), "recording an event");
  }

  bool Reached(int event) override {
    const cudaError_t result = cudaEventQuery(events_[event].get());
    if (result == cudaErrorNotReady) {
      ForgetLastError();
      return false;
    }
    Check(result, "waiting for the device");
    return true;
  }

  std::chrono::nanoseconds Between(int first, int second) override {
    float milliseconds = 0;
    Check(cudaEventElapsedTime(&milliseconds, events_[first].get(), events_[second].get()),
          "timing events");
    return std::chrono::nanoseconds(static_cast<int64_t>(milliseconds * 1e6));
  }

  kernels::cuda::Context* cuda_context() override { return &context_; }

 private:
  Owned<cudaStream_t> stream_;
  kernels::cuda::Context context_;
  std::array<Owned<cudaEvent_t>, kEvents> events_;
};

// The memory bus moves its width twice in each cycle.
double PeakBytesPerSecond(const cudaDeviceProp& card) {
  int kilohertz = 0;
  if (cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0) != cudaSuccess) {
    ForgetLastError();
  }
  return 2 * 1e3 * kilohertz * card.memoryBusWidth / 8;
}

class CudaDriver final : public Driver {
 public:
  CudaDriver(const cudaDeviceProp& card, size_t free_bytes)
      : card_(card),
        properties_{.gpu = true,
                    .shares_host_memory = false,
                    .name = card.name,
                    .memory_bytes = static_cast<int64_t>(free_bytes),
                    .peak_bytes_per_second = PeakBytesPerSecond(card),
                    .block_bytes = static_cast<int64_t>(card.sharedMemPerBlockOptin)} {}

  const Properties& properties() const override { return properties_; }

  std::byte* Allocate(Memory memory, size_t bytes) override {
    void* data = nullptr;
    const cudaError_t result =
        memory == Memory::kDevice ? cudaMalloc(&data, bytes) : cudaMallocHost(&data, bytes);
    if (result == cudaErrorMemoryAllocation) {
      ForgetLastError();
      return nullptr;
    }
    Check(result, "allocating memory");
    return static_cast<std::byte*>(data);
  }

  // This fails only on a lost device, which the next wait reports.
  void Free(Memory memory, std::byte* data) override {
    if ((memory == Memory::kDevice ? cudaFree(data) : cudaFreeHost(data)) != cudaSuccess) {
      ForgetLastError();
    }
  }

  void FillNow(Memory memory, std::byte* data, uint8_t value, size_t bytes) override {
    if (memory == Memory::kPinned) {
      std::memset(data, value, bytes);
      return;
    }
    Check(cudaMemsetAsync(data, value, bytes, cudaStreamPerThread), "filling memory");
    Check(cudaStreamSynchronize(cudaStreamPerThread), "filling memory");
  }

  std::unique_ptr<Region> Reserve(size_t capacity) override { return ReserveCudaRegion(capacity); }

  std::unique_ptr<Stream> NewStream(kernels::Runner& runner, bool urgent) override {
    return std::make_unique<CudaStream>(runner, urgent, card_);
  }

 private:
  const cudaDeviceProp card_;
  const Properties properties_;
};

absl::Status Unusable(cudaError_t error) {
  ForgetLastError();
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "no NVIDIA driver was found, or it is older than CUDA %d needs", CUDART_VERSION / 1000));
  }
  return absl::FailedPreconditionError(
      absl::StrFormat("CUDA reports: %s (%s)", cudaGetErrorString(error), cudaGetErrorName(error)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Driver>> OpenCudaDriver() {
  // A kernel that is loaded at its first use stalls every stream.
  setenv("CUDA_MODULE_LOADING", "EAGER", /*overwrite=*/0);
  // Streams that share one of the default 8 hardware queues wait for each other.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "16", /*overwrite=*/0);

  cudaDeviceProp card{};
  if (const cudaError_t error = cudaGetDeviceProperties(&card, 0); error != cudaSuccess) {
    return Unusable(error);
  }
  if ((card.major * 10) + card.minor < VECREDUCE_OLDEST_CARD) {
    return absl::FailedPreconditionError(
        absl::StrFormat("the %s has compute capability %d.%d, and the kernels need %.1f or later",
                        card.name, card.major, card.minor, VECREDUCE_OLDEST_CARD / 10.0));
  }
  const cudaError_t probed = kernels::cuda::ProbeKernels();
  if (probed == cudaErrorNoKernelImageForDevice || probed == cudaErrorInvalidDeviceFunction) {
    ForgetLastError();
    return absl::FailedPreconditionError(
        absl::StrFormat("this build has no kernels for the %s (it has %s); build it with "
                        "-DCMAKE_CUDA_ARCHITECTURES=%d%d",
                        card.name, kernels::cuda::CompiledArchitectures(), card.major, card.minor));
  }
  if (probed != cudaSuccess) return Unusable(probed);

  size_t free_bytes = 0;
  size_t total_bytes = 0;
  if (const cudaError_t error = cudaMemGetInfo(&free_bytes, &total_bytes); error != cudaSuccess) {
    return Unusable(error);
  }
  return std::make_unique<CudaDriver>(card, free_bytes);
}

}  // namespace vecreduce::device
