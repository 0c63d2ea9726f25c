// Cuts Similarity's work into slices of about a millisecond on an H100. Between two, other calls
// get the device and cancelled ones are dropped.
#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "kernels/score/pairwise.h"
#include "server/engine/batch.h"

namespace vecreduce::ops {

// What a slice streams through memory.
inline constexpr int64_t kSliceBytes = int64_t{3} << 30;
// A slice of exact scores has no more than this many.
inline constexpr int64_t kSlicePairs = int64_t{1} << 23;
// Queries that share one reading of a row in the exact kernels.
inline constexpr int64_t kTileQueries = 64;

// Counts the work enqueued since the last pause, in slices.
class Pacer {
 public:
  explicit Pacer(Batch& batch) : batch_(batch) {}

  bool Fits(double share) const { return used_ == 0 || used_ + share <= 1; }

  // Comes before work is enqueued, and pauses unless it fits. False once no job is left.
  bool Spend(double share) {
    if (!Fits(share)) {
      used_ = 0;
      any_left_ = any_left_ && batch_.Continue();
    }
    used_ += share;
    return any_left_;
  }

 private:
  Batch& batch_;
  double used_ = 0;
  bool any_left_ = true;
};

// Exact scores of `queries` by `columns` pairs.
struct ExactWork {
  int64_t queries;
  int64_t columns;
  int64_t width;
  DType score_dtype;
  bool shares_rows;  // whether a column is the same row for every query

  // In slices.
  double Share() const;

  // Calls `visit(queries, columns, share)` for parts of at most about one slice, until it returns
  // false. A query's columns come in order. Parts are at least `wide` columns across if they can.
  void Cut(int64_t wide,
           absl::FunctionRef<bool(kernels::Interval, kernels::Interval, double)> visit) const;
};

}  // namespace vecreduce::ops
