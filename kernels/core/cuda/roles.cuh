// For blocks whose warps have different roles.
#pragma once

namespace vecreduce::kernels::cuda {

// One of the block's barriers from 1 to 15, which opens once kThreads have arrived. Whole warps
// call these.
template <int kThreads>
__device__ __forceinline__ void AwaitBarrier(int barrier) {
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void ArriveAtBarrier(int barrier) {
  __syncwarp();
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Four neighbouring warps go on with kEach registers a thread, and leave the rest to others or wait
// until others have. Only Hopper can, and elsewhere every thread keeps what it started with.
template <int kEach>
__device__ __forceinline__ void LeaveRegisters() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kEach));
#endif
}

template <int kEach>
__device__ __forceinline__ void TakeRegisters() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kEach));
#endif
}

}  // namespace vecreduce::kernels::cuda
