// Sums by key are the true sum, rounded once. They and the other statistics have the same bits
// whatever the order of the rows, the way the groups are given, and the backend.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include "tests/support/grouping.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::by_key::reduce_by_key_exact_test {
namespace {

using ::testing::ElementsAre;

// Enough for unsorted keys to be summed in a table. On the CPU, variances and wide rows also need
// more than 2^15 groups for that.
constexpr int64_t kManyRows = (1 << 17) + 3;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr int64_t kMost = std::numeric_limits<int64_t>::max();

std::vector<v1::Op> Statistics(bool weighted = false) {
  if (weighted) return {v1::OP_SUM, v1::OP_MEAN, v1::OP_VARIANCE, v1::OP_COUNT};
  return {v1::OP_SUM, v1::OP_MEAN, v1::OP_MIN, v1::OP_MAX, v1::OP_VARIANCE, v1::OP_STD};
}

TestServer& OnTheCpu() {
  static auto* const server = [] {
    ServerOptions options = TestServer::DefaultOptions();
    options.backend = "cpu";
    options.cpu_threads = 3;
    return new TestServer(options);
  }();
  return *server;
}

void ExpectSame(const Reply<Request>& reply, const v1::ReduceByKeyResponse& expected) {
  ASSERT_TRUE(IsOk(reply));
  for (const auto& [name, tensor] : expected.aggregates()) {
    EXPECT_TRUE(SameBits(reply->aggregates().at(name), tensor)) << name;
  }
  EXPECT_TRUE(SameBits(reply->counts(), expected.counts()));
}

// Gives one job as offsets on either backend, and as keys in another order of the rows.
void ExpectExact(const v1::Tensor& values, const std::vector<int64_t>& keys,
                 const std::vector<double>& weights = {}, bool skip_nan = false) {
  SCOPED_TRACE(Describe(values) + (weights.empty() ? "" : " weighted"));
  const DType dtype = DTypeOf(values);
  const DType result = ResultDType(v1::OP_SUM, dtype, !weights.empty());
  const int64_t rows = std::ssize(keys);
  const int64_t width = ElementsOf(ShapeOf(values)) / rows;
  std::vector<int64_t> order(rows);
  std::iota(order.rbegin(), order.rend(), 0);
  std::ranges::stable_sort(order, [&](int64_t a, int64_t b) { return keys[a] < keys[b]; });
  std::vector<int64_t> offsets;
  std::vector<int64_t> distinct;
  std::vector<int64_t> places;
  for (int64_t i = 0; i < rows; ++i) {
    if (i == 0 || keys[order[i]] != distinct.back()) {
      offsets.push_back(i);
      distinct.push_back(keys[order[i]]);
    }
    for (int64_t column = 0; column < width; ++column) places.push_back(order[i] * width + column);
  }
  offsets.push_back(rows);
  const std::vector<double> sorted = Pick(ToDoubles(values), places);

  Request by_keys = With(Statistics(!weights.empty()), ByKeys(values, keys));
  Request by_offsets =
      With(Statistics(!weights.empty()), ByOffsets(Raw(dtype, ShapeOf(values), sorted), offsets));
  by_keys.set_skip_nan(skip_nan);
  by_offsets.set_skip_nan(skip_nan);
  std::vector<double> factors(rows, 1);
  if (!weights.empty()) {
    *by_keys.mutable_weights() = Raw(result, {rows}, weights);
    *by_offsets.mutable_weights() = Raw(result, {rows}, Pick(weights, order));
    factors = ToDoubles(by_offsets.weights());
  }
  std::vector<double> sums;
  for (size_t group = 0; group < distinct.size(); ++group) {
    for (int64_t column = 0; column < width; ++column) {
      std::vector<double> terms;
      for (int64_t row = offsets[group]; row < offsets[group + 1]; ++row) {
        const double term = sorted[row * width + column] * factors[row];
        if (!skip_nan || !std::isnan(term)) terms.push_back(term);
      }
      sums.push_back(RoundedSum(terms, result == DType::kInt64 ? DType::kFloat64 : result));
    }
  }

  TestServer& server = TestServer::Shared();
  const auto expected = server.Call(by_offsets);
  ASSERT_TRUE(IsOk(expected));
  EXPECT_TRUE(Near(expected->aggregates().at("sum"), sums));
  ExpectSame(OnTheCpu().Call(by_offsets), *expected);
  ExpectSame(server.Call(by_keys), *expected);
  for (const Request& request : {by_keys, by_offsets}) {
    const auto alone = server.Call(With({v1::OP_SUM}, request));
    ASSERT_TRUE(IsOk(alone));
    EXPECT_TRUE(SameBits(alone->values(), expected->aggregates().at("sum")));
    if (request.has_keys()) {
      EXPECT_EQ(ToInts(alone->keys()), distinct);
    }
  }
}

std::vector<double> Bell(int64_t count, uint64_t seed, double mean = 0) {
  return ToDoubles(Random(DType::kFloat64, {count}, seed, mean));
}

TEST(ExactSumTest, KnownAnswers) {
  const auto sum = [](const v1::Tensor& values) {
    const auto reply = TestServer::Shared().Call(BySize(values, kMost));
    return reply.ok() ? ToDoubles(reply->values()).at(0) : std::nan("");
  };
  EXPECT_EQ(sum(Floats({1e30F, 1, -1e30F})), 1);
  EXPECT_EQ(sum(Floats({0x1p24F, 1})), 0x1p24);
  EXPECT_EQ(sum(Floats({0x1p24F, 1, 0x1p-149F})), 0x1p24 + 2);
  EXPECT_EQ(sum(Floats({0x1p24F, 3, -0x1p-149F})), 0x1p24 + 2);
  EXPECT_EQ(sum(Floats({3e38F, 3e38F, -3e38F})), 3e38F);
  EXPECT_EQ(sum(Floats({3e38F, 3e38F})), kInfinity);
  EXPECT_EQ(sum(Doubles({1e308, 1e308, 1e150, 0x1p-1074, -1e308, -1e308, -1e150})), 0x1p-1074);
  EXPECT_EQ(sum(Doubles({-0x1p53, -1, -0x1p-1074})), -0x1p53 - 2);
  EXPECT_EQ(sum(Doubles({1e308, 1e308, -kInfinity})), -kInfinity);
}

TEST(ExactSumTest, EveryDTypeAndNumberOfGroups) {
  uint64_t seed = 0;
  for (const auto& [dtype, groups] : {std::pair{DType::kFloat32, 5},
                                      {DType::kFloat32, 35'000},
                                      {DType::kFloat16, 100'000},
                                      {DType::kBFloat16, 900},
                                      {DType::kFloat64, 35'000},
                                      {DType::kInt8, 900},
                                      {DType::kInt32, 35'000}}) {
    ++seed;
    ExpectExact(Random(dtype, {kManyRows}, seed), RandomInts(kManyRows, -3, groups, seed));
  }
}

TEST(ExactSumTest, EveryWidth) {
  ExpectExact(Random(DType::kFloat32, {kManyRows, 3}, 1), RandomInts(kManyRows, 0, 40, 2));
  ExpectExact(Random(DType::kFloat32, {kManyRows, 2}, 1), RandomInts(kManyRows, 0, 33'000, 2));
  for (const int64_t width : {2, 8, 33, 132, 300}) {
    const int64_t rows = 40'000 / width;
    std::vector<int64_t> keys = RandomInts(rows, -rows / 4, rows / 8, width);
    for (int64_t& key : keys) key = std::max<int64_t>(key, 0);  // one long group and many short
    ExpectExact(Random(DType::kFloat32, {rows, width}, width), keys);
    ExpectExact(Random(DType::kFloat16, {rows, width}, width), keys, Bell(rows, 3, 8));
  }
}

// Huge terms that cancel leave the small ones, which no double or pair of doubles would keep.
TEST(ExactSumTest, TermsOfAnyMagnitude) {
  for (const auto& [dtype, reach] : {std::pair{DType::kFloat32, 60}, {DType::kFloat64, 400}}) {
    for (const auto& [rows, groups] : {std::pair<int64_t, int64_t>{3000, 300}, {kManyRows, 7}}) {
      std::vector<double> values = Bell(rows, 1);
      std::vector<int64_t> keys = RandomInts(rows, 0, groups, 2);
      const std::vector<int64_t> exponents = RandomInts(rows, -reach, reach, 3);
      for (int64_t i = 0; i + 2 < rows; i += 3) {
        values[i] = std::ldexp(values[i], static_cast<int>(exponents[i]));
        values[i + 2] = -values[i];
        keys[i + 2] = keys[i];
      }
      ExpectExact(Raw(dtype, {rows}, values), keys);
    }
  }
}

TEST(ExactSumTest, WeightsAndNan) {
  const std::vector<int64_t> keys = RandomInts(kManyRows, 0, 500, 2);
  std::vector<double> values = Bell(kManyRows, 1);
  for (int64_t i = 0; i < 600; ++i) {
    values[i * 200] = i % 3 == 0 ? std::nan("") : (i % 3 == 1 ? kInfinity : -kInfinity);
  }
  const std::vector<double> weights = Bell(kManyRows, 3, 8);
  ExpectExact(Raw(DType::kFloat32, {kManyRows}, values), keys);
  ExpectExact(Raw(DType::kFloat32, {kManyRows}, values), keys, weights, /*skip_nan=*/true);
  ExpectExact(Raw(DType::kFloat64, {kManyRows}, values), keys, weights);
  ExpectExact(Raw(DType::kFloat32, {kManyRows}, values), RandomInts(kManyRows, 0, 33'000, 2),
              weights);
}

// A table is sized by a sample, which these rows escape.
TEST(ExactSumTest, RareKeysAndValues) {
  std::vector<double> values = Bell(kManyRows, 1);
  std::vector<int64_t> keys = RandomInts(kManyRows, 0, 100, 2);
  for (const int64_t key : {int64_t{-700}, kMost}) {
    keys[12'345] = key;
    ExpectExact(Raw(DType::kFloat32, {kManyRows}, values), keys);
  }
  Request request = ByKeys(Raw(DType::kFloat32, {kManyRows}, values), keys);
  request.set_num_groups(130);
  EXPECT_TRUE(Fails(TestServer::Shared().Call(request), absl::StatusCode::kInvalidArgument,
                    {"num_groups 130"}));
  keys[12'345] = 0;
  *request.mutable_keys() = RawInts(DType::kInt32, {kManyRows}, keys);
  Check(request);
  values[54'321] = 1e12;
  ExpectExact(Raw(DType::kFloat32, {kManyRows}, values), keys);
}

// Few of them are replaced by their ranks. With many, the attempt is given up.
TEST(ExactSumTest, KeysThatLieFarApart) {
  const v1::Tensor values = Random(DType::kFloat32, {kManyRows}, 1);
  for (const int64_t distinct : {1000, 30'000}) {
    std::vector<int64_t> keys = RandomInts(kManyRows, -distinct / 2, distinct / 2, 2);
    for (int64_t& key : keys) key *= 100'000'000'000'007;
    ExpectExact(values, keys);
    if (distinct > 1000) continue;
    Check(With({v1::OP_ARGMAX}, ByKeys(values, keys)));
    Check(ByColumns(values, {RandomInts(kManyRows, 0, 2, 3), keys}));
  }
}

TEST(ExactSumTest, IntegerSumsInATableAreTrueOrRefused) {
  std::vector<int64_t> values(kManyRows, 0);
  std::vector<int64_t> keys = RandomInts(kManyRows, 1, 3, 1);
  for (int64_t i = 0; i < 2001; ++i) {
    keys[i] = 0;
    values[i] = i <= 1000 ? kMost : -kMost;
  }
  const auto sums = [&] {
    return TestServer::Shared().Call(ByKeys(RawInts(DType::kInt64, {kManyRows}, values), keys));
  };
  const auto fitting = sums();
  ASSERT_TRUE(IsOk(fitting));
  EXPECT_THAT(ToInts(fitting->values()), ElementsAre(kMost, 0, 0));
  ++values[2000];
  EXPECT_TRUE(Fails(sums(), absl::StatusCode::kOutOfRange));
}

TEST(ExactSumTest, MeansAndVariancesAreRightWheneverTheyFit) {
  const auto expect = [](const v1::Tensor& values, const std::vector<double>& weights, double mean,
                         double deviation) {
    Request request = With({v1::OP_MEAN, v1::OP_STD}, BySize(values, kMost));
    if (!weights.empty()) *request.mutable_weights() = Doubles(weights);
    const auto reply = TestServer::Shared().Call(request);
    ASSERT_TRUE(IsOk(reply));
    EXPECT_TRUE(Near(reply->aggregates().at("mean"), {mean}, 1e-15));
    EXPECT_TRUE(Near(reply->aggregates().at("std"), {deviation}, 1e-15));
  };
  expect(Floats({0x1p127F, 0x1.8p127F}), {}, 0x1.4p127, 0x1p125);
  expect(Doubles({1.7e308, 1.7e308, -1.7e308, -1.7e308}), {}, 0, 1.7e308);
  expect(Doubles({1e-300, 3e-300}), {}, 2e-300, 1e-300);
  expect(Doubles({1e200, 3e200}), {1.5e308, 1.5e308}, 2e200, 1e200);
  expect(Doubles({1e-80, 3e-80}), {1e-300, 1e-300}, 2e-80, 1e-80);
  expect(Ints({kMost - 1, kMost - 3}), {}, 0x1p63, 1);
}

}  // namespace
}  // namespace vecreduce::test::by_key::reduce_by_key_exact_test
