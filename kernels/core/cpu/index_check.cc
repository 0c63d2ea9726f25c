#include "kernels/core/index_check.h"

#include <algorithm>
#include <cstdint>

#include "kernels/core/cpu/context.h"
#include "kernels/core/cpu/first_fault.h"
#include "kernels/core/work_list.h"

namespace vecreduce::kernels {

void Launch(const IndexCheck& args, cpu::Context& context) {
  constexpr int64_t kTileValues = 1 << 16;
  const WorkList<IndexCheckTask> tiles(context.runner, args.tasks, [](const IndexCheckTask& task) {
    return CeilDiv(task.count, kTileValues);
  });
  if (tiles.items == 0) return;

  context.Start(tiles.items, [&](int64_t item, int /*worker*/) {
    const auto [task, tile] = tiles[item];
    const int64_t begin = tile * kTileValues;
    const int64_t end = std::min(begin + kTileValues, task.count);
    for (int64_t position = begin; position < end; ++position) {
      if (!task.Obeys(position)) return cpu::ReportFault(task.first_fault, position);
    }
  });
}

}  // namespace vecreduce::kernels
