// The inner loops for vectors that lie side by side. They keep the order of segmented_loops.h.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/reduce/cpu/loops.h"

namespace vecreduce::kernels::cpu {

// Scheduling only: columns of up to this many rows are folded in registers.
constexpr int ShortColumnRows(int width) { return width <= 2 * kLanes ? kLeafTerms : 48; }

// Up to a leaf of each of `width` vectors that lie side by side.
template <typename T>
struct Columns {
  const T* terms;
  int64_t stride;
  int rows;
  int width;
};

// Consecutive segments of `width` such vectors each. If `width` is below kLanes, then kLanes
// elements must be readable after the last, and writable after the results.
template <typename T>
struct ColumnSegments {
  const T* terms;
  int64_t stride;
  int width;
  const int32_t* bounds;  // [segments + 1]: 0 and the running total of the rows
  int segments;
};

template <typename T>
struct ColumnLoops {
  struct ForOp {
    // Folds row r into row r % kLanes of `lanes`, [kLanes, width].
    void (*fold_into_lanes)(Columns<T> columns, T* lanes);
    // For segments of up to ShortColumnRows. `results` is [segments, width].
    void (*fold_short)(ColumnSegments<T> columns, T* results);
    // For kMin and kMax: each vector's extreme, and the row that first has it or -1. A lone segment
    // may come in parts, each of which goes on from the results of the `earlier` rows.
    void (*locate)(ColumnSegments<T> columns, int earlier, T* values, T* positions);
  };

  const ForOp& operator[](Op op) const { return ops[static_cast<int>(op)]; }

  std::array<ForOp, kOps> ops;
};

// The loops for this processor. T is float, double or int64_t.
template <typename T>
const ColumnLoops<T>& ChooseColumnLoops();

}  // namespace vecreduce::kernels::cpu
