// Tasks for kernels/core/for_each.h.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "kernels/core/work_list.h"
#include "kernels/group/segments.h"

namespace vecreduce::kernels {

// Lists every group from 0 up to `groups`, given those that have rows.
struct ListGroupsTask {
  static constexpr int kGroupsPerItem = 8;  // which share one binary search

  const int64_t* found;
  const int64_t* found_keys;     // [found], rising and below `groups`
  const int64_t* found_offsets;  // [found + 1]

  int64_t groups;
  int64_t* keys;     // [groups]
  int64_t* offsets;  // [groups + 1]

  int64_t items() const { return CeilDiv(groups + 1, kGroupsPerItem); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const int64_t begin = item * kGroupsPerItem;
    int64_t next = CountWhile(*found, [&](int64_t i) { return found_keys[i] < begin; });
    for (int64_t group = begin; group < begin + kGroupsPerItem && group <= groups; ++group) {
      offsets[group] = found_offsets[next];
      if (group < groups) keys[group] = group;
      if (next < *found && found_keys[next] == group) ++next;
    }
  }
};

// Writes the number of rows in each group.
struct CountRowsTask {
  Segments segments;
  int64_t* rows;

  int64_t items() const { return segments.groups; }

  VR_HOST_DEVICE void Do(int64_t group) const {
    rows[group] = segments.Begin(group + 1) - segments.Begin(group);
  }
};

// Turns a position within its group into the number of a row, for each cell. -1 stays.
struct LocateRowsTask {
  Grouped grouped;
  int64_t* positions;

  int64_t items() const { return grouped.cells(); }

  VR_HOST_DEVICE void Do(int64_t cell) const {
    if (positions[cell] < 0) return;
    const int64_t begin = grouped.segments.Begin(cell / grouped.summands.width);
    positions[cell] = grouped.Row(begin + positions[cell]);
  }
};

}  // namespace vecreduce::kernels
