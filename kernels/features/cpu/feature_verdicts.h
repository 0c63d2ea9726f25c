#pragma once

#include <cstdint>

#include "kernels/features/score_features.h"

namespace vecreduce::kernels::cpu {

// As many samples as a word has bits.
inline constexpr int kStripSamples = 64;

// `keys` is a strip of samples, [columns, kStripSamples]. Sets bit i of fires[f] if feature
// first + f fires on sample i, for each f below `count`.
void FindVerdicts(const ScoreFeatures& args, const void* keys, int64_t first, int count,
                  uint64_t* fires);

}  // namespace vecreduce::kernels::cpu
