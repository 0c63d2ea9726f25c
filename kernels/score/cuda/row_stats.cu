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
  const int64_t i = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (i >= args.count) return;
  const T* row = static_cast<const T*>(args.matrix) + args.Row(i) * args.width;
  double squares = 0;
#pragma unroll 8
  for (int64_t j = lane; j < args.width; j += 32) {
    squares = fma(Cast<double>(row[j]), Cast<double>(row[j]), squares);
  }
  for (int step = 16; step > 0; step /= 2) squares += __shfl_xor_sync(~0U, squares, step);
  if (lane == 0) args.stats[args.Row(i)].norm = sqrt(squares);
}

}  // namespace

void Launch(const ComputeRowStats& args, cuda::Context& context) {
  VisitDType(args.dtype, [&]<typename T>(T) {
    context.Start(RowStatsKernel<T>, CeilDiv(args.count, kWarps), kThreads, 0, args);
  });
}

}  // namespace vecreduce::kernels
