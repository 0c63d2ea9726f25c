#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <mutex>
#include <set>
#include <thread>

#include "tests/support/tensor_service.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::resident_workloads_test {
namespace {

constexpr int64_t kWidth = 32;

// Row i is (3, 4, 0, ...) * stamps[i], so its dot product with (1, 0, ...) tells its stamp, and
// its cosine is 0.6 only if the stored norm belongs to the stored row.
v1::Tensor Stamped(const std::vector<double>& stamps) {
  std::vector<double> values(stamps.size() * kWidth);
  for (size_t i = 0; i < stamps.size(); ++i) {
    values[i * kWidth] = 3 * stamps[i];
    values[i * kWidth + 1] = 4 * stamps[i];
  }
  return Raw(DType::kFloat32, {std::ssize(stamps), kWidth}, values);
}

class RacingSearchTest : public testing::Test {
 protected:
  // The writer announces each version before it can be seen.
  void Write(const std::vector<double>& version, const v1::PutRequest& request) {
    {
      const std::lock_guard lock(mutex_);
      versions_.insert(version);
    }
    EXPECT_TRUE(IsOk(server_.Put({request})));
  }

  void SearchOnce(v1::Metric metric) {
    std::vector<float> query(kWidth);
    query[0] = 1;
    v1::SimilarityRequest request;
    *request.mutable_queries() = Floats(query);
    *request.mutable_corpus() = Named("racing");
    request.set_metric(metric);
    request.set_top_k(256);
    const auto reply = server_.Call(request);
    if (absl::IsNotFound(reply.status())) return;
    ASSERT_TRUE(IsOk(reply));
    const std::vector<int64_t> rows = ToInts(reply->indices());
    const std::vector<double> scores = ToDoubles(reply->scores());
    std::vector<double> stamps(rows.size() - std::ranges::count(rows, -1));
    for (size_t i = 0; i < stamps.size(); ++i) {
      stamps.at(rows[i]) = scores[i] / 3;
      if (metric == v1::METRIC_COSINE) {
        ASSERT_NEAR(scores[i], 0.6, 1e-5) << "row " << rows[i];
      }
    }
    if (metric == v1::METRIC_COSINE) return;
    ++searches_;
    const std::lock_guard lock(mutex_);
    EXPECT_TRUE(versions_.contains(stamps)) << testing::PrintToString(stamps);
  }

  TestServer& server_ = TestServer::Shared();
  std::atomic<int> searches_ = 0;
  std::mutex mutex_;
  std::set<std::vector<double>> versions_;
};

TEST_F(RacingSearchTest, EachSearchSeesOneWholeVersion) {
  ASSERT_TRUE(IsOk(server_.Call(DeleteOf("racing"))));
  std::atomic<bool> done = false;
  std::vector<std::thread> searchers;
  for (const v1::Metric metric :
       {v1::METRIC_DOT, v1::METRIC_DOT, v1::METRIC_DOT, v1::METRIC_COSINE}) {
    searchers.emplace_back([&, metric] {
      while (!done && !HasFailure()) SearchOnce(metric);
    });
  }
  std::vector<double> version;
  for (int step = 0; (step < 200 || searches_ < 200) && !HasFailure(); ++step) {
    const double stamp = step % 100'000 + 1;
    if (step % 25 == 0) {
      if (step % 50 == 0) {
        EXPECT_TRUE(IsOk(server_.Call(DeleteOf("racing"))));
      }
      version.assign(100, stamp);
      Write(version, PutOf("racing", Stamped(version)));
    } else if (step % 3 == 0) {
      version.insert(version.end(), 10, stamp);
      Write(version, AppendOf("racing", Stamped(std::vector<double>(10, stamp))));
    } else {
      const std::vector<int64_t> at = {std::ssize(version) - 1, 1 + step % 90, 0};
      for (const int64_t row : at) version[row] = stamp;
      Write(version, OverwriteOf("racing", at, Stamped({stamp, stamp, stamp})));
    }
  }
  done = true;
  for (std::thread& searcher : searchers) searcher.join();
}

// Lloyd's algorithm in plain loops.
struct KMeans {
  std::vector<double> points;
  std::vector<double> centres;
  std::vector<int64_t> labels;

  void Step() {
    const size_t k = centres.size() / kWidth;
    std::vector<double> sums(centres.size());
    labels.clear();
    for (size_t start = 0; start < points.size(); start += kWidth) {
      std::vector<double> distances(k);
      for (size_t i = 0; i < centres.size(); ++i) {
        const double difference = points[start + i % kWidth] - centres[i];
        distances[i / kWidth] += difference * difference;
      }
      labels.push_back(std::ranges::min_element(distances) - distances.begin());
      for (int64_t i = 0; i < kWidth; ++i) sums[labels.back() * kWidth + i] += points[start + i];
    }
    for (size_t i = 0; i < centres.size(); ++i) {
      centres[i] = sums[i] / static_cast<double>(std::ranges::count(labels, i / kWidth));
    }
  }
};

TEST(ResidentKMeansTest, MatchesAPlainReferenceAndMovesNoVectors) {
  constexpr int64_t kClusters = 6;
  TestServer& server = TestServer::Shared();
  const v1::Tensor points = Random(DType::kFloat32, {600, kWidth}, 11);
  KMeans reference{.points = ToDoubles(points)};
  reference.centres.assign(reference.points.begin(), reference.points.begin() + kClusters * kWidth);

  ASSERT_TRUE(IsOk(server.Put("points", points)));
  v1::Tensor first_points = Named("points");
  *first_points.mutable_take() = Ints({0, 1, 2, 3, 4, 5});
  ASSERT_TRUE(IsOk(server.Put("centres", first_points)));

  v1::SimilarityRequest assign;
  *assign.mutable_queries() = Named("points");
  *assign.mutable_corpus() = Named("centres");
  assign.set_metric(v1::METRIC_SQUARED_EUCLIDEAN);
  assign.set_top_k(1);
  (*assign.mutable_output()->mutable_store())["indices"] = "labels";
  (*assign.mutable_output()->mutable_store())["scores"] = "distances";

  v1::ReduceByKeyRequest update;
  *update.mutable_values() = Named("points");
  *update.mutable_keys() = Named("labels");
  update.set_op(v1::OP_MEAN);
  update.set_num_groups(kClusters);
  (*update.mutable_output()->mutable_store())["values"] = "centres";

  for (int step = 0; step < 8; ++step) {
    const auto assigned = server.Call(assign);
    const auto updated = server.Call(update);
    ASSERT_TRUE(IsOk(assigned));
    ASSERT_TRUE(IsOk(updated));
    for (const size_t bytes : {assign.ByteSizeLong(), assigned->ByteSizeLong(),
                               update.ByteSizeLong(), updated->ByteSizeLong()}) {
      EXPECT_LT(bytes, kWidth * sizeof(float));
    }
    reference.Step();
  }
  EXPECT_EQ(ToInts(GetWhole(server, "labels").value()), reference.labels);
  EXPECT_TRUE(Near(GetWhole(server, "centres").value(), reference.centres, 0, 1e-5));
}

}  // namespace
}  // namespace vecreduce::test::resident_workloads_test
