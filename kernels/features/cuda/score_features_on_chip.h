#pragma once

#include "kernels/core/cuda/context.h"
#include "kernels/features/score_features.h"

namespace vecreduce::kernels::cuda {

// The path for wide samples of bytes. It sums in its own order, so the choice depends on the
// samples' dtype and width and on the card, and on nothing else.
bool ScoresOnChip(const ScoreFeatures& args, const Context& context);
void ScoreOnChip(const ScoreFeatures& args, Context& context);

}  // namespace vecreduce::kernels::cuda
