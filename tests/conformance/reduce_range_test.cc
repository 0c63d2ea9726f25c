// An answer of Reduce, ReduceByKey or Normalize that fits its dtype is right, however huge or tiny
// the numbers on the way. An integer that does not fit is refused.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "tests/support/reference.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"
#include "tests/support/vector_calls.h"

namespace vecreduce::test::reduce_range_test {
namespace {

constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
constexpr auto kOutOfRange = absl::StatusCode::kOutOfRange;

// A raw vector as the first column of a matrix whose second is zeros.
v1::Tensor BesideAColumn(const v1::Tensor& tensor) {
  const int size = SizeOf(DTypeOf(tensor));
  v1::Tensor matrix;
  matrix.set_dtype(tensor.dtype());
  matrix.add_shape(ShapeOf(tensor)[0]);
  matrix.add_shape(2);
  for (size_t at = 0; at < tensor.data().size(); at += size) {
    matrix.mutable_data()->append(tensor.data(), at, size).append(size, '\0');
  }
  return matrix;
}

// The answers for one vector as a row, as a column, and as a group. The first element counts.
std::vector<absl::StatusOr<v1::Tensor>> EachWay(v1::Op op, const v1::Tensor& values,
                                                const std::optional<v1::Tensor>& weights) {
  std::vector<absl::StatusOr<v1::Tensor>> answers;
  const auto ask = [&](auto request) {
    if (weights) *request.mutable_weights() = *weights;
    const auto reply = TestServer::Shared().Call(request);
    answers.push_back(reply.ok() ? absl::StatusOr<v1::Tensor>(reply->values()) : reply.status());
  };
  ask(ReduceOf(values, op));
  ask(ReduceOf(BesideAColumn(values), op, AlongAxis(0)));
  v1::ReduceByKeyRequest grouped;
  grouped.set_op(op);
  *grouped.mutable_values() = values;
  *grouped.mutable_keys() = Ints(std::vector<int64_t>(ShapeOf(values)[0], 7));
  ask(grouped);
  return answers;
}

void ExpectInteger(v1::Op op, const std::vector<int64_t>& values,
                   const std::vector<int64_t>& weights, std::optional<int64_t> expected) {
  SCOPED_TRACE(testing::Message() << v1::Op_Name(op) << " of " << testing::PrintToString(values));
  const Shape shape = {std::ssize(values)};
  std::optional<v1::Tensor> sent;
  if (!weights.empty()) sent = RawInts(DType::kInt64, shape, weights);
  for (const auto& answer : EachWay(op, RawInts(DType::kInt64, shape, values), sent)) {
    if (!expected) {
      EXPECT_TRUE(Fails(answer, kOutOfRange, {"INT64", "FLOAT64"}));
      continue;
    }
    ASSERT_TRUE(IsOk(answer));
    EXPECT_EQ(ToInts(*answer).at(0), *expected);
  }
}

TEST(IntegerRangeTest, SumsAreTrueOrRefused) {
  ExpectInteger(v1::OP_SUM, std::vector<int64_t>(6, 1'700'000'000'000'000'000), {}, std::nullopt);
  ExpectInteger(v1::OP_SUM, {kMost, 1}, {}, std::nullopt);
  ExpectInteger(v1::OP_SUM, {kLeast, -1}, {}, std::nullopt);
  ExpectInteger(v1::OP_SUM, {kMost, kMost, 2}, {}, std::nullopt);  // 2^64
  ExpectInteger(v1::OP_SUM, {kMost, 1, -1}, {}, kMost);
  ExpectInteger(v1::OP_SUM, {kLeast, kLeast, kMost, 1}, {}, kLeast);
  std::vector<int64_t> rising_then_falling(40'001, kMost);
  std::fill_n(rising_then_falling.begin() + 20'000, 20'000, -kMost);
  ExpectInteger(v1::OP_SUM, rising_then_falling, {}, kMost);
  rising_then_falling.push_back(1);
  ExpectInteger(v1::OP_SUM, rising_then_falling, {}, std::nullopt);
}

TEST(IntegerRangeTest, WeightedSumsAreTrueOrRefused) {
  ExpectInteger(v1::OP_SUM, {kMost, kMost, 5}, {kMost, -kMost, 3}, 15);
  ExpectInteger(v1::OP_SUM, {int64_t{1} << 32}, {int64_t{1} << 32}, std::nullopt);
  const std::vector<int64_t> four(4, kLeast);
  ExpectInteger(v1::OP_SUM, four, four, std::nullopt);  // 2^128
  std::vector<int64_t> weights(600, kMost);
  std::fill_n(weights.begin(), 300, -kMost);
  ++weights[0];
  ExpectInteger(v1::OP_SUM, std::vector<int64_t>(600, kMost), weights, kMost);
}

TEST(IntegerRangeTest, ProductsAreTrueOrRefused) {
  std::vector<int64_t> factors(20);
  std::iota(factors.begin(), factors.end(), 1);
  ExpectInteger(v1::OP_PRODUCT, factors, {}, 2'432'902'008'176'640'000);
  factors.push_back(21);
  ExpectInteger(v1::OP_PRODUCT, factors, {}, std::nullopt);
  factors.resize(20'000, -3);
  factors.push_back(0);
  ExpectInteger(v1::OP_PRODUCT, factors, {}, 0);
  ExpectInteger(v1::OP_PRODUCT, std::vector<int64_t>(63, -2), {}, kLeast);
  ExpectInteger(v1::OP_PRODUCT, std::vector<int64_t>(63, 2), {}, std::nullopt);
  ExpectInteger(v1::OP_PRODUCT, std::vector<int64_t>(64, 2), {}, std::nullopt);
  ExpectInteger(v1::OP_PRODUCT, {kLeast, -1, -1}, {}, kLeast);
  ExpectInteger(v1::OP_PRODUCT, {kMost, 3}, {kMost, 0}, 0);
  ExpectInteger(v1::OP_PRODUCT, {kMost, 1}, {1, 2}, std::nullopt);
}

TEST(IntegerRangeTest, WeightedTermsNeverWrap) {
  const std::vector<int64_t> large = {int64_t{1} << 32, 1};
  ExpectInteger(v1::OP_COUNT_NONZERO, large, large, 2);
  ExpectInteger(v1::OP_MAX, large, large, std::nullopt);
  ExpectInteger(v1::OP_MIN, large, {-(int64_t{1} << 31), 1}, kLeast);
  v1::ArgMaxRequest request;
  *request.mutable_input() = *request.mutable_weights() = Ints(large);
  for (const int k : {0, 2}) {
    request.set_k(k);
    EXPECT_TRUE(Fails(TestServer::Shared().Call(request), kOutOfRange)) << k;
  }
}

TEST(IntegerRangeTest, AnOverflowStoresNothingAndSparesItsBatch) {
  v1::ReduceRequest bad = ReduceOf(Ints({kMost, 1}));
  (*bad.mutable_output()->mutable_store())["values"] = "overflowed";
  const v1::ReduceRequest good = ReduceOf(Ints({kMost, -1}));
  const auto replies = TestServer::Shared().CallTogether(std::vector{good, bad, good});
  EXPECT_TRUE(Fails(replies[1], kOutOfRange));
  for (const int i : {0, 2}) {
    ASSERT_TRUE(IsOk(replies[i]));
    EXPECT_THAT(ToInts(replies[i]->values()), testing::ElementsAre(kMost - 1));
  }
  EXPECT_TRUE(
      Fails(TestServer::Shared().Call(ReduceOf(Named("overflowed"))), absl::StatusCode::kNotFound));
}

TEST(IntegerRangeTest, VarianceOfNanosecondTimes) {
  for (const int64_t length : {2, 100, 20'000}) {
    std::vector<int64_t> times = RandomInts(length, 0, 1000, length);
    const std::vector<double> since_start(times.begin(), times.end());
    const double expected =
        ReferenceFold({v1::OP_VARIANCE}, since_start, {}, DType::kFloat64).value;
    for (int64_t& time : times) time += 1'700'000'000'000'000'000;
    for (const auto& answer :
         EachWay(v1::OP_VARIANCE, RawInts(DType::kInt64, {length}, times), {})) {
      ASSERT_TRUE(IsOk(answer));
      EXPECT_NEAR(ToDoubles(*answer).at(0), expected, 1e-10 * expected) << length;
    }
  }
}

// `order` has the positions from the greatest product to the least, of which no two are equal.
void ExpectRanking(const v1::Tensor& values, const v1::Tensor& weights,
                   std::vector<int64_t> order) {
  for (const v1::Op op : {v1::OP_ARGMAX, v1::OP_ARGMIN}) {
    for (const auto& answer : EachWay(op, values, weights)) {
      ASSERT_TRUE(IsOk(answer));
      EXPECT_EQ(ToInts(*answer).at(0), order[0]);
    }
    v1::ArgMaxRequest request;
    *request.mutable_input() = values;
    *request.mutable_weights() = weights;
    request.set_smallest(op == v1::OP_ARGMIN);
    for (const int k : {1, static_cast<int>(order.size())}) {
      request.set_k(k);
      const auto reply = TestServer::Shared().Call(request);
      ASSERT_TRUE(IsOk(reply));
      EXPECT_EQ(ToInts(reply->indices()), std::vector(order.begin(), order.begin() + k));
    }
    std::ranges::reverse(order);
  }
}

TEST(IntegerRangeTest, RankingWithFloatWeightsKeepsEveryDigit) {
  constexpr int64_t kTime = 1'700'000'000'000'000'000;
  const v1::Tensor times =
      RawInts(DType::kInt64, {5}, {kTime, kTime + 1, kTime - 1, kMost - 1, kMost});
  ExpectRanking(times, Raw(DType::kFloat64, {5}, {1, 1, 1, 1, 1}), {4, 3, 1, 0, 2});
  ExpectRanking(times, Raw(DType::kFloat64, {5}, {0.1, 0.1, 0.1, -0.3, -0.3}), {1, 0, 2, 3, 4});
}

class FloatRangeTest : public testing::TestWithParam<DType> {
 protected:
  bool single() const { return GetParam() == DType::kFloat32; }
  // The greatest power of two, and the least normal one.
  int top() const { return single() ? 127 : 1023; }
  int bottom() const { return 1 - top(); }

  v1::Tensor Vector(const std::vector<double>& values) const {
    return Raw(GetParam(), {std::ssize(values)}, values);
  }

  // From 1/2 to 1 times two to this power.
  v1::Tensor Around(int exponent, int64_t length, uint64_t seed) const {
    std::vector<double> values;
    for (const int64_t i : RandomInts(length, 1 << 30, int64_t{1} << 31, seed)) {
      values.push_back(std::ldexp(static_cast<double>(i), exponent - 31));
    }
    return Vector(values);
  }

  void Check(v1::Op op, const v1::Tensor& values, const std::optional<v1::Tensor>& weights = {},
             std::optional<double> known = {}) const {
    Expected expected = ReferenceFold(
        {op}, ToDoubles(values), weights ? ToDoubles(*weights) : std::vector<double>(), GetParam());
    if (known) expected = {*known, 0};
    const double rounded = single() ? static_cast<float>(expected.value) : expected.value;
    const double least = single() ? 0x1p-149 : 0x1p-1074;
    for (const auto& answer : EachWay(op, values, weights)) {
      ASSERT_TRUE(IsOk(answer));
      const double got = ToDoubles(*answer).at(0);
      ASSERT_TRUE(got == rounded || (std::isfinite(got) &&
                                     std::abs(got - expected.value) <= expected.tolerance + least))
          << v1::Op_Name(op) << " of " << Describe(values) << " from " << ToDoubles(values)[0]
          << " weighing " << (weights ? ToDoubles(*weights)[0] : 1) << " is " << got << ", not "
          << expected.value;
    }
  }
};

TEST_P(FloatRangeTest, PartialSumsMayOverflow) {
  const double huge = std::ldexp(1.75, top());
  Check(v1::OP_MEAN, Vector({huge, huge}), {}, huge);
  Check(v1::OP_VARIANCE, Vector({huge, huge, huge}), {}, 0);
  for (const double size : {huge, std::ldexp(1.75, bottom())}) {
    Check(v1::OP_STD, Vector({size, -size}), {}, size);
  }
  std::vector<double> values(20'001, huge);
  std::fill_n(values.begin(), 10'000, -huge);
  Check(v1::OP_SUM, Vector(values), {}, huge);
  values[0] = std::numeric_limits<double>::infinity();
  Check(v1::OP_SUM, Vector(values), {}, values[0]);
}

TEST_P(FloatRangeTest, WeightedTermsMayCancel) {
  const double large = std::ldexp(1.3, top() / 2 + 3);
  for (const v1::Op op : {v1::OP_SUM, v1::OP_MEAN}) {
    Check(op, Vector({large, -large}), Vector({large, large}), 0);
    Check(op, Vector({3, -3}), Vector({2, 2}), 0);
  }
}

TEST_P(FloatRangeTest, RankingGoesByTrueProducts) {
  for (const int exponent : {bottom(), top() - 2}) {
    const double unit = std::ldexp(1, exponent);
    ExpectRanking(Vector({unit, 2 * unit, -unit, 0, 1.5 * unit, unit}),
                  Vector({unit, unit, unit, unit, unit, -2 * unit}), {1, 4, 0, 3, 2, 5});
  }
  const double step = single() ? 0x1p-23 : 0x1p-30;  // both products round to 1
  ExpectRanking(Vector({1 + step, 1}), Vector({1 - step, 1}), {1, 0});
}

TEST_P(FloatRangeTest, StatisticsAtEveryScale) {
  const std::vector<int> exponents = {bottom() - 9, bottom() / 2 - 5, 0, top() / 2 + 2, top()};
  for (const int64_t length : {3, 700, 9'000}) {
    for (const int exponent : exponents) {
      const v1::Tensor values = Around(exponent, length, 1);
      for (const v1::Op op : {v1::OP_SUM, v1::OP_MEAN, v1::OP_VARIANCE}) {
        Check(op, values);
        for (size_t i = 0; length < 9'000 && i < exponents.size(); ++i) {
          Check(op, values, Around(exponents[i], length, 2));
        }
      }
    }
  }
}

TEST_P(FloatRangeTest, StretchesOfDifferentScalesMerge) {
  const double large = std::ldexp(1, top() / 2 + 3);
  const double small = std::ldexp(1, bottom() / 2 + 3);
  std::vector<double> values(9'000, small);
  std::fill_n(values.begin() + 300, 8'400, 3 * small);
  Check(v1::OP_VARIANCE, Vector(values));
  values[8'500] = large;
  Check(v1::OP_VARIANCE, Vector(values));
  // A weight of zero hides an element, however far it lies.
  const double huge = std::ldexp(1.75, top());
  Check(v1::OP_VARIANCE, Vector({huge, -huge, -huge}), Vector({0, 1, 1}), 0);
  Check(v1::OP_COUNT_NONZERO, Vector({small * small, 0}), Vector({small * small, 1}), 1);
}

TEST_P(FloatRangeTest, PartialProductsMayOverflowOrUnderflow) {
  for (const int half : {3, 40, 9'000}) {
    for (const int sign : {1, -1}) {
      std::vector<double> values(half, std::ldexp(1, sign * (top() - 9)));
      values.resize(2 * half, 1 / values[0]);
      values.push_back(-3);
      Check(v1::OP_PRODUCT, Vector(values), {}, -3);
      Check(v1::OP_PRODUCT, Vector(values), Vector(values), 9);
    }
  }
}

TEST_P(FloatRangeTest, NormsOfWeightedTermsAtEveryScale) {
  for (const v1::Norm norm : kEveryNorm) {
    for (const int64_t length : {3, 9'000}) {
      for (const auto& [of_values, of_weights] : {std::pair{top(), top()},
                                                  {top(), bottom()},
                                                  {bottom(), bottom()},
                                                  {bottom() / 2, bottom() / 2 - 9}}) {
        const v1::Tensor values = Around(of_values, length, 1);
        const v1::Tensor weights = Around(of_weights, length, 2);
        ASSERT_TRUE(AnswersRight(Weighted(NormalizeOf(values, norm), weights))) << of_values;
        ASSERT_TRUE(AnswersRight(
            Weighted(NormalizeOf(BesideAColumn(values), norm, AlongAxis(0)), weights)));
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, FloatRangeTest, testing::Values(DType::kFloat32, DType::kFloat64),
                         [](const auto& info) { return NameOf(info.param); });

}  // namespace
}  // namespace vecreduce::test::reduce_range_test
