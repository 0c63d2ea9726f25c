// Searches that collect their matches in a list: those with a threshold, and those with a large k.
#include <algorithm>
#include <cmath>
#include <vector>

#include "tests/support/search_paths.h"
#include "tests/support/similarity_check.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::many_matches_test {
namespace {

using Request = v1::SimilarityRequest;

int64_t Queries() { return OnGpu() ? 300 : 14; }
// A sample is then the fastest way, for 300,000 rows.
int LargeK() { return OnGpu() ? 12'000 : 4000; }

Request Within(double threshold, const v1::Tensor& corpus, v1::Metric metric,
               int64_t queries = Queries()) {
  Request request =
      SimilarityOf(Random(DType::kFloat32, {queries, ShapeOf(corpus)[1]}, 99), corpus, metric);
  request.set_threshold(threshold);
  return request;
}

TEST(ManyMatchesTest, HundredsOfMatchesArePrunedLarge) {
  int turn = 0;
  for (const DType dtype : kFloatDTypes) {
    const int64_t width = turn++ % 2 == 0 ? 256 : 201;
    Request request = Within(2.4 / std::sqrt(static_cast<double>(width)),
                             Random(dtype, {30'001, width}, 1), v1::METRIC_COSINE);
    std::vector<double> queries = ToDoubles(request.queries());
    for (size_t i = 1; i < queries.size(); i += 4 * width) queries[i] = NAN;  // which mark nothing
    *request.mutable_queries() = Raw(DType::kFloat32, {Queries(), width}, queries);
    const Paths paths;
    EXPECT_TRUE(RanksRight(request));
    EXPECT_EQ(paths.pruned(), Queries());
    EXPECT_LE(paths.survivors(), 700 * Queries()) << "about 240 match";
  }
}

// The scan skips the rows that the first mask leaves out, and reads those of the second.
TEST(ManyMatchesTest, RowsThatAMaskLeavesOutAreNotScoredLarge) {
  constexpr int64_t kRows = 60'000;
  std::vector<double> rows = ToDoubles(Random(DType::kFloat32, {kRows, 128}, 1));
  Request request = Within(0.3, Random(DType::kFloat16, {1, 128}, 1), v1::METRIC_COSINE);
  // Every 40th row is a query's twin.
  const std::vector<double> queries = ToDoubles(request.queries());
  for (int64_t row = 0; row < kRows; row += 40)
    std::copy_n(&queries[row / 40 % 2 * 128], 128, &rows[row * 128]);
  *request.mutable_corpus() = Raw(DType::kFloat16, {kRows, 128}, rows);
  for (const int64_t step : {2, 40}) {
    std::vector<int64_t> mask(kRows);
    for (int64_t row = 0; row < kRows; ++row) mask[row] = row % step;
    *request.mutable_mask() = Ints(mask);
    request.set_threshold(0.3);
    const Paths some;
    EXPECT_TRUE(RanksRight(request));
    EXPECT_EQ(some.pruned(), Queries());
    request.set_threshold(0.9);
    const Paths none;
    EXPECT_TRUE(RanksRight(request));
    EXPECT_EQ(none.survivors(), 0);
  }
}

TEST(ManyMatchesTest, OneDigitThatCannotTellRowsApartGetsASecondLarge) {
  const auto far_apart = [](int64_t count, uint64_t seed) {
    std::vector<double> values = ToDoubles(Random(DType::kFloat32, {count, 256}, seed));
    for (size_t i = 0; i < values.size(); ++i) values[i] += (i / 256 + i) % 2 == 0 ? 12 : -12;
    return Raw(DType::kFloat32, {count, 256}, values);
  };
  Request request = Within(20, far_apart(40'000, 1), v1::METRIC_EUCLIDEAN);
  *request.mutable_queries() = far_apart(OnGpu() ? 1000 : 14, 2);
  const Paths paths;
  EXPECT_TRUE(RanksRight(request));
  if (!OnGpu()) GTEST_SKIP() << "a CPU multiplies bytes too slowly to try";
  EXPECT_GT(paths.retried(), 0);
  EXPECT_EQ(paths.pruned(), 1000);
}

TEST(ManyMatchesTest, MostRowsMatchLarge) {
  const Paths paths;
  EXPECT_TRUE(
      RanksRight(Within(-0.02, Random(DType::kFloat16, {20'000, 128}, 1), v1::METRIC_COSINE)));
  EXPECT_EQ(paths.fell_back(), Queries());
}

// Short queries are near most rows, and long ones near none.
TEST(ManyMatchesTest, LinesOfEveryLengthLarge) {
  constexpr int64_t kQueries = 90;
  std::vector<double> values = ToDoubles(Random(DType::kFloat32, {kQueries, 4}, 1));
  for (size_t i = 0; i < values.size(); ++i)
    values[i] = values[i] / 9 + static_cast<double>(i) / 90;
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    Request request = Within(3, Random(dtype, {40'000, 4}, 2), v1::METRIC_EUCLIDEAN);
    *request.mutable_queries() = Raw(DType::kFloat32, {kQueries, 4}, values);
    EXPECT_TRUE(RanksRight(request));
    for (const int k : {200, 300, 20'000}) {
      request.set_top_k(k);
      EXPECT_TRUE(RanksRight(request)) << k;
    }
  }
}

// A list has room for about a million matches of so few queries, and then for fewer than one has.
TEST(ManyMatchesTest, MoreMatchesThanAListHasRoomForLarge) {
  for (const auto& [queries, rows] : {std::pair{7, 200'000}, {2, 1'100'000}}) {
    Request request =
        Within(-0.999, Random(DType::kFloat16, {rows, 3}, 1), v1::METRIC_COSINE, queries);
    EXPECT_TRUE(RanksRight(request)) << rows;
    for (const int k : {1000, 65'000}) {
      request.set_top_k(k);
      EXPECT_TRUE(RanksRight(request)) << rows << " " << k;
    }
  }
}

TEST(ManyMatchesTest, ACallThatOverflowsLeavesTheOthersOfItsScanAloneLarge) {
  TestServer& server = TestServer::Shared();
  const v1::Tensor rows = Random(DType::kFloat16, {400'000, 8}, 1);
  std::vector<Request> requests;
  for (const double threshold : {0.9, -1.0, 0.97, 2.0}) {
    requests.push_back(Within(threshold, rows, v1::METRIC_COSINE, 2));
    *requests.back().mutable_corpus() =
        requests.size() == 1 ? Resident(rows) : requests[0].corpus();
  }
  const auto replies = server.CallTogether(requests);
  for (size_t i = 0; i < requests.size(); ++i)
    EXPECT_TRUE(SameReply(replies[i].value(), server.Call(requests[i]).value())) << i;
  EXPECT_EQ(ElementsOf(ShapeOf(replies[1]->indices())), 800'000);
}

// A longer list would fit each of these, but then leave no room for the reply.
TEST(ManyMatchesTest, MoreMemoryNeverFailsACallLarge) {
  Request request = Within(0.75, Random(DType::kFloat16, {40'000, 8}, 1), v1::METRIC_COSINE, 64);
  const v1::SimilarityResponse expected = TestServer::Shared().Call(request).value();
  bool answered = false;
  for (int64_t bytes = 30 << 20; bytes < 70 << 20; bytes += 1 << 20) {
    ServerOptions options = TestServer::DefaultOptions();
    options.limits.max_queue_bytes = bytes;
    const auto reply = TestServer(options).Call(request);
    EXPECT_TRUE(reply.ok() ? SameReply(*reply, expected) : testing::AssertionResult(!answered))
        << bytes;
    answered |= reply.ok();
  }
  EXPECT_TRUE(answered);
}

// More results than a search ranks at a time.
TEST(ManyMatchesTest, AThresholdAndASmallKForVeryManyQueriesLarge) {
  Request request = Within(1.5, Random(DType::kFloat32, {210, 4}, 1), v1::METRIC_EUCLIDEAN, 23'000);
  request.set_top_k(200);
  EXPECT_TRUE(RanksRight(request));
}

TEST(ManyMatchesTest, ALargeKScoresFewMoreThanKRowsLarge) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat64}) {
    Request request =
        Within(0, Random(dtype, {300'000, 64}, 1), v1::METRIC_DOT, OnGpu() ? 100 : 14);
    request.clear_threshold();
    request.set_top_k(LargeK());
    const Paths paths;
    EXPECT_TRUE(RanksRight(request));
    EXPECT_EQ(paths.pruned(), ShapeOf(request.queries())[0]);
    EXPECT_LE(paths.survivors(), 2.5 * LargeK() * paths.pruned());
  }
}

// Every sampled row is among the best for half the queries, so too few others reach their
// threshold. In the second corpus, ties make too many reach it.
TEST(ManyMatchesTest, ALargeKOfRowsThatMisleadTheSampleLarge) {
  constexpr int64_t kRows = 300'000;
  constexpr int64_t kWidth = 64;
  const std::vector<double> noise = ToDoubles(Random(DType::kFloat32, {kRows, kWidth}, 1));
  for (const bool ties : {false, true}) {
    std::vector<double> rows = noise;
    for (int64_t i = 0; i < kRows * kWidth; ++i)
      rows[i] = ties ? noise[i % (7 * kWidth)] : noise[i] + (i % (8 * kWidth) == 0 ? 9 : 0);
    Request request =
        Within(0, Raw(DType::kFloat16, {kRows, kWidth}, rows), v1::METRIC_DOT, OnGpu() ? 100 : 14);
    request.clear_threshold();
    request.set_top_k(LargeK());
    const Paths paths;
    EXPECT_TRUE(RanksRight(request)) << ties;
    EXPECT_EQ(paths.pruned() + paths.fell_back(), ShapeOf(request.queries())[0]) << ties;
  }
}

}  // namespace
}  // namespace vecreduce::test::many_matches_test
