#include <cub/block/block_scan.cuh>
#include <cub/device/device_scan.cuh>

#include "kernels/core/cuda/context.h"
#include "kernels/core/running_sums.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 1024;

// For so few values that one launch beats CUB's two.
__global__ void __launch_bounds__(kThreads) SumInBlock(int64_t* values, int count) {
  using BlockScan = cub::BlockScan<int64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ BlockScan::TempStorage storage;
  const int each = (count + kThreads - 1) / kThreads;
  const int begin = static_cast<int>(threadIdx.x) * each;
  const int end = min(begin + each, count);
  int64_t sum = 0;
  for (int i = begin; i < end; ++i) sum += values[i];
  BlockScan(storage).ExclusiveSum(sum, sum);
  for (int i = begin; i < end; ++i) values[i] = sum += values[i];
}

}  // namespace

void Launch(const RunningSums& args, cuda::Context& context) {
  if (args.count <= 8 * kThreads)
    return context.Start(SumInBlock, 1, kThreads, 0, args.values, static_cast<int>(args.count));
  size_t bytes = 0;
  const auto scan = [&](void* scratch) {
    context.Check(cub::DeviceScan::InclusiveSum(scratch, bytes, args.values, args.values,
                                                args.count, context.stream));
  };
  scan(nullptr);
  void* scratch = context.runner.ScratchBytes(bytes);
  context.runner.BeginLaunch();
  scan(scratch);
}

}  // namespace vecreduce::kernels
