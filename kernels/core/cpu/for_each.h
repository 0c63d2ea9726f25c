#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/cpu/context.h"
#include "kernels/core/for_each.h"
#include "kernels/core/work_list.h"

namespace vecreduce::kernels {

template <typename Task>
void Launch(const ForEach<Task>& args, cpu::Context& context) {
  constexpr int64_t kTileItems = 8192;
  const WorkList<Task> tiles(context.runner, args.tasks,
                             [](const Task& task) { return CeilDiv(task.items(), kTileItems); });
  if (tiles.items == 0) return;
  context.Start(tiles.items, [&](int64_t tile, int /*worker*/) {
    const auto found = tiles[tile];
    const Task task = found.task;
    const int64_t end = std::min((found.number + 1) * kTileItems, task.items());
    for (int64_t item = found.number * kTileItems; item < end; ++item) task.Do(item);
  });
}

}  // namespace vecreduce::kernels
