// The operator of FoldKind::kNorm, and the division of a vector by its norm. See operators.h.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "kernels/reduce/run.h"

namespace vecreduce::kernels::reduce {

// A run whose sum leaves the safe range is summed again, with its terms scaled by a power of two.
// The sums of runs are merged in Total.
template <typename Accumulator, typename Total = Accumulator>
struct Norm {
  using Acc = Accumulator;
  struct State {
    Total sum;       // or maximum, of the scaled terms
    Total exponent;  // each term was divided by two to this power
  };
  const SegmentedTask& task;

  VR_HOST_DEVICE State Identity() const { return {0, kNoExponent}; }

  VR_HOST_DEVICE State Of(const auto& run) const {
    const Acc sum = Measure(run, [&](const auto& element) { return element.Term(task); });
    if (Trusts(sum) || (task.fold == Fold::kNormMax && task.weights == nullptr)) return {sum, 0};
    int top = kNoExponent;
    run.Compact().ForEach([&](const auto& element) {
      if (element.value != 0 && element.weight != 0) top = std::max(top, Split(element).exponent);
    });
    if (top == kNoExponent) return Identity();
    return {Measure(run.Compact(), [&](const auto& element) { return Scaled(element, top); }),
            static_cast<Total>(top)};
  }

  // Commutative, so that every thread of a butterfly gets the same total.
  VR_HOST_DEVICE State Merge(State left, State right) const {
    const Total exponent = std::fmax(left.exponent, right.exponent);
    if (left.exponent != right.exponent && left.sum != 0 && right.sum != 0) {
      const Total power = task.fold == Fold::kNormL2 ? 2 : 1;
      left.sum = std::ldexp(left.sum, static_cast<int>(power * (left.exponent - exponent)));
      right.sum = std::ldexp(right.sum, static_cast<int>(power * (right.exponent - exponent)));
    }
    if (task.fold != Fold::kNormMax) return {left.sum + right.sum, exponent};
    return {Displaces(right.sum, left.sum) ? right.sum : left.sum, exponent};
  }

  VR_HOST_DEVICE Acc Finish(State total, int64_t /*length*/) const {
    if (total.exponent == 0) return Root(total);
    return std::ldexp(Root(total), static_cast<int>(total.exponent));
  }

  // Within these bounds a sum has lost nothing to underflow, and 2^36 of them can be added.
  static VR_HOST_DEVICE bool Trusts(Acc sum) { return !((sum < 1 / kSafe) | (sum > kSafe)); }
  VR_HOST_DEVICE State Adopt(double total, int64_t /*index*/) const {
    return {static_cast<Total>(total), 0};
  }

  // Whether the terms can simply be divided by Root, as for all but zero, huge, tiny and NaN norms.
  VR_HOST_DEVICE bool IsOrdinary(State total) const {
    const auto sum = static_cast<Acc>(total.sum);
    return (total.exponent == 0) & (sum > 1 / kSafe) & (sum < kSafe);
  }

  // The norm of the scaled terms.
  VR_HOST_DEVICE Acc Root(State total) const {
    const auto sum = static_cast<Acc>(total.sum);
    return task.fold == Fold::kNormL2 ? std::sqrt(sum) : sum;
  }

  // An element's term over any norm. A zero vector stays as it is.
  VR_HOST_DEVICE Acc Quotient(const Element<Acc>& element, State total) const {
    if (total.sum == 0) return element.Term(task);
    return Scaled(element, static_cast<int>(total.exponent)) / Root(total);
  }

 private:
  static constexpr auto kSafe = static_cast<Acc>(std::is_same_v<Acc, float> ? 0x1p90 : 0x1p900);
  static constexpr int kNoExponent = -10'000;

  // A term, which need not fit the accumulator.
  struct Parts {
    Acc fraction;
    int exponent;
  };

  static VR_HOST_DEVICE Parts Split(const Element<Acc>& element) {
    int of_value = 0;
    int of_weight = 0;
    const Acc fraction =
        std::frexp(element.value, &of_value) * std::frexp(element.weight, &of_weight);
    return {fraction, of_value + of_weight};
  }

  static VR_HOST_DEVICE Acc Scaled(const Element<Acc>& element, int exponent) {
    const Parts parts = Split(element);
    return std::ldexp(parts.fraction, parts.exponent - exponent);
  }

  VR_HOST_DEVICE Acc Measure(const auto& run, const auto& term_of) const {
    if (task.fold == Fold::kNormL2) {
      return AddUp(run, Numbers<Acc, 1>{}, [&](auto& sum, const auto& element) {
        const Acc term = term_of(element);
        sum[0] = MulAdd(term, term, sum[0]);
      })[0];
    }
    if (task.fold == Fold::kNormL1) {
      return AddUp(run, Numbers<Acc, 1>{}, [&](auto& sum, const auto& element) {
        sum[0] += std::abs(term_of(element));
      })[0];
    }
    Acc most = 0;
    run.ForEach([&](const auto& element) {
      const Acc size = std::abs(term_of(element));
      most = Displaces(size, most) ? size : most;
    });
    return most;
  }
};

template <typename Op>
inline constexpr bool kIsNorm = false;
template <typename Acc, typename Total>
inline constexpr bool kIsNorm<Norm<Acc, Total>> = true;

}  // namespace vecreduce::kernels::reduce
