// Ranks float elements by their true products with their weights. Rounded products would tie where
// they overflow or underflow, or come from integers past 2^53. See operators.h.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/reduce/run.h"

namespace vecreduce::kernels::reduce {

inline constexpr int kRankBits = 86;

// A signed number of kRankBits that grows with the element's term, which is not NaN: an exponent
// without limits, then a fraction of 72 bits.
template <typename Acc>
VR_HOST_DEVICE __int128_t RankOf(const Element<Acc>& element) {
  constexpr int kFractionBits = 72;
  constexpr int kLeastExponent = -2200;
  const double value = element.value;
  const double weight = element.weight;
  if (value == 0 || weight == 0) return 0;
  __int128_t size = __int128_t{-2 * kLeastExponent} << kFractionBits;
  if (std::isfinite(value) && std::isfinite(weight)) {
    int exponents[3] = {};
    const double x = std::frexp(value, &exponents[0]);
    const double w = std::frexp(weight, &exponents[1]);
    const double lost =
        std::fma(x, w, -x * w) + std::ldexp(double{element.rest}, -exponents[0]) * w;
    const double high = x * w + lost;
    const double low = lost - (high - x * w);
    const double fraction = std::frexp(std::abs(high), &exponents[2]);
    const int exponent = exponents[0] + exponents[1] + exponents[2] - kLeastExponent;
    size = (__int128_t{exponent} << kFractionBits) +
           (__int128_t{static_cast<int64_t>((fraction - 0.5) * 0x1p53)} << (kFractionBits - 52)) +
           std::llrint(std::ldexp(high < 0 ? -low : low, kFractionBits + 1 - exponents[2]));
  }
  return (value < 0) == (weight < 0) ? size : -size;
}

// FoldKind::kRanking for floats with weights.
template <typename Accumulator>
struct WeightedArgExtreme {
  using Acc = Accumulator;
  struct State {
    double value;
    double weight;
    double rest;
    int64_t position;  // negative for no element

    VR_HOST_DEVICE int64_t index() const { return position; }
  };
  const SegmentedTask& task;

  VR_HOST_DEVICE State Identity() const { return {0, 0, 0, -1}; }

  VR_HOST_DEVICE State Of(const auto& run) const {
    State best = Identity();
    run.ForEach([&](const auto& element) {
      best = Merge(best,
                   {element.value, element.weight, element.rest, run.position() + element.index});
    });
    return best;
  }

  VR_HOST_DEVICE State Merge(State left, State right) const {
    return left.position < 0 || (right.position >= 0 && Beats(right, left)) ? right : left;
  }

  VR_HOST_DEVICE Acc Finish(State best, int64_t /*length*/) const {
    if (best.position < 0) return std::numeric_limits<Acc>::quiet_NaN();
    return static_cast<Acc>(best.value * best.weight);
  }

 private:
  VR_HOST_DEVICE bool Beats(State later, State earlier) const {
    const double sign = task.fold == Fold::kArgMin ? -1 : 1;
    const double a = sign * later.value * later.weight;
    const double b = sign * earlier.value * earlier.weight;
    // A double holds the product of two floats, and rounding never reverses an order.
    const bool plain = a != b && later.rest == 0 && earlier.rest == 0;
    if (std::is_same_v<Acc, float> || plain || IsNan(a) || IsNan(b)) return Displaces(a, b);
    const Element<double> challenger{0, later.value, sign * later.weight, later.rest};
    const Element<double> holder{0, earlier.value, sign * earlier.weight, earlier.rest};
    return RankedAbove(challenger, holder);
  }

  static VR_RARE bool RankedAbove(Element<double> a, Element<double> b) {
    return RankOf(a) > RankOf(b);
  }
};

}  // namespace vecreduce::kernels::reduce
