#include <cstdint>

#include "kernels/cuda/context.h"
#include "kernels/index_check.h"
#include "kernels/tiled_tasks.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kValuesPerThread = 8;
constexpr int kTileValues = kThreads * kValuesPerThread;

__global__ void __launch_bounds__(kThreads)
    CheckIndices(const TiledTask<IndexCheckTask>* table, int count) {
  const auto [task, first_tile] = OwnerOfTile(table, count, blockIdx.x);
  const int64_t begin = (blockIdx.x - first_tile) * kTileValues + threadIdx.x;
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
  TiledTasks<IndexCheckTask> tasks;
  for (const IndexCheckTask& task : args.tasks) tasks.Add(task, CeilDiv(task.count, kTileValues));
  if (tasks.tiles == 0) return;
  context.Start(CheckIndices, tasks.tiles, kThreads, 0, context.runner.Upload(tasks.table),
                tasks.count());
}

}  // namespace vecreduce::kernels
