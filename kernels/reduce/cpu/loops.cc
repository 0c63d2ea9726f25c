#include "kernels/reduce/cpu/loops.h"

#include <algorithm>
#include <utility>

#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce/cpu/loops.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/reduce/cpu/extremes_inl.h"
#include "kernels/reduce/cpu/leaves_inl.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {

// Vectors this short skip the lanes that would hold the identity.
constexpr int kFewLanes = 4;
constexpr int kLocatedTerms = 96;  // equal vectors shorter than this are cheaper to read twice

// Number `i` of an order that takes turns between the two halves of `count` things. One core reads
// two streams from memory faster than one.
HWY_INLINE int TakingTurns(int i, int count) { return i / 2 + i % 2 * ((count + 1) / 2); }

template <Op kOp>
constexpr bool kHasPosition = kOp == Op::kMin || kOp == Op::kMax;  // NOLINT(*-casting): none

// For rows with no gap, which saves the shortest a tenth of their time.
template <Op kOp, int kUsed, typename T>
HWY_INLINE void FoldSingleLeaves(Rows<T> rows, int first, double* results, double* positions) {
  for (int i = first; i < rows.count; ++i) {
    const int v = kUsed < kLanes ? i : first + TakingTurns(i - first, rows.count - first);
    const T* terms = rows.terms + rows.bounds[v];
    const int length = rows.length(v);
    const T total = FoldLeaf<kOp, kUsed>(terms, length);
    results[v] = total;
    if (kHasPosition<kOp> && positions) positions[v] = Find<kUsed>(terms, length, total);
  }
}

// Takes the vectors from `first` on one at a time, so that their lengths may differ.
template <Op kOp, typename T>
void FoldEachRow(Rows<T> rows, int first, double* results, double* positions) {
  if (rows.gap == 0 && rows.longest <= kFewLanes) {
    return FoldSingleLeaves<kOp, kFewLanes>(rows, first, results, positions);
  }
  if (rows.gap == 0 && rows.longest <= kLeafTerms) {
    return FoldSingleLeaves<kOp, kLanes>(rows, first, results, positions);
  }
  for (int i = 0; i < rows.count - first; ++i) {
    const int v = first + TakingTurns(i, rows.count - first);
    const T* terms = rows.start(v);
    const int length = rows.length(v);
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

// Vectors of one length, in kStreams runs of `share` each. Vectors v, share + v and so on are read
// in step, and also share the work that depends on the length.
template <typename T>
struct EqualRows {
  const T* terms;
  int64_t length;
  int64_t spacing;  // from the start of one to that of the next
  int64_t share;

  const T* start(int64_t v) const { return terms + v * spacing; }
  int64_t stride() const { return share * spacing; }
};

template <Op kOp, int kUsed, typename T>
HWY_INLINE void FoldEqualLeaves(EqualRows<T> rows, double* results, double* positions) {
  for (int64_t v = 0; v < rows.share; ++v) {
    const auto totals =
        FoldLeaves<kOp, kUsed, kStreams<T>>(rows.start(v), rows.stride(), rows.length);
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams<T>; ++stream) {
      const int64_t at = stream * rows.share + v;
      results[at] = totals[stream];
      if (kHasPosition<kOp> && positions) {
        positions[at] = Find<kUsed>(rows.start(at), rows.length, totals[stream]);
      }
    }
  }
}

template <Op kOp, typename T>
HWY_INLINE void LocateInEqualRows(EqualRows<T> rows, double* results, double* positions) {
  for (int64_t v = 0; v < rows.share; ++v) {
    const auto found = LocateEach<kOp, kStreams<T>>(rows.start(v), rows.stride(), rows.length);
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams<T>; ++stream) {
      const int64_t at = stream * rows.share + v;
      results[at] = rows.start(at)[found[stream]];
      positions[at] = found[stream];
    }
  }
}

template <Op kOp, typename T>
void FoldEqualRows(EqualRows<T> rows, double* results, double* positions) {
  if (rows.length <= kFewLanes) return FoldEqualLeaves<kOp, kFewLanes>(rows, results, positions);
  if constexpr (kHasPosition<kOp>) {
    if (positions && rows.length >= kLocatedTerms) {
      return LocateInEqualRows<kOp>(rows, results, positions);
    }
  }
  if (rows.length <= kLeafTerms) return FoldEqualLeaves<kOp, kLanes>(rows, results, positions);
  for (int64_t v = 0; v < rows.share; ++v) {
    const auto totals = FoldVectors<kOp, kStreams<T>>(rows.start(v), rows.stride(), rows.length);
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams<T>; ++stream) {
      results[stream * rows.share + v] = totals[stream];
    }
  }
}

// Vectors of one term each fill a register between them. Returns how many it took.
template <Op kOp, typename T>
int FoldLoneTerms(Rows<T> rows, double* results, double* positions) {
  const hn::ScalableTag<double> wide;
  const hn::Rebind<T, decltype(wide)> d;
  int v = 0;
  for (constexpr int kStep = hn::MaxLanes(wide); v + kStep <= rows.count; v += kStep) {
    // The caller's next block arrives while it writes the results of this one.
    __builtin_prefetch(rows.terms + rows.count + v);
    const auto totals = Step<kOp>(d, hn::Set(d, IdentityOf<T>(kOp)), hn::LoadU(d, rows.terms + v));
    if constexpr (std::is_same_v<T, double>) {
      hn::StoreU(totals, wide, results + v);
    } else {
      hn::StoreU(hn::PromoteTo(wide, totals), wide, results + v);
    }
  }
  if (positions) std::fill_n(positions, v, 0);
  return v;
}

template <Op kOp, typename T>
void FoldRows(Rows<T> rows, double* results, double* positions) {
  int done = 0;
  if (rows.has_lone_terms()) {
    done = FoldLoneTerms<kOp>(rows, results, positions);
  } else if (rows.all_longest()) {
    const int share = rows.count / kStreams<T>;
    FoldEqualRows<kOp, T>({rows.terms, rows.longest, rows.longest + rows.gap, share}, results,
                          positions);
    done = share * kStreams<T>;
  }
  FoldEachRow<kOp>(rows, done, results, positions);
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
void DivideEach(const T* terms, const T* divisors, int count, T* out) {
  const hn::ScalableTag<T> d;
  int i = 0;
  for (constexpr int kStep = hn::MaxLanes(d); i + kStep <= count; i += kStep) {
    hn::StoreU(hn::Div(hn::LoadU(d, terms + i), hn::LoadU(d, divisors + i)), d, out + i);
  }
  for (; i < count; ++i) out[i] = terms[i] / divisors[i];
}

template <typename T>
void DivideRows(Rows<T> rows, const T* divisors, T* out) {
  if (rows.has_lone_terms()) return DivideEach(rows.terms, divisors, rows.count, out);
  if (rows.longest <= kFewLanes) return DivideRowsInLanes<kFewLanes>(rows, divisors, out);
  DivideRowsInLanes<kLanes>(rows, divisors, out);
}

template <typename T, int... kOp>
constexpr SegmentedLoops<T> MakeLoops(std::integer_sequence<int, kOp...> /*ops*/) {
  return {{{{FoldRows<Op{kOp}, T>}...}}, DivideRows<T>, DivideEach<T>};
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
    const int64_t* begin = rows.start(v);
    const int64_t* end = begin + rows.length(v);
    auto total = IdentityOf<int64_t>(kOp);
    for (const int64_t* term = begin; term != end; ++term) total = Merge(kOp, total, *term);
    results[v] = total;
    if (positions) positions[v] = begin == end ? -1 : std::find(begin, end, total) - begin;
  }
}

template <Op... kOp>
constexpr SegmentedLoops<int64_t> MakeIntegerLoops() {
  SegmentedLoops<int64_t> loops{};
  ((loops.ops[static_cast<int>(kOp)] = {FoldIntegerRows<kOp>}), ...);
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
