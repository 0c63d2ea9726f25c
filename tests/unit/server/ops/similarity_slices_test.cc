#include <chrono>
#include <vector>

#include "gtest/gtest.h"
#include "server/ops/similarity/slices.h"
#include "tests/support/search_rig.h"
#include "tests/support/test_device.h"

namespace vecreduce::test {
namespace {

using kernels::Interval;

void ExpectCoveredInOrder(const ops::ExactWork& work, int64_t wide) {
  int64_t next_query = 0;
  int64_t next_column = 0;
  work.Cut(wide, [&](Interval queries, Interval columns, double share) {
    EXPECT_EQ(queries.begin, next_query);
    EXPECT_EQ(columns.begin, next_column);
    EXPECT_LE(queries.size() * columns.size(), ops::kSlicePairs);
    // Two windows of one query must never fit into one launch.
    EXPECT_TRUE(columns.size() == work.columns || share == 1);
    next_column = columns.end == work.columns ? 0 : columns.end;
    if (next_column == 0) next_query = queries.end;
    return !testing::Test::HasFailure();
  });
  EXPECT_EQ(next_query, work.queries);
}

TEST(SimilaritySlicesTest, PartsCoverEveryPairOnce) {
  for (const int64_t queries : {0, 1, 63, 65, 3001}) {
    for (const int64_t columns : {0, 1, 64, 70'001}) {
      for (const int64_t width : {0, 768, 3'000'000}) {
        SCOPED_TRACE(ToString({queries, columns, width}));
        ExpectCoveredInOrder({queries, columns, width, DType::kFloat32, true}, 32'768);
        ExpectCoveredInOrder({queries, columns, width, DType::kFloat64, false}, columns);
      }
    }
  }
}

// Without slices, these 10^11 pairs would be scored to the end, and the job would succeed.
TEST(SimilaritySlicesTest, ALongSearchStopsAtItsDeadlineLarge) {
  constexpr int64_t kRows = 4'000'000;
  constexpr int64_t kQueries = 25'000;
  const std::vector<float> elements(kRows, 1);
  SearchRig rig(TestDeviceOptions());
  const SearchJob job = std::make_unique<ops::SimilarityJob>();
  job->queries = SentOperand(DType::kFloat32, {kQueries, 1}, elements.data());
  job->corpus = rig.Put(SentOperand(DType::kFloat32, {kRows, 1}, elements.data()));
  job->top_k = 1;
  job->deadline = batch::Clock::now() + std::chrono::milliseconds(100);
  EXPECT_THROW(rig.Run({&job, 1}), std::runtime_error);
  EXPECT_EQ(job->status.code(), absl::StatusCode::kDeadlineExceeded);
}

}  // namespace
}  // namespace vecreduce::test
