// Shares one launch among tasks that each need some number of equal tiles.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/portable.h"

namespace vecreduce::kernels {

template <typename Task>
struct TiledTask {
  Task task;
  int64_t first_tile;
};

template <typename Task>
struct TiledTasks {
  std::vector<TiledTask<Task>> table;
  int64_t tiles = 0;

  void Add(const Task& task, int64_t task_tiles) {
    if (task_tiles == 0) return;
    table.push_back({task, tiles});
    tiles += task_tiles;
  }

  int count() const { return static_cast<int>(table.size()); }
};

// The one of `count` entries that owns `tile`.
template <typename Task>
VR_HOST_DEVICE const TiledTask<Task>& OwnerOfTile(const TiledTask<Task>* table, int count,
                                                  int64_t tile) {
  while (count > 1) {
    const int half = count / 2;
    if (table[half].first_tile <= tile) table += half;
    count -= half;
  }
  return *table;
}

}  // namespace vecreduce::kernels
