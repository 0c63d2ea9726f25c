// Plain loops in extended precision, to compare the server's answers with.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::test {

struct FoldOptions {
  v1::Op op = v1::OP_SUM;
  bool skip_nan = false;
  int ddof = 0;
  double quantile = 0.5;
};

struct Expected {
  double value;
  double tolerance;  // what the API promises
};

// Reduces one vector. `weights` is empty or as long as `values`. `result` is the dtype of the
// answer, which sets the tolerance.
Expected ReferenceFold(const FoldOptions& options, std::span<const double> values,
                       std::span<const double> weights, DType result);

// The true sum, rounded once to FLOAT32 or FLOAT64. No partial sum may overflow a double.
double RoundedSum(std::span<const double> terms, DType result);

// The dtype of a reduction's answer.
DType ResultDType(v1::Op op, DType values, bool float_weights = false);

// For each vector, in the order of the results, the row-major positions of its elements.
using Positions = std::vector<std::vector<int64_t>>;
Positions VectorsAlong(const Shape& shape, const v1::Along& along);

// values[positions[0]], values[positions[1]] and so on.
std::vector<double> Pick(const std::vector<double>& values, const std::vector<int64_t>& positions);

}  // namespace vecreduce::test
