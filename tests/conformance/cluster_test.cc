#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "tests/support/cluster_reference.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::cluster_test {
namespace {

using absl::StatusCode;
using Labels = std::vector<int64_t>;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr v1::Linkage kLinkages[] = {v1::LINKAGE_AVERAGE, v1::LINKAGE_SINGLE, v1::LINKAGE_COMPLETE,
                                     v1::LINKAGE_WARD};

v1::ClusterRequest ClusterOf(const v1::Tensor& input, v1::Linkage linkage = v1::LINKAGE_UNSPECIFIED,
                             v1::Metric metric = v1::METRIC_EUCLIDEAN) {
  v1::ClusterRequest request;
  *request.mutable_input() = input;
  request.set_linkage(linkage);
  request.set_metric(metric);
  return request;
}

v1::ClusterResponse Clustered(const v1::ClusterRequest& request) {
  const auto reply = TestServer::Shared().Call(request);
  EXPECT_TRUE(IsOk(reply));
  return reply.value_or(v1::ClusterResponse());
}

testing::AssertionResult Refused(const v1::ClusterRequest& request,
                                 const std::vector<std::string>& words) {
  return Fails(TestServer::Shared().Call(request), StatusCode::kInvalidArgument, words);
}

testing::AssertionResult IsRight(const v1::ClusterRequest& request) {
  const auto reply = TestServer::Shared().Call(request);
  if (!reply.ok()) return IsOk(reply);
  const double tolerance = DTypeOf(request.input()) == DType::kFloat64 ? 1e-12 : 1e-5;
  return IsLinkageOf(reply->merges(), request, tolerance)
         << " (" << Describe(request.input()) << ", " << v1::Linkage_Name(request.linkage()) << ", "
         << v1::Metric_Name(request.metric()) << ")";
}

void ExpectEveryLinkageRight(const v1::Tensor& input) {
  for (const v1::Linkage linkage : kLinkages) EXPECT_TRUE(IsRight(ClusterOf(input, linkage)));
}

v1::Tensor FivePoints() { return Floats({10, 0, 13, 1, 30}, {5, 1}); }

TEST(ClusterTest, RepliesWithALinkageMatrix) {
  const v1::ClusterResponse reply = Clustered(ClusterOf(FivePoints()));
  EXPECT_EQ(Describe(reply.merges()), "FLOAT64 [4, 4]");
  EXPECT_TRUE(Near(reply.merges(), {1, 3, 1, 2, 0, 2, 3, 2, 5, 6, 11, 4, 4, 7, 24, 5}));
  EXPECT_FALSE(reply.has_labels());
}

TEST(ClusterTest, DefaultsToCosineAndWardToEuclidean) {
  const v1::Tensor input = Floats({2, 0, 0, 3, -1, 0}, {3, 2});
  const auto heights = [&](v1::Linkage linkage) {
    return ToDoubles(Clustered(ClusterOf(input, linkage, v1::METRIC_UNSPECIFIED)).merges());
  };
  EXPECT_EQ(heights(v1::LINKAGE_UNSPECIFIED).at(6), 1.5);
  EXPECT_EQ(heights(v1::LINKAGE_WARD).at(2), 3);
}

TEST(ClusterTest, EveryLinkageAtSizesAroundTheTiles) {
  for (const int64_t rows : {1, 2, 3, 31, 32, 33, 64, 65, 289}) {
    ExpectEveryLinkageRight(Random(DType::kFloat32, {rows, 7}, rows));
    ExpectEveryLinkageRight(Random(DType::kFloat64, {rows, 3}, rows));
  }
}

TEST(ClusterTest, EveryMetricAndDType) {
  for (const DType dtype : kAllDTypes) {
    for (const v1::Metric metric : {v1::METRIC_COSINE, v1::METRIC_SQUARED_EUCLIDEAN}) {
      EXPECT_TRUE(IsRight(ClusterOf(Random(dtype, {100, 25}, 1), v1::LINKAGE_AVERAGE, metric)));
    }
  }
}

TEST(ClusterTest, LargeInputsTakeSeveralSlices) {
  ExpectEveryLinkageRight(Random(DType::kFloat32, {1100, 40}, 2));
  EXPECT_TRUE(IsRight(ClusterOf(Random(DType::kFloat32, {4200, 4}, 3))));
}

// One cluster swallows the rest, or each point's nearest is the one before it.
TEST(ClusterTest, FewMutualNeighbours) {
  constexpr int64_t kRows = 300;
  std::vector<double> widening(kRows);
  std::vector<double> narrowing(kRows);
  std::vector<double> star(kRows * kRows);
  for (int64_t i = 0; i < kRows; ++i) {
    widening[i] = narrowing[kRows - 1 - i] = std::pow(1.02, i);
    star[i * kRows + i] = 1 + static_cast<double>(i * 7 % kRows) / kRows;
  }
  ExpectEveryLinkageRight(Raw(DType::kFloat32, {kRows, 1}, widening));
  ExpectEveryLinkageRight(Raw(DType::kFloat64, {kRows, 1}, narrowing));
  ExpectEveryLinkageRight(Raw(DType::kFloat32, {kRows, kRows}, star));
}

TEST(ClusterTest, ZeroRowsAreCopiesOfEachOtherAndFarFromTheRest) {
  for (const DType dtype : kAllDTypes) {
    // Longer than one slice of the CPU's, with orthogonal rows among the zeros.
    constexpr int64_t kRows = 300;
    std::vector<double> values(2 * kRows);
    values[2 * 2] = values[2 * 295 + 1] = 3;
    v1::ClusterRequest request =
        ClusterOf(Raw(dtype, {kRows, 2}, values), v1::LINKAGE_AVERAGE, v1::METRIC_COSINE);
    Labels expected(kRows, 0);
    expected[2] = 1;
    expected[295] = 2;
    for (const double max_distance : {0.0, 0.99}) {
      request.set_max_distance(max_distance);
      EXPECT_EQ(ToInts(Clustered(request).labels()), expected) << NameOf(dtype);
    }
  }
}

TEST(ClusterTest, IdenticalRowsMergeAtZero) {
  const v1::Tensor input = Raw(DType::kFloat32, {200, 3}, std::vector<double>(600, 0.1));
  ExpectEveryLinkageRight(input);
  v1::ClusterRequest request = ClusterOf(input, v1::LINKAGE_AVERAGE, v1::METRIC_COSINE);
  request.set_max_distance(0);
  EXPECT_EQ(ToInts(Clustered(request).labels()), Labels(200, 0));
  EXPECT_TRUE(IsRight(ClusterOf(Raw(DType::kFloat32, {5, 0}, {}))));
}

TEST(ClusterTest, TiesGiveOneTreeInAHundredRuns) {
  const v1::Tensor grid = RawInts(DType::kInt32, {150, 3}, RandomInts(450, 0, 5, 4));
  for (const v1::Linkage linkage : {v1::LINKAGE_SINGLE, v1::LINKAGE_COMPLETE}) {
    EXPECT_TRUE(IsRight(ClusterOf(grid, linkage)));
  }
  const v1::ClusterRequest request = ClusterOf(grid, v1::LINKAGE_AVERAGE, v1::METRIC_COSINE);
  EXPECT_TRUE(IsRight(request));
  const v1::Tensor first = Clustered(request).merges();
  for (const auto& reply : TestServer::Shared().CallTogether(std::vector(100, request))) {
    ASSERT_TRUE(IsOk(reply));
    ASSERT_TRUE(SameBits(reply->merges(), first));
  }
}

TEST(ClusterTest, AnyFiniteRangeAndOrigin) {
  ExpectEveryLinkageRight(Random(DType::kFloat32, {80, 5}, 5, /*mean=*/1e4));
  for (const double scale : {1e-30, 1e10, 1e37}) {
    std::vector<double> values = ToDoubles(Random(DType::kFloat32, {80, 5}, 6));
    for (double& value : values) value *= scale;
    const v1::Tensor input = Raw(DType::kFloat32, {80, 5}, values);
    ExpectEveryLinkageRight(input);
    EXPECT_TRUE(IsRight(ClusterOf(input, v1::LINKAGE_AVERAGE, v1::METRIC_COSINE)));
  }
}

TEST(ClusterTest, CutsIntoSoManyClusters) {
  v1::ClusterRequest request = ClusterOf(FivePoints());
  const Labels expected[] = {
      {0, 0, 0, 0, 0}, {0, 0, 0, 0, 1}, {0, 1, 0, 1, 2}, {0, 1, 2, 1, 3}, {0, 1, 2, 3, 4}};
  for (int clusters = 1; clusters <= 5; ++clusters) {
    request.set_num_clusters(clusters);
    EXPECT_EQ(ToInts(Clustered(request).labels()), expected[clusters - 1]);
  }
  request = ClusterOf(Floats({1, 1, 1, 1}, {4, 1}));
  request.set_num_clusters(3);
  EXPECT_EQ(std::ranges::max(ToInts(Clustered(request).labels())), 2) << "a cut through ties";
  request = ClusterOf(Floats({7}, {1, 1}));
  request.set_num_clusters(1);
  EXPECT_EQ(ToInts(Clustered(request).labels()), Labels{0});
}

TEST(ClusterTest, MaxDistanceIsInclusive) {
  const auto labels_at = [](double distance) {
    v1::ClusterRequest request = ClusterOf(FivePoints());
    request.set_max_distance(distance);
    return ToInts(Clustered(request).labels());
  };
  EXPECT_EQ(labels_at(3), (Labels{0, 1, 0, 1, 2}));
  EXPECT_EQ(labels_at(std::nextafter(3.0, 0)), (Labels{0, 1, 2, 1, 3}));
  EXPECT_EQ(labels_at(-1), (Labels{0, 1, 2, 3, 4}));
  EXPECT_EQ(labels_at(kInfinity), Labels(5, 0));
}

TEST(ClusterTest, ResidentAndTransposedInputsGiveTheSameBits) {
  const v1::Tensor input = Random(DType::kFloat32, {90, 13}, 7);
  const v1::Tensor expected = Clustered(ClusterOf(input)).merges();
  v1::Tensor terms_by_documents = AsColumnMajor(input);
  EXPECT_TRUE(SameBits(Clustered(ClusterOf(terms_by_documents)).merges(), expected));
  EXPECT_TRUE(SameBits(Clustered(ClusterOf(Resident(input))).merges(), expected));

  terms_by_documents.set_column_major(false);
  terms_by_documents.mutable_shape()->SwapElements(0, 1);
  v1::Tensor view = Resident(terms_by_documents);
  *view.mutable_shape() = input.shape();
  view.set_column_major(true);
  EXPECT_TRUE(SameBits(Clustered(ClusterOf(view)).merges(), expected));

  v1::Tensor some = Resident(FivePoints());
  *some.mutable_take() = Ints({4, 0});
  EXPECT_TRUE(Near(Clustered(ClusterOf(some)).merges(), {0, 1, 20, 2}));
  *some.mutable_take() = Ints({5});
  EXPECT_TRUE(Refused(ClusterOf(some), {"input.take", "5"}));
}

TEST(ClusterTest, LabelsCanStayOnTheServerAsKeys) {
  v1::ClusterRequest request = ClusterOf(FivePoints());
  request.set_num_clusters(3);
  (*request.mutable_output()->mutable_store())["labels"] = "cluster-labels";
  EXPECT_EQ(Clustered(request).labels().name(), "cluster-labels");
  v1::ReduceByKeyRequest sums;
  *sums.mutable_values() = FivePoints();
  *sums.mutable_keys() = Named("cluster-labels");
  const auto reply = TestServer::Shared().Call(sums);
  ASSERT_TRUE(IsOk(reply));
  EXPECT_TRUE(Near(reply->values(), {23, 1, 30}));
  request.clear_cut();
  EXPECT_TRUE(Refused(request, {"output.store", "labels"}));
}

TEST(ClusterTest, RefusesBadRequests) {
  EXPECT_TRUE(Refused({}, {"input"}));
  EXPECT_TRUE(Refused(ClusterOf(Floats({1, 2, 3})), {"input", "[3]", "[n, d]"}));
  EXPECT_TRUE(Refused(ClusterOf(Floats({}, {0, 3})), {"input", "[0, 3]"}));
  EXPECT_TRUE(Refused(ClusterOf(Doubles({1, 2, kNan, 4}, {2, 2})), {"input", "NaN", "row 1"}));
  EXPECT_TRUE(Refused(ClusterOf(Resident(Raw(DType::kFloat16, {1, 2}, {1, -kInfinity}))),
                      {"infinity", "row 0"}));
  EXPECT_TRUE(Refused(ClusterOf(Doubles({1, 1e308, -1e308}, {3, 1})), {"1e+308", "row 1"}));
  EXPECT_TRUE(Refused(
      ClusterOf(Doubles({1, 1e200}, {2, 1}), v1::LINKAGE_SINGLE, v1::METRIC_SQUARED_EUCLIDEAN),
      {"1e+200", "row 1"}));
  EXPECT_TRUE(Refused(ClusterOf(FivePoints(), v1::LINKAGE_SINGLE, v1::METRIC_DOT), {"METRIC_DOT"}));
  EXPECT_TRUE(Refused(ClusterOf(FivePoints(), v1::LINKAGE_WARD, v1::METRIC_COSINE),
                      {"METRIC_COSINE", "METRIC_EUCLIDEAN"}));
  v1::ClusterRequest request = ClusterOf(FivePoints());
  for (const int clusters : {-1, 0, 6}) {
    request.set_num_clusters(clusters);
    EXPECT_TRUE(Refused(request, {"num_clusters", std::to_string(clusters), "1 to 5"}));
  }
  request.set_max_distance(kNan);
  EXPECT_TRUE(Refused(request, {"max_distance", "NaN"}));
  EXPECT_TRUE(Fails(TestServer::Shared().Call(ClusterOf(Floats({}, {50'001, 0}))),
                    StatusCode::kResourceExhausted, {"50001", "--max_cluster_rows"}));
}

}  // namespace
}  // namespace vecreduce::test::cluster_test
