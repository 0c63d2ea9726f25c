// All that differs between the backends, below pools and workspaces.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/core/context.h"
#include "server/device/region.h"

namespace vecreduce::device {

enum class Memory : uint8_t {
  kDevice,
  kPinned,  // host memory that the device copies to and from at full speed
};

// Work in order. Any method may throw Error.
class Stream {
 public:
  // Events are numbered from 0 up to this.
  static constexpr int kEvents = 6;

  virtual ~Stream() = default;

  // Each side is device or pinned memory.
  virtual void Copy(void* to, const void* from, size_t bytes) = 0;
  // The same where kernels come next. A few bytes may then go by a kernel too, which is sooner done
  // but waits its turn among other streams' kernels.
  virtual void CopyAmidKernels(void* to, const void* from, size_t bytes) { Copy(to, from, bytes); }
  virtual void Fill(void* device, uint8_t value, size_t bytes) = 0;

  // Comes after a kernel family has run, and throws if it could not be enqueued.
  virtual void CheckLaunch() = 0;

  // Puts the event after all the work so far.
  virtual void Record(int event) = 0;
  virtual bool Reached(int event) = 0;
  // Both have been reached.
  virtual std::chrono::nanoseconds Between(int first, int second) = 0;

  // Null on the CPU.
  virtual kernels::cuda::Context* cuda_context() = 0;
};

// Any thread may call any method.
class Driver {
 public:
  struct Properties {
    bool gpu = false;
    // Whether kernels read and write host memory, so that nothing needs copying.
    bool shares_host_memory = true;
    std::string name;
    int64_t memory_bytes = 0;
    // No kernel reads memory faster than this. 0 if it is not known.
    double peak_bytes_per_second = 0;
    int64_t block_bytes = 0;  // of shared memory, for one block of a GPU
  };

  virtual ~Driver() = default;

  virtual const Properties& properties() const = 0;

  // Aligned to 256 bytes, or null if there is no room. May throw Error.
  virtual std::byte* Allocate(Memory memory, size_t bytes) = 0;
  virtual void Free(Memory memory, std::byte* data) = 0;
  // Sets bytes that no stream is using, before it returns. May throw Error.
  virtual void FillNow(Memory memory, std::byte* data, uint8_t value, size_t bytes) = 0;

  // At least `capacity` bytes of addresses, and no memory yet. Null if there is no such range, or
  // the device cannot map memory into one, as some virtual GPUs cannot. May throw Error.
  virtual std::unique_ptr<Region> Reserve(size_t capacity) = 0;

  // Blocks of an urgent stream's kernels start ahead of other waiting blocks. May throw Error.
  virtual std::unique_ptr<Stream> NewStream(kernels::Runner& runner, bool urgent) = 0;
};

std::unique_ptr<Driver> OpenCpuDriver();

// The first visible card, with every kernel loaded. Defined only in builds with CUDA.
absl::StatusOr<std::unique_ptr<Driver>> OpenCudaDriver();

}  // namespace vecreduce::device
