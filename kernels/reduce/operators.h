// The arithmetic of every fold, which both backends compile. An operator is a monoid over the runs
// of run.h:
//
//   static bool Serves(task)
//   State Identity()                merging with it changes no bit
//   State Of(run)                   adds up one run
//   State Merge(left, right)
//   Result Finish(total, length)    the element of `values` for a vector of that length
//
// One whose fold names a Loop in fold.h also has
//
//   bool Trusts(total)              whether that loop's total will do. If not, the CPU calls Of
//   State Adopt(total, index)
//
// Count and Extreme are the plainest examples. Sums and Variance are formulas, which have the
// contract of unbounded.h and become operators through it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/reduce/integers.h"
#include "kernels/reduce/run.h"
#include "kernels/reduce/unbounded.h"

namespace vecreduce::kernels::reduce {

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// The sum of w x and, if kCount is 2, that of w. A mean of elements that all count once needs none.
template <int kCount>
struct Sums {
  static constexpr int kNumbers = kCount;

  static VR_HOST_DEVICE bool Serves(const SegmentedTask& task) {
    if (task.fold == Fold::kMean) return kCount == (task.all_count_once() ? 1 : 2);
    return task.fold == Fold::kSum && kCount == 1;
  }

  template <typename T, typename Run>
  static VR_HOST_DEVICE Numbers<Merged<T>, kCount> Of(const Run& run) {
    const auto sums = AddUp(run, Numbers<T, 3>{}, [](auto& sum, const auto& element) {
      sum[0] = sum[0] + T(element.value) * T(element.weight);
      if (kCount == 2) sum[1] = sum[1] + T(element.weight);
      if (!Run::kPlain) sum[2] = sum[2] + Presence(T(element.value), element.weight);
    });
    Numbers<Merged<T>, kCount> numbers{Run::kPlain ? sums[0] : UnlessUnderflowed(sums[0], sums[2])};
    if constexpr (kCount == 2) numbers[1] = sums[1];
    return numbers;
  }

  template <typename T>
  static VR_HOST_DEVICE auto Merge(Numbers<T, kCount> left, Numbers<T, kCount> right) {
    return left + right;
  }

  template <typename T>
  static VR_HOST_DEVICE T Finish(const SegmentedTask& task, Numbers<T, kCount> sums,
                                 int64_t length) {
    if constexpr (kCount == 2) return T{} < sums[1] ? sums[0] / sums[1] : T(kNan);
    return task.fold == Fold::kMean ? sums[0] / T(static_cast<double>(length)) : sums[0];
  }
};
using Sum = Sums<1>;
using WeightedMean = Sums<2>;

// Moments about a pivot near the mean, so that nothing cancels however far the data lie from the
// origin. The first moment corrects for the pivot's rounding.
struct Variance {
  static constexpr int kNumbers = 4;
  static constexpr int kWeight = 0;
  static constexpr int kPivot = 1;
  static constexpr int kFirst = 2;   // the sum of w (x - pivot)
  static constexpr int kSecond = 3;  // the sum of w (x - pivot)^2
  template <typename T>
  using Moments = Numbers<T, kNumbers>;

  static VR_HOST_DEVICE bool Serves(const SegmentedTask& task) {
    return task.fold == Fold::kVariance || task.fold == Fold::kStd;
  }

  template <typename T, typename Run>
  static VR_HOST_DEVICE Moments<Merged<T>> Of(const Run& run) {
    // Starting from an element makes the pivot of constant data exact, and its variance zero.
    T start{};
    run.ForEach(
        [&](const auto& element) { start = element.weight != 0 ? T(element.value) : start; });
    std::conditional_t<Run::kPlain, T, Merged<T>> weight{};
    T offset{};
    run.ForEach([&](const auto& element) {
      weight = weight + T(element.weight);
      offset = MulAdd(T(element.weight), T(element.value) - start, offset);
    });
    const T step = offset / static_cast<T>(weight);
    const T pivot = IsFinite(step) ? start + step : start;  // weights may sum to zero
    const auto sums = AddUp(run, Numbers<T, 3>{}, [&](auto& sum, const auto& element) {
      T deviation = T(element.value) - pivot;
      if constexpr (sizeof(element.rest) == 8) deviation = deviation + T(element.rest);
      sum[0] = sum[0] + T(element.weight) * deviation;
      sum[1] = MulAdd(T(element.weight) * deviation, deviation, sum[1]);
      sum[2] = sum[2] + Presence(deviation, element.weight);
    });
    const bool overflowed = !IsFinite(static_cast<T>(weight)) || !IsFinite(offset);
    return {weight, pivot, sums[0], overflowed ? T(kNan) : UnlessUnderflowed(sums[1], sums[2])};
  }

  template <typename T>
  static VR_HOST_DEVICE Moments<T> Merge(Moments<T> left, Moments<T> right) {
    if (IsEmpty(right)) return left;
    if (IsEmpty(left)) return right;
    const T weight = left[kWeight] + right[kWeight];
    const T step = (right[kPivot] - left[kPivot]) * RoughQuotient(right[kWeight], weight);
    const T pivot = IsFinite(step) ? left[kPivot] + step : left[kPivot];
    left = About(left, pivot);
    right = About(right, pivot);
    return {weight, pivot, left[kFirst] + right[kFirst], left[kSecond] + right[kSecond]};
  }

  template <typename T>
  static VR_HOST_DEVICE T Finish(const SegmentedTask& task, Moments<T> total, int64_t /*length*/) {
    const T divisor = total[kWeight] - T(task.ddof);
    if (!(T{} < total[kWeight] && T{} < divisor)) return T(kNan);
    const T squares = total[kSecond] - total[kFirst] * (total[kFirst] / total[kWeight]);
    // Equal elements can leave only rounding noise, of either sign.
    const T noise = T(0x1p-46) * total[kSecond];
    const T variance = squares < noise && T{} - noise < squares ? T{} : squares / divisor;
    return task.fold == Fold::kStd ? Sqrt(variance) : variance;
  }

 private:
  template <typename T>
  static VR_HOST_DEVICE bool IsFinite(T number) {
    if constexpr (kIsFloat<T>) {
      return std::isfinite(number);
    } else {
      return std::isfinite(number.value());
    }
  }

  template <typename T>
  static VR_HOST_DEVICE bool IsEmpty(const Moments<T>& moments) {
    return moments[kWeight] == T{} && moments[kFirst] == T{} && moments[kSecond] == T{};
  }

  // Any pivot near the mean will do, so on the GPU a division of floats does.
  template <typename T>
  static VR_HOST_DEVICE T RoughQuotient(T part, T whole) {
#ifdef __CUDA_ARCH__
    if constexpr (kIsFloat<T>) {
      const double unit = __hiloint2double(0x7fe0'0000 - (__double2hiint(whole) & 0x7ff0'0000), 0);
      return __fdividef(static_cast<float>(part * unit), static_cast<float>(whole * unit));
    }
#endif
    return part / whole;
  }

  template <typename T>
  static VR_HOST_DEVICE Moments<T> About(const Moments<T>& old, T pivot) {
    const T shift = old[kPivot] - pivot;
    const T first = MulAdd(old[kWeight], shift, old[kFirst]);
    return {old[kWeight], pivot, first, MulAdd(shift, first + old[kFirst], old[kSecond])};
  }
};

// The exponent is kept apart, so that no partial product overflows or underflows.
template <typename Accumulator>
struct Product {
  using Acc = Accumulator;
  struct State {
    double fraction;
    int64_t exponent;
  };
  const SegmentedTask& task;

  static VR_HOST_DEVICE bool Serves(const SegmentedTask& task) {
    return task.fold == Fold::kProduct;
  }
  VR_HOST_DEVICE State Identity() const { return {1, 0}; }

  template <typename Run>
  VR_HOST_DEVICE State Of(const Run& run) const {
    double product = 1;
    bool in_range = true;
    run.ForEach([&](const auto& element) {
      const Acc term = element.Term(task);
      product *= term;
      in_range &= std::abs(product) >= 0x1p-1000;
      in_range &= Run::kPlain || std::abs(term) >= std::numeric_limits<Acc>::min();
    });
    if (in_range && std::isfinite(product)) return Merge({product, 0}, Identity());
    State total = Identity();
    run.Compact().ForEach([&](const auto& element) {
      const double value = element.value;
      const double next = total.fraction * value * element.weight;
      if (total.fraction == 0 || (InRange(next) && InRange(total.fraction * value))) {
        total.fraction = next;
      } else {
        total = Merge(total, Merge(Split(value, 0), Split(element.weight, 0)));
      }
    });
    return total;
  }

  VR_HOST_DEVICE State Merge(State left, State right) const {
    const State product{left.fraction * right.fraction, left.exponent + right.exponent};
    return InRange(product.fraction) ? product : Split(product.fraction, product.exponent);
  }

  VR_HOST_DEVICE Acc Finish(State total, int64_t /*length*/) const {
    if (total.exponent == 0) return static_cast<Acc>(total.fraction);
    const int64_t exponent = std::min<int64_t>(std::max<int64_t>(total.exponent, -4000), 4000);
    return static_cast<Acc>(std::ldexp(total.fraction, static_cast<int>(exponent)));
  }

 private:
  // Two such can be multiplied.
  static VR_HOST_DEVICE bool InRange(double x) {
    return std::abs(x) >= 0x1p-500 && std::abs(x) <= 0x1p500;
  }

  static VR_HOST_DEVICE State Split(double value, int64_t exponent) {
    int more = 0;
    const double fraction = std::frexp(value, &more);
    return {fraction, exponent + more};
  }
};

template <typename Accumulator>
struct Count {
  using Acc = Accumulator;
  using State = int64_t;
  const SegmentedTask& task;

  static VR_HOST_DEVICE bool Serves(const SegmentedTask& task) {
    return task.fold == Fold::kCountNonzero || task.fold == Fold::kCount;
  }
  VR_HOST_DEVICE State Identity() const { return 0; }

  VR_HOST_DEVICE State Of(const auto& run) const {
    const bool nonzero = task.fold == Fold::kCountNonzero;
    int count = 0;
    run.ForEach([&](const auto& element) {
      count += !nonzero | element.TermIsNan() | ((element.value != 0) & (element.weight != 0));
    });
    return count;
  }

  VR_HOST_DEVICE State Merge(State left, State right) const { return left + right; }
  VR_HOST_DEVICE int64_t Finish(State count, int64_t /*length*/) const { return count; }
};

template <typename Acc>
inline constexpr Acc kLowest =
    kIsFloat<Acc> ? -std::numeric_limits<Acc>::infinity() : std::numeric_limits<Acc>::lowest();

// Reverses the order of values if asked, so that a minimum is found as a maximum.
template <typename Acc>
VR_HOST_DEVICE Acc FlipIf(bool flip, Acc value) {
  if constexpr (kIsFloat<Acc>) {
    return value * (flip ? Acc{-1} : Acc{1});
  } else {
    return value ^ (flip ? -1 : 0);
  }
}

template <typename Accumulator>
struct Extreme {
  using Acc = Accumulator;
  using State = Acc;
  const SegmentedTask& task;

  static VR_HOST_DEVICE bool Serves(const SegmentedTask& task) {
    return task.fold == Fold::kMin || task.fold == Fold::kMax;
  }
  VR_HOST_DEVICE State Identity() const { return kLowest<Acc>; }

  VR_HOST_DEVICE State Of(const auto& run) const {
    const bool flip = task.fold == Fold::kMin;
    State best = Identity();
    run.ForEach([&](const auto& element) { best = Merge(best, FlipIf(flip, element.Term(task))); });
    return best;
  }

  VR_HOST_DEVICE State Merge(State left, State right) const {
    return Displaces(right, left) ? right : left;
  }
  VR_HOST_DEVICE Acc Finish(State best, int64_t /*length*/) const {
    return FlipIf(task.fold == Fold::kMin, best);
  }

  static VR_HOST_DEVICE bool Trusts(Acc /*total*/) { return true; }
  VR_HOST_DEVICE State Adopt(double total, int64_t /*index*/) const {
    return FlipIf(task.fold == Fold::kMin, static_cast<Acc>(total));
  }
};

template <typename Accumulator>
struct ArgExtreme {
  using Acc = Accumulator;
  struct State {
    Acc value;
    uint32_t index_low;  // in halves, so that the state has no padding to shuffle
    int32_t index_high;  // negative for no element

    VR_HOST_DEVICE int64_t index() const { return int64_t{index_high} << 32 | index_low; }
  };
  const SegmentedTask& task;

  static VR_HOST_DEVICE bool Serves(const SegmentedTask& task) {
    return task.fold == Fold::kArgMin || task.fold == Fold::kArgMax;
  }
  VR_HOST_DEVICE State Identity() const { return At(kLowest<Acc>, -1); }

  template <typename Run>
  VR_HOST_DEVICE State Of(const Run& run) const {
    const bool flip = task.fold == Fold::kArgMin;
    int at = Run::kPlain && !run.empty() ? 0 : -1;
    Acc best = kLowest<Acc>;
    run.ForEach([&](const auto& element) {
      const Acc value = FlipIf(flip, element.Term(task));
      const bool better = (!Run::kPlain && at < 0) || Displaces(value, best);
      at = better ? element.index : at;
      best = better ? value : best;
    });
    return At(best, at < 0 ? -1 : run.position() + at);
  }

  VR_HOST_DEVICE State Merge(State left, State right) const {
    return left.index_high < 0 || Displaces(right.value, left.value) ? right : left;
  }
  VR_HOST_DEVICE Acc Finish(State best, int64_t /*length*/) const {
    if (best.index_high < 0) return std::numeric_limits<Acc>::quiet_NaN();  // 0 in INT64
    return FlipIf(task.fold == Fold::kArgMin, best.value);
  }

  static VR_HOST_DEVICE bool Trusts(Acc /*total*/) { return true; }
  VR_HOST_DEVICE State Adopt(double total, int64_t index) const {
    return At(FlipIf(task.fold == Fold::kArgMin, static_cast<Acc>(total)), index);
  }

 private:
  static VR_HOST_DEVICE State At(Acc value, int64_t index) {
    return {value, static_cast<uint32_t>(index), static_cast<int32_t>(index >> 32)};
  }
};

// Operators that share an accumulator. The last takes any task that the others leave.
template <typename First, typename... Others>
struct Operators {
  using Acc = typename First::Acc;

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <typename Visitor>
  static VR_HOST_DEVICE void Visit(const SegmentedTask& task, const Visitor& visit) {
    if constexpr (sizeof...(Others) > 0) {
      if (!First::Serves(task)) return Operators<Others...>::Visit(task, visit);
    }
    visit(First{task});
  }
};

// All of FoldKind::kReduction: those of a float accumulator, then those of INT64.
template <typename Acc>
using Reductions = std::conditional_t<
    kIsFloat<Acc>,
    Operators<Unbounded<Sum, Acc>, Extreme<Acc>, Product<Acc>, Unbounded<WeightedMean, Acc>,
              Unbounded<Variance, Acc>, Count<Acc>>,
    Operators<IntegerSum, Extreme<Acc>, IntegerProduct, Count<Acc>>>;

}  // namespace vecreduce::kernels::reduce
