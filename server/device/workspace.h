#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>

#include "kernels/core/context.h"

namespace vecreduce::device {

class Device;

// Argument-dependent lookup finds the family's own Launch here; inside Workspace it would not.
template <typename Args, typename Context>
void LaunchFamily(const Args& args, Context& context) {
  Launch(args, context);
}

struct WorkspaceOptions {
  // Its kernels get ahead of those that other workspaces have waiting.
  bool urgent = false;
  // Kernels read uploads and write results in pinned host memory, across the bus. For a few
  // kilobytes, that is faster than the two copies.
  bool mapped = false;
};

// One stream with the pooled memory of the batch that is running on it. Operations take effect
// in the order they are called. One thread uses it at a time. Any method may throw Error.
//
// On the CPU backend, device memory is host memory and every operation ends before it returns.
class Workspace final : public kernels::Runner {
 public:
  // The same bytes on both sides.
  struct Mirror {
    std::byte* host;
    std::byte* device;
  };

  struct ResultMemory {
    std::byte* device;
    // Readable after Finish, for as long as it is held. It may outlive the workspace.
    std::shared_ptr<const std::byte> host;
  };

  // Scratch taken while this lives is used again afterwards, so that a loop needs no more than
  // one turn does.
  class ScratchScope {
   public:
    explicit ScratchScope(Workspace& workspace);
    ~ScratchScope();
    ScratchScope(const ScratchScope&) = delete;
    ScratchScope& operator=(const ScratchScope&) = delete;

   private:
    Workspace& workspace_;
    size_t block_;
    size_t offset_;
  };

  // The device's time between the last Reset and the end of Finish.
  struct Timing {
    std::chrono::nanoseconds kernels;  // from the first launch up to the download
    std::chrono::nanoseconds download;
  };

  explicit Workspace(Device& device, WorkspaceOptions options = {});
  ~Workspace();

  bool on_gpu() const;
  // The shared memory that a block of threads may have, or 0 on the CPU.
  int64_t block_bytes() const;

  std::byte* ScratchBytes(size_t bytes) override;
  const std::byte* UploadBytes(std::span<const std::byte> bytes) override;
  void Fill(void* device, uint8_t value, size_t bytes) override;
  void BeginLaunch() override;

  // Like UploadBytes, for bytes that outlive the batch. The CPU backend reads them in place.
  const std::byte* Borrow(std::span<const std::byte> bytes);

  // Memory to write on the host now, which arrives before the next launch or copy.
  Mirror Stage(size_t bytes);

  // Device memory with `value` in every byte. It goes up in one copy with whatever else is staged,
  // where a Fill would be an operation of its own.
  template <typename T>
  T* StageFilled(uint8_t value, int64_t count = 1) {
    const Mirror mirror = Stage(count * sizeof(T));
    std::memset(mirror.host, value, count * sizeof(T));
    return reinterpret_cast<T*>(mirror.device);
  }

  // Zeros that kernels may update often, and so never the host's memory across a bus.
  int64_t* Counters(int64_t count);

  // Device memory that Finish brings back, if `host` is still held. Small results share one copy.
  ResultMemory Result(size_t bytes);

  // Between device addresses.
  void Copy(void* to, const void* from, size_t bytes);

  // A host copy of device memory as it will be at this point, readable after the next Wait.
  const std::byte* ReadBytes(const void* device, size_t bytes);

  template <typename T>
  std::span<const T> Read(const T* device, int64_t count) {
    return {reinterpret_cast<const T*>(ReadBytes(device, count * sizeof(T))),
            static_cast<size_t>(count)};
  }

  // Runs a kernel family: see kernels/core/context.h.
  template <typename Args>
  void Launch(const Args& args) {
#ifdef VECREDUCE_WITH_CUDA
    if (on_gpu()) {
      LaunchFamily(args, cuda_context());
      return CheckLaunch();
    }
#endif
    LaunchOnCpu(args);
  }

  // The same for a family that only the CPU backend has.
  template <typename Args>
  void LaunchOnCpu(const Args& args) {
    LaunchFamily(args, cpu_context());
    CheckLaunch();
  }

  // Says that the next launch reads at least this much device memory. Waits then sleep for as long
  // as that must take, where they would otherwise keep a core busy.
  void WillRead(int64_t bytes);

  // Returns when everything so far has happened.
  void Wait();

  // Like Read and Wait, and also downloads the small results, for a plan that has probably ended
  // but must look at `verdict` to know. If it then enqueues nothing more, Finish need not wait
  // again.
  template <typename T>
  std::span<const T> ReadWithSmallResults(const T* verdict, int64_t count) {
    return {reinterpret_cast<const T*>(ReadBytesWithSmallResults(verdict, count * sizeof(T))),
            static_cast<size_t>(count)};
  }

  // Downloads the results and waits.
  void Finish();

  // Gives back all memory, once nothing can still be using it. It does not throw.
  void Reset();

  // Since the last Reset.
  int64_t launches() const;

  // After Finish.
  Timing timing();

  // Grows whenever the device is seen to finish something. Any thread may read it.
  int64_t progress() const;

  // For benchmarks that put their own work on the stream. Only on a GPU.
  kernels::cuda::Context& cuda_context();

 private:
  kernels::cpu::Context& cpu_context();
  void CheckLaunch();
  const std::byte* ReadBytesWithSmallResults(const void* device, size_t bytes);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace vecreduce::device
