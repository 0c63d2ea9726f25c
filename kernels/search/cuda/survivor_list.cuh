// The columns that wait in shared memory for their exact scores.
#pragma once

#include <cstdint>

#include "kernels/search/bounds.h"

namespace vecreduce::kernels::cuda {

// Single columns fill it from the front, and crowded cells, whose columns all survive, from the
// back. The caller may set any bits of a column but the highest as a tag.
struct SurvivorList {
  static constexpr uint32_t kNoColumn = ~0U;

  struct Sizes {
    int singles;
    int crowded;
  };

  uint32_t* entries;
  int room;
  const Cells& cells;

  // Adds the columns of the cell at `slot` that reach `bar`, but not a seed again. Returns how many
  // places they have.
  __device__ __forceinline__ int Add(Sizes& sizes, int slot, Cell cell, float bar,
                                     uint32_t tag = 0) const {
    if (fmaxf(cell.first, cell.second) < bar) return 0;
    const uint32_t best = BestColumn(cells, slot, cell.first) | tag;
    const bool taken = cell.first < bar;
    if (cell.second < bar || (taken && cells.columns == 2)) {
      entries[atomicAdd(&sizes.singles, 1)] = taken ? best ^ 1 : best;
      return 1;
    }
    entries[room - 1 - atomicAdd(&sizes.crowded, 1)] = taken ? best | kTaken : best;
    return cells.columns;
  }

  __device__ int ColumnsIn(Sizes sizes) const {
    return sizes.singles + sizes.crowded * cells.columns;
  }

  // The i-th of those, with its tag, or kNoColumn. It may lie past the last of a scan.
  __device__ __forceinline__ uint32_t At(int i, int singles) const {
    if (i < singles) return entries[i];
    const uint32_t within = cells.columns - 1;
    const uint32_t entry = entries[room - 1 - ((i - singles) >> __popc(within))];
    const uint32_t column = (entry & ~kTaken & ~within) | ((i - singles) & within);
    return (column | kTaken) == entry ? kNoColumn : column;
  }

 private:
  // This says of a crowded cell's best column that it was a seed.
  static constexpr uint32_t kTaken = 1U << 31;
};

}  // namespace vecreduce::kernels::cuda
