// Similarity and Cluster at the edges of what their dtypes hold.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "tests/support/cluster_reference.h"
#include "tests/support/similarity_check.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::score_range_test {
namespace {

using Request = v1::SimilarityRequest;

constexpr int64_t kSeconds = 1'700'000'000;
constexpr int64_t kNanoseconds = 1'700'000'000'000'000'001;

template <typename Message>
auto Call(const Message& request) {
  return TestServer::Shared().Call(request).value();
}

std::vector<double> ScoresOf(const v1::Tensor& queries, const v1::Tensor& corpus,
                             v1::Metric metric) {
  return ToDoubles(Call(SimilarityOf(queries, corpus, metric)).scores());
}

void ExpectEveryWayRight(const v1::Tensor& rows, v1::Metric metric) {
  std::vector<Request> requests(5, SimilarityOf(rows, rows, metric));
  requests[0].set_pairs(v1::PAIRS_ROW_BY_ROW);
  requests[1].set_pairs(v1::PAIRS_CONDENSED);
  requests[1].clear_corpus();
  requests[2].set_top_k(3);
  requests[3].set_top_k(2);
  *requests[3].mutable_candidates() = *requests[4].mutable_candidates() = Ints({3, -1, 1, 0, 2});
  for (const Request& request : requests) EXPECT_TRUE(AnswersRight(request));
}

v1::ClusterRequest ClusterOf(const v1::Tensor& input, v1::Metric metric,
                             v1::Linkage linkage = v1::LINKAGE_AVERAGE) {
  v1::ClusterRequest request;
  *request.mutable_input() = input;
  request.set_metric(metric);
  request.set_linkage(linkage);
  return request;
}

void ExpectTreeRight(const v1::ClusterRequest& request) {
  const double tolerance = ScoreDTypeOf(request.input()) == DType::kFloat64 ? 1e-12 : 1e-5;
  EXPECT_TRUE(IsLinkageOf(Call(request).merges(), request, tolerance))
      << Describe(request.input()) << ", " << v1::Metric_Name(request.metric()) << ", "
      << v1::Linkage_Name(request.linkage());
}

void ExpectEveryLinkageRight(const v1::Tensor& input) {
  for (const v1::Linkage linkage :
       {v1::LINKAGE_AVERAGE, v1::LINKAGE_SINGLE, v1::LINKAGE_COMPLETE, v1::LINKAGE_WARD}) {
    ExpectTreeRight(ClusterOf(input, v1::METRIC_EUCLIDEAN, linkage));
  }
}

// The rows take turns among `scales`.
v1::Tensor Scaled(DType dtype, const Shape& shape, const std::vector<double>& scales) {
  std::vector<double> values = ToDoubles(Random(DType::kFloat64, shape, 3));
  for (size_t i = 0; i < values.size(); ++i) values[i] *= scales[i / shape[1] % scales.size()];
  return Raw(dtype, shape, values);
}

v1::Tensor Times(DType dtype, const Shape& shape, int64_t start, std::vector<int64_t> offsets) {
  for (int64_t& offset : offsets) offset += start;
  return RawInts(dtype, shape, offsets);
}

TEST(ScoreRangeTest, TimestampsKeepTheirDistances) {
  for (const auto& [dtype, start] : {std::pair{DType::kInt32, kSeconds},
                                     {DType::kInt64, kSeconds},
                                     {DType::kInt64, kNanoseconds},
                                     {DType::kInt64, -kNanoseconds}}) {
    const v1::Tensor times = Times(dtype, {4, 1}, start, {0, 10, 30, 60});
    Request request = SimilarityOf(times, times, v1::METRIC_EUCLIDEAN);
    request.clear_corpus();
    request.set_pairs(v1::PAIRS_CONDENSED);
    EXPECT_TRUE(SameBits(Call(request).scores(), Doubles({10, 30, 60, 20, 50, 30})));
    EXPECT_TRUE(Near(Call(ClusterOf(times, v1::METRIC_EUCLIDEAN, v1::LINKAGE_SINGLE)).merges(),
                     {0, 1, 10, 2, 2, 4, 20, 3, 3, 5, 30, 4}));

    const v1::Tensor rows = Times(dtype, {9, 19}, start, RandomInts(9 * 19, -500, 500, 1));
    for (const v1::Metric metric : kMetrics) ExpectEveryWayRight(rows, metric);
    ExpectEveryLinkageRight(rows);
  }
}

TEST(ScoreRangeTest, IntegersMeetOtherDTypesUnrounded) {
  const auto distance = [](const v1::Tensor& query, const v1::Tensor& row) {
    return ScoresOf(query, row, v1::METRIC_EUCLIDEAN).at(0);
  };
  constexpr int64_t kLarge = int64_t{1} << 60;
  EXPECT_EQ(distance(Doubles({kSeconds + 0.25}), Ints({kSeconds + 3}, {1, 1})), 2.75);
  EXPECT_EQ(distance(Doubles({0x1p60}), Ints({kLarge + 3}, {1, 1})), 3);
  EXPECT_EQ(distance(Ints({kLarge - 5}), Doubles({0x1p60}, {1, 1})), 5);
  EXPECT_EQ(distance(Ints({kSeconds + 1}), RawInts(DType::kInt32, {1, 1}, {kSeconds})), 1);
  EXPECT_EQ(distance(RawInts(DType::kInt32, {1}, {(1 << 30) + 7}), Floats({0x1p30F}, {1, 1})), 7);
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  EXPECT_EQ(distance(Ints({kMost}), Ints({kMost - 1}, {1, 1})), 1);
  EXPECT_EQ(distance(Ints({kMost}), Ints({-kMost - 1}, {1, 1})), 0x1p64);
}

TEST(ScoreRangeTest, CopiesAreAtCosineOneAndDistanceZero) {
  constexpr int64_t kRows = 40;
  std::vector<v1::Tensor> inputs = {
      Scaled(DType::kFloat32, {kRows, 37}, {1e-40, 1e-25, 5e-16, 3e18, 1e37}),
      Scaled(DType::kFloat64, {kRows, 37}, {1e-310, 1e-200, 5e-146, 1e140}),
      Times(DType::kInt64, {kRows, 37}, 0, RandomInts(kRows * 37, -kNanoseconds, kNanoseconds, 1))};
  for (const DType dtype : kAllDTypes) inputs.push_back(Random(dtype, {kRows, 131}, 1));
  inputs.push_back(Random(DType::kFloat64, {kRows, 1000}, 2));

  std::vector<int64_t> twice(2 * kRows);
  for (int64_t i = 0; i < 2 * kRows; ++i) twice[i] = i % kRows;
  for (const v1::Tensor& rows : inputs) {
    for (const auto& [metric, same] :
         {std::pair{v1::METRIC_COSINE, 1.0}, {v1::METRIC_EUCLIDEAN, 0.0}}) {
      SCOPED_TRACE(Describe(rows) + ", " + v1::Metric_Name(metric));
      Request pairs = SimilarityOf(rows, Resident(rows), metric);
      Request search = pairs;
      pairs.set_pairs(v1::PAIRS_ROW_BY_ROW);
      EXPECT_TRUE(Near(Call(pairs).scores(), std::vector<double>(kRows, same)));
      search.set_threshold(same);
      EXPECT_EQ(ToInts(Call(search).indices()), std::vector(twice.begin(), twice.begin() + kRows));

      v1::ClusterRequest cluster = ClusterOf(pairs.corpus(), metric);
      *cluster.mutable_input()->mutable_take() = Ints(twice);
      cluster.set_max_distance(0);
      EXPECT_EQ(ToInts(Call(cluster).labels()), twice);
    }
  }
}

TEST(ScoreRangeTest, ScoresThatFitTheirDTypeAreRight) {
  for (const v1::Tensor& rows :
       {Scaled(DType::kFloat32, {12, 131}, {5e19, 1e-25, 1, 1e-21, 0, 1e-42}),
        Scaled(DType::kBFloat16, {12, 17}, {5e19, 1e-25, 1e36}),
        Scaled(DType::kFloat64, {12, 131}, {1e200, 1e-200, 1, 1e-158, 0, 1e-318}),
        Scaled(DType::kFloat64, {4, 3}, {1e307, 1e-200})}) {
    for (const v1::Metric metric : kMetrics) ExpectEveryWayRight(rows, metric);
  }
}

TEST(ScoreRangeTest, TermsMayLeaveTheRangeOfTheirSum) {
  for (const auto& [dtype, large] : {std::pair{DType::kFloat32, 5e19}, {DType::kFloat64, 1e200}}) {
    EXPECT_EQ(ScoresOf(Raw(dtype, {3}, {large, large, 3}), Raw(dtype, {1, 3}, {large, -large, 2}),
                       v1::METRIC_DOT),
              std::vector{6.0});
  }
  const v1::Tensor small = Raw(DType::kFloat32, {1, 1024}, std::vector<double>(1024, 0x1p-76));
  EXPECT_EQ(ScoresOf(small, small, v1::METRIC_DOT), std::vector{0x1p-142});
  EXPECT_EQ(ScoresOf(Floats({1, 0x1p-90F}), Floats({1, 0}, {1, 2}), v1::METRIC_EUCLIDEAN),
            std::vector{0x1p-90});
}

TEST(ScoreRangeTest, TreesOfAnyRangeAreRight) {
  for (const v1::Tensor& input :
       {Scaled(DType::kFloat32, {70, 5}, {5e19}), Scaled(DType::kFloat32, {70, 5}, {1e-25}),
        Scaled(DType::kFloat32, {70, 5}, {1, 1e-25}), Scaled(DType::kFloat64, {70, 5}, {1e200}),
        Scaled(DType::kFloat64, {70, 5}, {1e-200}),
        Scaled(DType::kFloat64, {70, 5}, {1e200, 1, 1e-200})}) {
    ExpectEveryLinkageRight(input);
    ExpectTreeRight(ClusterOf(input, v1::METRIC_COSINE));
    if (DTypeOf(input) == DType::kFloat32) {
      ExpectTreeRight(ClusterOf(input, v1::METRIC_SQUARED_EUCLIDEAN));
    }
  }
}

// A search that bounds scores in less precision must not drop the two best rows, whose elements
// are `tiny` or nearly 1. One has to beat the other by as little as 8e-6, against a query whose few
// large elements make the products of the rest small.
void ExpectTinyRowFound(DType dtype, double tiny, double query_scale, int64_t queries) {
  constexpr int64_t kRows = 8192;
  constexpr int64_t kWidth = 64;
  std::vector<double> query(queries * kWidth, 0.12493896484375 * query_scale);
  for (size_t i = 0; i < query.size(); i += 16) query[i] = 4096 * query_scale;
  static const std::vector<double> others = [] {
    std::vector<double> values = ToDoubles(Random(DType::kFloat32, {kRows, kWidth}, 1));
    for (double& value : values) value = -std::abs(value);
    return values;
  }();
  std::vector<double> rows = others;
  std::fill_n(&rows[7 * kWidth], kWidth, tiny);
  std::fill_n(&rows[9 * kWidth], kWidth, 1);
  rows[9 * kWidth + 1] += dtype == DType::kBFloat16 ? 0x1p-7 : 0x1p-9;
  const v1::Tensor corpus = Resident(Raw(dtype, {kRows, kWidth}, rows));

  Request request = SimilarityOf(Raw(DType::kFloat32, {queries, kWidth}, query), corpus);
  request.set_top_k(1);
  const v1::SimilarityResponse best = Call(request);
  EXPECT_EQ(ToInts(best.indices()), std::vector<int64_t>(queries, 7));
  request.clear_top_k();
  request.set_threshold(ToDoubles(best.scores()).at(0));
  EXPECT_EQ(ToInts(Call(request).indices()), std::vector<int64_t>(queries, 7));
}

TEST(ScoreRangeTest, SearchFindsRowsOfSubnormalsLarge) {
  for (const auto& [dtype, tiny] : {std::pair{DType::kFloat16, 0x1p-24},
                                    {DType::kFloat16, 0x1p-17},
                                    {DType::kFloat16, 0x1p-13},
                                    {DType::kBFloat16, 0x1p-133},
                                    {DType::kBFloat16, 0x1p-33},
                                    {DType::kFloat32, 0x1p-149},
                                    {DType::kFloat32, 0x1p-33}}) {
    for (const auto& [scale, queries] : {std::pair{1.0, 1}, {0x1p-40, 9}, {0x1p-130, 1}}) {
      SCOPED_TRACE(testing::Message() << NameOf(dtype) << " " << tiny << ", queries by " << scale);
      ExpectTinyRowFound(dtype, tiny, scale, queries);
    }
  }
}

// The rows differ only where the query's elements are too small, beside its first, for 16 bits.
TEST(ScoreRangeTest, SearchSeesTheSmallElementsOfAQuery) {
  constexpr int64_t kRows = 4200;
  std::vector<double> rows = ToDoubles(Random(DType::kFloat32, {kRows, 8}, 1));
  for (int64_t row = 0; row < kRows; ++row) rows[row * 8] = row % 2 == 0 ? 0 : -1;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    for (const double small : {3e-9, 3e-12, 3e-40}) {
      std::vector<double> query(8, small);
      query[0] = 1;
      Request request = SimilarityOf(Raw(DType::kFloat32, {8}, query), Raw(dtype, {kRows, 8}, rows),
                                     v1::METRIC_DOT);
      request.set_top_k(5);
      EXPECT_TRUE(AnswersRight(request)) << small;
    }
  }
}

}  // namespace
}  // namespace vecreduce::test::score_range_test
