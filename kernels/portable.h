// The few things that code written once for both backends needs.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define VR_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define VR_HOST_DEVICE inline __attribute__((always_inline))
#endif

namespace vecreduce::kernels {

VR_HOST_DEVICE constexpr int64_t CeilDiv(int64_t n, int64_t divisor) {
  return (n + divisor - 1) / divisor;
}

VR_HOST_DEVICE constexpr int64_t RoundUp(int64_t n, int64_t multiple) {
  return CeilDiv(n, multiple) * multiple;
}

}  // namespace vecreduce::kernels
