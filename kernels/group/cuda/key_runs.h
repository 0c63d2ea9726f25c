#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/cuda/context.h"
#include "kernels/group/group.h"

namespace vecreduce::kernels::cuda {

// Finds the runs of equal neighbours in `keys`.
struct RunsTask {
  Keys keys;
  // The key that is reported is base + (key & mask).
  int64_t base = 0;
  int64_t mask = -1;

  int64_t* run_keys = nullptr;
  int64_t* run_offsets = nullptr;  // one more than there are runs
};

// Three launches. `counts` gets each task's number of runs.
void FindRuns(std::span<const RunsTask> tasks, int64_t* counts, Context& context);

}  // namespace vecreduce::kernels::cuda
