// The pairwise kernel as the exact scan uses it.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/core/cuda/context.h"
#include "kernels/score/pairwise.h"
#include "kernels/search/search.h"

namespace vecreduce::kernels::cuda {

struct ScoreTask : PairwiseTask {
  // If set, these stand in for `queries` and `listed`, and `scores` holds the window alone.
  const SearchQuery* searches = nullptr;
};

// One launch.
void LaunchScores(DType score_dtype, std::span<const ScoreTask> tasks, Context& context);

}  // namespace vecreduce::kernels::cuda
