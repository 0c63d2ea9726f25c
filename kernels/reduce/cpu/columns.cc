#include "kernels/reduce/cpu/columns.h"

#include <algorithm>
#include <utility>

#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce/cpu/columns.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/reduce/cpu/leaves_inl.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kColumnStreams = 8;      // rows read in step, more than kStreams since each is short
constexpr int kStreamedStride = 32;    // rows closer than this are better read as one stream
constexpr int kPrefetchRows = 4;       // ahead of a walk down columns that reads one row at a time
constexpr int kPrefetchInRow = 64;     // elements ahead of short columns
constexpr int kPrefetchInOrder = 512;  // the same, at least, if their rows follow one another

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

// Folds kCount runs of `count` terms, each `stride` after the one before, into the same totals.
template <Op kOp, int kCount, typename T>
HWY_INLINE void FoldRunsInto(const T* terms, int64_t stride, int count, T* totals) {
  const auto fold_at = [&](auto d, int i) HWY_ATTR {
    auto total = hn::LoadU(d, totals + i);
#pragma GCC unroll 8
    for (int run = 0; run < kCount; ++run) {
      total = Step<kOp>(d, total, hn::LoadU(d, terms + run * stride + i));
    }
    hn::StoreU(total, d, totals + i);
  };
  const hn::ScalableTag<T> d;
  int i = 0;
  for (constexpr int kStep = hn::MaxLanes(d); i + kStep <= count; i += kStep) fold_at(d, i);
  for (; i < count; ++i) fold_at(hn::CappedTag<T, 1>(), i);
}

// Rows with no gap between them lie as the lanes do, which fills registers at any width.
template <typename T>
HWY_INLINE int RowsInRun(const Columns<T>& columns) {
  return columns.stride == columns.width ? kLanes : 1;
}

// Reads in step kCount rows that go to one lane, as long as there are that many for every lane.
// Returns the row that it reached.
template <Op kOp, int kCount, typename T>
HWY_INLINE int FoldColumnsInStep(Columns<T> columns, int row, T* lanes) {
  const int together = RowsInRun(columns);
  for (; row + kCount * kLanes <= columns.rows; row += kCount * kLanes) {
    for (int lane = 0; lane < kLanes; lane += together) {
      FoldRunsInto<kOp, kCount>(columns.terms + (row + lane) * columns.stride,
                                kLanes * columns.stride, together * columns.width,
                                lanes + lane * columns.width);
    }
  }
  return row;
}

template <Op kOp, typename T>
void FoldIntoLanes(Columns<T> columns, T* lanes) {
  int row = 0;
  if (columns.stride >= kStreamedStride) {
    row = FoldColumnsInStep<kOp, kColumnStreams>(columns, row, lanes);
    row = FoldColumnsInStep<kOp, kColumnStreams / 2>(columns, row, lanes);
    row = FoldColumnsInStep<kOp, kColumnStreams / 4>(columns, row, lanes);
  }
  for (const int together = RowsInRun(columns); row < columns.rows; row += together) {
    const T* terms = columns.terms + row * columns.stride;
    FoldInto<kOp>(terms, std::min(together, columns.rows - row) * columns.width,
                  together > 1 ? 0 : kPrefetchRows * columns.stride,
                  lanes + row % kLanes * columns.width);
  }
}

// Some rows, a register wide.
template <typename T>
struct Strip {
  const T* terms;
  int64_t stride;
  int rows;  // at least 1
  // Each row also fetches something that will be needed later.
  const T* later;
  int64_t later_stride;
};

// The merger of lanes kLane, kLane + kApart and so on. Lanes without a row would hold the identity,
// which changes nothing. Depth first, it needs few registers.
template <Op kOp, int kLane, int kApart, typename D, typename T>
HWY_INLINE hn::Vec<D> FoldLanes(D d, const Strip<T>& strip) {
  if constexpr (kApart == kLanes) {
    auto total = hn::Set(d, IdentityOf<T>(kOp));
    int row = kLane;
    do {
      __builtin_prefetch(strip.later + row * strip.later_stride);
      total = Step<kOp>(d, total, hn::LoadU(d, strip.terms + row * strip.stride));
    } while ((row += kLanes) < strip.rows);
    return total;
  } else {
    const auto lower = FoldLanes<kOp, kLane, 2 * kApart>(d, strip);
    if (kLane + kApart >= strip.rows) return lower;
    return Step<MergeOf(kOp)>(d, lower, FoldLanes<kOp, kLane + kApart, 2 * kApart>(d, strip));
  }
}

template <Op kOp, typename T>
void FoldShort(ColumnSegments<T> columns, T* results) {
  const hn::CappedTag<T, kLanes> d;
  constexpr int kStep = hn::MaxLanes(d);
  // The last register overlaps the one before it, or spills into the next segment's results.
  const int last = std::max(columns.width - kStep, 0);
  for (int s = 0; s < columns.segments; ++s, results += columns.width) {
    const T* terms = columns.terms + columns.bounds[s] * columns.stride;
    const int rows = columns.bounds[s + 1] - columns.bounds[s];
    if (rows == 0) {
      std::fill_n(results, columns.width, IdentityOf<T>(kOp));
      continue;
    }
    // Memory delivers fastest in order, so the next segment is fetched that way if it can be.
    const bool in_order = columns.stride == columns.width;
    const T* later =
        terms + (in_order ? std::max(rows * columns.width, kPrefetchInOrder) : kPrefetchInRow);
    for (int column = 0; column < columns.width; column += kStep) {
      const int at = std::min(column, last);
      const Strip<T> strip{terms + at, columns.stride, rows, later + at * (in_order ? rows : 1),
                           in_order ? kStep : columns.stride};
      hn::StoreU(FoldLanes<kOp, 0, 1>(d, strip), d, results + at);
    }
  }
}

// Goes on from the extremes of the rows before `row`. Taking a row again changes nothing.
template <Op kOp, typename D, typename T>
HWY_INLINE void LocateInStrip(D d, const T* terms, int64_t stride, int rows, int row, T* values,
                              T* positions) {
  auto best = row > 0 ? hn::LoadU(d, values) : hn::Set(d, IdentityOf<T>(kOp));
  auto position = row > 0 ? hn::LoadU(d, positions) : hn::Set(d, rows > 0 ? T{0} : T{-1});
  auto here = hn::Set(d, static_cast<T>(row));
  for (int i = 0; i < rows; ++i, here = hn::Add(here, hn::Set(d, T{1}))) {
    const auto x = hn::LoadU(d, terms + i * stride);
    const auto no_better = kOp == Op::kMin ? hn::Ge(x, best) : hn::Le(x, best);
    position = hn::IfThenElse(hn::Or(no_better, hn::IsNaN(best)), position, here);
    best = Step<kOp>(d, best, x);
  }
  hn::StoreU(best, d, values);
  hn::StoreU(position, d, positions);
}

template <Op kOp, typename T>
void LocateInColumns(ColumnSegments<T> columns, int earlier, T* values, T* positions) {
  const hn::CappedTag<T, kLanes> d;
  constexpr int kStep = hn::MaxLanes(d);
  const int last = std::max(columns.width - kStep, 0);  // as in FoldShort
  const int together = last == 0 ? kPieceTerms : kColumnStreams;
  for (int s = 0; s < columns.segments; ++s, values += columns.width, positions += columns.width) {
    const int rows = columns.bounds[s + 1] - columns.bounds[s];
    int row = 0;
    do {
      const T* terms = columns.terms + (columns.bounds[s] + row) * columns.stride;
      for (int column = 0; column < columns.width; column += kStep) {
        const int at = std::min(column, last);
        LocateInStrip<kOp>(d, terms + at, columns.stride, std::min(together, rows - row),
                           earlier + row, values + at, positions + at);
      }
    } while ((row += together) < rows);
  }
}

template <typename T, int... kOp>
constexpr ColumnLoops<T> MakeLoops(std::integer_sequence<int, kOp...> /*ops*/) {
  ColumnLoops<T> loops{{{{FoldIntoLanes<Op{kOp}, T>, FoldShort<Op{kOp}, T>, nullptr}...}}};
  loops.ops[static_cast<int>(Op::kMin)].locate = LocateInColumns<Op::kMin, T>;
  loops.ops[static_cast<int>(Op::kMax)].locate = LocateInColumns<Op::kMax, T>;
  return loops;
}

template <typename T>
constexpr ColumnLoops<T> kLoops = MakeLoops<T>(std::make_integer_sequence<int, kOps>());

}  // namespace

const ColumnLoops<float>* FloatColumnLoops() { return &kLoops<float>; }
const ColumnLoops<double>* DoubleColumnLoops() { return &kLoops<double>; }

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {
namespace {

// Integer folds are exact in any order, and plain loops keep up with memory at eight bytes a term.

template <Op kOp>
void FoldIntegersInto(const int64_t* terms, int count, int64_t* totals) {
  for (int i = 0; i < count; ++i) totals[i] = Merge(kOp, totals[i], terms[i]);
}

template <Op kOp>
void FoldIntegersIntoLanes(Columns<int64_t> columns, int64_t* lanes) {
  for (int64_t row = 0; row < columns.rows; ++row) {
    FoldIntegersInto<kOp>(columns.terms + row * columns.stride, columns.width,
                          lanes + row % kLanes * columns.width);
  }
}

template <Op kOp>
void FoldShortIntegers(ColumnSegments<int64_t> columns, int64_t* results) {
  std::fill_n(results, columns.segments * columns.width, IdentityOf<int64_t>(kOp));
  for (int s = 0; s < columns.segments; ++s, results += columns.width) {
    for (int row = columns.bounds[s]; row < columns.bounds[s + 1]; ++row) {
      FoldIntegersInto<kOp>(columns.terms + row * columns.stride, columns.width, results);
    }
  }
}

template <Op kOp>
void LocateIntegers(ColumnSegments<int64_t> columns, int earlier, int64_t* values,
                    int64_t* positions) {
  if (earlier == 0) {
    std::fill_n(values, columns.segments * columns.width, IdentityOf<int64_t>(kOp));
    std::fill_n(positions, columns.segments * columns.width, -1);
  }
  for (int s = 0; s < columns.segments; ++s, values += columns.width, positions += columns.width) {
    for (int row = columns.bounds[s]; row < columns.bounds[s + 1]; ++row) {
      const int64_t* terms = columns.terms + row * columns.stride;
      for (int i = 0; i < columns.width; ++i) {
        if (positions[i] >= 0 && !Beats(kOp, terms[i], values[i])) continue;
        values[i] = terms[i];
        positions[i] = earlier + row - columns.bounds[s];
      }
    }
  }
}

template <Op... kOp>
constexpr ColumnLoops<int64_t> MakeIntegerLoops() {
  ColumnLoops<int64_t> loops{};
  ((loops.ops[static_cast<int>(kOp)] = {FoldIntegersIntoLanes<kOp>, FoldShortIntegers<kOp>}), ...);
  loops.ops[static_cast<int>(Op::kMin)].locate = LocateIntegers<Op::kMin>;
  loops.ops[static_cast<int>(Op::kMax)].locate = LocateIntegers<Op::kMax>;
  return loops;
}

}  // namespace

HWY_EXPORT(FloatColumnLoops);
HWY_EXPORT(DoubleColumnLoops);

template <>
const ColumnLoops<float>& ChooseColumnLoops() {
  return *HWY_DYNAMIC_DISPATCH(FloatColumnLoops)();
}

template <>
const ColumnLoops<double>& ChooseColumnLoops() {
  return *HWY_DYNAMIC_DISPATCH(DoubleColumnLoops)();
}

template <>
const ColumnLoops<int64_t>& ChooseColumnLoops() {
  static constexpr auto kLoops = MakeIntegerLoops<Op::kSum, Op::kProduct, Op::kMin, Op::kMax>();
  return kLoops;
}

}  // namespace vecreduce::kernels::cpu
#endif
