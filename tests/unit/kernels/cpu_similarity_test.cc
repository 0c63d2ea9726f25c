#include <algorithm>
#include <cmath>

#include "kernels/score/pairwise.h"
#include "tests/unit/kernels/cpu_kernel_test.h"

namespace vecreduce::test::cpu_similarity_test {
namespace {

using kernels::Metric;
using kernels::Pairing;
using kernels::Rows;
using Values = std::vector<double>;

constexpr Metric kMetrics[] = {Metric::kCosine, Metric::kDot, Metric::kEuclidean,
                               Metric::kSquaredEuclidean};

DType ScoreDType(const Rows& rows) {
  return rows.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

void ExpectScore(double score, Metric metric, const double* a, const double* b, const Rows& rows) {
  long double dot = 0, magnitudes = 0, aa = 0, bb = 0, squares = 0;
  for (int64_t i = 0; i < rows.width; ++i) {
    const long double x = a[i], y = b[i];
    dot += x * y, magnitudes += std::abs(x * y), aa += x * x, bb += y * y;
    squares += (x - y) * (x - y);
  }
  const double accuracy = rows.dtype == DType::kFloat64 ? 1e-14 : 2e-6;
  long double expected = metric == Metric::kEuclidean ? std::sqrt(squares) : squares;
  long double scale = expected;
  if (metric == Metric::kDot) expected = dot, scale = magnitudes;
  if (metric == Metric::kCosine) expected = aa * bb == 0 ? 0 : dot / std::sqrt(aa * bb), scale = 1;
  EXPECT_LE(std::abs(score - expected), accuracy * scale)
      << score << " for metric " << static_cast<int>(metric) << ", width " << rows.width;
}

class CpuSimilarity : public CpuKernelTest {
 protected:
  Rows MakeRows(Values& values, DType dtype, int64_t count) {
    return {Store(values, dtype), dtype, count, std::ssize(values) / count};
  }

  Rows WithStats(Rows rows) {
    auto* stats = Allocate<kernels::RowStats>(rows.count);
    Run(kernels::ComputeRowStats{.matrix = rows.data,
                                 .dtype = rows.dtype,
                                 .width = rows.width,
                                 .count = rows.count,
                                 .stats = stats});
    rows.stats = stats;
    return rows;
  }

  Values Scores(Metric metric, Pairing pairing, const Rows& queries, const Rows& corpus) {
    const int64_t n = corpus.count;
    const int64_t count = pairing == Pairing::kCondensed ? n * (n - 1) / 2 : queries.count * n;
    const kernels::PairwiseTask task{
        .metric = metric,
        .pairing = pairing,
        .queries = queries,
        .corpus = corpus,
        .columns = n,
        .query_window = {0, queries.count},
        .column_window = {0, n},
        .scores = Allocate<std::byte>(count * SizeOf(ScoreDType(corpus)))};
    EXPECT_EQ(Run(kernels::Pairwise{ScoreDType(corpus), {&task, 1}}, 2), 1);
    Values scores(count);
    for (int64_t i = 0; i < count; ++i) scores[i] = Load(task.scores, ScoreDType(corpus), i);
    return scores;
  }

  // Every pair is right, and has the same bits however it is asked for.
  void Check(Metric metric, Values values, DType dtype, int64_t n) {
    const Rows rows = MakeRows(values, dtype, n);
    const Values all = Scores(metric, Pairing::kAll, rows, rows);
    const Values condensed = Scores(metric, Pairing::kCondensed, rows, WithStats(rows));
    for (int64_t i = 0, place = 0; i < n; ++i) {
      const Rows one{rows.row(i), dtype, 1, rows.width};
      const Values alone = Scores(metric, Pairing::kAll, one, rows);
      for (int64_t j = 0; j < n; ++j) {
        ASSERT_EQ(alone[j], all[j * n + i]) << i << ", " << j;
        if (j <= i) continue;
        ASSERT_EQ(condensed[place++], all[i * n + j]) << i << ", " << j;
        ExpectScore(all[i * n + j], metric, values.data() + i * rows.width,
                    values.data() + j * rows.width, rows);
      }
    }
  }
};

TEST_P(CpuSimilarity, ScoresAreRightAndHaveTheSameBitsInEveryPath) {
  for (const Metric metric : kMetrics) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16}) {
      for (const int width : {0, 1, 25, 384, 2500}) Check(metric, Gaussian(8 * width, 1), dtype, 8);
    }
    Check(metric, Gaussian(75 * 16), DType::kFloat32, 75);
  }
}

TEST_P(CpuSimilarity, LongSumsLoseNothing) {
  Check(Metric::kDot, Values(2 * 300'000, 0.1), DType::kFloat32, 2);
  Check(Metric::kDot, Values(2 * 300'000, 0.1), DType::kFloat64, 2);
}

TEST_P(CpuSimilarity, CosinesKeepTheirRange) {
  const auto rows_of = [&](const Values& sizes) {
    Values values;
    for (const double size : sizes) {
      for (const double x : Gaussian(100)) values.push_back(x * size);
    }
    return values;
  };
  Check(Metric::kCosine, rows_of({1e-42, 1e-30, 0, 1, 1e20, 5e37}), DType::kFloat32, 6);
  Check(Metric::kCosine, rows_of({1e-320, 1e-300, 0, 1, 1e300, 3e307}), DType::kFloat64, 6);
}

VR_TEST_ON_EACH_SIMD_TARGET(CpuSimilarity);

}  // namespace
}  // namespace vecreduce::test::cpu_similarity_test
