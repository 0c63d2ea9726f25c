#include <cstdint>

#include "kernels/core/cuda/context.h"
#include "kernels/core/index_check.h"
#include "kernels/core/work_list.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kValuesPerThread = 8;
constexpr int kTileValues = kThreads * kValuesPerThread;

__global__ void __launch_bounds__(kThreads) CheckIndices(WorkList<IndexCheckTask> tiles) {
  const auto item = tiles[blockIdx.x];
  const IndexCheckTask task = item.task;
  const int64_t begin = item.number * kTileValues + threadIdx.x;
  // Backwards and with no early exit, so that all the loads are in flight together.
  int64_t fault = -1;
#pragma unroll
  for (int i = kValuesPerThread - 1; i >= 0; --i) {
    const int64_t position = begin + i * kThreads;
    if (position < task.count && !task.Obeys(position)) fault = position;
  }
  if (fault >= 0) atomicMin(reinterpret_cast<unsigned long long*>(task.first_fault), fault);
}

}  // namespace

void Launch(const IndexCheck& args, cuda::Context& context) {
  const WorkList<IndexCheckTask> tiles(context.runner, args.tasks, [](const IndexCheckTask& task) {
    return CeilDiv(task.count, kTileValues);
  });
  context.Start(CheckIndices, tiles.items, kThreads, 0, tiles);
}

}  // namespace vecreduce::kernels
