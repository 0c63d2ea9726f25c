// Reduce with a list of operators, and weights that broadcast.
#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "tests/support/reference.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"
#include "tests/support/vector_calls.h"

namespace vecreduce::test::reduce_aggregates_test {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

const std::vector<std::pair<v1::Op, std::string>> kNames = {
    {v1::OP_SUM, "sum"},       {v1::OP_STD, "std"},       {v1::OP_COUNT, "count"},
    {v1::OP_ARGMAX, "argmax"}, {v1::OP_MEAN, "mean"},     {v1::OP_ARGMIN, "argmin"},
    {v1::OP_MIN, "min"},       {v1::OP_MEDIAN, "median"}, {v1::OP_QUANTILE, "quantile"}};

// Asks for all of the above that suit the request, whose weights are shaped like its input.
void CheckEveryAggregate(v1::ReduceRequest request, const v1::Tensor& row_major) {
  SCOPED_TRACE(Describe(request.input()) + " along " +
               request.along().ShortDebugString().substr(0, 20));
  request.clear_op();
  const size_t count = kNames.size() - (request.has_weights() ? 2 : 0);
  for (size_t i = 0; i < count; ++i) request.add_ops(kNames[i].first);
  const std::vector<double> quantiles = {0, 0.3, 1};
  if (!request.has_weights()) request.mutable_quantiles()->Add(quantiles.begin(), quantiles.end());
  const auto reply = TestServer::Shared().Call(request);
  ASSERT_TRUE(IsOk(reply));
  EXPECT_FALSE(reply->has_values());

  const std::vector<double> values = ToDoubles(row_major);
  const auto weights = request.has_weights() ? ToDoubles(request.weights()) : std::vector<double>();
  for (size_t i = 0; i < count; ++i) {
    const auto& [op, name] = kNames[i];
    const DType dtype = ResultDType(op, DTypeOf(row_major));
    std::vector<double> expected;
    std::vector<double> tolerances;
    for (const auto& positions : VectorsAlong(ShapeOf(row_major), request.along())) {
      for (const double quantile : op == v1::OP_QUANTILE ? quantiles : std::vector{0.5}) {
        const Expected fold = ReferenceFold(
            {op, request.skip_nan(), request.ddof(), quantile}, Pick(values, positions),
            weights.empty() ? weights : Pick(weights, positions), dtype);
        expected.push_back(fold.value);
        tolerances.push_back(fold.tolerance);
      }
    }
    EXPECT_EQ(DTypeOf(reply->aggregates().at(name)), dtype) << name;
    ASSERT_TRUE(Within(reply->aggregates().at(name), expected, tolerances)) << name;
  }
}

TEST(ReduceAggregatesTest, OfAKnownVector) {
  v1::ReduceRequest request = ReduceOf(Floats({1, 7, 7, 1}), v1::OP_STD);
  EXPECT_TRUE(Near(Reduced(request), {3}));
  request.set_op(v1::OP_ARGMAX);
  EXPECT_EQ(Describe(Reduced(request)), "INT64 [1]");
  EXPECT_TRUE(Near(Reduced(request), {1}));
  request.set_op(v1::OP_QUANTILE);
  request.add_quantiles(0.5);
  request.add_quantiles(1);
  EXPECT_EQ(Describe(Reduced(request)), "FLOAT32 [2]");
  EXPECT_TRUE(Near(Reduced(request), {4, 7}));
  *request.mutable_input() = Floats({1, 2, 3}, {3, 1});
  EXPECT_EQ(Describe(Reduced(request)), "FLOAT32 [3, 2]");
}

TEST(ReduceAggregatesTest, AlongEveryAxisInEitherOrder) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kInt8}) {
    for (const Shape& shape : {Shape{5, 300}, {3, 4, 5}, {0, 2}}) {
      const v1::Tensor input = Random(dtype, shape, 1);
      for (const v1::Tensor& form : {input, AsColumnMajor(input)}) {
        for (const v1::Along& along : {AlongAxis(0), AlongAxis(1), AlongAll()}) {
          CheckEveryAggregate(ReduceOf(form, v1::OP_SUM, along), input);
        }
      }
    }
  }
}

TEST(ReduceAggregatesTest, RaggedWithNan) {
  std::vector<double> values = ToDoubles(Random(DType::kFloat32, {9'008}, 2));
  values[1] = values[5] = values[8'000] = kNan;
  const v1::Tensor input = Raw(DType::kFloat32, {9'008}, values);
  v1::ReduceRequest request = ReduceOf(input, v1::OP_SUM, AlongLengths({0, 5, 1, 2, 9'000}));
  request.set_ddof(1);
  CheckEveryAggregate(request, input);
  request.set_skip_nan(true);
  CheckEveryAggregate(request, input);
}

// Sums then work in INT64 and means in FLOAT64, each with its own copy of the weights.
TEST(ReduceAggregatesTest, IntegersWithIntegerWeights) {
  const v1::Tensor input = Random(DType::kInt32, {40, 6}, 3);
  const v1::Tensor weights = WeightsFor(v1::OP_SUM, DType::kInt8, {40, 6}, 4);
  for (const int axis : {0, 1}) {
    CheckEveryAggregate(Weighted(ReduceOf(input, v1::OP_SUM, AlongAxis(axis)), weights), input);
  }
}

// `weights`, seen in the shape `aligned`, with each of its elements repeated to fill `shape`.
v1::Tensor Repeated(const v1::Tensor& weights, const Shape& aligned, const Shape& shape) {
  const std::vector<double> given = ToDoubles(weights);
  std::vector<double> repeated;
  for (int64_t i = 0; i < shape[0]; ++i) {
    for (int64_t j = 0; j < shape[1]; ++j) {
      for (int64_t k = 0; k < shape[2]; ++k) {
        repeated.push_back(
            given[(i % aligned[0] * aligned[1] + j % aligned[1]) * aligned[2] + k % aligned[2]]);
      }
    }
  }
  return Raw(DTypeOf(weights), shape, repeated);
}

void ExpectAsIfRepeated(const v1::Tensor& input, const v1::Along& along, const Shape& given,
                        const Shape& aligned) {
  SCOPED_TRACE(ToString(given) + " along " + along.ShortDebugString());
  const v1::Tensor weights = WeightsFor(v1::OP_MEAN, DType::kFloat64, given, 5);
  const v1::Tensor repeated = Repeated(weights, aligned, ShapeOf(input));
  for (const v1::Tensor& form : {weights, Resident(weights), AsColumnMajor(weights)}) {
    const v1::ReduceRequest mean = ReduceOf(input, v1::OP_MEAN, along);
    ASSERT_TRUE(SameBits(Reduced(Weighted(mean, form)), Reduced(Weighted(mean, repeated))));
  }
  const v1::NormalizeRequest unit = NormalizeOf(input, v1::NORM_L2, along);
  ASSERT_TRUE(SameBits(Normalized(Weighted(unit, weights)).normalized(),
                       Normalized(Weighted(unit, repeated)).normalized()));
  v1::ArgMaxRequest best;
  *best.mutable_input() = input;
  *best.mutable_along() = along;
  best.set_k(2);
  const auto got = TestServer::Shared().Call(Weighted(best, weights));
  const auto expected = TestServer::Shared().Call(Weighted(best, repeated));
  ASSERT_TRUE(IsOk(got) && IsOk(expected));
  ASSERT_TRUE(SameBits(got->values(), expected->values()));
}

TEST(BroadcastWeightsTest, AlongAnyAxes) {
  const v1::Tensor input = Random(DType::kFloat32, {3, 40, 5}, 6);
  for (int ones = 0; ones < 8; ++ones) {
    const Shape shape = {ones & 1 ? 1 : 3, ones & 2 ? 1 : 40, ones & 4 ? 1 : 5};
    for (const v1::Along& along : {AlongAxis(0), AlongAxis(1), AlongAxis(2), AlongAll()}) {
      ExpectAsIfRepeated(ones % 3 == 0 ? AsColumnMajor(input) : input, along, shape, shape);
    }
  }
}

TEST(BroadcastWeightsTest, FewerAxesEndAtTheVectorsOrElseAtTheLast) {
  const v1::Tensor tokens = Random(DType::kFloat64, {3, 40, 5}, 7);
  ExpectAsIfRepeated(tokens, AlongAxis(1), {3, 40}, {3, 40, 1});
  ExpectAsIfRepeated(tokens, AlongAxis(1), {40, 5}, {1, 40, 5});
  ExpectAsIfRepeated(tokens, AlongAxis(0), {5}, {1, 1, 5});
  ExpectAsIfRepeated(tokens, AlongAll(), {1}, {1, 1, 1});
  const v1::Tensor cube = Random(DType::kFloat32, {4, 4, 4}, 8);
  ExpectAsIfRepeated(cube, AlongAxis(1), {4, 4}, {4, 4, 1});
  ExpectAsIfRepeated(cube, AlongAxis(0), {4}, {4, 1, 1});
  ExpectAsIfRepeated(Random(DType::kFloat32, {0, 4, 2}, 9), AlongAxis(1), {2}, {1, 1, 2});
}

}  // namespace
}  // namespace vecreduce::test::reduce_aggregates_test
