#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <vector>

#include "kernels/core/context.h"
#include "kernels/core/cuda/probe.h"

namespace vecreduce::kernels::cuda {

struct Context {
  Runner& runner;
  cudaStream_t stream;
  int multiprocessors;
  int compute_capability;  // 90 for an H100
  int max_shared_bytes;    // of dynamic shared memory for one block

  // The first failure to enqueue. The device reports it once Launch has returned.
  cudaError_t error = cudaSuccess;

  std::vector<const void*> unlimited = {};  // the kernels that may take all shared memory

  void Check(cudaError_t result) {
    if (error == cudaSuccess) error = result;
  }

#ifdef __CUDACC__
  // One launch. An empty grid launches nothing.
  template <typename... Parameters, typename... Arguments>
  void Start(void (*kernel)(Parameters...), dim3 grid, dim3 block, int shared_bytes,
             const Arguments&... arguments) {
    if (grid.x == 0 || grid.y == 0 || grid.z == 0 || error != cudaSuccess) return;
    if (shared_bytes > kSharedBytesWithoutOptIn) AllowAllSharedMemory(kernel);
    runner.BeginLaunch();
    kernel<<<grid, block, shared_bytes, stream>>>(arguments...);
    Check(cudaGetLastError());
  }

  // The same for a kernel that calls AwaitPrevious before it touches what the launch before it
  // does. From Hopper on, it is then ready and waiting when that one ends.
  template <typename... Parameters, typename... Arguments>
  void StartEarly(void (*kernel)(Parameters...), unsigned grid, unsigned block,
                  const Arguments&... arguments) {
    if (grid == 0 || error != cudaSuccess) return;
    const bool can_wait = RunningArchitecture() >= 90;
    cudaLaunchAttribute early{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid, block, 0, stream, &early, can_wait ? 1U : 0U};
    runner.BeginLaunch();
    cudaLaunchKernelEx(&config, kernel, arguments...);
    Check(cudaGetLastError());
  }

 private:
  // Leaves room for a kernel's static shared memory under the default limit of 48 KiB.
  static constexpr int kSharedBytesWithoutOptIn = 32 << 10;

  // The limit belongs to the kernel, not to the stream, so every thread must set the same one.
  template <typename Kernel>
  void AllowAllSharedMemory(Kernel kernel) {
    const auto* address = reinterpret_cast<const void*>(kernel);
    if (std::ranges::find(unlimited, address) != unlimited.end()) return;
    cudaFuncAttributes attributes{};
    Check(cudaFuncGetAttributes(&attributes, kernel));
    const int limit = max_shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
    Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
    if (error == cudaSuccess) unlimited.push_back(address);
  }
#endif
};

#ifdef __CUDACC__
// Once every block has called this or ended, a kernel from StartEarly may begin.
__device__ inline void LetNextStart() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Returns when the launch before this one has ended, and its writes can be seen.
__device__ inline void AwaitPrevious() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}
#endif

}  // namespace vecreduce::kernels::cuda
