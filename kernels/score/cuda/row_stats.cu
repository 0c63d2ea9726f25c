#include <algorithm>

#include "kernels/core/cuda/context.h"
#include "kernels/score/row_stats.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / 32;

// The power of two that brings a row's largest element near 1. Squares of the narrower types
// cannot leave a double's range, so they need none.
template <typename T>
__device__ int ScaleExponent(const T* row, int64_t width, int lane) {
  if constexpr (std::is_same_v<T, double>) {
    double largest = 0;
    for (int64_t i = lane; i < width; i += 32) largest = fmax(largest, fabs(row[i]));
    for (int step = 16; step > 0; step /= 2) {
      largest = fmax(largest, __shfl_xor_sync(~0U, largest, step));
    }
    if (largest > 0 && isfinite(largest)) return min(-ilogb(largest), 1000);
  }
  return 0;
}

// A warp for each row.
template <typename T>
__global__ void __launch_bounds__(kThreads) RowStatsKernel(const ComputeRowStats args) {
  const int lane = threadIdx.x % 32;
  const int64_t warps = int64_t{gridDim.x} * kWarps;
  for (int64_t i = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32; i < args.count; i += warps) {
    const int64_t index = args.rows != nullptr ? args.rows[i] : args.first_row + i;
    const T* row = static_cast<const T*>(args.matrix) + index * args.width;
    const int exponent = ScaleExponent(row, args.width, lane);
    const double scale = ldexp(1.0, exponent);
    double squares = 0;
#pragma unroll 8
    for (int64_t j = lane; j < args.width; j += 32) {
      const double value = Cast<double>(row[j]) * scale;
      squares = fma(value, value, squares);
    }
    for (int step = 16; step > 0; step /= 2) squares += __shfl_xor_sync(~0U, squares, step);
    if (lane == 0) args.stats[index].norm = ldexp(sqrt(squares), -exponent);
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
