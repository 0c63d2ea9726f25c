#include "kernels/cpu/segmented_loops.h"

#include <algorithm>
#include <utility>

#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/segmented_loops.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {
namespace hn = hwy::HWY_NAMESPACE;

// Vectors this short skip the lanes that would hold the identity.
constexpr int kFewLanes = 4;
constexpr int kTwoStreamTerms = 4096;  // a vector this long is read from two places at once
constexpr int kGroupTerms = 64;        // a search for an extreme reads one such group twice
constexpr int kPrefetchRows = 4;       // ahead of a walk down columns

// For each position in a leaf, how far it is from the end.
template <typename T>
constexpr auto kCountdown = [] {
  std::array<T, kLeafTerms> countdown{};
  for (int i = 0; i < kLeafTerms; ++i) countdown[i] = kLeafTerms - i;
  return countdown;
}();

// Keeps `total` unless `x` is strictly beyond it, so that a NaN in `total` stays.
template <Op kOp, typename V>
HWY_INLINE V Extreme(V total, V x) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return kOp == Op::kMin ? hn::Min(x, total) : hn::Max(x, total);
#else
  return hn::IfThenElse(kOp == Op::kMin ? hn::Lt(x, total) : hn::Gt(x, total), x, total);
#endif
}

template <Op kOp, typename D, typename V>
HWY_INLINE V Step(D d, V total, V x) {
  if constexpr (kOp == Op::kSum) {
    return hn::Add(total, x);
  } else if constexpr (kOp == Op::kSumSquares) {
    return hn::MulAdd(x, x, total);
  } else if constexpr (kOp == Op::kProduct) {
    return hn::Mul(total, x);
  } else if constexpr (kOp == Op::kSumAbs || kOp == Op::kMaxAbs) {
    return Step<MergeOf(kOp)>(d, total, hn::Abs(x));
  } else {
    return hn::Or(Extreme<kOp>(total, x), hn::VecFromMask(d, hn::IsNaN(x)));  // all ones is a NaN
  }
}

template <Op kOp, typename D, typename V>
HWY_INLINE hn::TFromD<D> MergeLanes([[maybe_unused]] D d, V lanes) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (hn::MaxLanes(D()) > 1) {
    const hn::Half<D> half;
    return MergeLanes<kOp>(half,
                           Step<kOp>(half, hn::LowerHalf(half, lanes), hn::UpperHalf(half, lanes)));
  }
#endif
  return hn::GetLane(lanes);
}

// The first kLanes elements from kMasks + kLanes - n have all bits set in their first n.
template <typename T>
constexpr hwy::MakeSigned<T> kMasks[2 * kLanes] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                                   -1, -1, -1, -1, -1, -1, -1, -1};

// With kUsed below kLanes, `count` must be at most kUsed.
template <Op kOp, int kUsed, typename T>
HWY_INLINE T FoldLeaf(const T* terms, int64_t count) {
  const hn::CappedTag<T, kUsed> d;
  constexpr int kStep = hn::MaxLanes(d);
  constexpr int kRegisters = kUsed / kStep;
  const auto identity = hn::Set(d, IdentityOf<T>(kOp));
  hn::Vec<decltype(d)> lanes[kRegisters];
#pragma GCC unroll 16
  for (int r = 0; r < kRegisters; ++r) lanes[r] = identity;

#pragma GCC unroll 2
  for (; kUsed == kLanes && count >= kLanes; count -= kLanes, terms += kLanes) {
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) {
      lanes[r] = Step<kOp>(d, lanes[r], hn::LoadU(d, terms + r * kStep));
    }
  }
  if (kUsed < kLanes || count > 0) {
    const hn::RebindToSigned<decltype(d)> integers;
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) {
      const auto inside =
          hn::BitCast(d, hn::LoadU(integers, kMasks<T> + kLanes - count + r * kStep));
      const auto x =
          hn::Or(hn::And(inside, hn::LoadU(d, terms + r * kStep)), hn::AndNot(inside, identity));
      lanes[r] = Step<kOp>(d, lanes[r], x);
    }
  }
#pragma GCC unroll 4
  for (int half = kRegisters / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
    for (int r = 0; r < half; ++r) lanes[r] = Step<MergeOf(kOp)>(d, lanes[r], lanes[r + half]);
  }
  return MergeLanes<MergeOf(kOp)>(d, lanes[0]);
}

// The first of `count` terms that equals `value`. It looks at them all, since a branch that depends
// on the data would stall the reading of the next vector.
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

// Number `i` of an order that takes turns between the two halves of `count` things. One core reads
// two streams from memory faster than one.
HWY_INLINE int TakingTurns(int i, int count) { return i / 2 + i % 2 * ((count + 1) / 2); }

template <Op kOp>
constexpr bool kHasPosition = kOp == Op::kMin || kOp == Op::kMax;  // NOLINT(*-casting): none

template <Op kOp, int kUsed, typename T>
HWY_INLINE void FoldSingleLeaves(Rows<T> rows, double* results, double* positions) {
  for (int i = 0; i < rows.count; ++i) {
    const int v = kUsed < kLanes ? i : TakingTurns(i, rows.count);
    const T* terms = rows.terms + rows.bounds[v];
    const int length = rows.bounds[v + 1] - rows.bounds[v];
    const T total = FoldLeaf<kOp, kUsed>(terms, length);
    results[v] = total;
    if (kHasPosition<kOp> && positions) positions[v] = Find<kUsed>(terms, length, total);
  }
}

template <Op kOp, typename T>
HWY_INLINE double FoldVector(const T* terms, int length) {
  const int count = (length + kLeafTerms - 1) / kLeafTerms;
  T leaves[kPieceTerms / kLeafTerms];
  for (int i = 0; i < count; ++i) {
    const int leaf = length < kTwoStreamTerms ? i : TakingTurns(i, count);
    const int begin = leaf * kLeafTerms;
    leaves[leaf] = FoldLeaf<kOp, kLanes>(terms + begin, std::min(length - begin, kLeafTerms));
  }
  auto total = IdentityOf<double>(kOp);
  for (int leaf = 0; leaf < count; ++leaf) total = Merge<double>(kOp, total, leaves[leaf]);
  return total;
}

// Lane by lane, the extreme of some groups of terms and the first group that has it.
template <Op kOp, typename T>
struct Leaders {
  using D = hn::CappedTag<T, kLanes>;
  using V = hn::Vec<D>;

  HWY_INLINE void Take(V other_values, V other_groups, V other_sum) {
    const auto better =
        kOp == Op::kMin ? hn::Lt(other_values, values) : hn::Gt(other_values, values);
    groups = hn::IfThenElse(better, other_groups, groups);
    values = Extreme<kOp>(values, other_values);
    sum = hn::Add(sum, other_sum);
  }

  HWY_INLINE void Read(const T* terms, int group) {
    V extreme = hn::LoadU(D(), terms);
    V total = extreme;
#pragma GCC unroll 16
    for (int i = hn::MaxLanes(D()); i < kGroupTerms; i += hn::MaxLanes(D())) {
      const V x = hn::LoadU(D(), terms + i);
      extreme = Extreme<kOp>(extreme, x);
      total = hn::Add(total, x);
    }
    Take(extreme, hn::Set(D(), static_cast<T>(group)), total);
  }

  V values;
  V groups;
  V sum;  // NaN if any term is, which is cheaper than asking each
};

// The position of the first extreme of at least kGroupTerms terms.
template <Op kOp, typename T>
HWY_INLINE int Locate(const T* terms, int length) {
  const hn::CappedTag<T, kLanes> d;
  const int groups = (length + kGroupTerms - 1) / kGroupTerms;
  // The last group may overlap the one before it.
  const auto start_of = [&](int group) {
    return std::min(group * kGroupTerms, length - kGroupTerms);
  };
  const int paired = length < kTwoStreamTerms ? 0 : groups / 2;
  Leaders<kOp, T> early{hn::Set(d, IdentityOf<T>(kOp)), hn::Zero(d), hn::Zero(d)};
  Leaders<kOp, T> late = early;
  for (int group = 0; group < paired; ++group) {
    early.Read(terms + start_of(group), group);
    late.Read(terms + start_of(paired + group), paired + group);
  }
  early.Take(late.values, late.groups, late.sum);
  for (int group = 2 * paired; group < groups; ++group) early.Read(terms + start_of(group), group);

  if (HWY_UNLIKELY(!hn::AllFalse(d, hn::IsNaN(early.sum)))) {
    const T* nan = std::find_if(terms, terms + length, IsNan<T>);
    if (nan != terms + length) return static_cast<int>(nan - terms);
  }
  const auto best =
      kOp == Op::kMin ? hn::MinOfLanes(d, early.values) : hn::MaxOfLanes(d, early.values);
  const auto having =
      hn::IfThenElse(hn::Eq(early.values, best), early.groups, hn::Set(d, static_cast<T>(groups)));
  const int start = start_of(static_cast<int>(hn::GetLane(hn::MinOfLanes(d, having))));
  return start + static_cast<int>(Find<kLanes>(terms + start, kGroupTerms, hn::GetLane(best)));
}

template <Op kOp, typename T>
void FoldRows(Rows<T> rows, double* results, double* positions) {
  if (rows.longest <= kFewLanes) return FoldSingleLeaves<kOp, kFewLanes>(rows, results, positions);
  if (rows.longest <= kLeafTerms) return FoldSingleLeaves<kOp, kLanes>(rows, results, positions);
  for (int i = 0; i < rows.count; ++i) {
    const int v = TakingTurns(i, rows.count);
    const T* terms = rows.terms + rows.bounds[v];
    const int length = rows.bounds[v + 1] - rows.bounds[v];
    if constexpr (kHasPosition<kOp>) {
      if (positions && length >= kGroupTerms) {
        const int position = Locate<kOp>(terms, length);
        results[v] = terms[position];
        positions[v] = position;
        continue;
      }
    }
    results[v] = FoldVector<kOp>(terms, length);
    if (kHasPosition<kOp> && positions) {
      positions[v] = Find<kLanes>(terms, length, static_cast<T>(results[v]));
    }
  }
}

template <Op kOp, typename T>
HWY_INLINE void FoldInto(const T* terms, int count, int64_t ahead, T* totals) {
  const hn::ScalableTag<T> d;
  const hn::CappedTag<T, 1> one;
  int i = 0;
  for (constexpr int kStep = hn::MaxLanes(d); i + kStep <= count; i += kStep) {
    if (ahead != 0) __builtin_prefetch(terms + ahead + i);
    hn::StoreU(Step<kOp>(d, hn::LoadU(d, totals + i), hn::LoadU(d, terms + i)), d, totals + i);
  }
  for (; i < count; ++i) {
    const auto total = Step<kOp>(one, hn::LoadU(one, totals + i), hn::LoadU(one, terms + i));
    hn::StoreU(total, one, totals + i);
  }
}

template <Op kOp, typename T>
void FoldColumns(Columns<T> columns, T* lanes) {
  // Rows with no gap between them lie as the lanes do, which fills registers at any width.
  const int together = columns.stride == columns.width ? kLanes : 1;
  for (int row = 0; row < columns.rows; row += together) {
    const T* terms = columns.terms + row * columns.stride;
    FoldInto<kOp>(terms, std::min(together, columns.rows - row) * columns.width,
                  together > 1 ? 0 : kPrefetchRows * columns.stride,
                  lanes + row % kLanes * columns.width);
  }
}

// Multiplying by a reciprocal would be off by a rounding, even for x / x.
template <int kUsed, typename T>
HWY_INLINE void DivideRowsInLanes(Rows<T> rows, const T* divisors, T* out) {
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
void DivideRows(Rows<T> rows, const T* divisors, T* out) {
  if (rows.longest <= kFewLanes) return DivideRowsInLanes<kFewLanes>(rows, divisors, out);
  DivideRowsInLanes<kLanes>(rows, divisors, out);
}

template <typename T, int... kOp>
constexpr SegmentedLoops<T> MakeLoops(std::integer_sequence<int, kOp...> /*ops*/) {
  return {{{{FoldRows<Op{kOp}, T>, FoldColumns<Op{kOp}, T>}...}}, DivideRows<T>};
}

template <typename T>
constexpr SegmentedLoops<T> kLoops = MakeLoops<T>(std::make_integer_sequence<int, kOps>());

}  // namespace

const SegmentedLoops<float>* FloatLoops() { return &kLoops<float>; }
const SegmentedLoops<double>* DoubleLoops() { return &kLoops<double>; }

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {
namespace {

// Integer folds are exact in any order, and plain loops keep up with memory at eight bytes a term.

template <Op kOp>
void FoldIntegerRows(Rows<int64_t> rows, int64_t* results, int64_t* positions) {
  for (int v = 0; v < rows.count; ++v) {
    const int64_t* begin = rows.terms + rows.bounds[v];
    const int64_t* end = rows.terms + rows.bounds[v + 1];
    auto total = IdentityOf<int64_t>(kOp);
    for (const int64_t* term = begin; term != end; ++term) total = Merge(kOp, total, *term);
    results[v] = total;
    if (positions) positions[v] = begin == end ? -1 : std::find(begin, end, total) - begin;
  }
}

template <Op kOp>
void FoldIntegerColumns(Columns<int64_t> columns, int64_t* lanes) {
  for (int64_t row = 0; row < columns.rows; ++row) {
    const int64_t* terms = columns.terms + row * columns.stride;
    int64_t* totals = lanes + row % kLanes * columns.width;
    for (int i = 0; i < columns.width; ++i) totals[i] = Merge(kOp, totals[i], terms[i]);
  }
}

template <Op... kOp>
constexpr SegmentedLoops<int64_t> MakeIntegerLoops() {
  SegmentedLoops<int64_t> loops{};
  ((loops.ops[static_cast<int>(kOp)] = {FoldIntegerRows<kOp>, FoldIntegerColumns<kOp>}), ...);
  return loops;
}

}  // namespace

HWY_EXPORT(FloatLoops);
HWY_EXPORT(DoubleLoops);

template <>
const SegmentedLoops<float>& ChooseSegmentedLoops() {
  return *HWY_DYNAMIC_DISPATCH(FloatLoops)();
}

template <>
const SegmentedLoops<double>& ChooseSegmentedLoops() {
  return *HWY_DYNAMIC_DISPATCH(DoubleLoops)();
}

template <>
const SegmentedLoops<int64_t>& ChooseSegmentedLoops() {
  static constexpr auto kLoops = MakeIntegerLoops<Op::kSum, Op::kProduct, Op::kMin, Op::kMax>();
  return kLoops;
}

}  // namespace vecreduce::kernels::cpu
#endif
