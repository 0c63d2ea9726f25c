// Searches of thousands of queries with a small k, which share the warps of a GPU.
#include <cmath>

#include "tests/support/search_paths.h"
#include "tests/support/similarity_check.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::many_queries_test {
namespace {

using Request = v1::SimilarityRequest;

// A CPU treats any number alike. The last warp of a GPU is partly idle.
int64_t Queries(int64_t on_gpu = 17'003) { return OnGpu() ? on_gpu : 301; }

Request Top(int k, const v1::Tensor& corpus, v1::Metric metric, int64_t queries = Queries()) {
  Request request =
      SimilarityOf(Random(DType::kFloat32, {queries, ShapeOf(corpus)[1]}, 99), corpus, metric);
  request.set_top_k(k);
  return request;
}

TEST(ManyQueriesTest, EveryDTypeAndMetricLarge) {
  constexpr int kKs[] = {1, 2, 5, 13, 30};
  int turn = 0;
  for (const DType dtype : kAllDTypes) {
    const int64_t width = turn % 2 == 0 ? 141 : 192;
    Request request = Top(kKs[turn % 5], Random(dtype, {1100, width}, turn), kMetrics[turn % 4]);
    const DType query_dtype = turn % 3 == 0 ? DType::kFloat16 : dtype;
    *request.mutable_queries() = Random(query_dtype, {Queries(turn < 3 ? 9001 : 4099), width}, 7);
    EXPECT_TRUE(RanksRight(request)) << turn;
    ++turn;
  }
}

TEST(ManyQueriesTest, FewerRowsThanKAndHardlyMoreLarge) {
  for (const auto& [rows, k] : {std::pair{1, 1}, {3, 8}, {9, 1}, {21, 20}, {30, 4}}) {
    for (const DType dtype : {DType::kFloat16, DType::kFloat64}) {
      EXPECT_TRUE(RanksRight(Top(k, Random(dtype, {rows, 40}, 1), kMetrics[rows % 4]))) << rows;
    }
  }
}

TEST(ManyQueriesTest, CandidatesThatRepeatLarge) {
  const v1::Tensor corpus = Random(DType::kBFloat16, {90, 24}, 1);
  for (const auto& [count, k] : {std::pair{5, 3}, {70, 1}, {150, 25}}) {
    Request request = Top(k, corpus, v1::METRIC_COSINE);
    *request.mutable_candidates() =
        Ints(RandomInts(Queries() * count, -1, 90, 2), {Queries(), count});
    *request.mutable_mask() = Ints(RandomInts(90, 0, 4, 3));
    EXPECT_TRUE(RanksRight(request)) << count;
  }
}

TEST(ManyQueriesTest, MasksThresholdsAndThemselvesLarge) {
  Request request =
      Top(4, Random(DType::kFloat32, {1500, 128}, 1), v1::METRIC_COSINE, Queries(5000));
  for (const int64_t step : {1, 2, 100}) {
    std::vector<int64_t> mask(1500);
    for (size_t row = 0; row < mask.size(); row += step) mask[row] = row % 31 != 30 ? 1 : 0;
    *request.mutable_mask() = Ints(mask);
    request.clear_threshold();
    EXPECT_TRUE(RanksRight(request)) << step;
    request.set_threshold(0.25);
    EXPECT_TRUE(RanksRight(request)) << step;
  }
  request.clear_mask();
  request.clear_corpus();
  request.clear_threshold();
  // A query is its own best seed, which sets no bar.
  for (const int k : {1, 4}) {
    request.set_top_k(k);
    const Paths paths;
    EXPECT_TRUE(RanksRight(request)) << k;
    EXPECT_LE(paths.survivors(), 40 * paths.pruned()) << k;
  }
}

// Ties fill a team's words again and again, and make some teams of a warp give up.
TEST(ManyQueriesTest, CopiesOfRowsAndQueriesWithoutBoundsLarge) {
  constexpr int64_t kRows = 3000;
  constexpr int64_t kWidth = 64;
  std::vector<double> rows = ToDoubles(Random(DType::kFloat32, {kRows, kWidth}, 1));
  for (int64_t i = kRows * kWidth / 8; i < kRows * kWidth; ++i) rows[i] = rows[i % (20 * kWidth)];
  rows[7] = NAN;
  rows[kWidth + 7] = 1e30;
  std::vector<double> queries = ToDoubles(Random(DType::kFloat32, {Queries(4500), kWidth}, 2));
  for (size_t i = 0; i < queries.size(); i += 37 * kWidth) queries[i] = i % 3 == 0 ? NAN : 1e20;
  for (const v1::Metric metric : {v1::METRIC_DOT, v1::METRIC_EUCLIDEAN}) {
    Request request = Top(3, Raw(DType::kFloat32, {kRows, kWidth}, rows), metric);
    *request.mutable_queries() = Raw(DType::kFloat32, {Queries(4500), kWidth}, queries);
    EXPECT_TRUE(RanksRight(request));
  }
}

}  // namespace
}  // namespace vecreduce::test::many_queries_test
