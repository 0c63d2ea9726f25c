// Searches that are large enough to be pruned must give the bits of scoring every row, and must
// really prune. tests/unit/kernels/sketch_test.cc has the bounds themselves.
#include <cmath>
#include <functional>
#include <limits>

#include "hwy/targets.h"
#include "tests/support/search_paths.h"
#include "tests/support/similarity_check.h"
#include "tests/support/tensor_service.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::pruned_search_test {
namespace {

using Request = v1::SimilarityRequest;

// A GPU scores more pairs in the time that it takes to start pruning.
int64_t Queries() { return OnGpu() ? 200 : 13; }
constexpr int64_t kRows = 9001;

v1::Tensor Matrix(DType dtype, int64_t rows, int64_t width, uint64_t seed,
                  const std::function<double(int64_t row, int64_t column, double noise)>& element) {
  std::vector<double> values = ToDoubles(Random(DType::kFloat32, {rows, width}, seed));
  for (int64_t i = 0; i < rows * width; ++i) values[i] = element(i / width, i % width, values[i]);
  return Raw(dtype, {rows, width}, values);
}

Request Top(int k, const v1::Tensor& corpus, v1::Metric metric, double mean = 0) {
  Request request = SimilarityOf(Random(DType::kFloat32, {Queries(), ShapeOf(corpus)[1]}, 99, mean),
                                 corpus, metric);
  request.set_top_k(k);
  return request;
}

// That nearly all its queries were pruned, scoring at most `survivors` rows for each on average.
void ExpectPruned(const Request& request, double survivors, bool resident = true) {
  const Paths paths;
  EXPECT_TRUE(RanksRight(request, resident));
  EXPECT_GE(paths.pruned(), 0.99 * static_cast<double>(ShapeOf(request.queries())[0]));
  EXPECT_LE(paths.survivors(), survivors * paths.pruned());
}

TEST(PrunedSearchTest, EveryDTypeAndMetric) {
  int turn = 0;
  for (const DType dtype : kAllDTypes) {
    for (const int64_t width : {25, 64}) {
      SCOPED_TRACE(turn);
      ExpectPruned(Top(10, Random(dtype, {kRows, width}, turn), kMetrics[(turn + turn / 4) % 4]),
                   200);
      ++turn;
    }
  }
}

TEST(PrunedSearchTest, SmallAndLargeK) {
  const v1::Tensor corpus = Random(DType::kFloat16, {4 * kRows, 24}, 1);
  for (const int k : {1, 100, 256, 300}) ExpectPruned(Top(k, corpus, v1::METRIC_DOT), 6 * k + 100);
}

TEST(PrunedSearchTest, RowsFarFromTheOrigin) {
  for (const v1::Metric metric : kMetrics) {
    ExpectPruned(Top(5, Random(DType::kFloat32, {kRows, 48}, 1, 10), metric, 10), 200);
  }
  const double far = 10'000;
  ExpectPruned(Top(5, Random(DType::kFloat32, {kRows, 48}, 1, far), v1::METRIC_EUCLIDEAN, far),
               200);
}

// With one digit, about three times k would survive.
TEST(PrunedSearchTest, ASecondDigitLeavesFewSurvivorsOfWideRows) {
  if (!OnGpu()) GTEST_SKIP() << "a CPU multiplies bytes too slowly for this to pay";
  ExpectPruned(Top(100, Random(DType::kFloat16, {2 * kRows, 1001}, 1), v1::METRIC_COSINE), 150);
}

TEST(PrunedSearchTest, ASecondDigitTellsApartWhatOneCannot) {
  const auto far_apart = [](int64_t row, int64_t column, double noise) {
    return noise + ((row + column) % 2 == 0 ? 12 : -12);
  };
  for (const v1::Metric metric : {v1::METRIC_COSINE, v1::METRIC_EUCLIDEAN}) {
    Request request = Top(3, Matrix(DType::kFloat32, 6 * kRows, 128, 1, far_apart), metric);
    *request.mutable_queries() = Matrix(DType::kFloat32, Queries(), 128, 2, far_apart);
    const Paths paths;
    ExpectPruned(request, 400);
    EXPECT_GT(paths.retried(), 0);
  }
}

// A CPU without VNNI begins a search of many queries with coarse ones.
class CoarseSearchTest : public testing::Test {
 protected:
  static constexpr int64_t kQueries = 50;

  void SetUp() override {
    if (OnGpu() || (hwy::SupportedTargets() & HWY_AVX2) == 0) GTEST_SKIP() << "needs an AVX2 CPU";
    hwy::SetSupportedTargetsForTest(HWY_AVX2);
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_F(CoarseSearchTest, PrunesAtTheFirstTry) {
  for (const v1::Metric metric : kMetrics) {
    Request request = Top(3, Random(DType::kFloat16, {4 * kRows, 90}, 1), metric);
    *request.mutable_queries() = Random(DType::kFloat32, {kQueries, 90}, 2);
    const Paths paths;
    ExpectPruned(request, 100);
    EXPECT_LE(paths.retried(), 2);
    if (metric != v1::METRIC_COSINE) continue;
    request.clear_top_k();
    request.set_threshold(0.38);
    ExpectPruned(request, 100);
    EXPECT_LE(paths.retried(), 2);
  }
}

TEST_F(CoarseSearchTest, RanksCrowdsAtTheSecondTry) {
  constexpr int64_t kClusters = 400;
  const std::vector<double> centres = ToDoubles(Random(DType::kFloat32, {kClusters, 128}, 3));
  const auto crowded = [&](int64_t row, int64_t column, double noise) {
    return centres[row % kClusters * 128 + column] + noise / 20;
  };
  Request request =
      Top(3, Matrix(DType::kFloat32, 6 * kRows, 128, 1, crowded), v1::METRIC_EUCLIDEAN);
  *request.mutable_queries() = Matrix(DType::kFloat32, kQueries, 128, 2, crowded);
  const Paths paths;
  ExpectPruned(request, 400);
  EXPECT_EQ(paths.retried(), kQueries);
}

TEST_F(CoarseSearchTest, MarksAgainIfTooManyRowsAreMarked) {
  const auto far_apart = [](int64_t row, int64_t column, double noise) {
    return noise + ((row + column) % 2 == 0 ? 12 : -12);
  };
  Request request =
      SimilarityOf(Matrix(DType::kFloat32, kQueries, 128, 2, far_apart),
                   Matrix(DType::kFloat32, 4 * kRows, 128, 1, far_apart), v1::METRIC_EUCLIDEAN);
  request.set_threshold(13);
  const Paths paths;
  EXPECT_TRUE(RanksRight(request));
  EXPECT_EQ(paths.retried(), kQueries);
}

// The wider a query is, the greater is its bound with a row that has none of its own.
TEST(PrunedSearchTest, WideRowsWithoutBoundsStillMatch) {
  const auto signs = [](int64_t, int64_t, double noise) { return noise < 0 ? -1.0 : 1.0; };
  const v1::Tensor corpus =
      Matrix(DType::kFloat32, kRows, 1200, 1, [&](int64_t row, int64_t column, double noise) {
        return row % 90 == 7 && column == 0 ? 1e12 : noise;
      });
  Request request =
      SimilarityOf(Matrix(DType::kFloat32, Queries(), 1200, 2, signs), corpus, v1::METRIC_DOT);
  request.set_threshold(1000);
  ExpectPruned(request, kRows / 2.0);
}

TEST(PrunedSearchTest, MasksCandidatesAndThresholds) {
  const Request all = Top(7, Random(DType::kFloat16, {4 * kRows, 16}, 1), v1::METRIC_COSINE);
  Request request = all;
  *request.mutable_mask() = Ints(RandomInts(4 * kRows, 0, 2, 2));
  ExpectPruned(request, 200);
  request.set_threshold(0.8);
  ExpectPruned(request, 200);

  request = all;
  *request.mutable_queries() = Random(DType::kFloat32, {2 * Queries(), 16}, 3);
  *request.mutable_candidates() = Ints(RandomInts(2 * kRows, -1, 4 * kRows, 4));
  ExpectPruned(request, 200);
}

// The search then reads only the rows that the mask keeps, even if there are none.
TEST(PrunedSearchTest, SelectiveMasksOfLargeCorpora) {
  const int64_t rows = OnGpu() ? 1'000'000 : 30'000;
  const v1::Tensor corpus = Random(DType::kFloat32, {rows, 8}, 1);
  Request request = Top(3, corpus, v1::METRIC_EUCLIDEAN);
  *request.mutable_queries() = Random(DType::kFloat32, {OnGpu() ? 50 : 20, 8}, 2);
  *request.mutable_corpus() = Resident(corpus);
  for (const int64_t step : {int64_t{4}, rows / 50, 2 * rows}) {
    std::vector<int64_t> mask(rows);
    std::vector<int64_t> kept;
    for (int64_t row = step / 2; row < rows; row += step) mask[kept.emplace_back(row)] = 1;
    Request masked = request;
    *masked.mutable_mask() = RawInts(DType::kUint8, {rows}, mask);
    const auto reply = TestServer::Shared().Call(masked).value();

    Request taken = request;
    *taken.mutable_corpus()->mutable_take() = RawInts(DType::kInt64, {std::ssize(kept)}, kept);
    const auto expected = TestServer::Shared().Call(taken).value();
    std::vector<int64_t> indices = ToInts(expected.indices());
    for (int64_t& index : indices) index = index < 0 ? index : kept[index];
    EXPECT_EQ(ToInts(reply.indices()), indices) << step;
    EXPECT_TRUE(SameBits(reply.scores(), expected.scores())) << step;
  }
}

TEST(PrunedSearchTest, NeighboursWithinASentMatrix) {
  Request request = Top(3, Random(DType::kFloat32, {1, 96}, 0), v1::METRIC_EUCLIDEAN);
  *request.mutable_queries() = Random(DType::kBFloat16, {OnGpu() ? 5000 : 1000, 96}, 1);
  request.clear_corpus();
  ExpectPruned(request, 100, /*resident=*/false);
}

// Neighbouring rows then all survive together, and a cell can name only one of its columns.
TEST(PrunedSearchTest, SortedRows) {
  for (const double slope : {1e-2, -1e-2}) {
    const v1::Tensor corpus =
        Matrix(DType::kFloat32, 4 * kRows, 8, 1, [&](int64_t row, int64_t column, double noise) {
          return column == 0 ? slope * static_cast<double>(row) : noise / 100;
        });
    EXPECT_TRUE(RanksRight(Top(10, corpus, v1::METRIC_DOT)));
  }
}

TEST(PrunedSearchTest, ManyCopiesGetMoreRoomAndEqualRowsFallBack) {
  const auto copies = [](int64_t distinct) {
    const std::vector<double> base = ToDoubles(Random(DType::kFloat32, {distinct, 16}, 1));
    return Matrix(DType::kFloat16, 8 * kRows, 16, 1, [&](int64_t row, int64_t column, double) {
      return base[row % distinct * 16 + column];
    });
  };
  const Paths some;
  EXPECT_TRUE(RanksRight(Top(2, copies(128), v1::METRIC_COSINE)));
  EXPECT_GT(some.retried(), 0);
  const Paths all;
  EXPECT_TRUE(RanksRight(Top(2, copies(1), v1::METRIC_COSINE)));
  EXPECT_EQ(all.fell_back(), Queries());
}

TEST(PrunedSearchTest, UnusualRowsAndQueries) {
  const auto unusual = [](int64_t period) {
    return [period](int64_t row, int64_t column, double noise) {
      const double scales[] = {0, 1e-42, 1e-30, 1e-6, 1e3, 1e37, NAN, column == 3 ? INFINITY : 1};
      return noise * (row % period < 8 ? scales[row % period] : 1);
    };
  };
  for (const v1::Metric metric : kMetrics) {
    const DType dtype = kFloatDTypes[metric % 4];
    Request request = Top(20, Matrix(dtype, 2 * kRows, 24, 1, unusual(5000)), metric);
    *request.mutable_queries() = Matrix(DType::kFloat32, Queries(), 24, 2, unusual(1000));
    const Paths paths;
    EXPECT_TRUE(RanksRight(request));
    EXPECT_GE(paths.pruned(), Queries() - 8);
  }
}

TEST(PrunedSearchTest, QueriesWithoutBoundsAreTriedOnce) {
  Request request = Top(3, Random(DType::kFloat32, {8 * kRows, 24}, 1), v1::METRIC_DOT);
  *request.mutable_queries() = Matrix(DType::kFloat32, Queries(), 24, 2,
                                      [](int64_t, int64_t, double noise) { return 1e20 * noise; });
  const Paths paths;
  EXPECT_TRUE(RanksRight(request));
  EXPECT_EQ(paths.fell_back(), Queries());
  EXPECT_EQ(paths.retried(), 0);
}

// Their words fill a block's shared memory, or do not fit it.
TEST(PrunedSearchTest, VeryLargeKOfManyQueries) {
  if (!OnGpu()) GTEST_SKIP() << "only a GPU has blocks";
  for (const DType dtype : {DType::kFloat16, DType::kFloat64}) {
    const v1::Tensor corpus = Random(dtype, {200'000, 16}, 1);
    for (const int k : {4096, 9000, 15'000}) {
      Request request = Top(k, corpus, v1::METRIC_DOT);
      *request.mutable_queries() = Random(DType::kFloat32, {40, 16}, 2);
      EXPECT_TRUE(RanksRight(request)) << k;
    }
  }
}

// The reply for the tensor's rows as they are now, from a server that has never seen them.
v1::SimilarityResponse AsIfNew(TestServer& server, Request request) {
  *request.mutable_corpus() = GetWhole(server, request.corpus().name()).value();
  EXPECT_TRUE(RanksRight(request, /*resident=*/false));
  return TestServer::Shared().Call(request).value();
}

TEST(PrunedSearchTest, FollowsWrites) {
  TestServer server;
  const v1::Tensor rows = Random(DType::kFloat32, {kRows, 32}, 1);
  Request request = Top(3, rows, v1::METRIC_EUCLIDEAN);
  *request.mutable_corpus() = Named("docs");
  const v1::Tensor& queries = request.queries();
  // Each write moves the best rows: it adds the queries themselves, or takes them away.
  const v1::PutRequest writes[] = {
      PutOf("docs", rows),
      AppendOf("docs", queries),
      OverwriteOf("docs", {kRows, kRows + 1}, Random(DType::kFloat32, {2, 32}, 2)),
      OverwriteOf("docs", {5},
                  Raw(DType::kFloat32, {1, 32},
                      [&] {
                        std::vector<double> first = ToDoubles(queries);
                        first.resize(32);
                        return first;
                      }())),
      AppendOf("docs", Random(DType::kFloat32, {kRows, 32}, 3)),
      PutOf("docs", Random(DType::kFloat32, {kRows, 32}, 4))};
  for (const v1::PutRequest& write : writes) {
    ASSERT_TRUE(IsOk(server.Put({write})));
    const Paths paths(server);
    EXPECT_TRUE(SameReply(server.Call(request).value(), AsIfNew(server, request)));
    EXPECT_EQ(paths.pruned(), Queries());
  }
}

TEST(PrunedSearchTest, TheSketchGivesWayToTensors) {
  constexpr int64_t kBytes = 24 << 20;
  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_resident_bytes = kBytes;
  TestServer server(options);
  const v1::Tensor rows = Random(DType::kFloat16, {8 * kRows, 64}, 1);
  Request request = Top(3, rows, v1::METRIC_COSINE);
  *request.mutable_corpus() = Named("docs");
  ASSERT_TRUE(IsOk(server.Put("docs", rows)));
  const v1::SimilarityResponse expected = AsIfNew(server, request);

  double sketch_bytes = std::numeric_limits<double>::infinity();
  const v1::Tensor filler = Random(DType::kUint8, {3 << 20}, 2);
  for (int i = 0; i == 0 || server.Put("filler" + std::to_string(i), filler).ok(); ++i) {
    EXPECT_TRUE(SameReply(server.Call(request).value(), expected)) << i;
    sketch_bytes = server.Metric("vecreduce_sketch_bytes");
    if (i == 0) {
      EXPECT_GE(sketch_bytes, 8 * kRows * 64);
    }
  }
  EXPECT_LT(sketch_bytes, 8 * kRows * 64);
}

}  // namespace
}  // namespace vecreduce::test::pruned_search_test
