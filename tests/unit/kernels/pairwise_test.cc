// Pairwise on the backend under test, at sizes that reach each of the GPU's ways of scoring.
#include "kernels/score/pairwise.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>
#include <tuple>
#include <vector>

#include "tests/support/test_device.h"

namespace vecreduce::test::pairwise_test {
namespace {

using kernels::Interval;
using kernels::Metric;
using kernels::Pairing;
using kernels::PairwiseTask;
using kernels::Rows;

constexpr uint8_t kUnwritten = 0x55;

struct Matrix {
  std::vector<std::byte> host;
  Rows rows;

  long double At(int64_t row, int64_t column) const {
    return VisitDType(rows.dtype, [&]<typename T>(T) {
      return Cast<double>(reinterpret_cast<const T*>(host.data())[row * rows.width + column]);
    });
  }
};

class PairwiseTest : public testing::Test {
 protected:
  // Row 5 is zeros, and in a long matrix of FLOAT32, row 70 is so small that its squares underflow.
  Matrix Random(DType dtype, int64_t count, int64_t width) {
    Matrix matrix{std::vector<std::byte>(count * width * SizeOf(dtype))};
    VisitDType(dtype, [&]<typename T>(T) {
      T* elements = reinterpret_cast<T*>(matrix.host.data());
      constexpr int64_t kPeriod = 10'007;
      for (int64_t i = 0; i < std::min(count * width, kPeriod); ++i) {
        elements[i] = Cast<T>(std::uniform_real_distribution<float>(-30, 90)(random_) +
                              30.0 * std::is_unsigned_v<T>);
      }
      for (int64_t i = kPeriod; i < count * width; i += kPeriod) {
        std::copy_n(elements, std::min(kPeriod, count * width - i), elements + i);
      }
      if (count > 5) std::fill_n(elements + 5 * width, width, T{});
      if constexpr (std::is_same_v<T, float>) {
        for (int64_t i = 0; count > 1000 && i < width; ++i) elements[70 * width + i] *= 1e-28F;
      }
    });
    matrix.rows = {workspace_.Upload(matrix.host), dtype, count, width};
    return matrix;
  }

  static PairwiseTask AllOf(Metric metric, const Matrix& queries, const Matrix& corpus) {
    return {.metric = metric,
            .queries = queries.rows,
            .corpus = corpus.rows,
            .columns = corpus.rows.count,
            .query_window = {0, queries.rows.count},
            .column_window = {0, corpus.rows.count}};
  }

  // The bits of [queries, columns], from windows of at most `most` pairs. A score that is not
  // written keeps kUnwritten in each byte.
  std::span<const std::byte> Run(PairwiseTask task, int64_t most = int64_t{1} << 40) {
    const DType dtype = kernels::ScoreDTypeFor(task.corpus.dtype);
    const int64_t bytes = task.queries.count * task.columns * SizeOf(dtype);
    task.scores = workspace_.ScratchBytes(bytes);
    workspace_.Fill(task.scores, kUnwritten, bytes);
    const Interval queries = task.query_window;
    const Interval columns = task.column_window;
    const int64_t across = std::min(columns.size(), most);
    for (int64_t i = 0; i * (most / across) < queries.size(); ++i) {
      for (int64_t j = 0; j * across < columns.size(); ++j) {
        task.query_window = queries.Part(i, most / across);
        task.column_window = columns.Part(j, across);
        workspace_.Launch(kernels::Pairwise{dtype, {&task, 1}});
      }
    }
    const auto scores = workspace_.Read(static_cast<const std::byte*>(task.scores), bytes);
    workspace_.Wait();
    return scores;
  }

  // Also checks that windows too small for tiles give the same bits.
  std::span<const std::byte> RunBothWays(const PairwiseTask& task) {
    const auto whole = Run(task);
    EXPECT_EQ(std::memcmp(whole.data(), Run(task, 16'000).data(), whole.size()), 0);
    return whole;
  }

  static void ExpectScore(std::span<const std::byte> scores, int64_t place, Metric metric,
                          const Matrix& queries, int64_t query, const Matrix& corpus, int64_t row) {
    long double dot = 0, magnitudes = 0, aa = 0, bb = 0, squares = 0;
    for (int64_t i = 0; i < corpus.rows.width; ++i) {
      const long double a = queries.At(query, i), b = corpus.At(row, i);
      dot += a * b, magnitudes += std::abs(a * b), aa += a * a, bb += b * b;
      squares += (a - b) * (a - b);
    }
    long double expected = metric == Metric::kEuclidean ? std::sqrt(squares) : squares;
    long double scale = expected;
    if (metric == Metric::kDot) expected = dot, scale = magnitudes;
    if (metric == Metric::kCosine) expected = dot == 0 ? 0 : dot / std::sqrt(aa * bb), scale = 1;
    const bool wide = kernels::ScoreDTypeFor(corpus.rows.dtype) == DType::kFloat64;
    const double score = wide ? reinterpret_cast<const double*>(scores.data())[place]
                              : reinterpret_cast<const float*>(scores.data())[place];
    ASSERT_LE(std::abs(score - expected), (wide ? 1e-14 : 2e-6) * scale + 1e-45)
        << "query " << query << ", row " << row << ": " << score;
  }

  // Queries, rows and columns to look at: the special ones, the last, and some others.
  std::vector<int64_t> Some(int64_t count) {
    std::vector<int64_t> some = {0, 5 % count, 70 % count, count - 1};
    for (int i = 0; i < 3; ++i) some.push_back(random_() % count);
    return some;
  }

  std::mt19937 random_{1};
  const std::unique_ptr<device::Device> device_ = OpenTestDevice();
  device::Workspace workspace_{*device_};
};

TEST_F(PairwiseTest, EveryShapeDTypeAndWidthIsRight) {
  constexpr std::pair<int64_t, int64_t> kShapes[] = {{1, 17'001},  {3, 12'001},  {7, 20'001},
                                                     {13, 21'001}, {70, 16'001}, {17'001, 1},
                                                     {12'001, 3},  {7'001, 45}};
  constexpr Metric kMetrics[] = {Metric::kCosine, Metric::kEuclidean, Metric::kDot, Metric::kCosine,
                                 Metric::kSquaredEuclidean};
  constexpr int64_t kWidths[] = {25, 132, 1, 36, 147, 0};
  int turn = 0;
  for (const auto& [query_count, row_count] : kShapes) {
    for (const DTypeTraits& traits : kDTypeTraits) {
      const Metric metric = kMetrics[++turn % 5];
      const int64_t width = kWidths[turn / 2 % 6];
      SCOPED_TRACE(testing::Message() << query_count << " by " << row_count << " by " << width
                                      << " " << traits.name << ", turn " << turn);
      const Matrix queries =
          Random(turn % 3 == 0 ? traits.dtype : DType::kFloat32, query_count, width);
      const Matrix corpus = Random(traits.dtype, row_count, width);
      const auto scores = RunBothWays(AllOf(metric, queries, corpus));
      for (const int64_t query : Some(query_count)) {
        for (const int64_t row : Some(row_count)) {
          ExpectScore(scores, query * row_count + row, metric, queries, query, corpus, row);
        }
      }
      workspace_.Reset();
    }
  }
}

// A GPU shares these among a block's warps.
TEST_F(PairwiseTest, FewPairsOfLongVectors) {
  int turn = 0;
  for (const DType dtype : {DType::kUint8, DType::kInt8, DType::kFloat16, DType::kFloat64}) {
    for (const Metric metric : {Metric::kCosine, Metric::kEuclidean}) {
      const int64_t width = ++turn % 3 == 0 ? 384 : 657;
      SCOPED_TRACE(turn);
      const Matrix queries = Random(dtype, 101, width);
      const Matrix corpus = Random(dtype, 171, width);
      const auto scores = RunBothWays(AllOf(metric, queries, corpus));
      for (const int64_t query : Some(101)) {
        for (const int64_t row : Some(171)) {
          ExpectScore(scores, query * 171 + row, metric, queries, query, corpus, row);
        }
      }
      workspace_.Reset();
    }
  }
}

// On a large GPU, some of a block's warps fetch these while the others multiply.
TEST_F(PairwiseTest, ManyPairsOfLongVectors) {
  const int64_t count = workspace_.on_gpu() ? 3001 : 131;
  const std::tuple<DType, Metric, int64_t> kinds[] = {{DType::kFloat32, Metric::kCosine, 384},
                                                      {DType::kFloat16, Metric::kEuclidean, 273},
                                                      {DType::kInt8, Metric::kCosine, 321},
                                                      {DType::kFloat32, Metric::kDot, 300}};
  for (const auto& [dtype, metric, width] : kinds) {
    SCOPED_TRACE(width);
    const Matrix queries = Random(DType::kFloat32, count, width);
    const Matrix corpus = Random(dtype, count, width);
    const auto scores = RunBothWays(AllOf(metric, queries, corpus));
    for (const int64_t query : Some(count)) {
      for (const int64_t row : Some(count)) {
        ExpectScore(scores, query * count + row, metric, queries, query, corpus, row);
      }
    }
    workspace_.Reset();
  }
}

// A GPU scores these on tensor cores, unless the windows are small.
TEST_F(PairwiseTest, BytesWithBytes) {
  constexpr int64_t kCount = 601;
  int turn = 0;
  for (const DType dtype : {DType::kUint8, DType::kInt8}) {
    for (const Metric metric :
         {Metric::kCosine, Metric::kDot, Metric::kEuclidean, Metric::kSquaredEuclidean}) {
      constexpr int64_t kWidths[] = {128, 1, 67, 1101, 46};
      const int64_t width = kWidths[turn++ % 5];
      SCOPED_TRACE(turn);
      const Matrix queries = Random(dtype, kCount, width);
      const Matrix corpus = Random(dtype, kCount, width);
      PairwiseTask task = AllOf(metric, queries, corpus);
      const auto scores = RunBothWays(task);
      for (const int64_t query : Some(kCount)) {
        for (const int64_t row : Some(kCount)) {
          ExpectScore(scores, query * kCount + row, metric, queries, query, corpus, row);
        }
      }
      task.pairing = Pairing::kCondensed;
      RunBothWays(task);
      std::vector<int64_t> rows(kCount);
      for (int64_t& row : rows) row = static_cast<int64_t>(random_() % kCount) - 9;
      task.pairing = Pairing::kListed;
      task.lists = {.entries = workspace_.Upload(rows)};
      RunBothWays(task);
      workspace_.Reset();
    }
  }
}

// Their sums come nearest to overflowing.
TEST_F(PairwiseTest, TheLongestVectorsOfExtremeBytes) {
  constexpr int64_t kWidth = 32'768;
  const int64_t count = workspace_.on_gpu() ? 512 : 4;
  std::vector<uint8_t> bytes(count * kWidth);
  for (int64_t row = 0; row < count; row += 2) std::fill_n(&bytes[row * kWidth], kWidth, 255);
  const Matrix matrix = {.rows = {reinterpret_cast<const std::byte*>(workspace_.Upload(bytes)),
                                  DType::kUint8, count, kWidth}};
  for (const Metric metric : {Metric::kDot, Metric::kSquaredEuclidean}) {
    const auto* scores = reinterpret_cast<const float*>(Run(AllOf(metric, matrix, matrix)).data());
    EXPECT_FLOAT_EQ(scores[metric == Metric::kDot ? 0 : 1], 255.0F * 255 * kWidth);
    EXPECT_EQ(scores[metric == Metric::kDot ? 1 : 0], 0);
  }
}

TEST_F(PairwiseTest, CondensedScoresLieAsSciPysDo) {
  for (const int64_t n : {131, 1101}) {
    const Matrix rows = Random(DType::kFloat32, n, 19);
    PairwiseTask task = AllOf(Metric::kCosine, rows, rows);
    const auto all = Run(task);
    task.pairing = Pairing::kCondensed;
    const std::byte* condensed = RunBothWays(task).data();
    for (int64_t i = 0; i < n; condensed += 4 * (n - ++i)) {
      ASSERT_EQ(std::memcmp(condensed, all.data() + 4 * (i * n + i + 1), 4 * (n - i - 1)), 0) << i;
    }
    EXPECT_EQ(*condensed, std::byte{kUnwritten});
  }
}

TEST_F(PairwiseTest, ListsAreReadInPlaceUpToTheirCounts) {
  constexpr int64_t kRows = 1001;
  const Matrix corpus = Random(DType::kFloat16, kRows, 44);
  struct Case {
    int64_t queries, columns, stride;
    DType dtype;
  };
  for (const auto [count, columns, stride, dtype] : {Case{200, 100, 103, DType::kInt32},
                                                     {200, 100, 100, DType::kInt64},
                                                     {9, 7, 7, DType::kInt32},
                                                     {40, 900, 0, DType::kInt64},
                                                     {1000, 30, 0, DType::kInt32}}) {
    SCOPED_TRACE(testing::Message() << count << " lists of " << columns);
    const Matrix queries = Random(DType::kFloat32, count, 44);
    PairwiseTask task = AllOf(Metric::kCosine, queries, corpus);
    const auto* all = reinterpret_cast<const uint32_t*>(Run(task).data());

    std::vector<int64_t> entries(count * stride + columns);
    for (int64_t& entry : entries) entry = static_cast<int64_t>(random_() % (kRows + 200)) - 100;
    std::vector<uint32_t> counts(count, columns - 4);
    for (int64_t i = 1; i < count; ++i) counts[i] = random_() % (columns + 10);
    task.pairing = Pairing::kListed;
    task.columns = columns;
    task.column_window = {2, columns};
    task.lists = {workspace_.Upload(entries), dtype, stride, workspace_.Upload(counts)};
    if (dtype == DType::kInt32) {
      task.lists.entries = workspace_.Upload(std::vector<int32_t>(entries.begin(), entries.end()));
    }

    const auto* scores = reinterpret_cast<const uint32_t*>(RunBothWays(task).data());
    for (int64_t i = 0; i < count * columns; ++i) {
      const int64_t query = i / columns, column = i % columns;
      const int64_t row = entries[query * stride + column];
      uint32_t expected = row >= 0 && row < kRows ? all[query * kRows + row] : 0x7fc0'0000;
      if (column < 2 || column >= counts[stride > 0 ? query : 0])
        expected = kUnwritten * 0x0101'0101U;
      ASSERT_EQ(scores[i], expected) << "query " << query << ", column " << column;
    }
  }
}

TEST_F(PairwiseTest, TasksOfOneLaunchMayHoldOnlyTheirWindows) {
  constexpr int64_t kQueries = 30, kRows = 3000;
  const Matrix queries = Random(DType::kFloat32, kQueries, 40);
  const Matrix corpus = Random(DType::kBFloat16, kRows, 40);
  const PairwiseTask whole = AllOf(Metric::kEuclidean, queries, corpus);
  const std::byte* all = Run(whole).data();

  std::vector<const std::byte*> reversed;
  for (int64_t i = kQueries - 1; i >= 0; --i) reversed.push_back(queries.rows.row(i));
  std::vector<PairwiseTask> tasks;
  for (const auto& [query_window, column_window] :
       {std::pair<Interval, Interval>{{3, 30}, {7, 2999}},
        {{9, 10}, {0, 500}},
        {{4, 4}, {0, 9}},
        {{0, 5}, {11, 13}},
        {{1, 30}, {40, 42}}}) {
    PairwiseTask& task = tasks.emplace_back(whole);
    task.query_vectors = workspace_.Upload(reversed);
    task.query_window = query_window;
    task.column_window = column_window;
    task.scores = workspace_.Scratch<float>(query_window.size() * column_window.size());
    task.scores_hold_window = true;
  }
  workspace_.Launch(kernels::Pairwise{DType::kFloat32, tasks});
  for (const PairwiseTask& task : tasks) {
    const int64_t bytes = 4 * task.column_window.size();
    const std::byte* scores = workspace_.ReadBytes(task.scores, task.query_window.size() * bytes);
    workspace_.Wait();
    for (int64_t i = task.query_window.begin; i < task.query_window.end; ++i, scores += bytes) {
      const int64_t place = (kQueries - 1 - i) * kRows + task.column_window.begin;
      ASSERT_EQ(std::memcmp(scores, all + 4 * place, bytes), 0) << "query " << i;
    }
  }
}

}  // namespace
}  // namespace vecreduce::test::pairwise_test
