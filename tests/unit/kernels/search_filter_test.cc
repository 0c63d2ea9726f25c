// The tensor-core filter must give the exact scan's bits, and must really prune.
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "tests/support/search_rig.h"
#include "tests/support/test_device.h"

namespace vecreduce::test {
namespace {

using kernels::Metric;
using ops::SearchPath;
using ops::SearchReport;

constexpr Metric kMetrics[] = {Metric::kCosine, Metric::kDot, Metric::kEuclidean,
                               Metric::kSquaredEuclidean};
constexpr DType kDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32};

// Bell-shaped, with a deviation of 1.
float Noise(int64_t row, int64_t column) {
  auto bits = static_cast<uint64_t>(row * 20'011 + column + 1) * 0x9e37'79b9'7f4a'7c15U;
  bits = (bits ^ (bits >> 31)) * 0xbf58'476d'1ce4'e5b9U;
  const uint64_t sum = (bits >> 43) + (bits >> 22 & 0x1f'ffff) + (bits >> 1 & 0x1f'ffff);
  return static_cast<float>(sum) * 0x1p-20F - 3;
}

using Elements = std::function<float(int64_t row, int64_t column)>;
using Options = std::function<void(ops::SimilarityJob&)>;

Options Top(int64_t k) {
  return [k](ops::SimilarityJob& job) { job.top_k = k; };
}

class SearchFilterTest : public testing::TestWithParam<SearchPath> {
 protected:
  static void SetUpTestSuite() { rig_ = new SearchRig(TestDeviceOptions()); }
  static void TearDownTestSuite() { delete std::exchange(rig_, nullptr); }

  void SetUp() override {
    if (!rig_->device().on_gpu()) GTEST_SKIP() << "the CPU has no filter to compare";
  }

  void SetCorpus(DType dtype, int64_t rows, int64_t width, const Elements& element = Noise) {
    VisitDType(dtype, [&]<typename T>(T) {
      std::vector<T> elements(rows * width);
      T* next = elements.data();
      for (int64_t i = 0; i < rows * width; ++i) *next++ = Cast<T>(element(i / width, i % width));
      corpus_ = rig_->Put(SentOperand(dtype, {rows, width}, elements.data()));
    });
  }

  // By default like rows of the corpus, but none of them.
  void SetQueries(int64_t count, const Elements& element = Noise) {
    const int64_t width = corpus_.shape[1];
    query_elements_.resize(count * width);
    for (int64_t i = 0; i < count * width; ++i) {
      query_elements_[i] = element(1'000'000 + i / width, i % width);
    }
    queries_ = SentOperand(DType::kFloat32, {count, width}, query_elements_.data());
  }

  // Runs a job for each of `options` in one batch, on both paths, and sums the filter's reports.
  SearchReport Compare(Metric metric, const std::vector<Options>& options) {
    SCOPED_TRACE(absl::StrCat(NameOf(corpus_.dtype), " ", ToString(corpus_.shape), ", ",
                              queries_.shape[0], " queries, metric ", static_cast<int>(metric)));
    const std::vector<SearchJob> exact = Run(SearchPath::kExact, metric, options);
    const std::vector<SearchJob> filtered = Run(GetParam(), metric, options);
    SearchReport sum;
    for (size_t i = 0; i < options.size(); ++i) {
      EXPECT_EQ(exact[i]->report.filtered + exact[i]->report.fell_back, 0);
      ExpectSame<int64_t>(*filtered[i], *exact[i], "offsets", i);
      ExpectSame<int64_t>(*filtered[i], *exact[i], "indices", i);
      ExpectSame<uint32_t>(*filtered[i], *exact[i], "scores", i);
      sum.filtered += filtered[i]->report.filtered;
      sum.retried += filtered[i]->report.retried;
      sum.fell_back += filtered[i]->report.fell_back;
      sum.survivors += filtered[i]->report.survivors;
    }
    EXPECT_GT(sum.filtered + sum.fell_back, 0);
    return sum;
  }

  // That the filter answered all but `fell_back` queries, scoring about `survivors` rows for each.
  void ExpectPruned(const SearchReport& report, int64_t survivors, int64_t fell_back = 0) {
    if (!HasTensorCores()) {
      EXPECT_EQ(report.filtered, 0);
      return;
    }
    SCOPED_TRACE(absl::StrCat(NameOf(corpus_.dtype), " ", ToString(corpus_.shape), ", ",
                              queries_.shape[0], " queries"));
    EXPECT_EQ(report.fell_back, fell_back);
    EXPECT_LE(report.survivors, survivors * report.filtered);
  }

  bool HasTensorCores() const {
#ifdef VECREDUCE_WITH_CUDA
    static const bool turing =
        device::Workspace(rig_->device()).cuda_context().compute_capability < 80;
    if (turing) return corpus_.dtype == DType::kFloat16;
#endif
    return true;
  }

 private:
  std::vector<SearchJob> Run(SearchPath path, Metric metric, const std::vector<Options>& options) {
    std::vector<SearchJob> jobs;
    for (const Options& set : options) {
      ops::SimilarityJob& job = *jobs.emplace_back(std::make_unique<ops::SimilarityJob>());
      job.queries = queries_;
      job.corpus = corpus_;
      job.metric = metric;
      job.path = path;
      set(job);
    }
    rig_->Run(jobs);
    return jobs;
  }

  template <typename T>
  static void ExpectSame(const ops::Job& job, const ops::Job& exact, const char* field, size_t i) {
    const std::span<const T> actual = ResultOf<T>(job, field);
    const std::span<const T> expected = ResultOf<T>(exact, field);
    ASSERT_EQ(actual.size(), expected.size()) << field << " of job " << i;
    const auto [at, other] = std::ranges::mismatch(actual, expected);
    if (at == actual.end()) return;
    ADD_FAILURE() << field << "[" << at - actual.begin() << "] of job " << i << " is " << *at
                  << ", and the exact scan has " << *other;
  }

  static inline SearchRig* rig_ = nullptr;
  ops::Operand corpus_;
  ops::Operand queries_;
  std::vector<float> query_elements_;
};

TEST_P(SearchFilterTest, EveryDTypeAndMetric) {
  for (const DType dtype : kDTypes) {
    SetCorpus(dtype, 700, 72);
    SetQueries(3);
    for (const Metric metric : kMetrics) ExpectPruned(Compare(metric, {Top(5)}), 10);
  }
}

TEST_P(SearchFilterTest, AWidePassOverAnOddNumberOfTiles) {
  SetCorpus(DType::kFloat16, 260, 328);
  SetQueries(129);
  ExpectPruned(Compare(Metric::kCosine, {Top(2)}), 4);
}

TEST_P(SearchFilterTest, EveryNumberOfColumnsLarge) {
  for (const DType dtype : kDTypes) {
    SetCorpus(dtype, 3001, 200);
    for (const int queries : {1, 8, 9, 32, 33, 64, 65, 128, 129, 256, 300}) {
      SetQueries(queries);
      ExpectPruned(Compare(kMetrics[queries % 4], {Top(10)}), 20);
    }
  }
}

TEST_P(SearchFilterTest, AnyWidthAndFewRowsLarge) {
  for (const DType dtype : kDTypes) {
    for (const int width : {1, 3, 8, 25, 64, 300, 769, 1032}) {
      SetCorpus(dtype, width < 10 ? 7 : 129, width);
      SetQueries(2);
      ExpectPruned(Compare(Metric::kEuclidean, {Top(10)}), 20);
    }
  }
}

TEST_P(SearchFilterTest, MixedOptionsShareAPassLarge) {
  constexpr int64_t kRows = 70'001;
  SetCorpus(DType::kFloat16, kRows, 32);
  SetQueries(5);
  std::vector<uint8_t> dense(kRows);
  std::vector<float> sparse(kRows);
  for (int64_t i = 0; i < kRows; ++i) dense[i] = i % 3;
  for (int64_t i = 0; i < kRows; i += 9001) sparse[i] = 0.25F;
  for (const Metric metric : kMetrics) {
    const double threshold = std::array{0.55, 19.0, 4.9, 24.0}[static_cast<int>(metric) - 1];
    const auto with = [](const Options& more, int64_t k) {
      return [=](ops::SimilarityJob& job) { job.top_k = k, more(job); };
    };
    const Options close = [&](ops::SimilarityJob& job) { job.threshold = threshold; };
    const Options some = [&](ops::SimilarityJob& job) {
      job.mask = SentOperand(DType::kUint8, {kRows}, dense.data());
    };
    const Options few = [&](ops::SimilarityJob& job) {
      job.mask = SentOperand(DType::kFloat32, {kRows}, sparse.data());
    };
    ExpectPruned(Compare(metric, {Top(1), with(close, 3), with(some, 10), with(few, 20)}), 20);
    ExpectPruned(Compare(metric, {Top(1), Top(65), Top(1024), Top(1025), close}), 600);
  }
}

TEST_P(SearchFilterTest, SelfSearchLarge) {
  SetCorpus(DType::kFloat16, 1100, 40);
  SetQueries(1);
  const Options self = [](ops::SimilarityJob& job) {
    job.queries = *std::exchange(job.corpus, std::nullopt);
    job.top_k = 3;
  };
  for (const Metric metric : kMetrics) ExpectPruned(Compare(metric, {self}), 6);
}

TEST_P(SearchFilterTest, FarFromTheOriginLarge) {
  const Elements shifted = [](int64_t row, int64_t column) { return 10 + Noise(row, column); };
  SetCorpus(DType::kFloat16, 20'000, 128, shifted);
  for (const int queries : {4, 40}) {
    SetQueries(queries, shifted);
    for (const Metric metric : kMetrics) ExpectPruned(Compare(metric, {Top(10)}), 40);
  }

  // One BFLOAT16 cannot hold such a query closely enough, and two can.
  const Elements farther = [](int64_t row, int64_t column) { return 100 + Noise(row, column); };
  SetCorpus(DType::kBFloat16, 20'000, 128, farther);
  SetQueries(40, farther);
  const SearchReport report = Compare(Metric::kDot, {Top(10)});
  ExpectPruned(report, 40);
  EXPECT_EQ(report.retried > 0, HasTensorCores());
}

// All terms are positive, so whatever the tensor cores truncate is lost in one direction, and the
// rows differ by less than that.
TEST_P(SearchFilterTest, NearDuplicatesOfLongPositiveRowsLarge) {
  const Elements alike = [](int64_t row, int64_t column) {
    return 1.5F + Noise(0, column) / 8 + (column % 512 == row % 512 ? Noise(row, column) / 64 : 0);
  };
  for (const DType dtype : kDTypes) {
    SetCorpus(dtype, 300, 4096, alike);
    SetQueries(2, alike);
    for (const Metric metric : kMetrics) ExpectPruned(Compare(metric, {Top(10)}), 300);
  }
}

// A threshold at a row's own score tests that row's upper bound with nothing to spare.
TEST_P(SearchFilterTest, BoundsHoldWhenEveryRoundingGoesOneWay) {
  constexpr int64_t kWidth = 4096;
  for (const DType dtype : kDTypes) {
    const float element = dtype == DType::kFloat32 ? 1 + 0x1.ffp-11F : 1 + 0x1p-7F;
    const float query = 1 + 0x1.ffp-12F;
    SetCorpus(dtype, 3, kWidth, [&](int64_t, int64_t) { return element; });
    const Options at_the_score = [&](ops::SimilarityJob& job) {
      job.threshold = double{element} * query * kWidth * (1 - 2e-6);
    };
    for (const int queries : {1, 33}) {
      SetQueries(queries, [&](int64_t, int64_t) { return query; });
      const SearchReport report = Compare(Metric::kDot, {at_the_score});
      ExpectPruned(report, 3);
      EXPECT_EQ(report.survivors, 3 * report.filtered);
    }
  }
}

// Rounding moves the query nearer to row 0 than to row 1, which is its best match.
TEST_P(SearchFilterTest, RoundingTheQueryChangesTheClosestRow) {
  const auto step = [](int64_t column) { return column % 2 == 0 ? 0x1p-7F : -0x1p-7F; };
  SetCorpus(DType::kBFloat16, 2, 16, [&](int64_t row, int64_t column) {
    if (row == 0) return 1.5F - (column < 14 ? 8 * step(column) : 0);
    return 1.5F + 8 * step(column);
  });
  SetQueries(9, [&](int64_t, int64_t column) { return 1.5F + 0.49F * step(column); });
  const Options within = [](ops::SimilarityJob& job) {
    const double distance = 4 * 7.52 * 0x1p-7;
    job.threshold = job.metric == Metric::kCosine ? 1 - distance * distance / 72 : distance;
  };
  for (const Metric metric : {Metric::kCosine, Metric::kEuclidean}) {
    ExpectPruned(Compare(metric, {Top(1), within}), 2);
  }
}

TEST_P(SearchFilterTest, AllEqualRowsFallBackLarge) {
  for (const int rows : {5000, 40'000}) {  // past the survivors, and past the candidates
    SetCorpus(DType::kFloat16, rows, 16, [](int64_t, int64_t column) { return Noise(0, column); });
    SetQueries(2);
    EXPECT_EQ(Compare(Metric::kCosine, {Top(10)}).fell_back, 2);
  }
}

TEST_P(SearchFilterTest, SortedRowsLarge) {
  for (const float slope : {1e-3F, -1e-3F}) {
    SetCorpus(DType::kFloat32, 100'000, 8, [&](int64_t row, int64_t column) {
      return column == 0 ? slope * static_cast<float>(row - 50'000) : Noise(row, column) / 100;
    });
    SetQueries(2, [](int64_t, int64_t) { return 1; });
    ExpectPruned(Compare(Metric::kDot, {Top(10)}), 1000);
  }
}

TEST_P(SearchFilterTest, UnusualRowsAndQueries) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const Elements unusual = [](int64_t row, int64_t column) {
    const float scales[] = {0, 1e-30F, 1e37F, 1e-6F, 1e3F, NAN, column == 3 ? kInfinity : 1};
    return Noise(row, column) * (row % 50 < 7 ? scales[row % 50] : 1);
  };
  for (const DType dtype : kDTypes) {
    SetCorpus(dtype, 400, 24, unusual);
    SetQueries(9, unusual);
    for (const Metric metric : kMetrics) {
      ExpectPruned(Compare(metric, {Top(30)}), 400, /*fell_back=*/5);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Paths, SearchFilterTest,
                         testing::Values(SearchPath::kFilter, SearchPath::kPortableFilter),
                         [](const auto& info) {
                           return info.param == SearchPath::kFilter ? "Best" : "Portable";
                         });

}  // namespace
}  // namespace vecreduce::test
