#include <cub/device/device_scan.cuh>

#include "kernels/core/cuda/context.h"
#include "kernels/core/running_sums.h"

namespace vecreduce::kernels {

void Launch(const RunningSums& args, cuda::Context& context) {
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
