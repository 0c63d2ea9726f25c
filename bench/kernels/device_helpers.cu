#include "bench/kernels/device_helpers.h"

#include <cub/device/device_segmented_reduce.cuh>

namespace vecreduce::bench {
namespace {

__global__ void FillKernel(void* data, DType dtype, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= count) return;
  VisitDType(dtype, [&]<typename T>(T) { static_cast<T*>(data)[index] = Element<T>(index); });
}

}  // namespace

void FillElements(void* data, DType dtype, int64_t count, cudaStream_t stream) {
  FillKernel<<<kernels::CeilDiv(count, 256), 256, 0, stream>>>(data, dtype, count);
}

void CubSegmentedSum(const kernels::SegmentedTask& task, void* scratch, size_t scratch_bytes,
                     cudaStream_t stream) {
  cub::DeviceSegmentedReduce::Sum(scratch, scratch_bytes, static_cast<const float*>(task.input),
                                  static_cast<float*>(task.values), task.segments, task.offsets,
                                  task.offsets + 1, stream);
}

}  // namespace vecreduce::bench
