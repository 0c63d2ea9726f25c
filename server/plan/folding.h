// Which dtypes a reduction works and answers in.
#pragma once

#include <cstdint>
#include <optional>

#include "base/dtype.h"
#include "kernels/reduce/segmented.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

struct Folding {
  kernels::Fold fold = kernels::Fold::kSum;
  bool skip_nan = false;
  int32_t ddof = 0;
  DType accumulator = DType::kFloat32;  // also what the weights are converted to

  // Of the task's `values`.
  DType result() const {
    return kernels::TraitsOf(fold)->yields == kernels::Yields::kCount ? DType::kInt64 : accumulator;
  }

  void ApplyTo(kernels::SegmentedTask& task) const {
    task.fold = fold;
    task.skip_nan = skip_nan;
    task.ddof = ddof;
  }
};

// For any fold but the norms. Weights never widen a float; integers stay exact unless the fold or
// the weights bring in fractions.
inline DType AccumulatorFor(kernels::Fold fold, const Operand& values,
                            const std::optional<Operand>& weights) {
  if (values.dtype == DType::kFloat64) return DType::kFloat64;
  if (IsFloat(values.dtype)) return DType::kFloat32;
  const bool divides = kernels::TraitsOf(fold)->yields == kernels::Yields::kFraction;
  return divides || (weights && IsFloat(weights->dtype)) ? DType::kFloat64 : DType::kInt64;
}

}  // namespace vecreduce::ops
