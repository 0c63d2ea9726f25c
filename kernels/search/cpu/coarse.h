// AVX2 multiplies bytes into sums of 16 bits, which two products can fill. A coarse query takes
// steps so large that the products of a whole chunk fit one, which saves two fifths of a scan's
// time. Its bounds are as sound as any, and nearly twice as wide.
#pragma once

#include <algorithm>

#include "kernels/search/quantize.h"

namespace vecreduce::kernels::cpu {

// Whether this processor scans coarse queries faster than others.
bool FavoursCoarseQueries();

// In each chunk of a coarse query, the positive digits add up to at most this, and so do the
// negative ones.
inline constexpr int kCoarseSum = 128;
static_assert(kCoarseSum * UINT8_MAX <= INT16_MAX);

// Stands in for quantize::LeastStep.
class CoarseStep {
 public:
  void Add(const quantize::Chunk<float>& chunk) {
    float above = 0;
    float below = 0;
    for (const float element : chunk.at) {
      above += element > 0 ? element : 0;
      below -= element < 0 ? element : 0;
    }
    most_ = std::max({most_, above, below});
  }

  // Rounding may add half a step to each digit.
  float For(float /*largest*/) const { return most_ / (kCoarseSum - 0.5F * quantize::kChunk); }

 private:
  float most_ = 0;
};

}  // namespace vecreduce::kernels::cpu
