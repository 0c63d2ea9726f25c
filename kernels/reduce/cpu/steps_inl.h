// What each Loop does to a register, for the loops along rows and down columns.
// Highway includes this once for each instruction set, hence the guard that toggles.
#if defined(VR_REDUCE_STEPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef VR_REDUCE_STEPS_INL_H
#undef VR_REDUCE_STEPS_INL_H
#else
#define VR_REDUCE_STEPS_INL_H
#endif

#include "hwy/highway.h"
#include "kernels/reduce/cpu/loops.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <Loop kLoop>
// NOLINTNEXTLINE(google-readability-casting): it takes the template's argument for a cast
inline constexpr bool kHasPosition = kLoop == Loop::kMin || kLoop == Loop::kMax;

// Writes a register's worth of doubles.
template <typename D, typename V>
HWY_INLINE void StoreDoubles(D /*d*/, V values, double* out) {
  const hn::Rebind<double, D> wide;
  if constexpr (std::is_same_v<hn::TFromD<D>, double>) {
    hn::StoreU(values, wide, out);
  } else {
    hn::StoreU(hn::PromoteTo(wide, values), wide, out);
  }
}

// Keeps `total` unless `x` is strictly beyond it, so that a NaN in `total` stays.
template <Loop kLoop, typename V>
HWY_INLINE V Extreme(V total, V x) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return kLoop == Loop::kMin ? hn::Min(x, total) : hn::Max(x, total);
#else
  return hn::IfThenElse(kLoop == Loop::kMin ? hn::Lt(x, total) : hn::Gt(x, total), x, total);
#endif
}

template <Loop kLoop, typename D, typename V>
HWY_INLINE V Step(D d, V total, V x) {
  if constexpr (kLoop == Loop::kSum) {
    return hn::Add(total, x);
  } else if constexpr (kLoop == Loop::kSumSquares) {
    return hn::MulAdd(x, x, total);
  } else if constexpr (kLoop == Loop::kSumAbs || kLoop == Loop::kMaxAbs) {
    return Step<MergeOf(kLoop)>(d, total, hn::Abs(x));
  } else {
    return hn::Or(Extreme<kLoop>(total, x), hn::VecFromMask(d, hn::IsNaN(x)));  // all ones is a NaN
  }
}

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
