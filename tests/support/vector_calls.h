// Normalize and Reduce requests, and checks of their replies against the reference.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::test {

inline constexpr v1::Op kEveryOp[] = {v1::OP_SUM,     v1::OP_MEAN,    v1::OP_MIN,
                                      v1::OP_MAX,     v1::OP_PRODUCT, v1::OP_COUNT_NONZERO,
                                      v1::OP_VARIANCE};
inline constexpr v1::Norm kEveryNorm[] = {v1::NORM_L2, v1::NORM_L1, v1::NORM_MAX};

v1::Along AlongAxis(int axis);
v1::Along AlongAll();
// Offsets that make vectors of these lengths.
v1::Along AlongLengths(const std::vector<int64_t>& lengths);

// Each asks for a raw reply.
v1::ReduceRequest ReduceOf(const v1::Tensor& input, v1::Op op = v1::OP_SUM,
                           const v1::Along& along = {});
v1::NormalizeRequest NormalizeOf(const v1::Tensor& input, v1::Norm norm = v1::NORM_L2,
                                 const v1::Along& along = {});

template <typename Request>
Request Weighted(Request request, const v1::Tensor& weights) {
  *request.mutable_weights() = weights;
  return request;
}

// Random values on which a wrong answer shows: products stay in range, and counts meet zeros.
v1::Tensor ValuesFor(v1::Op op, DType dtype, const Shape& shape, uint64_t seed);
// Positive, and likewise.
v1::Tensor WeightsFor(v1::Op op, DType dtype, const Shape& shape, uint64_t seed);

// The lengths at which either backend changes how it walks a vector, with their neighbours.
std::vector<int64_t> BoundaryLengths();
// Short and empty vectors with a few long ones among them, and empty ones at both ends.
std::vector<int64_t> RaggedLengths(int64_t count, int64_t longest, uint64_t seed);

// Calls the shared server and checks the reply's dtypes, shapes and values. The request's tensors
// carry their elements.
testing::AssertionResult AnswersRight(const v1::ReduceRequest& request);
testing::AssertionResult AnswersRight(const v1::NormalizeRequest& request);

// The shared server's reply. A call that fails also fails the test.
v1::Tensor Reduced(const v1::ReduceRequest& request);
v1::NormalizeResponse Normalized(const v1::NormalizeRequest& request);

}  // namespace vecreduce::test
