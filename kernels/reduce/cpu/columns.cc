// The inner loops for vectors that lie side by side. They keep the order of loops.h.
#include <algorithm>

#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce/cpu/columns.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/reduce/cpu/steps_inl.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kColumnStreams = 8;      // rows read in step, more than kStreams since each is short
constexpr int kStreamedStride = 32;    // rows closer than this are better read as one stream
constexpr int kLongRows = 49;          // wide columns of fewer rows are folded in registers
constexpr int kPrefetchRows = 4;       // ahead of a walk down columns that reads one row at a time
constexpr int kPrefetchInRow = 64;     // elements ahead of short columns
constexpr int kPrefetchInOrder = 512;  // the same, at least, if their rows follow one another

// Folds kCount runs of `count` terms, each `stride` after the one before, into the same totals.
template <Loop kLoop, int kCount, typename T>
HWY_INLINE void FoldRunsInto(const T* terms, int64_t stride, int count, T* totals) {
  const auto fold_at = [&](auto d, int i) HWY_ATTR {
    if constexpr (kCount == 1) __builtin_prefetch(terms + kPrefetchRows * stride + i);
    auto total = hn::LoadU(d, totals + i);
#pragma GCC unroll 8
    for (int run = 0; run < kCount; ++run) {
      total = Step<kLoop>(d, total, hn::LoadU(d, terms + run * stride + i));
    }
    hn::StoreU(total, d, totals + i);
  };
  const hn::ScalableTag<T> d;
  int i = 0;
  for (constexpr int kStep = hn::MaxLanes(d); i + kStep <= count; i += kStep) fold_at(d, i);
  for (; i < count; ++i) fold_at(hn::CappedTag<T, 1>(), i);
}

// Folds row r into row r % kLanes of `lanes`, from `row` on. It reads in step kCount rows that go
// to one lane, as long as there are that many for every lane, and then half as many.
template <Loop kLoop, int kCount, typename T>
HWY_INLINE void FoldIntoLanes(const T* terms, int64_t stride, int width, int row, int rows,
                              T* lanes) {
  // Rows with no gap between them lie as the lanes do, which fills registers at any width.
  const int together = stride == width ? kLanes : 1;
  if constexpr (kCount == 1) {
    for (; row < rows; row += together) {
      FoldRunsInto<kLoop, 1>(terms + row * stride, together > 1 ? 0 : stride,
                             std::min(together, rows - row) * width, lanes + row % kLanes * width);
    }
  } else {
    for (; stride >= kStreamedStride && row + kCount * kLanes <= rows; row += kCount * kLanes) {
      for (int lane = 0; lane < kLanes; lane += together) {
        FoldRunsInto<kLoop, kCount>(terms + (row + lane) * stride, kLanes * stride,
                                    together * width, lanes + lane * width);
      }
    }
    FoldIntoLanes<kLoop, kCount / 2>(terms, stride, width, row, rows, lanes);
  }
}

// Keeps kLanes totals for every column, and so repeats the arithmetic of a row exactly.
template <Loop kLoop, typename T>
HWY_NOINLINE void FoldLong(const T* terms, int64_t stride, int width, int rows, T* results) {
  HWY_ALIGN T lanes[kLanes * kBlockVectors];
  std::fill_n(lanes, kLanes * width, IdentityOf<T>(kLoop));
  FoldIntoLanes<kLoop, kColumnStreams>(terms, stride, width, 0, rows, lanes);
  for (int half = kLanes / 2; half > 0; half /= 2) {
    FoldRunsInto<MergeOf(kLoop), 1>(lanes + half * width, 0, half * width, lanes);
  }
  std::copy_n(lanes, width, results);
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
template <Loop kLoop, int kLane, int kApart, typename D, typename T>
HWY_INLINE hn::Vec<D> FoldLanes(D d, const Strip<T>& strip) {
  if constexpr (kApart == kLanes) {
    auto total = hn::Set(d, IdentityOf<T>(kLoop));
    int row = kLane;
    do {
      __builtin_prefetch(strip.later + row * strip.later_stride);
      total = Step<kLoop>(d, total, hn::LoadU(d, strip.terms + row * strip.stride));
    } while ((row += kLanes) < strip.rows);
    return total;
  } else {
    const auto lower = FoldLanes<kLoop, kLane, 2 * kApart>(d, strip);
    if (kLane + kApart >= strip.rows) return lower;
    return Step<MergeOf(kLoop)>(d, lower, FoldLanes<kLoop, kLane + kApart, 2 * kApart>(d, strip));
  }
}

template <Loop kLoop, typename T>
void FoldSegments(Columns<T> columns, T* results) {
  const hn::CappedTag<T, kLanes> d;
  constexpr int kStep = hn::MaxLanes(d);
  // The last register overlaps the one before it, or spills into the next segment's results.
  const int last = std::max(columns.width - kStep, 0);
  for (int s = 0; s < columns.segments; ++s, results += columns.width) {
    const T* terms = columns.terms + columns.bounds[s] * columns.stride;
    const int rows = columns.bounds[s + 1] - columns.bounds[s];
    if (rows == 0) {
      std::fill_n(results, columns.width, IdentityOf<T>(kLoop));
      continue;
    }
    if (rows >= (columns.width <= 2 * kLanes ? kLeafTerms : kLongRows)) {
      FoldLong<kLoop>(terms, columns.stride, columns.width, rows, results);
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
      hn::StoreU(FoldLanes<kLoop, 0, 1>(d, strip), d, results + at);
    }
  }
}

// Goes on from the extremes of the rows before `row`. Taking a row again changes nothing.
template <Loop kLoop, typename D, typename T>
HWY_INLINE void LocateInStrip(D d, const T* terms, int64_t stride, int rows, int row, T* values,
                              T* positions) {
  auto best = row > 0 ? hn::LoadU(d, values) : hn::Set(d, IdentityOf<T>(kLoop));
  auto position = row > 0 ? hn::LoadU(d, positions) : hn::Set(d, rows > 0 ? T{0} : T{-1});
  auto here = hn::Set(d, static_cast<T>(row));
  for (int i = 0; i < rows; ++i, here = hn::Add(here, hn::Set(d, T{1}))) {
    const auto x = hn::LoadU(d, terms + i * stride);
    const auto no_better = kLoop == Loop::kMin ? hn::Ge(x, best) : hn::Le(x, best);
    position = hn::IfThenElse(hn::Or(no_better, hn::IsNaN(best)), position, here);
    best = Step<kLoop>(d, best, x);
  }
  hn::StoreU(best, d, values);
  hn::StoreU(position, d, positions);
}

template <Loop kLoop, typename T>
void LocateInColumns(Columns<T> columns, T* values, T* positions) {
  const hn::CappedTag<T, kLanes> d;
  constexpr int kStep = hn::MaxLanes(d);
  const int last = std::max(columns.width - kStep, 0);  // as in FoldSegments
  const int together = last == 0 ? kPieceTerms : kColumnStreams;
  for (int s = 0; s < columns.segments; ++s, values += columns.width, positions += columns.width) {
    const int rows = columns.bounds[s + 1] - columns.bounds[s];
    int row = 0;
    do {
      const T* terms = columns.terms + (columns.bounds[s] + row) * columns.stride;
      for (int column = 0; column < columns.width; column += kStep) {
        const int at = std::min(column, last);
        LocateInStrip<kLoop>(d, terms + at, columns.stride, std::min(together, rows - row), row,
                             values + at, positions + at);
      }
    } while ((row += together) < rows);
  }
}

template <typename T>
void Widen(const T* values, int count, double* out) {
  const hn::Rebind<T, hn::ScalableTag<double>> d;
  int i = 0;
  for (constexpr int kStep = hn::MaxLanes(d); i + kStep <= count; i += kStep) {
    StoreDoubles(d, hn::LoadU(d, values + i), out + i);
  }
  std::copy(values + i, values + count, out + i);
}

template <typename T>
void FoldColumns(Loop loop, Columns<T> columns, double* results, double* positions) {
  T values[kBlockVectors + kLanes];
  T rows[kBlockVectors + kLanes];
  VisitLoop(loop, [&]<Loop kLoop>() {
    if constexpr (kHasPosition<kLoop>) {
      if (positions) return LocateInColumns<kLoop>(columns, values, rows);
    }
    FoldSegments<kLoop>(columns, values);
  });
  Widen(values, columns.segments * columns.width, results);
  if (positions) Widen(rows, columns.segments * columns.width, positions);
}

}  // namespace

ColumnLoop<float> FloatColumnLoop() { return FoldColumns<float>; }
ColumnLoop<double> DoubleColumnLoop() { return FoldColumns<double>; }

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {

HWY_EXPORT(FloatColumnLoop);
HWY_EXPORT(DoubleColumnLoop);

template <>
ColumnLoop<float> ChooseColumnLoop() {
  return HWY_DYNAMIC_DISPATCH(FloatColumnLoop)();
}

template <>
ColumnLoop<double> ChooseColumnLoop() {
  return HWY_DYNAMIC_DISPATCH(DoubleColumnLoop)();
}

}  // namespace vecreduce::kernels::cpu
#endif
