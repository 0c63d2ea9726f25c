// Similarity without top_k or threshold.
#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "tests/support/similarity_check.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::similarity_test {
namespace {

using absl::StatusCode;
using Request = v1::SimilarityRequest;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Reply<Request> Call(const Request& request) { return TestServer::Shared().Call(request); }

Request Paired(Request request, v1::Pairs pairs) {
  request.set_pairs(pairs);
  if (pairs == v1::PAIRS_CONDENSED) request.clear_corpus();
  return request;
}

// Row i is multiplied by scales[i].
v1::Tensor ScaledRows(DType dtype, const std::vector<double>& scales, int64_t width) {
  const Shape shape = {std::ssize(scales), width};
  std::vector<double> values = ToDoubles(Random(DType::kFloat64, shape, 3));
  for (size_t i = 0; i < values.size(); ++i) values[i] = values[i] / 4 * scales[i / width];
  return Raw(dtype, shape, values);
}

TEST(SimilarityTest, KnownScores) {
  const v1::Tensor corpus = Floats({0, 1, 3, 4, -2, 0, 0, 0}, {4, 2});
  const std::vector<double> expected[] = {
      {0, 0.6, -1, 0}, {0, 3, -2, 0}, {std::sqrt(2), std::sqrt(20), 3, 1}, {2, 20, 9, 1}};
  for (int i = 0; i < 4; ++i) {
    const auto reply = Call(SimilarityOf(Floats({1, 0}), corpus, kMetrics[i]));
    ASSERT_TRUE(IsOk(reply));
    EXPECT_EQ(ShapeOf(reply->scores()), Shape{4});
    EXPECT_TRUE(Near(reply->scores(), expected[i], 2e-7));
  }
}

TEST(SimilarityTest, EveryDTypeOnEitherSide) {
  int turn = 0;
  for (const DType corpus : kAllDTypes) {
    for (const DType queries : kAllDTypes) {
      EXPECT_TRUE(AnswersRight(SimilarityOf(Random(queries, {2 + turn % 7, 25}, 1),
                                            Random(corpus, {9, 25}, 2), kMetrics[turn / 3 % 4])));
      ++turn;
    }
  }
}

TEST(SimilarityTest, WidthsAroundEveryTileSize) {
  int turn = 0;
  for (const int width : {0, 1, 15, 16, 17, 31, 32, 33, 127, 128, 129, 400, 769}) {
    for (const v1::Metric metric : kMetrics) {
      const DType dtype = kFloatDTypes[(turn + turn / 4) % 4];
      const Request request =
          SimilarityOf(Random(dtype, {7, width}, 1), Random(dtype, {7, width}, 2), metric);
      EXPECT_TRUE(AnswersRight(Paired(request, v1::PAIRS_ROW_BY_ROW)));
      ++turn;
    }
  }
}

TEST(SimilarityTest, CountsAroundEveryTileSize) {
  for (const int queries : {0, 1, 5, 6, 64, 65, 130}) {
    for (const int rows : {0, 1, 63, 129}) {
      EXPECT_TRUE(AnswersRight(SimilarityOf(Random(DType::kFloat32, {queries, 20}, 1),
                                            Random(DType::kFloat16, {rows, 20}, 2))));
    }
    const v1::Tensor both = Random(DType::kFloat32, {queries, 20}, 3);
    EXPECT_TRUE(AnswersRight(Paired(SimilarityOf(both, both), v1::PAIRS_CONDENSED)));
  }
}

TEST(SimilarityTest, MillionsOfTermsLarge) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    const v1::Tensor a = Random(dtype, {1, 2'000'003}, 1, /*mean=*/5);
    const v1::Tensor b = Random(dtype, {1, 2'000'003}, 2, /*mean=*/7);
    EXPECT_TRUE(AnswersRight(SimilarityOf(a, b, v1::METRIC_DOT)));
  }
}

TEST(SimilarityTest, MoreRowsThanAGridDimensionLarge) {
  const v1::Tensor many = Random(DType::kFloat32, {70'000, 3}, 1);
  const v1::Tensor few = Random(DType::kFloat32, {6, 3}, 2);
  EXPECT_TRUE(AnswersRight(SimilarityOf(many, few)));
  const auto same =
      Call(Paired(SimilarityOf(many, many, v1::METRIC_EUCLIDEAN), v1::PAIRS_ROW_BY_ROW));
  ASSERT_TRUE(IsOk(same));
  EXPECT_TRUE(Near(same->scores(), std::vector<double>(70'000, 0)));
}

TEST(SimilarityTest, SlicesOfALongCallJoinUpLarge) {
  constexpr int64_t kRows = 3000;
  std::vector<double> line(kRows);
  std::vector<double> distances;
  for (int64_t i = 0; i < kRows; ++i) {
    line[i] = static_cast<double>(i);
    for (int64_t j = i + 1; j < kRows; ++j) distances.push_back(static_cast<double>(j - i));
  }
  const v1::Tensor points = Raw(DType::kFloat32, {kRows, 1}, line);
  const auto reply =
      Call(Paired(SimilarityOf(points, points, v1::METRIC_EUCLIDEAN), v1::PAIRS_CONDENSED));
  ASSERT_TRUE(IsOk(reply));
  EXPECT_TRUE(Near(reply->scores(), distances));
}

TEST(SimilarityTest, DistancesFarFromTheOrigin) {
  const v1::Tensor rows = Random(DType::kFloat32, {9, 300}, 1, /*mean=*/1e5);
  EXPECT_TRUE(AnswersRight(SimilarityOf(rows, rows, v1::METRIC_EUCLIDEAN)));
  EXPECT_TRUE(AnswersRight(SimilarityOf(rows, rows, v1::METRIC_SQUARED_EUCLIDEAN)));
}

TEST(SimilarityTest, CosinesOfExtremeElements) {
  for (const v1::Tensor& rows :
       {ScaledRows(DType::kFloat32, {1, 1e-30, 1e38, 0, 1e-40, 1e19, 1e-7, 1e11}, 131),
        ScaledRows(DType::kBFloat16, {1, 1e-30, 1e38, 0, 1e-20, 1e19, 1e-7, 1e11}, 131),
        ScaledRows(DType::kFloat64, {1, 1e-300, 1e300, 0, 1e-310, 1e308, 1e-160, 1e155}, 131)}) {
    Request request = SimilarityOf(rows, rows);
    EXPECT_TRUE(AnswersRight(Paired(request, v1::PAIRS_CONDENSED)));
    *request.mutable_candidates() = Ints({7, 6, 5, 4, 3, 2, 1, 0});
    EXPECT_TRUE(AnswersRight(request));
  }
}

TEST(SimilarityTest, CosinesOfParallelRowsStayInRange) {
  const std::vector<double> row = ToDoubles(Random(DType::kFloat32, {77}, 1));
  std::vector<double> multiples;
  for (int i = -20; i < 20; ++i) {
    for (const double element : row) multiples.push_back(element * (i + 0.3));
  }
  const v1::Tensor rows = Raw(DType::kFloat32, {40, 77}, multiples);
  const auto reply = Call(SimilarityOf(rows, rows));
  ASSERT_TRUE(IsOk(reply));
  for (const double cosine : ToDoubles(reply->scores())) {
    ASSERT_TRUE(std::abs(cosine) <= 1 && std::abs(cosine) > 1 - 4e-6) << cosine;
  }
}

TEST(SimilarityTest, NanAndInfinityPropagate) {
  for (const DType dtype : kFloatDTypes) {
    const v1::Tensor rows =
        Raw(dtype, {6, 2}, {1, 2, NAN, 1, kInfinity, 1, -kInfinity, 1, 0, 0, -3, 0});
    for (const v1::Metric metric : kMetrics) {
      EXPECT_TRUE(AnswersRight(Paired(SimilarityOf(rows, rows, metric), v1::PAIRS_ROW_BY_ROW)));
    }
  }
}

TEST(SimilarityTest, Candidates) {
  Request request = SimilarityOf(Random(DType::kFloat32, {3, 40}, 1),
                                 Random(DType::kFloat16, {50, 40}, 2), v1::METRIC_DOT);
  for (const v1::Tensor& candidates :
       {Ints({49, -1, 0, 0}), Ints({4, 5, -1}, {3, 1}), Ints({4, 5}, {2, 1}),
        RawInts(DType::kInt8, {3, 2}, {1, 2, -1, 4, 5, 5}), RawInts(DType::kInt32, {0}, {})}) {
    *request.mutable_candidates() = candidates;
    EXPECT_TRUE(AnswersRight(request)) << Describe(candidates);
  }
}

TEST(SimilarityTest, OrdersViewsAndTakenRowsGiveTheSameBits) {
  const v1::Tensor queries = Random(DType::kFloat32, {7, 33}, 1);
  const v1::Tensor corpus = Random(DType::kFloat16, {12, 33}, 2);
  const auto plain = Call(SimilarityOf(queries, corpus));
  ASSERT_TRUE(IsOk(plain));

  v1::Tensor view = Resident(Raw(DType::kFloat16, {36, 11}, ToDoubles(corpus)));
  for (const int size : {12, 33}) view.add_shape(size);
  v1::Tensor taken = Resident(corpus);
  *taken.mutable_take() = Ints({0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  for (const v1::Tensor& form :
       {AsColumnMajor(corpus), Raw(DType::kFloat32, {12, 33}, ToDoubles(corpus)), view, taken}) {
    const auto reply = Call(SimilarityOf(AsColumnMajor(queries), form));
    ASSERT_TRUE(IsOk(reply));
    EXPECT_TRUE(SameReply(*reply, *plain));
  }
}

std::vector<Request> MixedRequests(int count) {
  std::vector<Request> requests;
  for (int i = 0; i < count; ++i) {
    const int64_t width = 1 + i * 37 % 200;
    const int64_t rows = 1 + i % 11;
    Request request =
        SimilarityOf(Random(DType::kFloat32, {rows, width}, i),
                     Random(DType::kFloat32, {rows, width}, 100 + i), kMetrics[i % 4]);
    if (i % 5 == 1) request = Paired(request, v1::PAIRS_ROW_BY_ROW);
    if (i % 5 == 2) request = Paired(request, v1::PAIRS_CONDENSED);
    if (i % 5 == 3) *request.mutable_candidates() = Ints({rows - 1, -1, 0});
    requests.push_back(request);
  }
  return requests;
}

TEST(SimilarityTest, MixedRequestsMakeOneLaunch) {
  TestServer& server = TestServer::Shared();
  const double before = server.Metric("vecreduce_kernel_launches_total");
  for (const auto& reply : server.CallTogether(MixedRequests(64))) EXPECT_TRUE(IsOk(reply));
  EXPECT_EQ(server.Metric("vecreduce_kernel_launches_total") - before, 1);
}

TEST(SimilarityTest, ShuffledBatchesGiveTheSameBitsLarge) {
  std::vector<Request> requests = MixedRequests(16);
  for (int i = 0; i < 16; i += 5) requests[i].set_top_k(1 + i);
  std::vector<std::pair<Request, v1::SimilarityResponse>> calls;
  for (const Request& request : requests) calls.emplace_back(request, Call(request).value());
  std::mt19937 random(1);
  for (int round = 0; round < 100; ++round) {
    std::shuffle(calls.begin(), calls.end(), random);
    requests.resize(2 + round % 15);
    for (size_t i = 0; i < requests.size(); ++i) requests[i] = calls[i].first;
    const auto replies = TestServer::Shared().CallTogether(requests);
    for (size_t i = 0; i < replies.size(); ++i) {
      ASSERT_TRUE(SameReply(replies[i].value(), calls[i].second)) << "round " << round;
    }
  }
}

TEST(SimilarityTest, BadRequestsAreRefusedAndLeaveTheirBatchUnharmed) {
  const Request good =
      SimilarityOf(Random(DType::kFloat32, {2, 3}, 1), Random(DType::kFloat32, {4, 3}, 2));
  std::vector<Request> requests = {good};
  std::vector<std::vector<std::string>> words = {{}};
  const auto bad = [&](std::vector<std::string> expected, int top_k = 0) -> Request& {
    words.push_back(std::move(expected));
    requests.push_back(good);
    if (top_k > 0) requests.back().set_top_k(top_k);
    return requests.back();
  };
  bad({"queries", "missing"}).clear_queries();
  *bad({"queries", "[1, 1, 3]"}).mutable_queries() = Floats({1, 2, 3}, {1, 1, 3});
  *bad({"corpus", "[1, 2]", "[n, 3]"}).mutable_corpus() = Floats({1, 2}, {1, 2});
  *bad({"corpus", "[3]"}).mutable_corpus() = Floats({1, 2, 3});
  *bad({"queries", "FLOAT32"}).mutable_queries() = Doubles({1e300, 0, 0});
  bad({"top_k is 0"}).set_top_k(0);
  bad({"top_k is -1"}).set_top_k(-1);
  bad({"threshold", "NaN"}).set_threshold(NAN);
  bad({"corpus", "[2, 3]"}).set_pairs(v1::PAIRS_ROW_BY_ROW);
  bad({"corpus", "PAIRS_CONDENSED"}).set_pairs(v1::PAIRS_CONDENSED);
  bad({"top_k", "PAIRS_ALL"}, 1).set_pairs(v1::PAIRS_ROW_BY_ROW);
  *bad({"mask", "top_k"}).mutable_mask() = Ints({1, 1, 1, 1});
  *bad({"mask", "[3]", "[4]"}, 1).mutable_mask() = Ints({1, 1, 1});
  *bad({"candidates"}).mutable_candidates() = Floats({1});
  *bad({"candidates", "[3, 2]"}).mutable_candidates() = Ints({0, 0, 0, 0, 0, 0}, {3, 2});
  for (const int top_k : {0, 2}) {
    *bad({"candidates", "4"}, top_k).mutable_candidates() = Ints({0, 4});
    *bad({"candidates", "-2"}, top_k).mutable_candidates() = Resident(Ints({0, -2}));
  }

  const auto replies = TestServer::Shared().CallTogether(requests);
  ASSERT_TRUE(IsOk(replies[0]));
  EXPECT_TRUE(SameReply(*replies[0], Call(good).value()));
  for (size_t i = 1; i < replies.size(); ++i) {
    EXPECT_TRUE(Fails(replies[i], StatusCode::kInvalidArgument, words[i])) << "request " << i;
  }
}

TEST(SimilarityTest, SmallRequestsForHugeRepliesAreRefused) {
  const v1::Tensor empty_rows = Raw(DType::kFloat32, {int64_t{1} << 40, 0}, {});
  for (const v1::Pairs pairs : {v1::PAIRS_ALL, v1::PAIRS_ROW_BY_ROW, v1::PAIRS_CONDENSED}) {
    EXPECT_TRUE(Fails(Call(Paired(SimilarityOf(empty_rows, empty_rows), pairs)),
                      StatusCode::kResourceExhausted, {"--max_message_bytes"}));
  }
  Request request = SimilarityOf(Raw(DType::kFloat32, {1, 0}, {}), empty_rows);
  request.set_top_k(1);
  EXPECT_TRUE(Fails(Call(request), StatusCode::kResourceExhausted, {"steps", "without elements"}));
  request = SimilarityOf(Floats({1}), Floats({1}, {1, 1}));
  request.set_top_k(65'537);
  EXPECT_TRUE(Fails(Call(request), StatusCode::kResourceExhausted, {"65537", "--max_k"}));
}

}  // namespace
}  // namespace vecreduce::test::similarity_test
