// The filter's error bounds. docs/search.md derives them.
#pragma once

#include <limits>

#include "kernels/search/filter_state.h"

namespace vecreduce::kernels::cuda {

// Lowering one of these breaks exactness.
inline constexpr double kAccumulationErrorPerTerm = 1.33 * 0x1p-23;
inline constexpr double kTf32Error = 0x1p-10;
inline constexpr double kGrowth = 1.02;
inline constexpr double kExactScoreError = 1e-5;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The least closeness of a row whose exact score is as good as that of one at `distance` from the
// real query.
__device__ inline float ClosenessAt(double distance, const QueryBounds& bounds, bool cosine) {
  const double squared =
      distance * distance * (1 + 2 * kExactScoreError) + (cosine ? 2 * kExactScoreError : 0);
  const double reach = sqrt(squared) + bounds.drift;
  return __double2float_rd(bounds.top - bounds.weight * reach * reach / 2);
}

// The least closeness of a row that may score as well as one whose closeness is `sure`.
__device__ inline float BarFor(float sure, const QueryBounds& bounds, Metric metric) {
  if (isnan(sure)) return -kInfinity;
  if (metric == Metric::kDot) return sure;
  const double distance = sqrt(fmax(2 * (bounds.top - sure) / bounds.weight, 0.0));
  return ClosenessAt(distance + bounds.drift, bounds, metric == Metric::kCosine);
}

__device__ inline float BarForThreshold(double threshold, const QueryBounds& bounds, Metric metric,
                                        double scale) {
  if (metric == Metric::kDot) return __double2float_rd(scale * threshold);
  const bool cosine = metric == Metric::kCosine;
  const double x = fmax(cosine ? 2 - 2 * threshold : threshold, 0.0);
  return ClosenessAt(metric == Metric::kEuclidean ? x : sqrt(x), bounds, cosine);
}

// A query is multiplied by `scale` and then rounded. The others are norms after scaling.
struct Rounding {
  double scale;
  double before;
  double after;
  double lost;
};

__device__ inline QueryBounds BoundsOf(const SearchQuery& query, Metric metric, const Rows& corpus,
                                       const Rounding& rounding) {
  const auto [scale, before, after, lost] = rounding;
  const bool cosine = metric == Metric::kCosine;
  const double tensor_error = kAccumulationErrorPerTerm * static_cast<double>(corpus.width) +
                              (corpus.dtype == DType::kFloat32 ? kTf32Error : 0);
  const auto e1 =
      static_cast<float>(kGrowth * (tensor_error * before + (metric == Metric::kDot ? lost : 0)) +
                         kExactScoreError * before);
  const double half = TraitsOf(metric).less_is_closer ? scale / 2 : 0;
  const double e2 = 2 * half * kExactScoreError;
  const auto e0 = static_cast<float>(e2 * (before / scale) * (before / scale));
  const bool restricted = query.mask != nullptr || query.skipped_row >= 0;
  QueryBounds bounds = {.low = {e0, e1, static_cast<float>(half + e2), true, restricted},
                        .high = {-e0, -e1, static_cast<float>(half - e2), true, restricted},
                        .least = -kInfinity,
                        .top = cosine ? after : after * after / (2 * scale),
                        .weight = cosine ? after : scale,
                        .drift = kGrowth * lost / (cosine ? before : scale)};
  if (query.has_threshold) bounds.least = BarForThreshold(query.threshold, bounds, metric, scale);
  return bounds;
}

}  // namespace vecreduce::kernels::cuda
