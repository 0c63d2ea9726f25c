// The inner loops of the segmented walk, compiled for each instruction set, and the order in which
// they combine a vector's terms.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/reduce/run.h"

namespace vecreduce::kernels::cpu {

// The order. Editing these changes the last bits of answers.
//
// A vector is cut, from its start, into pieces, and a piece into leaves. Term i of a leaf goes to
// lane i % kLanes. The upper half of the lanes is merged into the lower until one is left. Leaves
// are merged one after another in double, and pieces pairwise.
inline constexpr int kLanes = 16;
inline constexpr int kLeafTerms = 256;
inline constexpr int kPieceTerms = 8192;

// Scheduling only: how many vectors a loop takes at once.
inline constexpr int kBlockVectors = 2048;

using reduce::IsNan;

// The loop that joins two partial results of `loop`.
constexpr Loop MergeOf(Loop loop) {
  if (loop == Loop::kSumAbs || loop == Loop::kSumSquares) return Loop::kSum;
  return loop == Loop::kMaxAbs ? Loop::kMax : loop;
}

template <typename T>
constexpr T IdentityOf(Loop loop) {
  if (loop == Loop::kMin) return std::numeric_limits<T>::infinity();
  return loop == Loop::kMax ? -std::numeric_limits<T>::infinity() : 0;
}

// Whether `later` takes the place of `earlier` as the minimum or maximum.
inline bool Beats(Loop loop, double later, double earlier) {
  return loop == Loop::kMin ? reduce::Displaces(-later, -earlier)
                            : reduce::Displaces(later, earlier);
}

// Joins two partial results of `loop`.
inline double Merge(Loop loop, double earlier, double later) {
  if (MergeOf(loop) == Loop::kSum) return earlier + later;
  return Beats(loop, later, earlier) ? later : earlier;
}

// Calls `visit` with `loop` as a constant.
template <int kNumber = 0, typename Visitor>
void VisitLoop(Loop loop, const Visitor& visit) {
  if constexpr (Loop{kNumber} != Loop::kNone) {
    if (loop == Loop{kNumber}) return visit.template operator()<Loop{kNumber}>();
    VisitLoop<kNumber + 1>(loop, visit);
  }
}

// Vectors of up to a piece that lie end to end, or with `gap` elements between them. The kLanes
// elements after the last must be readable, and do not count.
template <typename T>
struct RowVectors {
  const T* terms;
  const int32_t* bounds;  // [count + 1]: 0 and the running total of the lengths
  int count;
  int longest;  // no vector is longer
  int64_t gap = 0;

  const T* start(int v) const { return terms + bounds[v] + v * gap; }
  int length(int v) const { return bounds[v + 1] - bounds[v]; }
  bool all_longest() const { return bounds[count] == count * longest; }
  bool has_lone_terms() const { return longest == 1 && gap == 0 && all_longest(); }
};

// Consecutive segments of up to a leaf, each of `width` vectors that lie side by side. If `width`
// is below kLanes, then kLanes elements must be readable after the last.
template <typename T>
struct Columns {
  const T* terms;
  int64_t stride;
  int width;
  const int32_t* bounds;  // [segments + 1]: 0 and the running total of the rows
  int segments;
};

// T is float or double. Minima and maxima propagate NaN, and with them `positions` may be set:
// where each result first occurs, or -1.
template <typename T>
using ColumnLoop = void (*)(Loop loop, Columns<T> columns, double* results, double* positions);

template <typename T>
struct RowLoops {
  void (*fold)(Loop loop, RowVectors<T> rows, double* results, double* positions);
  // Writes each vector over its divisor, laid out like the terms, which have no gap.
  void (*divide_rows)(RowVectors<T> rows, const T* divisors, T* out);
  // The same with a divisor for each term.
  void (*divide_each)(const T* terms, const T* divisors, int count, T* out);
};

// For this processor.
template <typename T>
ColumnLoop<T> ChooseColumnLoop();
template <typename T>
const RowLoops<T>& ChooseRowLoops();

}  // namespace vecreduce::kernels::cpu
