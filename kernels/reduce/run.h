// What an operator sees of a vector. Each backend cuts it into runs of consecutive elements, and
// offers for each:
//
//   run.ForEach(body)         calls body(element), in order, for the elements that count
//   AddUp(run, zero, add)     calls add(sums, element) likewise, on several sets of Numbers so that
//                             none takes more than about 16 terms, and returns their total
//   run.Compact()             the same run, for rare cases that should add little code
//   run.position()            where it starts in its vector
//   run.empty()
//   Run::kPlain               whether every element counts, with a weight of 1
#pragma once

#include <atomic>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels::reduce {

template <typename Acc>
inline constexpr bool kIsFloat = std::is_floating_point_v<Acc>;

template <typename Acc>
VR_HOST_DEVICE constexpr bool IsNan(Acc value) {
  return value != value;  // NOLINT(misc-redundant-expression): also takes integers
}

// Whether a later value displaces an earlier one as the maximum. The first NaN stays.
template <typename Acc>
VR_HOST_DEVICE bool Displaces(Acc later, Acc earlier) {
  return !(later <= earlier) && !IsNan(earlier);
}

// Fused on the GPU. Not every CPU that runs this code has the instruction.
template <typename T>
  requires kIsFloat<T>
VR_HOST_DEVICE T MulAdd(T a, T b, T sum) {
#ifdef __CUDA_ARCH__
  return fma(a, b, sum);
#else
  return a * b + sum;
#endif
}

VR_HOST_DEVICE double Sqrt(double number) { return std::sqrt(number); }

VR_HOST_DEVICE void ReportOverflow(const SegmentedTask& task) {
#ifdef __CUDA_ARCH__
  *task.overflow = 1;
#else
  std::atomic_ref(*task.overflow).store(1, std::memory_order_relaxed);
#endif
}

// Acc is the accumulator: float, double or int64_t.
template <typename Acc>
struct Element {
  int index;  // in its run
  Acc value;
  Acc weight = 1;
  Acc rest = 0;  // what rounding an INT64 to `value` took away

  template <typename Stored>
  static VR_HOST_DEVICE Element Of(int index, Stored stored) {
    Element element{index, Cast<Acc>(stored)};
    if constexpr (kIsFloat<Acc> && std::is_same_v<Stored, int64_t>) {
      const int64_t low = stored & 0xffff'ffff;  // a double holds either half
      element.rest = static_cast<Acc>(stored - low) - element.value + static_cast<Acc>(low);
    }
    return element;
  }

  // A float is rounded to the accumulator. An integer that does not fit is reported.
  VR_HOST_DEVICE Acc Term(const SegmentedTask& task) const {
    if constexpr (kIsFloat<Acc>) {
      return value * weight;
    } else {
      if (weight == 1) return value;  // which leaves no test in a plain run
      const __int128_t term = __int128_t{value} * weight;
      if (term != static_cast<Acc>(term)) ReportOverflow(task);
      return static_cast<Acc>(term);
    }
  }

  VR_HOST_DEVICE bool TermIsNan() const {
    if constexpr (kIsFloat<Acc>) return IsNan(value * weight);
    return false;
  }
};

template <typename T, int kCount>
struct Numbers {
  T each[kCount];

  VR_HOST_DEVICE T& operator[](int i) { return each[i]; }
  VR_HOST_DEVICE const T& operator[](int i) const { return each[i]; }
  VR_HOST_DEVICE Numbers operator+(Numbers other) const {
    for (int i = 0; i < kCount; ++i) other[i] = each[i] + other[i];
    return other;
  }
};

}  // namespace vecreduce::kernels::reduce
