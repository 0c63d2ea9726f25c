#include "kernels/core/cuda/context.h"
#include "kernels/score/row_stats.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;

// 2^lane_bits lanes for each row: a warp, or as few as have an element each. The lanes that a
// narrow row goes without would add zeros, so its bits are the same.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    RowStatsKernel(const ComputeRowStats args, int lane_bits) {
  const int lane = static_cast<int>(threadIdx.x) & ((1 << lane_bits) - 1);
  // Lanes past the end repeat the last row, so that the whole warp takes part in the shuffles.
  const int64_t i =
      min((int64_t{blockIdx.x} * kThreads + threadIdx.x) >> lane_bits, args.count - 1);
  const T* row = static_cast<const T*>(args.matrix) + args.Row(i) * args.width;
  double squares = 0;
#pragma unroll 8
  for (int64_t j = lane; j < args.width; j += 32) {
    squares = fma(Cast<double>(row[j]), Cast<double>(row[j]), squares);
  }
  for (int step = (1 << lane_bits) / 2; step > 0; step /= 2) {
    squares += __shfl_xor_sync(~0U, squares, step);
  }
  if (lane == 0) args.stats[args.Row(i)].norm = sqrt(squares);
}

}  // namespace

void Launch(const ComputeRowStats& args, cuda::Context& context) {
  const int lane_bits = CeilLog2(args.width < 32 ? args.width : 32);
  VisitDType(args.dtype, [&]<typename T>(T) {
    context.Start(RowStatsKernel<T>, CeilDiv(args.count << lane_bits, kThreads), kThreads, 0, args,
                  lane_bits);
  });
}

}  // namespace vecreduce::kernels
