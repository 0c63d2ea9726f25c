#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/cpu/context.h"
#include "kernels/group/group.h"

namespace vecreduce::kernels::cpu {

// Finds the runs of equal neighbours in `keys`.
struct RunsTask {
  Keys keys;
  Groups groups;  // gets the keys and offsets
  int64_t* count;
  int64_t base = 0;  // added to the groups' keys, wrapping
};

// Two launches.
void FindRuns(std::span<const RunsTask> tasks, Context& context);

}  // namespace vecreduce::kernels::cpu
