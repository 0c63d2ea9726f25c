#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <tuple>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::score_features_test {
namespace {

using ::testing::ElementsAre;
using Request = v1::ScoreFeaturesRequest;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Has unused places, but never a whole row of them.
v1::Tensor RandomSide(int64_t features, int64_t width, int64_t columns, uint64_t seed) {
  std::vector<int64_t> side = RandomInts(features * width, 0, columns, seed);
  for (int64_t f = 0; width > 1 && f < features; f += 2) side[f * width + f / 2 % width] = -1;
  return RawInts(DType::kInt32, {features, width}, side);
}

Request Scoring(const v1::Tensor& samples, int64_t features, int64_t high = 2, int64_t low = 3) {
  const Shape shape = ShapeOf(samples);
  Request request;
  *request.mutable_samples() = samples;
  *request.mutable_high() = RandomSide(features, high, shape[1], 1);
  *request.mutable_low() = RandomSide(features, low, shape[1], 2);
  *request.mutable_labels() = RawInts(DType::kInt8, {shape[0]}, RandomInts(shape[0], -1, 2, 3));
  return request;
}

// Fires if every high column exceeds every low one, which no NaN does.
bool Fires(const double* sample, const int64_t* high, int64_t p, const int64_t* low, int64_t q) {
  for (int64_t i = 0; i < p; ++i) {
    for (int64_t j = 0; j < q; ++j) {
      if (high[i] >= 0 && low[j] >= 0 && !(sample[high[i]] > sample[low[j]])) return false;
    }
  }
  return true;
}

std::vector<double> ReferenceErrors(const Request& request) {
  const int64_t rows = ShapeOf(request.samples())[0];
  const int64_t columns = ShapeOf(request.samples())[1];
  const int64_t p = ShapeOf(request.high())[1];
  const int64_t q = ShapeOf(request.low())[1];
  const std::vector<double> ones(rows, 1);
  const std::vector<double> samples = ToDoubles(request.samples());
  const std::vector<double> labels = request.has_labels() ? ToDoubles(request.labels()) : ones;
  const std::vector<double> weights = request.has_weights() ? ToDoubles(request.weights()) : ones;
  const std::vector<int64_t> high = ToInts(request.high());
  const std::vector<int64_t> low = ToInts(request.low());
  std::vector<double> errors(ShapeOf(request.high())[0]);
  for (int64_t f = 0; f < std::ssize(errors); ++f) {
    long double error = 0;
    for (int64_t row = 0; row < rows; ++row) {
      const bool fires = Fires(&samples[row * columns], &high[f * p], p, &low[f * q], q);
      if (fires != (labels[row] > 0)) error += weights[row];
    }
    errors[f] = static_cast<double>(error);
  }
  return errors;
}

// Float weights must be positive, so that the tolerance can be relative.
void Check(const Request& request, DType errors = DType::kInt64) {
  SCOPED_TRACE(absl::StrCat(Describe(request.samples()), " high ", Describe(request.high())));
  const auto reply = TestServer::Shared().Call(request);
  ASSERT_TRUE(IsOk(reply));
  EXPECT_EQ(DTypeOf(reply->errors()), errors);
  EXPECT_EQ(ShapeOf(reply->errors()), Shape{ShapeOf(request.high())[0]});
  const double rtol = errors == DType::kFloat32 ? 2e-6 : errors == DType::kFloat64 ? 1e-14 : 0;
  EXPECT_TRUE(Near(reply->errors(), ReferenceErrors(request), rtol));
}

TEST(ScoreFeaturesTest, WeighsMissesAndFalseAlarms) {
  Request request;
  *request.mutable_samples() = Ints({5, 4, 1, 2, 9, 2, 0, 1, 7}, {3, 3});
  *request.mutable_high() = Ints({0, 1, -1, 2}, {2, 2});
  *request.mutable_low() = Ints({2, 0}, {2, 1});
  const auto errors = [&] {
    const auto reply = TestServer::Shared().Call(request);
    return reply.ok() ? ToInts(reply->errors()) : std::vector<int64_t>{};
  };
  EXPECT_THAT(errors(), ElementsAre(2, 2));  // each fires on one sample; a tie does not fire
  *request.mutable_labels() = Floats({0.5, 0, -1});
  *request.mutable_weights() = Ints({1, 10, (int64_t{1} << 60) + 100});
  EXPECT_THAT(errors(), ElementsAre(0, (int64_t{1} << 60) + 101));
}

TEST(ScoreFeaturesTest, IntegerErrorsAreTrueOrRefused) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  Request request;
  *request.mutable_samples() = Ints({1, 0, 0, 0, 0, 0}, {3, 2});
  *request.mutable_high() = Ints({0, 1}, {2, 1});
  *request.mutable_low() = Ints({1, 0}, {2, 1});
  const auto call = [&](const std::vector<int64_t>& weights) {
    *request.mutable_weights() = Ints(weights);
    return TestServer::Shared().Call(request);
  };
  EXPECT_THAT(ToInts(call({kMost, kMost, -kMost}).value().errors()), ElementsAre(0, kMost));
  EXPECT_THAT(ToInts(call({-1, -kMost, 0}).value().errors()), ElementsAre(-kMost, -kMost - 1));
  EXPECT_TRUE(Fails(call({1, kMost, 0}), absl::StatusCode::kOutOfRange, {"feature 1", "INT64"}));
  EXPECT_TRUE(Fails(call({2, -kMost, -2}), absl::StatusCode::kOutOfRange, {"feature 0"}));
}

TEST(ScoreFeaturesTest, FloatErrorsThatFitAreRightThoughTheirSumsOverflow) {
  for (const auto& [dtype, large, tiny] :
       {std::tuple{DType::kFloat64, 0x1p1023, 0x1p-1070}, {DType::kFloat32, 0x1p127, 0x1p-140}}) {
    // Feature 0 misses all but the last sample, feature 1 the last, and feature 2 the first two.
    for (const int64_t rows : {4, 1500}) {
      std::vector<double> samples(rows * 4, 0);
      std::vector<double> weights(rows, 0);
      for (int64_t row = 0; row < rows; ++row) {
        samples[4 * row + (row == rows - 1 ? 0 : 1)] = 1;
        samples[4 * row + 2] = row < 2 ? 0 : 1;
      }
      weights[0] = weights[1] = large;
      weights[rows - 2] = -large;
      weights[rows - 1] = tiny;
      Request request;
      *request.mutable_samples() = Raw(DType::kUint8, {rows, 4}, samples);
      *request.mutable_high() = Ints({0, 1, 2}, {3, 1});
      *request.mutable_low() = Ints({3, 3, 3}, {3, 1});
      *request.mutable_weights() = Raw(dtype, {rows}, weights);
      EXPECT_THAT(ToDoubles(TestServer::Shared().Call(request).value().errors()),
                  ElementsAre(large, tiny, kInfinity));
    }
  }
}

TEST(ScoreFeaturesTest, EveryDTypeAndSampleCount) {
  for (const DType dtype : kAllDTypes) {
    for (const int64_t rows : {0, 1, 15, 33, 64, 65, 129, 511, 512, 513, 1100}) {
      Check(Scoring(Random(dtype, {rows, 37}, rows), 17));
    }
  }
}

TEST(ScoreFeaturesTest, EveryShapeOfFeatures) {
  const v1::Tensor samples = Random(DType::kUint8, {100, 48}, 1);
  for (const int64_t features : {0, 1, 16, 129, 300}) Check(Scoring(samples, features));
  for (const int64_t width : {1, 4, 5, 9}) Check(Scoring(samples, 20, width, 10 - width));
  Check(Scoring(Random(DType::kInt8, {70, 1}, 2), 3));
  Check(Scoring(AsColumnMajor(samples), 20));
}

// A GPU keeps such samples in shared memory, up to some width.
TEST(ScoreFeaturesTest, WideSamplesOfBytes) {
  for (const int64_t rows : {1, 16, 17, 64, 150}) {
    Check(Scoring(Random(DType::kUint8, {rows, 1024}, rows), 20, 1, 1));
  }
  for (const int64_t width : {2, 8, 9, 17}) {
    Request request = Scoring(Random(DType::kInt8, {130, 2051}, width), 100, width, 1);
    Check(request);
    request.mutable_high()->Swap(request.mutable_low());
    *request.mutable_weights() = Random(DType::kFloat64, {130}, 2, /*mean=*/8);
    Check(request, DType::kFloat64);
  }
  for (const int64_t columns : {9216, 15'000}) {
    Check(Scoring(Random(DType::kUint8, {20, columns}, 1), 17'000, 1, 1));
  }
}

TEST(ScoreFeaturesTest, ErrorsTakeTheWeightsDType) {
  for (const DType samples : {DType::kUint8, DType::kFloat32, DType::kInt64}) {
    for (const DType weights : kAllDTypes) {
      Request request = Scoring(Random(samples, {1500, 20}, 1), 9);
      *request.mutable_weights() = Random(weights, {1500}, 2, /*mean=*/8);
      Check(request, ResultDType(v1::OP_SUM, weights));
    }
  }
}

TEST(ScoreFeaturesTest, NanAndEqualValuesDoNotFire) {
  const std::vector<double> choices = {kNan, kInfinity, -kInfinity, 0.0, -0.0, 1, -1};
  for (const DType dtype : kFloatDTypes) {
    Check(Scoring(Raw(dtype, {700, 6}, Pick(choices, RandomInts(4200, 0, 7, 1))), 40, 2, 2));
  }
}

TEST(ScoreFeaturesTest, NeighbouringAndExtremeValues) {
  const std::vector<std::pair<DType, std::vector<double>>> cases = {
      {DType::kUint8, {0, 1, 127, 128, 254, 255}},
      {DType::kInt8, {-128, -127, -1, 0, 126, 127}},
      {DType::kInt32, {-0x1p31, -0x1p31 + 1, -1, 0, 0x1p31 - 2, 0x1p31 - 1}},
      {DType::kInt64, {-0x1p63, -1, 0, 1, 0x1p52, 0x1p52 + 1}},
      {DType::kFloat32, {-0x1p-149, 0, 0x1p-149, 1, 1 + 0x1p-23, kInfinity}},
      {DType::kFloat64, {-0x1p-1074, 0, 0x1p-1074, 1, 1 + 0x1p-52, kInfinity}}};
  for (const auto& [dtype, choices] : cases) {
    Check(Scoring(Raw(dtype, {300, 16}, Pick(choices, RandomInts(4800, 0, 6, 1))), 30, 1, 2));
  }
}

TEST(ScoreFeaturesTest, AnInfiniteWeightCountsOnlyWhereItIsWrong) {
  Request request = Scoring(Random(DType::kUint8, {600, 8}, 1), 30, 1, 1);
  std::vector<double> weights(600, 0.25);
  weights[599] = kInfinity;
  *request.mutable_weights() = Doubles(weights);
  Check(request, DType::kFloat64);
}

TEST(ScoreFeaturesTest, LargeSumsKeepTheirDigits) {
  Request request = Scoring(Random(DType::kInt64, {1'000'003, 2}, 1), 2, 1, 1);
  request.clear_labels();
  *request.mutable_weights() = Doubles(std::vector<double>(1'000'003, 0.1));
  const auto weighted = TestServer::Shared().Call(request);
  request.clear_weights();
  std::vector<double> expected = ReferenceErrors(request);
  for (double& error : expected) error *= 0.1;
  ASSERT_TRUE(IsOk(weighted));
  EXPECT_TRUE(Near(weighted->errors(), expected, 1e-14));
}

// So many features are scored in slices, of features and of samples; a few are not.
TEST(ScoreFeaturesTest, LargeCompanyAndResidenceChangeNoBits) {
  constexpr int64_t kFew = 50;
  constexpr int64_t kRepeats = 1401;
  Request few = Scoring(Random(DType::kUint8, {5200, 1024}, 1), kFew);
  *few.mutable_weights() = Random(DType::kFloat64, {5200}, 2, /*mean=*/8);
  Check(few, DType::kFloat64);
  const auto alone = TestServer::Shared().Call(few);
  ASSERT_TRUE(IsOk(alone));

  std::vector<int64_t> repeating;
  for (int64_t f = 0; f < kFew * kRepeats; ++f) repeating.push_back(f % kFew);
  Request many = few;
  for (v1::Tensor* tensor : {many.mutable_samples(), many.mutable_high(), many.mutable_low(),
                             many.mutable_labels(), many.mutable_weights()}) {
    *tensor = Resident(*tensor);
  }
  *many.mutable_high()->mutable_take() = *many.mutable_low()->mutable_take() = Ints(repeating);
  const auto reply = TestServer::Shared().Call(many);
  ASSERT_TRUE(IsOk(reply));
  EXPECT_TRUE(Near(reply->errors(), Pick(ToDoubles(alone->errors()), repeating)));
}

TEST(ScoreFeaturesTest, RefusesBadRequests) {
  const Request good = Scoring(Random(DType::kUint8, {4, 3}, 1), 2);
  const auto refuses = [&](v1::Tensor* (Request::*field)(), const v1::Tensor& tensor,
                           const std::vector<std::string>& words) {
    Request request = good;
    *(request.*field)() = tensor;
    return Fails(TestServer::Shared().Call(request), absl::StatusCode::kInvalidArgument, words);
  };
  EXPECT_TRUE(refuses(&Request::mutable_samples, Floats({1, 2, 3, 4}), {"samples", "[4]"}));
  EXPECT_TRUE(refuses(&Request::mutable_high, Ints({0, 1}), {"high", "[2]"}));
  EXPECT_TRUE(refuses(&Request::mutable_high, Floats({0, 1}, {2, 1}), {"high", "FLOAT32"}));
  EXPECT_TRUE(refuses(&Request::mutable_high, Ints({0, 3}, {2, 1}), {"high", "3"}));
  EXPECT_TRUE(refuses(&Request::mutable_high, Ints({0, 1, -1, -1}, {2, 2}), {"row 1 of high"}));
  EXPECT_TRUE(refuses(&Request::mutable_low, Resident(Ints({-1, 0}, {2, 1})), {"row 0 of low"}));
  EXPECT_TRUE(refuses(&Request::mutable_low, Resident(Ints({0, -2}, {2, 1})), {"low", "-2"}));
  EXPECT_TRUE(
      refuses(&Request::mutable_low, RawInts(DType::kInt32, {2, 0}, {}), {"low", "[2, 0]"}));
  EXPECT_TRUE(refuses(&Request::mutable_low, Ints({0}, {1, 1}), {"low has 1", "high has 2"}));
  EXPECT_TRUE(refuses(&Request::mutable_labels, Ints({1, 0}), {"labels has 2", "4 rows"}));
  EXPECT_TRUE(refuses(&Request::mutable_weights, Floats({1, 1, 1, 1}, {2, 2}), {"weights"}));
  Check(good);
}

}  // namespace
}  // namespace vecreduce::test::score_features_test
