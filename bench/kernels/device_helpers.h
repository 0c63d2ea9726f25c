// The parts of the segmented benchmark that need nvcc: its data, and CUB as a peer.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "base/dtype.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::bench {

// Element `index` of every input, in [-1, 1), or 100 times that for integers. The host computes it
// again to check answers.
template <typename T>
VR_HOST_DEVICE T Element(int64_t index) {
  auto bits = static_cast<uint64_t>(index + 1) * 0x9e37'79b9'7f4a'7c15U;
  bits = (bits ^ (bits >> 31)) * 0xbf58'476d'1ce4'e5b9U;
  const float x = static_cast<float>(bits >> 40) * 0x1p-23F - 1;
  return Cast<T>(std::is_integral_v<T> ? 100 * x : x);
}

void FillElements(void* data, DType dtype, int64_t count, cudaStream_t stream);

// cub::DeviceSegmentedReduce::Sum of a FLOAT32 task that has offsets.
void CubSegmentedSum(const kernels::SegmentedTask& task, void* scratch, size_t scratch_bytes,
                     cudaStream_t stream);

}  // namespace vecreduce::bench
