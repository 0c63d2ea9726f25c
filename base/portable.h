// The few things that code written once for both backends needs.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define VR_HOST_DEVICE __host__ __device__ __forceinline__
#define VR_RARE __host__ __device__ __noinline__
#else
#define VR_HOST_DEVICE inline __attribute__((always_inline))
#define VR_RARE __attribute__((noinline))
#endif

namespace vecreduce::kernels {

VR_HOST_DEVICE constexpr int64_t CeilDiv(int64_t n, int64_t divisor) {
  return (n + divisor - 1) / divisor;
}

VR_HOST_DEVICE constexpr int64_t RoundUp(int64_t n, int64_t multiple) {
  return CeilDiv(n, multiple) * multiple;
}

// The least e with 2^e >= n.
template <typename Integer>
VR_HOST_DEVICE int CeilLog2(Integer n) {
  if (n <= 1) return 0;
#ifdef __CUDA_ARCH__
  return sizeof(n) <= 4 ? 32 - __clz(static_cast<int>(n - 1)) : 64 - __clzll(n - 1);
#else
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(n - 1)));
#endif
}

// std::popcount compiles for a GPU, but to nothing.
template <typename Unsigned>
VR_HOST_DEVICE int PopCount(Unsigned bits) {
#ifdef __CUDA_ARCH__
  return sizeof(bits) <= 4 ? __popc(bits) : __popcll(bits);
#else
  return std::popcount(bits);
#endif
}

}  // namespace vecreduce::kernels
