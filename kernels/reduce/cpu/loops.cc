#include "kernels/reduce/cpu/loops.h"

#include <algorithm>
#include <array>

#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce/cpu/loops.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/reduce/cpu/steps_inl.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {

// Vectors this short skip the lanes that would hold the identity.
constexpr int kFewLanes = 4;

// How many places in memory a loop reads in step. The hardware prefetches only so far ahead of
// each, so one core reads four streams about 1.6 times as fast as one (though Zen 4 is a little
// faster on one). They must take turns every cache line or so, and run on for some pages. Prefetch
// instructions only slow them down. Where four leaves' lanes would not fit in eight registers,
// there are two.
template <typename T>
inline constexpr int kStreams = 2 * hn::MaxLanes(hn::CappedTag<T, kLanes>()) >= kLanes ? 4 : 2;

template <Loop kLoop, typename D, typename V>
HWY_INLINE hn::TFromD<D> MergeLanes([[maybe_unused]] D d, V lanes) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (hn::MaxLanes(D()) > 1) {
    const hn::Half<D> half;
    return MergeLanes<kLoop>(
        half, Step<kLoop>(half, hn::LowerHalf(half, lanes), hn::UpperHalf(half, lanes)));
  }
#endif
  return hn::GetLane(lanes);
}

// The first kLanes elements from kMasks + kLanes - n have all bits set in their first n.
template <typename T>
inline constexpr hwy::MakeSigned<T> kMasks[2 * kLanes] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                                          -1, -1, -1, -1, -1, -1, -1, -1};

// The running totals of one leaf. With kUsed below kLanes, it has at most kUsed terms.
template <Loop kLoop, int kUsed, typename T>
class Leaf {
 public:
  HWY_INLINE Leaf() {
#pragma GCC unroll 16
    for (auto& lanes : registers_) lanes = Identity();
  }

  HWY_INLINE void Take(const T* terms) {
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) {
      registers_[r] = Step<kLoop>(D(), registers_[r], hn::LoadU(D(), terms + r * kStep));
    }
  }

  // Reads kUsed terms, of which only the first `count` matter.
  HWY_INLINE void TakeFirst(const T* terms, int64_t count) {
    const hn::RebindToSigned<D> integers;
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) {
      const auto inside =
          hn::BitCast(D(), hn::LoadU(integers, kMasks<T> + kLanes - count + r * kStep));
      auto x = hn::And(inside, hn::LoadU(D(), terms + r * kStep));
      if constexpr (IdentityOf<T>(kLoop) != 0) x = hn::Or(x, hn::AndNot(inside, Identity()));
      registers_[r] = Step<kLoop>(D(), registers_[r], x);
    }
  }

  HWY_INLINE T Finish() {
#pragma GCC unroll 4
    for (int half = kRegisters / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
      for (int r = 0; r < half; ++r) {
        registers_[r] = Step<MergeOf(kLoop)>(D(), registers_[r], registers_[r + half]);
      }
    }
    return MergeLanes<MergeOf(kLoop)>(D(), registers_[0]);
  }

 private:
  using D = hn::CappedTag<T, kUsed>;
  static constexpr int kStep = hn::MaxLanes(D());
  static constexpr int kRegisters = kUsed / kStep;

  static HWY_INLINE hn::Vec<D> Identity() { return hn::Set(D(), IdentityOf<T>(kLoop)); }

  hn::Vec<D> registers_[kRegisters];
};

// Folds kCount leaves in step. Each has `length` terms, and starts `stride` after the one before.
template <Loop kLoop, int kUsed, int kCount, typename T>
HWY_INLINE std::array<T, kCount> FoldLeaves(const T* terms, int64_t stride, int64_t length) {
  Leaf<kLoop, kUsed, T> leaves[kCount];
  for (; kUsed == kLanes && length >= kLanes; length -= kLanes, terms += kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) leaves[i].Take(terms + i * stride);
  }
  if (kUsed < kLanes || length > 0) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) leaves[i].TakeFirst(terms + i * stride, length);
  }
  std::array<T, kCount> totals{};
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) totals[i] = leaves[i].Finish();
  return totals;
}

// For each position in a leaf, how far it is from the end.
template <typename T>
constexpr auto kCountdown = [] {
  std::array<T, kLeafTerms> countdown{};
  for (int i = 0; i < kLeafTerms; ++i) countdown[i] = kLeafTerms - i;
  return countdown;
}();

// The first of a leaf's `count` terms that equals `value`. It looks at them all, since a branch
// that depends on the data would stall the reading of the next vector.
template <int kUsed, typename T>
HWY_INLINE T Find(const T* terms, int count, T value) {
  if (HWY_UNLIKELY(count == 0)) return -1;
  if (HWY_UNLIKELY(IsNan(value))) return std::find_if(terms, terms + count, IsNan<T>) - terms;
  const hn::CappedTag<T, kUsed> d;
  auto first = hn::Zero(d);
#pragma GCC unroll 4
  for (int i = 0; i < (kUsed < kLanes ? kUsed : count); i += hn::MaxLanes(d)) {
    const auto equal = hn::Eq(hn::LoadU(d, terms + i), hn::Set(d, value));
    first = hn::Max(first, hn::And(hn::VecFromMask(d, equal), hn::LoadU(d, &kCountdown<T>[i])));
  }
  return kLeafTerms - hn::GetLane(hn::MaxOfLanes(d, first));
}

// Folds in step kCount vectors of one length, which are `apart` vectors from each other, from
// number `first` on. An extreme is looked for in the first leaf that has it.
template <Loop kLoop, int kUsed, int kCount, typename T>
HWY_INLINE void FoldInStep(const RowVectors<T>& rows, int length, int first, int apart,
                           double* results, double* positions) {
  const T* terms = rows.start(first);
  const int64_t stride = apart * (length + rows.gap);
  const auto heads = FoldLeaves<kLoop, kUsed, kCount>(terms, stride, std::min(length, kLeafTerms));
  double totals[kCount];
  int leaders[kCount] = {};
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) totals[i] = heads[i];
  for (int begin = kLeafTerms; kUsed == kLanes && begin < length; begin += kLeafTerms) {
    const auto leaves = FoldLeaves<kLoop, kLanes, kCount>(terms + begin, stride,
                                                          std::min(length - begin, kLeafTerms));
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      if (kHasPosition<kLoop> && Beats(kLoop, leaves[i], totals[i])) leaders[i] = begin;
      totals[i] = Merge(kLoop, totals[i], leaves[i]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) {
    results[first + i * apart] = totals[i];
    if (!kHasPosition<kLoop> || !positions) continue;
    positions[first + i * apart] =
        leaders[i] + Find<kUsed>(terms + i * stride + leaders[i],
                                 std::min(length - leaders[i], kLeafTerms),
                                 static_cast<T>(totals[i]));
  }
}

// Vectors of one length are read as kStreams streams, which also share the work that depends on
// the length. Others take turns between two.
template <Loop kLoop, int kUsed, typename T>
void FoldRowsFrom(int first, RowVectors<T> rows, double* results, double* positions) {
  const int share = rows.all_longest() ? (rows.count - first) / kStreams<T> : 0;
  for (int v = first; v < first + share; ++v) {
    FoldInStep<kLoop, kUsed, kStreams<T>>(rows, rows.longest, v, share, results, positions);
  }
  first += share * kStreams<T>;
  const int left = rows.count - first;
  for (int i = 0; i < left; ++i) {
    const int v = first + (kUsed < kLanes ? i : i / 2 + i % 2 * ((left + 1) / 2));
    FoldInStep<kLoop, kUsed, 1>(rows, rows.length(v), v, 0, results, positions);
  }
}

// Vectors of one term each fill a register between them. Returns how many it took.
template <Loop kLoop, typename T>
int FoldLoneTerms(RowVectors<T> rows, double* results, double* positions) {
  const hn::ScalableTag<double> wide;
  const hn::Rebind<T, decltype(wide)> d;
  int v = 0;
  for (constexpr int kStep = hn::MaxLanes(wide); v + kStep <= rows.count; v += kStep) {
    // The caller's next block arrives while it writes the results of this one.
    __builtin_prefetch(rows.terms + rows.count + v);
    const auto totals =
        Step<kLoop>(d, hn::Set(d, IdentityOf<T>(kLoop)), hn::LoadU(d, rows.terms + v));
    StoreDoubles(d, totals, results + v);
  }
  if (positions) std::fill_n(positions, v, 0);
  return v;
}

template <typename T>
void FoldRows(Loop loop, RowVectors<T> rows, double* results, double* positions) {
  VisitLoop(loop, [&]<Loop kLoop>() {
    const int done = rows.has_lone_terms() ? FoldLoneTerms<kLoop>(rows, results, positions) : 0;
    if (rows.longest > kFewLanes) return FoldRowsFrom<kLoop, kLanes>(0, rows, results, positions);
    FoldRowsFrom<kLoop, kFewLanes>(done, rows, results, positions);
  });
}

// Multiplying by a reciprocal would be off by a rounding, even for x / x.
template <int kUsed, typename T>
HWY_INLINE void DivideRowsInLanes(RowVectors<T> rows, const T* divisors, T* out) {
  const hn::CappedTag<T, kUsed> d;
  constexpr int kStep = hn::MaxLanes(d);
  const int last = rows.bounds[rows.count];
  for (int v = 0; v < rows.count; ++v) {
    const auto divisor = hn::Set(d, divisors[v]);
    const int end = rows.bounds[v + 1];
    int i = rows.bounds[v];
    // What spills into the next vectors is overwritten in their turn.
    for (const int stop = std::min(end, last - kStep + 1); i < stop; i += kStep) {
      hn::StoreU(hn::Div(hn::LoadU(d, rows.terms + i), divisor), d, out + i);
    }
    for (; i < end; ++i) out[i] = rows.terms[i] / divisors[v];
  }
}

template <typename T>
void DivideEach(const T* terms, const T* divisors, int count, T* out) {
  const hn::ScalableTag<T> d;
  int i = 0;
  for (constexpr int kStep = hn::MaxLanes(d); i + kStep <= count; i += kStep) {
    hn::StoreU(hn::Div(hn::LoadU(d, terms + i), hn::LoadU(d, divisors + i)), d, out + i);
  }
  for (; i < count; ++i) out[i] = terms[i] / divisors[i];
}

template <typename T>
void DivideRows(RowVectors<T> rows, const T* divisors, T* out) {
  if (rows.has_lone_terms()) return DivideEach(rows.terms, divisors, rows.count, out);
  if (rows.longest <= kFewLanes) return DivideRowsInLanes<kFewLanes>(rows, divisors, out);
  DivideRowsInLanes<kLanes>(rows, divisors, out);
}

template <typename T>
constexpr RowLoops<T> kLoops = {FoldRows<T>, DivideRows<T>, DivideEach<T>};

}  // namespace

const RowLoops<float>* FloatLoops() { return &kLoops<float>; }
const RowLoops<double>* DoubleLoops() { return &kLoops<double>; }

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {

HWY_EXPORT(FloatLoops);
HWY_EXPORT(DoubleLoops);

template <>
const RowLoops<float>& ChooseRowLoops() {
  return *HWY_DYNAMIC_DISPATCH(FloatLoops)();
}

template <>
const RowLoops<double>& ChooseRowLoops() {
  return *HWY_DYNAMIC_DISPATCH(DoubleLoops)();
}

}  // namespace vecreduce::kernels::cpu
#endif
