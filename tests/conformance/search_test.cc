// Similarity with top_k or threshold.
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <limits>

#include "absl/strings/match.h"
#include "server/store/npy.h"
#include "tests/support/similarity_check.h"
#include "tests/support/tensor_service.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::search_test {
namespace {

using Request = v1::SimilarityRequest;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Request Top(int k, Request request) {
  request.set_top_k(k);
  return request;
}

Request AtLeast(double threshold, Request request) {
  request.set_threshold(threshold);
  return request;
}

Request RandomSearch(DType dtype, int64_t queries, int64_t rows, int64_t width,
                     v1::Metric metric = v1::METRIC_COSINE, double mean = 0) {
  return SimilarityOf(Random(DType::kFloat32, {queries, width}, 1, mean),
                      Random(dtype, {rows, width}, 2, mean), metric);
}

TEST(SearchTest, KnownResults) {
  const auto reply = TestServer::Shared().Call(
      Top(5, SimilarityOf(Floats({1, 0}), Floats({0, 1, 3, 4, 2, 0, 6, 8}, {4, 2}))));
  ASSERT_TRUE(IsOk(reply));
  EXPECT_EQ(ToInts(reply->indices()), (std::vector<int64_t>{2, 1, 3, 0, -1}));
  EXPECT_TRUE(Near(reply->scores(), {1, 0.6, 0.6, 0, NAN}, 2e-7));
}

TEST(SearchTest, EveryDTypeAndMetric) {
  for (const DType dtype : kAllDTypes) {
    for (const v1::Metric metric : kMetrics) {
      const int queries = metric == v1::METRIC_DOT ? 2 : 7;
      EXPECT_TRUE(AnswersRight(Top(10, RandomSearch(dtype, queries, 150, 25, metric))));
    }
  }
}

TEST(SearchTest, NothingToFind) {
  for (const Request& request :
       {RandomSearch(DType::kFloat32, 0, 5, 3), RandomSearch(DType::kFloat32, 2, 0, 3),
        RandomSearch(DType::kFloat64, 2, 5, 0)}) {
    EXPECT_TRUE(AnswersRight(Top(3, request)));
    EXPECT_TRUE(AnswersRight(AtLeast(0, request)));
  }
}

TEST(SearchTest, AnyKLarge) {
  const Request request = RandomSearch(DType::kFloat16, 2, 70'000, 8);
  for (const int k : {1, 100, 1024, 1025, 65'536}) EXPECT_TRUE(AnswersRight(Top(k, request))) << k;
}

TEST(SearchTest, ManyQueriesAgainstFewRowsLarge) {
  EXPECT_TRUE(
      AnswersRight(Top(1, RandomSearch(DType::kFloat32, 70'000, 6, 3, v1::METRIC_EUCLIDEAN))));
}

// Few values, so that ties straddle the windows of the exact scan.
TEST(SearchTest, WindowsOfALongScanJoinUpLarge) {
  constexpr int64_t kRows = 140'000;
  const Request request = SimilarityOf(
      RawInts(DType::kInt32, {64, 1}, RandomInts(64, 0, 3000, 1)),
      RawInts(DType::kFloat64, {kRows, 1}, RandomInts(kRows, 0, 3000, 2)), v1::METRIC_EUCLIDEAN);
  EXPECT_TRUE(AnswersRight(AtLeast(11, request)));
}

TEST(SearchTest, ThresholdsAreInclusiveAndInDoublePrecision) {
  const Request request =
      SimilarityOf(Floats({1}), Floats({0.1F, 0.5F, -1}, {3, 1}), v1::METRIC_DOT);
  const auto matches = [&](double threshold) {
    return ToInts(TestServer::Shared().Call(AtLeast(threshold, request)).value().indices());
  };
  EXPECT_EQ(matches(0.1F), (std::vector<int64_t>{1, 0}));
  EXPECT_EQ(matches(std::nextafter(double{0.1F}, 1)), std::vector<int64_t>{1});
}

TEST(SearchTest, ThresholdsWithFewAndManyMatches) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat64}) {
    const Request cosine = RandomSearch(dtype, 3, 4200, 8);
    for (const double threshold : {2.0, 0.8, 0.26, -kInfinity}) {
      EXPECT_TRUE(AnswersRight(AtLeast(threshold, cosine))) << threshold;
    }
    for (const int k : {3, 1500}) EXPECT_TRUE(AnswersRight(Top(k, AtLeast(0.1, cosine)))) << k;
    const Request distance = RandomSearch(dtype, 3, 4200, 8, v1::METRIC_EUCLIDEAN);
    for (const double threshold : {-1.0, 2.0}) {
      EXPECT_TRUE(AnswersRight(AtLeast(threshold, distance))) << threshold;
    }
  }
}

TEST(SearchTest, TooManyMatchesForTheReplyAreRefused) {
  ServerOptions options = TestServer::DefaultOptions();
  options.limits.max_message_bytes = 100'000;
  TestServer server(options);
  const Request request = RandomSearch(DType::kFloat32, 20, 1000, 4);
  const auto replies = server.CallTogether<Request>({AtLeast(-1, request), AtLeast(0.9, request)});
  EXPECT_TRUE(Fails(replies[0], absl::StatusCode::kResourceExhausted, {"--max_message_bytes"}));
  EXPECT_TRUE(
      SameReply(replies[1].value(), TestServer::Shared().Call(AtLeast(0.9, request)).value()));
}

TEST(SearchTest, MasksOfAnyDType) {
  Request request = RandomSearch(DType::kFloat16, 2, 5, 9);
  for (const v1::Tensor& mask : {Ints({256, 0, -1, 0, int64_t{1} << 32}), Ints({0, 0, 0, 0, 0}),
                                 Doubles({1e-300, -0.0, 0.5, NAN, 0}, {5, 1}),
                                 Raw(DType::kBFloat16, {5}, {0, 1, 0, 1, 0})}) {
    *request.mutable_mask() = mask;
    EXPECT_TRUE(AnswersRight(Top(4, request)));
    EXPECT_TRUE(AnswersRight(AtLeast(-1, request)));
  }
}

// A GPU searches before it knows how many rows a mask keeps, and again if they were many.
TEST(SearchTest, MasksThatKeepAnyNumberOfRowsLarge) {
  constexpr int64_t kRows = 6000;
  Request request = RandomSearch(DType::kFloat16, 400, kRows, 21, v1::METRIC_EUCLIDEAN);
  for (const int64_t step : {2 * kRows, kRows, int64_t{200}, int64_t{9}, int64_t{2}, int64_t{1}}) {
    std::vector<int64_t> mask(kRows);
    for (int64_t row = step / 2; row < kRows; row += step) mask[row] = 1;
    *request.mutable_mask() = Ints(mask);
    EXPECT_TRUE(RanksRight(Top(40, request))) << step;
    EXPECT_TRUE(RanksRight(AtLeast(4.5, request))) << step;
  }
}

// A GPU learns of them only after it has searched.
TEST(SearchTest, ResidentCandidatesThatAreNoRowsAreRefusedAndStoreNothing) {
  for (const int64_t bad : {int64_t{40}, int64_t{-2}, int64_t{1} << 40}) {
    for (const Shape& shape : {Shape{60}, Shape{20, 3}}) {
      std::vector<int64_t> candidates = RandomInts(60, 0, 40, 1);
      candidates[7] = bad;
      Request request = RandomSearch(DType::kFloat32, 20, 40, 8);
      *request.mutable_mask() = Ints(RandomInts(40, 0, 4, 1));
      *request.mutable_candidates() = Resident(Ints(candidates, shape));
      (*request.mutable_output()->mutable_store())["indices"] = "refused-indices";
      for (const Request& search : {Top(2, request), AtLeast(0.1, request)}) {
        const absl::Status status = TestServer::Shared().Call(search).status();
        EXPECT_EQ(status.code(), absl::StatusCode::kInvalidArgument);
        EXPECT_TRUE(absl::StrContains(status.message(),
                                      shape.size() == 1 ? "candidates[7]" : "candidates[2, 1]"))
            << status;
        EXPECT_FALSE(Listed(TestServer::Shared(), "refused-indices").has_value());
      }
    }
  }
}

TEST(SearchTest, CandidatesCountOnce) {
  Request request = RandomSearch(DType::kFloat32, 3, 40, 20, v1::METRIC_EUCLIDEAN);
  *request.mutable_mask() = Ints(RandomInts(40, 0, 4, 1));
  for (const v1::Tensor& candidates : {Ints({7, 7, -1, 39, 2, 7}), RawInts(DType::kInt32, {0}, {}),
                                       Ints(RandomInts(90, -1, 40, 2), {3, 30})}) {
    *request.mutable_candidates() = candidates;
    EXPECT_TRUE(AnswersRight(Top(25, request)));
    EXPECT_TRUE(AnswersRight(AtLeast(6.5, request)));
  }
}

TEST(SearchTest, SelfSearchLeavesOutTheRowButNotItsTwin) {
  Request request = SimilarityOf(Floats({1, 2, 1, 2, 5, 0}, {3, 2}), {}, v1::METRIC_EUCLIDEAN);
  request.clear_corpus();
  EXPECT_EQ(ToInts(TestServer::Shared().Call(Top(3, request)).value().indices()),
            (std::vector<int64_t>{1, 2, -1, 0, 2, -1, 0, 1, -1}));
  *request.mutable_queries() = Random(DType::kBFloat16, {70, 5}, 1);
  EXPECT_TRUE(AnswersRight(AtLeast(2, request)));
  *request.mutable_candidates() = Ints({0, 1, 2});
  EXPECT_TRUE(AnswersRight(Top(3, request)));
}

TEST(SearchTest, RandomAndUncentredRowsLarge) {
  int turn = 0;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    for (const double mean : {0, 10, 1000}) {
      const int64_t width = turn % 2 == 0 ? 64 : 45;
      EXPECT_TRUE(
          AnswersRight(Top(10, RandomSearch(dtype, 7, 5000, width, kMetrics[turn % 4], mean))));
      ++turn;
    }
  }
}

TEST(SearchTest, DuplicatesAndNearDuplicatesLarge) {
  const std::vector<double> noise = ToDoubles(Random(DType::kFloat32, {5000, 24}, 1));
  for (const double spread : {0.0, 1e-6, 1e-3}) {
    std::vector<double> rows(noise.size());
    for (size_t i = 0; i < rows.size(); ++i) rows[i] = noise[i % 24] + spread * noise[i];
    const v1::Tensor query = Raw(DType::kFloat32, {24}, {rows.end() - 24, rows.end()});
    for (const v1::Metric metric : kMetrics) {
      EXPECT_TRUE(AnswersRight(
          Top(10, SimilarityOf(query, Raw(DType::kFloat32, {5000, 24}, rows), metric))));
    }
  }
}

TEST(SearchTest, NanScoresNeverMatchAndInfiniteOnesDo) {
  std::vector<double> rows = ToDoubles(Random(DType::kFloat32, {4100, 8}, 1));
  for (size_t i = 0; i < rows.size(); i += 37) rows[i] = NAN;
  rows[11] = rows[20'003] = kInfinity;
  rows[404] = -kInfinity;
  for (const v1::Metric metric : kMetrics) {
    const Request request = SimilarityOf(Random(DType::kFloat32, {2, 8}, 2),
                                         Raw(DType::kFloat16, {4100, 8}, rows), metric);
    EXPECT_TRUE(AnswersRight(Top(5, request)));
    EXPECT_TRUE(AnswersRight(Top(4100, request)));
  }
}

TEST(SearchTest, LaunchesDoNotGrowWithTheSearchesOfOneCorpusLarge) {
  TestServer& server = TestServer::Shared();
  const v1::Tensor corpus = Resident(Random(DType::kFloat16, {6000, 32}, 1));
  const v1::Tensor mask = Resident(Ints(RandomInts(6000, 0, 2, 2)));
  const auto launches = [&](int count) {
    std::vector<Request> requests;
    for (int i = 0; i < count; ++i) {
      Request& request =
          requests.emplace_back(SimilarityOf(Random(DType::kFloat32, {32}, 10 + i), corpus));
      if (i % 4 != 0) request.set_top_k(1 + i % 8 * 9);
      if (i % 4 < 2) request.set_threshold(0.4);
      if (i % 3 == 0) *request.mutable_mask() = mask;
    }
    const double batches = server.Metric("vecreduce_batch_requests_count");
    const double before = server.Metric("vecreduce_kernel_launches_total");
    const auto replies = server.CallTogether(requests);
    const double made = server.Metric("vecreduce_kernel_launches_total") - before;
    EXPECT_EQ(server.Metric("vecreduce_batch_requests_count") - batches, 1);
    for (int i = 0; i < count; ++i) {
      EXPECT_TRUE(SameReply(replies[i].value(), server.Call(requests[i]).value())) << i;
    }
    return made;
  };
  // Their number may change the plan, and so a few of its launches.
  EXPECT_LE(launches(192), launches(8) + 12);
}

TEST(SearchTest, RealEmbeddingsLarge) {
  const char* path = std::getenv("VECREDUCE_TEST_EMBEDDINGS");
  if (path == nullptr) {
    GTEST_SKIP() << "set VECREDUCE_TEST_EMBEDDINGS to a file from bench/shapes/embed_text.py";
  }
  std::ifstream file(path, std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  const auto array = store::ParseNpy(std::as_bytes(std::span(bytes)));
  ASSERT_TRUE(IsOk(array)) << path;
  const auto rows = [&](int64_t first, int64_t count) {
    const int64_t row_bytes = array->shape[1] * SizeOf(array->dtype);
    v1::Tensor tensor;
    tensor.set_dtype(static_cast<v1::DataType>(array->dtype));
    for (const int64_t size : {count, array->shape[1]}) tensor.add_shape(size);
    tensor.set_data(array->elements.data() + first * row_bytes, count * row_bytes);
    return tensor;
  };
  constexpr int64_t kQueries = 40;
  for (const v1::Metric metric : kMetrics) {
    const Request request =
        SimilarityOf(rows(0, kQueries), rows(kQueries, array->shape[0] - kQueries), metric);
    EXPECT_TRUE(AnswersRight(Top(10, request)));
    EXPECT_TRUE(AnswersRight(AtLeast(metric < v1::METRIC_EUCLIDEAN ? 0.5 : 1, request)));
  }
}

}  // namespace
}  // namespace vecreduce::test::search_test
