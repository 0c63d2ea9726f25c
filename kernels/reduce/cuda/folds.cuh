// The operators of the segmented walk. Each is a monoid over runs:
//
//   State Of(run)                folds one run
//   State Merge(left, right)     merging with Identity() changes no bit
//   void Finish(State, at, n)    writes the result of a vector of n elements
#pragma once

#include <cuda/std/limits>
#include <type_traits>

#include "kernels/reduce/cuda/runs.cuh"

namespace vecreduce::kernels::cuda {

// What runs are merged in.
template <typename Acc>
using Wide = std::conditional_t<kIsFloat<Acc>, double, uint64_t>;

template <typename Acc>
using Limits = ::cuda::std::numeric_limits<Acc>;

template <typename Acc>
__device__ constexpr Acc Lowest() {
  return kIsFloat<Acc> ? -Limits<Acc>::infinity() : Limits<Acc>::lowest();
}

// Reverses the order of values if asked, so that a minimum is found as a maximum.
template <typename Acc>
__device__ Acc FlipIf(bool flip, Acc value) {
  if constexpr (kIsFloat<Acc>) {
    return value * (flip ? Acc{-1} : Acc{1});
  } else {
    return value ^ (flip ? -1 : 0);
  }
}

// Whether a later value displaces an earlier one as the maximum. The first NaN stays.
template <typename Acc>
__device__ bool Displaces(Acc later, Acc earlier) {
  return !(later <= earlier) && !IsNan(earlier);
}

template <typename T>
__device__ void WriteValue(const PlannedTask& task, int64_t at, T value) {
  static_cast<T*>(task.values)[at] = value;
}

// Adds terms to two sums in turn, so that neither takes more than about 16 of them.
template <typename T>
struct Alternating {
  T next = 0;
  T last = 0;

  __device__ void Set(T sum) {
    next = last;
    last = sum;
  }
  __device__ void Add(T term) { Set(next + term); }
  __device__ void AddSquare(T term) { Set(fma(term, term, next)); }
  __device__ T Total() const { return next + last; }
};

// Also the mean, when every element counts once.
template <typename Acc>
struct SumFold {
  using State = Wide<Acc>;
  const PlannedTask& task;

  __device__ State Identity() const { return 0; }
  __device__ State Merge(State left, State right) const { return left + right; }

  __device__ State Of(const auto& run) const {
    Alternating<Wrapping<Acc>> sum;
    run.ForTerms([&](int, Acc term) { sum.Add(term); });
    return sum.Total();
  }

  __device__ void Finish(State sum, int64_t at, int64_t length) const {
    if constexpr (kIsFloat<Acc>) {
      if (task.fold == Fold::kMean) sum /= static_cast<double>(length);
    }
    WriteValue(task, at, static_cast<Acc>(sum));
  }
};

template <typename Acc>
struct ProductFold {
  using State = Wide<Acc>;
  const PlannedTask& task;

  __device__ State Identity() const { return 1; }
  __device__ State Merge(State left, State right) const { return left * right; }

  __device__ State Of(const auto& run) const {
    State product = 1;
    run.ForTerms([&](int, Acc term) { product *= term; });
    return product;
  }

  __device__ void Finish(State product, int64_t at, int64_t /*length*/) const {
    WriteValue(task, at, static_cast<Acc>(product));
  }
};

template <typename Acc>
struct CountFold {
  using State = int64_t;
  const PlannedTask& task;

  __device__ State Identity() const { return 0; }
  __device__ State Merge(State left, State right) const { return left + right; }

  __device__ State Of(const auto& run) const {
    const bool nonzero = task.fold == Fold::kCountNonzero;
    int count = 0;
    run.ForTerms([&](int, Acc term) { count += nonzero ? term != 0 : !IsNan(term); });
    return count;
  }

  __device__ void Finish(State count, int64_t at, int64_t /*length*/) const {
    WriteValue(task, at, count);
  }
};

template <typename Acc>
struct ExtremeFold {
  using State = Acc;
  const PlannedTask& task;

  __device__ State Identity() const { return Lowest<Acc>(); }
  __device__ State Merge(State left, State right) const {
    return Displaces(right, left) ? right : left;
  }

  __device__ State Of(const auto& run) const {
    const bool flip = task.fold == Fold::kMin;
    State best = Identity();
    run.ForTerms([&](int, Acc term) { best = Merge(best, FlipIf(flip, term)); });
    return best;
  }

  __device__ void Finish(State best, int64_t at, int64_t /*length*/) const {
    WriteValue(task, at, FlipIf(task.fold == Fold::kMin, best));
  }
};

template <typename Acc>
struct WeightedMeanFold {
  struct State {
    double sum;
    double weight;
  };
  const PlannedTask& task;

  __device__ State Identity() const { return {0, 0}; }
  __device__ State Merge(State left, State right) const {
    return {left.sum + right.sum, left.weight + right.weight};
  }

  __device__ State Of(const auto& run) const {
    Alternating<Acc> sum;
    Alternating<Acc> weight;
    run.ForWeighted([&](Acc x, Acc w) {
      sum.Add(x * w);
      weight.Add(w);
    });
    return {sum.Total(), weight.Total()};
  }

  __device__ void Finish(State total, int64_t at, int64_t /*length*/) const {
    const double mean = total.weight > 0 ? total.sum / total.weight : Limits<double>::quiet_NaN();
    WriteValue(task, at, static_cast<Acc>(mean));
  }
};

// Moments about a pivot near the mean, so that nothing cancels however far the data lie from the
// origin. The first moment corrects for the pivot's rounding.
template <typename Acc>
struct VarianceFold {
  struct State {
    double weight;
    double pivot;
    double first;   // sum of w (x - pivot)
    double second;  // sum of w (x - pivot)^2
  };
  const PlannedTask& task;

  __device__ State Identity() const { return {0, 0, 0, 0}; }

  __device__ State Merge(State left, State right) const {
    if (Empty(right)) return left;
    if (Empty(left)) return right;
    const double weight = left.weight + right.weight;
    // Any pivot near the mean will do, so a rough division does.
    const float share = __fdividef(static_cast<float>(right.weight), static_cast<float>(weight));
    const double pivot = Toward(left.pivot, (right.pivot - left.pivot) * share);
    left = About(left, pivot);
    right = About(right, pivot);
    return {weight, pivot, left.first + right.first, left.second + right.second};
  }

  template <typename Run>
  __device__ State Of(const Run& run) const {
    // Starting from an element makes the pivot of constant data exact, and its variance zero.
    Acc start = 0;
    run.ForWeighted([&](Acc x, Acc w) { start = w != 0 ? x : start; });
    std::conditional_t<Run::kMaySkip, double, Acc> weight = 0;
    Acc offset = 0;
    run.ForWeighted([&](Acc x, Acc w) {
      weight += w;
      offset = fma(w, x - start, offset);
    });
    const Acc pivot = Toward(start, offset / static_cast<Acc>(weight));
    Alternating<Acc> first;
    Alternating<Acc> second;
    run.ForWeighted([&](Acc x, Acc w) {
      first.Add(w * (x - pivot));
      second.Set(fma(w * (x - pivot), x - pivot, second.next));
    });
    return {weight, pivot, first.Total(), second.Total()};
  }

  __device__ void Finish(State total, int64_t at, int64_t /*length*/) const {
    const double divisor = total.weight - task.ddof;
    const double squares = total.second - total.first * (total.first / total.weight);
    const bool defined = total.weight > 0 && divisor > 0;
    WriteValue(task, at, defined ? static_cast<Acc>(squares / divisor) : Limits<Acc>::quiet_NaN());
  }

 private:
  static __device__ bool Empty(const State& state) {
    return state.weight == 0 && state.first == 0 && state.second == 0;
  }

  // Weights that sum to zero have no mean to move toward.
  template <typename T>
  static __device__ T Toward(T from, T step) {
    return isfinite(step) ? from + step : from;
  }

  static __device__ State About(const State& state, double pivot) {
    const double shift = state.pivot - pivot;
    const double first = fma(state.weight, shift, state.first);
    return {state.weight, pivot, first, fma(shift, first + state.first, state.second)};
  }
};

template <typename Acc>
struct ArgMaxFold {
  struct State {
    Acc value;
    uint32_t index_low;  // in halves, so that the state has no padding to shuffle
    int32_t index_high;  // negative for no element
  };
  const PlannedTask& task;

  __device__ State Identity() const { return {Lowest<Acc>(), ~0U, -1}; }
  __device__ State Merge(State left, State right) const {
    return left.index_high < 0 || Displaces(right.value, left.value) ? right : left;
  }

  template <typename Run>
  __device__ State Of(const Run& run) const {
    const bool flip = task.fold == Fold::kArgMin;
    int at = Run::kMaySkip || run.empty() ? -1 : 0;
    Acc best = Lowest<Acc>();
    run.ForTerms([&](int i, Acc term) {
      const Acc value = FlipIf(flip, term);
      const bool better = (Run::kMaySkip && at < 0) || Displaces(value, best);
      at = better ? i : at;
      best = better ? value : best;
    });
    const int64_t index = at < 0 ? -1 : run.position() + at;
    return {best, static_cast<uint32_t>(index), static_cast<int32_t>(index >> 32)};
  }

  __device__ void Finish(State best, int64_t at, int64_t /*length*/) const {
    const Acc value = FlipIf(task.fold == Fold::kArgMin, best.value);
    WriteValue(task, at, best.index_high < 0 ? Limits<Acc>::quiet_NaN() : value);  // 0 in INT64
    task.indices[at] = int64_t{best.index_high} << 32 | best.index_low;
  }
};

// A run whose sum leaves the safe range is summed again, scaled by a power of two.
template <typename Acc>
struct NormFold {
  struct State {
    Acc sum;       // or maximum, of the scaled terms
    Acc exponent;  // each term was divided by two to this power: -kShift, 0 or kShift
  };
  const PlannedTask& task;

  __device__ State Identity() const { return {0, -kShift}; }

  // Commutative, so that every thread of a butterfly gets the same total.
  __device__ State Merge(State left, State right) const {
    const Acc exponent = fmax(left.exponent, right.exponent);
    if (left.exponent != right.exponent && left.sum != 0 && right.sum != 0) {
      const Acc power = task.fold == Fold::kNormL2 ? 2 : 1;
      left.sum = ldexp(left.sum, static_cast<int>(power * (left.exponent - exponent)));
      right.sum = ldexp(right.sum, static_cast<int>(power * (right.exponent - exponent)));
    }
    if (task.fold != Fold::kNormMax) return {left.sum + right.sum, exponent};
    return {Displaces(right.sum, left.sum) ? right.sum : left.sum, exponent};
  }

  __device__ State Of(const auto& run) const {
    if (task.fold == Fold::kNormMax) {
      Acc most = 0;
      run.ForTerms([&](int, Acc x) { most = Displaces<Acc>(fabs(x), most) ? fabs(x) : most; });
      return {most, 0};
    }
    const Acc sum = Sum(run, [](Acc x) { return x; });
    if (!(sum < 1 / kSafe || sum > kSafe)) return {sum, 0};
    if (run.empty()) return Identity();
    const Acc exponent = sum > kSafe ? kShift : -kShift;
    return {Sum(run.Compact(), [=](Acc x) { return x * Factor(exponent); }), exponent};
  }

  __device__ void Finish(State total, int64_t at, int64_t /*length*/) const {
    WriteValue(task, at, Root(total) * Factor(-total.exponent));
  }

  // Whether Scale needs no rescaling, as for all but zero, huge, tiny and NaN norms.
  __device__ bool IsOrdinary(State total) const {
    return total.exponent == 0 && total.sum > 1 / kSafe && total.sum < kSafe;
  }

  // Writes a run's terms, divided by an ordinary norm, to its place in `out`.
  __device__ void Scale(State total, const auto& run, void* out) const {
    const Acc norm = Root(total);
    const Acc reciprocal = 1 / norm;
    run.Write(out, [&](Acc x) {
      // One Newton step makes a product with the reciprocal as good as a division.
      const Acc quotient = x * reciprocal;
      return fma(-fma(quotient, norm, -x), reciprocal, quotient);
    });
  }

  // The same for any other norm. A zero vector stays as it is.
  __device__ void ScaleCarefully(State total, const auto& run, void* out) const {
    const Acc root = Root(total);
    run.Write(out, [&](Acc x) { return root == 0 ? x : x * Factor(total.exponent) / root; });
  }

 private:
  // Between 1 / kSafe and kSafe, a run has lost nothing to underflow and 2^36 runs can be added.
  // Outside, the shift brings every square that matters into range.
  static constexpr bool kSingle = std::is_same_v<Acc, float>;
  static constexpr Acc kSafe = static_cast<Acc>(kSingle ? 0x1p90 : 0x1p900);
  static constexpr Acc kShift = kSingle ? 90 : 600;
  static constexpr Acc kShifted = static_cast<Acc>(kSingle ? 0x1p90 : 0x1p600);

  static __device__ Acc Factor(Acc exponent) {
    if (exponent == 0) return 1;
    return exponent > 0 ? 1 / kShifted : kShifted;
  }

  __device__ Acc Root(State total) const {
    return task.fold == Fold::kNormL2 ? sqrt(total.sum) : total.sum;
  }

  __device__ Acc Sum(const auto& run, auto scale) const {
    Alternating<Acc> sum;
    if (task.fold == Fold::kNormL2) {
      run.ForTerms([&](int, Acc x) { sum.AddSquare(scale(x)); });
    } else {
      run.ForTerms([&](int, Acc x) { sum.Add(fabs(scale(x))); });
    }
    return sum.Total();
  }
};

}  // namespace vecreduce::kernels::cuda
