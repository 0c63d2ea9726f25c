// What makes a score right whenever it fits its dtype, T.
//
// The backends sum in T, whose range the terms may leave. A sum that shows signs of it is in doubt,
// and if either vector also has an extreme element, the pair is scored again here. Both tests look
// at the two vectors' values alone, and the second spares ordinary zeros and NaNs the slow way.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "base/dtype.h"
#include "kernels/core/wide.h"
#include "kernels/score/metric.h"
#include "kernels/score/vector.h"

namespace vecreduce::kernels {

template <typename T>
struct SafeRange {
  // No term made of such elements, and of zeros, overflows or underflows.
  static constexpr T kMostElement = sizeof(T) == 4 ? 0x1p40 : 0x1p400;
  static constexpr T kLeastElement = 1 / kMostElement;
  // Products of vectors with such norms do not overflow, and lose nothing that matters beside them.
  static constexpr double kMostNorm = sizeof(T) == 4 ? 0x1p63 : 0x1p500;
  static constexpr double kLeastNorm = sizeof(T) == 4 ? 0x1p-48 : 0x1p-480;
  static constexpr T kLeastSum = kLeastNorm * kLeastNorm;
};

// A pair's sum is multiplied by the product of these, and is in doubt unless both are positive.
template <typename T>
VR_HOST_DEVICE double InverseNorm(double norm) {
  if (norm >= SafeRange<T>::kLeastNorm && norm <= SafeRange<T>::kMostNorm) return 1 / norm;
  return norm == 0 ? 0 : std::numeric_limits<double>::quiet_NaN();
}

// Among every `step`-th element from `first` on: one that is finite and outside the safe range, or
// an integer that T cannot hold.
template <typename T>
VR_HOST_DEVICE bool HasExtremes(VectorRef vector, int64_t width, int first = 0, int step = 1) {
  return VisitDType(vector.dtype, [&]<typename Element>(Element) {
    int found = 0;
    if constexpr (sizeof(Element) > 1 && !std::is_same_v<Element, Float16>) {
      for (int64_t i = first; i < width; i += step) {
        const T size = Abs(ExactOrNan<T>(reinterpret_cast<const Element*>(vector.data)[i]));
        const bool safe =
            (size >= SafeRange<T>::kLeastElement) & (size <= SafeRange<T>::kMostElement);
        const bool finite = std::is_integral_v<Element> | (size <= std::numeric_limits<T>::max());
        found |= !safe & finite & (size != 0);
      }
    }
    return found != 0;
  });
}

// Scores hold one zero and one NaN, as selection returns them.
template <typename T, typename Sum>
VR_HOST_DEVICE T Finished(Metric metric, Sum sum) {
  VisitMetric(metric, [&]<typename M>(M) { sum = M::Finish(sum); });
  const auto score = static_cast<T>(static_cast<double>(sum));
  return std::isnan(score) ? std::numeric_limits<T>::quiet_NaN() : score + T{0};
}

template <typename T>
struct FirstTry {
  T score;
  bool in_doubt;

  // `inverse_norms` is the product of the two, if the metric needs them.
  template <typename Sum>
  VR_HOST_DEVICE FirstTry(Metric metric, Sum sum, double inverse_norms) {
    if (TraitsOf(metric).needs_norms) {
      score = Finished<T>(metric, sum * inverse_norms);
      in_doubt = !(inverse_norms > 0);
    } else {
      score = Finished<T>(metric, sum);
      const Sum size = Abs(sum);
      constexpr Sum kMost = std::numeric_limits<Sum>::max();
      in_doubt = !((size >= SafeRange<T>::kLeastSum) & (size <= kMost));
    }
  }
};

// One thread's work, and many times slower than the backends' own sums.
VR_HOST_DEVICE Wide SumWidelyInline(Metric metric, VectorRef a, VectorRef b, int64_t width) {
  constexpr int kChunk = 16;
  const auto element = [](VectorRef vector, int64_t i) {
    return VisitDType(vector.dtype, [&]<typename Element>(Element) {
      return WideElement::Of(reinterpret_cast<const Element*>(vector.data)[i]);
    });
  };
  CompensatedSum<Wide> total;
  VisitTerm(metric, [&]<typename M>(M) {
    for (int64_t first = 0; first < width; first += kChunk) {
      Wide chunk;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
      for (int64_t i = first; i < width && i < first + kChunk; ++i) {
        chunk = M::Add(element(a, i), element(b, i), chunk);
      }
      total.Add(chunk);
    }
  });
  return total.value();
}

VR_RARE inline Wide SumWidely(Metric metric, VectorRef a, VectorRef b, int64_t width) {
  return SumWidelyInline(metric, a, b, width);
}

// kInline is for kernels that may call no function.
template <typename T, bool kInline = false>
VR_HOST_DEVICE T ScoreWidely(Metric metric, VectorRef a, VectorRef b, int64_t width) {
  const auto sum_of = [&](Metric terms, VectorRef x, VectorRef y) {
    return kInline ? SumWidelyInline(terms, x, y, width) : SumWidely(terms, x, y, width);
  };
  Wide sum = sum_of(metric, a, b);
  if (TraitsOf(metric).needs_norms) {
    const Wide squares = MulAdd(sum_of(Metric::kDot, a, a), sum_of(Metric::kDot, b, b), Wide());
    // With a zero vector the sum is 0, or NaN if the other is not finite.
    if (Wide() < squares) sum = sum / Sqrt(squares);
  }
  return Finished<T>(metric, sum);
}

}  // namespace vecreduce::kernels
