#include <algorithm>

#include "kernels/core/cuda/context.h"
#include "kernels/score/row_stats.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// A warp for each row.
template <typename T>
__global__ void __launch_bounds__(kThreads) RowStatsKernel(const ComputeRowStats args) {
  const int lane = threadIdx.x % 32;
  const int64_t warps = int64_t{gridDim.x} * kWarps;
  for (int64_t i = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; i < args.count; i += warps) {
    const int64_t index = args.rows != nullptr ? args.rows[i] : args.first_row + i;
    const T* row = static_cast<const T*>(args.matrix) + index * args.width;
    double squares = 0;
#pragma unroll 8
    for (int64_t j = lane; j < args.width; j += 32) {
      const double value = Cast<double>(row[j]);
      squares = fma(value, value, squares);
    }
    for (int step = 16; step > 0; step /= 2) squares += __shfl_xor_sync(~0U, squares, step);
    if (lane == 0) args.stats[index].norm = sqrt(squares);
  }
}

}  // namespace

void Launch(const ComputeRowStats& args, cuda::Context& context) {
  const auto kernel = args.dtype == DType::kFloat64    ? RowStatsKernel<double>
                      : args.dtype == DType::kFloat16  ? RowStatsKernel<Float16>
                      : args.dtype == DType::kBFloat16 ? RowStatsKernel<BFloat16>
                                                       : RowStatsKernel<float>;
  const int64_t blocks = std::min<int64_t>(CeilDiv(args.count, kWarps), 1 << 20);
  context.Start(kernel, blocks, kThreads, 0, args);
}

}  // namespace vecreduce::kernels
