// Checks integers on the device before they address anything. Any number of tasks take one launch.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "kernels/core/first_fault.h"
#include "kernels/core/for_each.h"

namespace vecreduce::kernels {

struct IndexCheckTask {
  const int64_t* values = nullptr;
  int64_t count = 0;
  // Each value lies from `low` up to but not including `high`. Offsets instead start at `low`,
  // never fall, and end at `high`.
  int64_t low = 0;
  int64_t high = 0;
  bool offsets = false;
  // Lowered to the first position that breaks the rule.
  uint64_t* first_fault = nullptr;

  VR_HOST_DEVICE bool Obeys(int64_t position) const {
    const int64_t value = values[position];
    if (!offsets) return value >= low && value < high;
    const bool starts_well = position == 0 ? value == low : value >= values[position - 1];
    return starts_well && (position == count - 1 ? value == high : value <= high);
  }

  int64_t items() const { return count; }
  VR_HOST_DEVICE void Do(int64_t position) const {
    if (!Obeys(position)) ReportFault(first_fault, position);
  }
};

using IndexCheck = ForEach<IndexCheckTask>;

}  // namespace vecreduce::kernels
