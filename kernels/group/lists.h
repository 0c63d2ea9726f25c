// Tasks for kernels/core/for_each.h.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"
#include "kernels/core/work_list.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels {

// Lists the keys of groups that were found, or, with `offsets`, every group from 0 up to `groups`.
struct ListGroupsTask {
  static constexpr int kGroupsPerItem = 8;  // which share one binary search

  int64_t found;
  const int64_t* found_keys;     // [found]; with `offsets`, rising and below `groups`
  const int64_t* found_offsets;  // [found + 1]

  int64_t groups;
  int64_t* keys;     // [groups]
  int64_t* offsets;  // [groups + 1], or null

  int64_t items() const {
    return offsets == nullptr ? groups : CeilDiv(groups + 1, kGroupsPerItem);
  }

  VR_HOST_DEVICE void Do(int64_t item) const {
    if (offsets == nullptr) {
      keys[item] = found_keys[item];
      return;
    }
    const int64_t begin = item * kGroupsPerItem;
    int64_t next = CountWhile(found, [&](int64_t i) { return found_keys[i] < begin; });
    for (int64_t group = begin; group < begin + kGroupsPerItem && group <= groups; ++group) {
      offsets[group] = found_offsets[next];
      if (group < groups) keys[group] = group;
      if (next < found && found_keys[next] == group) ++next;
    }
  }
};

// Writes the `lengths` of a SegmentedTask that has no columns to walk.
struct CountRowsTask {
  SegmentedTask of;

  int64_t items() const { return of.segments; }

  VR_HOST_DEVICE void Do(int64_t segment) const {
    of.lengths[segment] = of.offsets != nullptr
                              ? of.offsets[segment + 1] - of.offsets[segment]
                              : std::min(of.length, of.rows - segment * of.length);
  }
};

}  // namespace vecreduce::kernels
