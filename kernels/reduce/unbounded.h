// Makes an operator of a formula, and gives it an unlimited range: an answer that fits its dtype is
// right, however huge or tiny the numbers on the way. A formula has
//
//   kNumbers, Serves(task)
//   Numbers<Merged<T>, kNumbers> Of<T>(run)     computed in T
//   Numbers<T, kNumbers> Merge(left, right)     zeros are the identity
//   T Finish(task, numbers, length)
//
// A run is tried in the accumulator. If that leaves a number out of range, it is tried again: in
// double for floats, and in Wide for doubles.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/core/wide.h"
#include "kernels/reduce/run.h"

namespace vecreduce::kernels::reduce {

// What the results of runs are merged in.
template <typename T>
using Merged = std::conditional_t<std::is_same_v<T, float>, double, T>;

// A sum of products that is at least this large has lost nothing that matters to underflow.
template <typename T>
inline constexpr auto kTiny = static_cast<T>(std::is_same_v<T, float> ? 0x1p-100 : 0x1p-900);

// Zero unless the element adds something to a sum of w x in the first try. In the second, nothing
// can underflow.
template <typename T, typename Acc>
VR_HOST_DEVICE T Presence(T x, Acc weight) {
  if constexpr (std::is_same_v<T, Acc>) return weight == 0 ? 0 : std::abs(x);
  return T{};
}

// NaN, which asks for the second try, if the terms of `sum` may have underflowed.
template <typename T>
VR_HOST_DEVICE T UnlessUnderflowed(T sum, T presence) {
  if constexpr (kIsFloat<T>) {
    if (presence != 0 && std::abs(sum) < kTiny<T>) return std::numeric_limits<T>::quiet_NaN();
  }
  return sum;
}

template <typename Formula, typename Accumulator>
struct Unbounded {
  using Acc = Accumulator;
  static constexpr int kNumbers = Formula::kNumbers;
  static constexpr bool kHasSteps = std::is_same_v<Acc, double>;

  struct Doubles {
    Numbers<double, kNumbers> numbers;
  };
  struct WithSteps {
    Numbers<double, kNumbers> numbers;
    uint64_t steps = 0;  // a byte for each number: its steps as a Wide. Nearly always 0
  };
  using State = std::conditional_t<kHasSteps, WithSteps, Doubles>;
  const SegmentedTask& task;

  static VR_HOST_DEVICE bool Serves(const SegmentedTask& task) { return Formula::Serves(task); }
  VR_HOST_DEVICE State Identity() const { return {}; }

  VR_HOST_DEVICE State Of(const auto& run) const {
    const State state{Formula::template Of<Acc>(run)};
    bool in_range = true;
    for (int i = 0; i < kNumbers; ++i) in_range &= InRange(state.numbers[i]);
    if (in_range) return state;
    bool has_nan = false;  // which is common, and no range would mend
    run.Compact().ForEach([&](const auto& element) { has_nan |= element.TermIsNan(); });
    if (has_nan) return state;
    if constexpr (kHasSteps) {
      return OfWide(run.Compact());
    } else {
      return {Formula::template Of<double>(run.Compact())};
    }
  }

  VR_HOST_DEVICE State Merge(State left, State right) const {
    if constexpr (kHasSteps) {
      if ((left.steps | right.steps) != 0) return MergeWide(left, right);
    }
    return {Formula::Merge(left.numbers, right.numbers)};
  }

  VR_HOST_DEVICE Acc Finish(State total, int64_t length) const {
    if constexpr (kHasSteps) {
      if (total.steps != 0) return FinishWide(task, total, length);
    }
    return static_cast<Acc>(Formula::Finish(task, total.numbers, length));
  }

  // Weighted terms may have underflowed.
  VR_HOST_DEVICE bool Trusts(Acc total) const {
    return InRange(total) & ((task.weights == nullptr) | (std::abs(total) >= kTiny<Acc>));
  }
  VR_HOST_DEVICE State Adopt(double total, int64_t /*index*/) const
    requires(kNumbers == 1)
  {
    return {{total}};
  }

 private:
  using Wides = Numbers<Wide, kNumbers>;

  // A product of three such numbers, added up 2^48 times, stays within the range of a double.
  static VR_HOST_DEVICE bool InRange(auto number) {
    const auto size = std::abs(number);
    if constexpr (!kHasSteps) return size <= std::numeric_limits<decltype(number)>::max();
    return (size < 0x1p256) & ((size >= 0x1p-256) | (size == 0));
  }

  static VR_HOST_DEVICE State Pack(const Wides& wides) {
    State state{};
    for (int i = 0; i < kNumbers; ++i) {
      state.numbers[i] = wides[i].value();
      state.steps |= uint64_t{static_cast<uint8_t>(wides[i].steps())} << (8 * i);
    }
    return state;
  }

  static VR_HOST_DEVICE Wides Unpack(const State& state) {
    Wides wides;
    for (int i = 0; i < kNumbers; ++i) {
      wides[i] = Wide(state.numbers[i], static_cast<int8_t>(state.steps >> (8 * i)));
    }
    return wides;
  }

  template <typename Run>
  static VR_RARE State OfWide(Run run) {
    return Pack(Formula::template Of<Wide>(run));
  }
  static VR_RARE State MergeWide(State left, State right) {
    return Pack(Formula::Merge(Unpack(left), Unpack(right)));
  }
  static VR_RARE double FinishWide(const SegmentedTask& task, State total, int64_t length) {
    return static_cast<double>(Formula::Finish(task, Unpack(total), length));
  }
};

}  // namespace vecreduce::kernels::reduce
