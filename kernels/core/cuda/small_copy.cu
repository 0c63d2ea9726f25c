#include "kernels/core/cuda/small_copy.h"

#include "base/portable.h"

namespace vecreduce::kernels::cuda {
namespace {

constexpr unsigned kThreads = 128;

// A thread for each packet.
__global__ void SmallCopy(uint8_t* to, const uint8_t* from, uint8_t value, unsigned bytes) {
  unsigned at = (blockIdx.x * kThreads + threadIdx.x) * sizeof(uint4);
  const unsigned end = min(at + unsigned{sizeof(uint4)}, bytes);
  const bool aligned =
      (reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from)) % sizeof(uint4) == 0;
  if (from != nullptr && aligned && at + sizeof(uint4) == end) {
    *reinterpret_cast<uint4*>(to + at) = *reinterpret_cast<const uint4*>(from + at);
    return;
  }
  for (; at < end; ++at) to[at] = from != nullptr ? from[at] : value;
}

}  // namespace

cudaError_t StartSmallCopy(void* to, const void* from, uint8_t value, size_t bytes,
                           cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  const auto blocks = CeilDiv(static_cast<int64_t>(bytes), kThreads * sizeof(uint4));
  SmallCopy<<<blocks, kThreads, 0, stream>>>(static_cast<uint8_t*>(to),
                                             static_cast<const uint8_t*>(from), value, bytes);
  return cudaGetLastError();
}

}  // namespace vecreduce::kernels::cuda
