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

constexpr int kCacheLineBytes = 64;
constexpr int kPrefetchBytes = 2048;  // ahead of a walk along rows
constexpr int kPrefetchRows = 4;      // ahead of a walk down columns

template <typename T>
constexpr T kLaneNumbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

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

template <Op kOp, typename T>
HWY_INLINE T FoldLeaf(const T* terms, int count) {
  const hn::CappedTag<T, kLanes> d;
  constexpr int kStep = hn::MaxLanes(d);
  constexpr int kRegisters = kLanes / kStep;
  const auto identity = hn::Set(d, IdentityOf<T>(kOp));
  hn::Vec<decltype(d)> lanes[kRegisters];
#pragma GCC unroll 16
  for (int r = 0; r < kRegisters; ++r) lanes[r] = identity;

  for (; count >= kLanes; count -= kLanes, terms += kLanes) {
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) {
      if (r * kStep * sizeof(T) % kCacheLineBytes == 0) {
        __builtin_prefetch(terms + r * kStep + kPrefetchBytes / sizeof(T));
      }
      lanes[r] = Step<kOp>(d, lanes[r], hn::LoadU(d, terms + r * kStep));
    }
  }
  if (count > 0) {
    const auto end = hn::Set(d, static_cast<T>(count));
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) {
      const auto inside = hn::Lt(hn::LoadU(d, kLaneNumbers<T> + r * kStep), end);
      const auto x = hn::IfThenElse(inside, hn::LoadU(d, terms + r * kStep), identity);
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

// The first term that is NaN or equals `value`. There must be one.
template <typename T>
HWY_INLINE int Find(const T* terms, T value) {
  const hn::CappedTag<T, kLanes> d;
  for (int i = 0;; i += hn::MaxLanes(d)) {
    const auto x = hn::LoadU(d, terms + i);
    const auto lane = hn::FindFirstTrue(d, hn::Or(hn::Eq(x, hn::Set(d, value)), hn::IsNaN(x)));
    if (lane >= 0) return i + static_cast<int>(lane);
  }
}

template <Op kOp, typename T>
void FoldRows(Rows<T> rows, double* results, double* positions) {
  for (int v = 0; v < rows.count; ++v) {
    const T* terms = rows.terms + rows.bounds[v];
    const int length = rows.bounds[v + 1] - rows.bounds[v];
    double total = FoldLeaf<kOp>(terms, std::min(length, kLeafTerms));
    [[maybe_unused]] int best_leaf = 0;
    for (int begin = kLeafTerms; begin < length; begin += kLeafTerms) {
      const double leaf = FoldLeaf<kOp>(terms + begin, std::min(length - begin, kLeafTerms));
      if (Beats(kOp, leaf, total)) best_leaf = begin;
      total = Merge(kOp, total, leaf);
    }
    results[v] = total;
    if constexpr (kOp == Op::kMin || kOp == Op::kMax) {
      if (positions == nullptr) continue;
      positions[v] = length == 0 ? -1 : best_leaf + Find(terms + best_leaf, static_cast<T>(total));
    }
  }
}

template <Op kOp, typename T>
HWY_INLINE void FoldInto(const T* terms, int count, const T* upcoming, T* totals) {
  const hn::ScalableTag<T> d;
  const hn::CappedTag<T, 1> one;
  int i = 0;
  for (constexpr int kStep = hn::MaxLanes(d); i + kStep <= count; i += kStep) {
    __builtin_prefetch(upcoming + i);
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
  const int64_t ahead = together > 1 ? kPrefetchBytes / sizeof(T) : kPrefetchRows * columns.stride;
  for (int row = 0; row < columns.rows; row += together) {
    const T* terms = columns.terms + row * columns.stride;
    FoldInto<kOp>(terms, std::min(together, columns.rows - row) * columns.width, terms + ahead,
                  lanes + row % kLanes * columns.width);
  }
}

// Multiplying by a reciprocal would be off by a rounding, even for x / x.
template <typename T>
void DivideRows(Rows<T> rows, const T* divisors, T* out) {
  const hn::CappedTag<T, kLanes> d;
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
