#include "kernels/index_check.h"

#include <algorithm>
#include <cstdint>

#include "kernels/cpu/context.h"
#include "kernels/cpu/first_fault.h"
#include "kernels/tiled_tasks.h"

namespace vecreduce::kernels {

void Launch(const IndexCheck& args, cpu::Context& context) {
  constexpr int64_t kTileValues = 1 << 16;
  TiledTasks<IndexCheckTask> tasks;
  for (const IndexCheckTask& task : args.tasks) tasks.Add(task, CeilDiv(task.count, kTileValues));
  if (tasks.tiles == 0) return;

  context.Start(tasks.tiles, [&](int64_t tile, int /*worker*/) {
    const auto [task, first_tile] = OwnerOfTile(tasks.table.data(), tasks.count(), tile);
    const int64_t begin = (tile - first_tile) * kTileValues;
    const int64_t end = std::min(begin + kTileValues, task.count);
    for (int64_t position = begin; position < end; ++position) {
      if (!task.Obeys(position)) return cpu::ReportFault(task.first_fault, position);
    }
  });
}

}  // namespace vecreduce::kernels
