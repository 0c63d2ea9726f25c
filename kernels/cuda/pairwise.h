// The pairwise kernel as the exact scan uses it.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/cuda/context.h"
#include "kernels/pairwise.h"
#include "kernels/search.h"

namespace vecreduce::kernels::cuda {

struct ScoreTask : PairwiseTask {
  // If set, these stand in for `queries` and `listed`, and `scores` holds the window alone.
  const SearchQuery* searches = nullptr;

  // Set by LaunchScores.
  bool tiled = false;
  int64_t first_block = 0;
};

// One launch.
void LaunchScores(DType score_dtype, std::span<ScoreTask> tasks, Context& context);

}  // namespace vecreduce::kernels::cuda
