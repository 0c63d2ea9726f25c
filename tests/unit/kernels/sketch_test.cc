// A sketch's bounds must never rule out a row at its own exact score, whatever the rows hold.
#include "kernels/search/sketch.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <random>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "kernels/search/bounds.h"
#include "tests/support/test_device.h"

namespace vecreduce::test::sketch_test {
namespace {

using namespace kernels;  // NOLINT(google-build-using-namespace)

constexpr Metric kMetrics[] = {Metric::kCosine, Metric::kDot, Metric::kEuclidean,
                               Metric::kSquaredEuclidean};

using Elements = std::function<double(int64_t row, int64_t column, double noise)>;

constexpr int64_t kThresholdRow = 13;

double Plain(int64_t /*row*/, int64_t /*column*/, double noise) { return noise; }

struct Setting {
  int64_t queries = 5;
  int64_t rows = 260;
  int64_t width = 24;
  DType dtype = DType::kFloat32;
  Metric metric = Metric::kCosine;
  int digits = 1;
  bool coarse = false;
  int cell_columns = Cells::kMinColumns;
  bool masked = false;  // allows one row in four
  bool portable = false;
};

class SketchTest : public testing::Test {
 protected:
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  bool on_gpu() const { return workspace_.on_gpu(); }

  void Check(const Setting& setting, const Elements& row_element, const Elements& query_element) {
    SCOPED_TRACE(absl::StrCat(setting.queries, " x ", setting.rows, " x ", setting.width, " ",
                              NameOf(setting.dtype), ", metric ", static_cast<int>(setting.metric),
                              ", ", setting.digits, " digits, cells of ", setting.cell_columns,
                              setting.coarse ? ", coarse" : "",
                              setting.portable ? ", portable" : ""));
    setting_ = setting;
    const DType score_dtype = ScoreDTypeFor(setting.dtype);
    const Rows corpus = Upload(setting.dtype, setting.rows, row_element);
    const Rows queries = Upload(score_dtype, setting.queries, query_element);
    const int64_t pairs = setting.queries * setting.rows;
    std::byte* scores = workspace_.ScratchBytes(pairs * SizeOf(score_dtype));
    const PairwiseTask task = {.metric = setting.metric,
                               .queries = queries,
                               .corpus = corpus,
                               .columns = setting.rows,
                               .query_window = {0, setting.queries},
                               .column_window = {0, setting.rows},
                               .scores = scores};
    workspace_.Launch(Pairwise{score_dtype, {&task, 1}});
    Scan(corpus, queries, {scores, score_dtype});
    scores_ = {const_cast<std::byte*>(workspace_.ReadBytes(scores, pairs * SizeOf(score_dtype))),
               score_dtype};
    workspace_.Wait();
    for (int64_t query = 0; query < setting.queries && !HasFailure(); ++query) CheckQuery(query);
    workspace_.Reset();
  }

  void CheckEveryMetric(Setting setting, const Elements& rows, const Elements& queries) {
    for (const Metric metric : kMetrics) {
      setting.metric = metric;
      setting.masked = !setting.masked;
      for (const int digits : {1, 2}) {
        setting.digits = digits;
        Check(setting, rows, queries);
      }
      if (on_gpu()) continue;
      Setting coarse = setting;
      coarse.digits = 1;
      coarse.coarse = true;
      Check(coarse, rows, queries);
    }
  }

  int64_t pairs_checked() const { return pairs_checked_; }

 private:
  Rows Upload(DType dtype, int64_t rows, const Elements& element) {
    const int64_t width = setting_.width;
    return VisitDType(dtype, [&]<typename T>(T) {
      std::vector<T> elements(rows * width);
      for (int64_t i = 0; i < rows * width; ++i) {
        elements[i] = Cast<T>(element(i / width, i % width, normal_(random_)));
      }
      return Rows{reinterpret_cast<const std::byte*>(workspace_.Upload(elements)), dtype, rows,
                  width};
    });
  }

  template <typename Terms>
  Sketch<Terms> NewSketch(int64_t count) {
    const int64_t bytes = count * Sketch<Terms>::BytesPerVector(setting_.width, setting_.digits);
    return Sketch<Terms>::In(workspace_.ScratchBytes(bytes), count, setting_.width,
                             setting_.digits);
  }

  template <typename Terms>
  Sketch<Terms> OnHost(const Sketch<Terms>& sketch, int64_t count) {
    const int64_t bytes = count * Sketch<Terms>::BytesPerVector(setting_.width, setting_.digits);
    return Sketch<Terms>::In(const_cast<std::byte*>(workspace_.ReadBytes(sketch.bytes, bytes)),
                             count, setting_.width, setting_.digits);
  }

  // Writes both cells and marks. A query's threshold is its score with kThresholdRow.
  void Scan(const Rows& corpus, const Rows& queries, Scores scores) {
    const int64_t tiles = CeilDiv(corpus.count, kTileRows);
    const std::vector<uint64_t> bits(tiles * kTileRows / 64, 0x1248'1248'1248'1248);
    const Search search = {.queries = queries,
                           .thresholds = scores.From(kThresholdRow),
                           .threshold_stride = corpus.count,
                           .allowed = setting_.masked ? workspace_.Upload(bits) : nullptr};
    const Frame frame = {TraitsOf(setting_.metric).dot_form,
                         workspace_.Scratch<float>(SketchPitch(corpus.width))};
    ScanSketch scan = {.queries = NewSketch<QueryTerms>(queries.count),
                       .query_count = queries.count,
                       .sketch = NewSketch<RowTerms>(corpus.count),
                       .columns = {.count = corpus.count},
                       .cells = {.tiles = tiles, .columns = setting_.cell_columns},
                       .portable = setting_.portable};
    scan.queries.coarse = setting_.coarse;
    const int64_t cells = queries.count * scan.cells.per_query();
    scan.cells.data = workspace_.Scratch<Cell>(cells);
    workspace_.Launch(FindCentre{frame, corpus});
    workspace_.Launch(SketchRows{frame, corpus, scan.columns, scan.sketch});
    const Queries all = {workspace_.Upload(std::span(&search, 1)), 1, {.count = queries.count}};
    ScanSketch marking = scan;
    marking.marks = {workspace_.Scratch<uint64_t>(queries.count * tiles * Marks::kTileWords),
                     tiles};
    workspace_.Launch(
        SketchQueries{frame, all, queries.dtype, scan.queries, false, /*for_marks=*/true});
    workspace_.Launch(marking);
    marks_ = marking.marks;
    marks_.data = const_cast<uint64_t*>(
        workspace_.Read(marks_.data, queries.count * marks_.per_query()).data());
    workspace_.Launch(SketchQueries{frame, all, queries.dtype, scan.queries});
    workspace_.Launch(scan);
    rows_ = OnHost(scan.sketch, corpus.count);
    queries_ = OnHost(scan.queries, queries.count);
    cells_ = scan.cells;
    cells_.data = const_cast<Cell*>(workspace_.Read(scan.cells.data, cells).data());
  }

  bool Allowed(int64_t row) const { return !setting_.masked || (0x1248 >> row % 16 & 1) != 0; }

  // As a plain loop finds it.
  float BoundOf(int64_t query, int64_t row) const {
    int32_t product = 0;
    const int8_t* a = queries_.bytes + query * rows_.pitch;
    const int8_t* b = rows_.bytes + row * rows_.pitch;
    const int length = rows_.digit_pitch();
    if (setting_.digits == 2) {
      const int crossed = std::inner_product(a, a + 2 * length, b, 0);
      product = static_cast<int32_t>(std::ceil(crossed / 256.0));
      a += length;
    }
    product = std::inner_product(a, a + length, b, product);
    const QueryTerms& terms = queries_.terms[query];
    return WithPlace(Bound(product, rows_.terms[row], terms.slack, terms.weight), row % kTileRows);
  }

  void CheckMarks(int64_t query) {
    const MetricTraits traits = TraitsOf(setting_.metric);
    const double threshold = scores_[query * setting_.rows + kThresholdRow];
    const float bar = Bar(traits.dot_form, queries_.terms[query], threshold);
    for (int64_t row = 0; row < 64 * marks_.per_query(); ++row) {
      const bool marked = (marks_.Of(query)[row / 64] >> row % 64 & 1) != 0;
      const bool exists = row < setting_.rows;
      if (exists &&
          Reaches(traits.less_is_closer, scores_[query * setting_.rows + row], threshold)) {
        ASSERT_TRUE(marked) << "query " << query << " loses row " << row;
      } else if (!exists || BoundOf(query, row) < bar - std::abs(bar) / 1024 - 1) {
        ASSERT_FALSE(marked) << "query " << query << " keeps row " << row;
      }
    }
  }

  void CheckQuery(int64_t query) {
    CheckMarks(query);
    const QueryTerms& terms = queries_.terms[query];
    if (terms.scale == 0) return;
    std::vector<bool> covered(setting_.rows);
    for (int64_t slot = 0; slot < cells_.per_query(); ++slot) {
      const Cell cell = cells_.Of(query)[slot];
      const Interval all =
          Hopefuls(cells_, slot, {cell.first, cell.first}, kNoBound / 2, setting_.rows);
      float best = kNoBound;
      for (int64_t row = all.begin; row < all.end; ++row) {
        if (!Allowed(row)) continue;
        covered[row] = true;
        best = std::max(best, BoundOf(query, row));
        const double score = scores_[query * setting_.rows + row];
        if (std::isnan(score)) continue;
        const float bar = Bar(TraitsOf(setting_.metric).dot_form, terms, score);
        const Interval kept = Hopefuls(cells_, slot, cell, bar, setting_.rows);
        ASSERT_TRUE(BoundOf(query, row) >= bar && kept.begin <= row && row < kept.end)
            << "query " << query << " loses row " << row << ", which scores " << score;
        ++pairs_checked_;
      }
      // The low byte is the column's place, and it may decide between bounds that are that close.
      if (best > -kMaxBar) {
        ASSERT_EQ(std::bit_cast<uint32_t>(cell.first) >> 8, std::bit_cast<uint32_t>(best) >> 8)
            << query;
      }
    }
    for (int64_t row = 0; row < setting_.rows; ++row) {
      ASSERT_EQ(covered[row], Allowed(row)) << "query " << query << ", row " << row;
    }
  }

  const std::unique_ptr<device::Device> device_ = OpenTestDevice();
  device::Workspace workspace_{*device_};
  std::mt19937 random_{7};
  std::normal_distribution<double> normal_;
  Setting setting_;
  Sketch<RowTerms> rows_;
  Sketch<QueryTerms> queries_;
  Cells cells_;
  Marks marks_;
  Scores scores_;
  int64_t pairs_checked_ = 0;
};

TEST_F(SketchTest, EveryScanAgreesWithAPlainLoop) {
  // On a GPU, the two kinds of tensor cores. On a CPU, each instruction set.
  const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  for (size_t way = 0; way < (on_gpu() ? 2 : targets.size() + 1); ++way) {
    if (way > 0 && !on_gpu()) hwy::SetSupportedTargetsForTest(targets[way - 1]);
    int turn = 0;
    for (const int queries : {1, 3, 17, 70, 131}) {
      for (const int width : {1, 33, 129}) {
        Check({.queries = queries,
               .rows = queries > 20 ? 300 : 777,
               .width = queries == 3 ? 5 * width : width,
               .metric = kMetrics[turn % 4],
               .digits = 1 + turn % 2,
               .cell_columns = Cells::kMinColumns << turn % 8,
               .masked = turn % 4 > 1,
               .portable = way == 1},
              Plain, Plain);
        ++turn;
      }
    }
  }
  EXPECT_GT(pairs_checked(), 100'000);
}

// Rows of all 127 or all -127, and queries whose chunks have one sign, would fill a sum first.
TEST_F(SketchTest, CoarseQueriesNeverOverflowASum) {
  if (on_gpu()) GTEST_SKIP() << "only a CPU has coarse queries";
  const Elements extreme = [](int64_t row, int64_t, double) { return row % 2 == 0 ? 1 : -1; };
  const Elements full = [](int64_t row, int64_t column, double noise) {
    const int64_t shared_by = row % 3 == 0 ? 1 + row / 3 % 8 : 8;
    return column % 8 >= shared_by ? 0 : noise + (row % 2 == 0 ? 9 : -9);
  };
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const int width : {1, 33, 136}) {
      const Setting setting = {.queries = 17 + width / 2,
                               .rows = 288,
                               .width = width,
                               .metric = Metric::kEuclidean,
                               .coarse = true};
      Check(setting, extreme, full);
      Check(setting, extreme, Plain);
      Check(setting, Plain, Plain);
    }
  }
  EXPECT_GT(pairs_checked(), 100'000);
}

TEST_F(SketchTest, EveryDType) {
  const Elements tens = [](int64_t, int64_t, double noise) { return std::round(100 + 5 * noise); };
  for (int dtype = 1; dtype <= 8; ++dtype) {
    CheckEveryMetric({.dtype = static_cast<DType>(dtype)}, tens, tens);
  }
  EXPECT_GT(pairs_checked(), 20'000);
}

TEST_F(SketchTest, EveryMagnitude) {
  // Subnormals of each dtype are among them, and both ends of what has bounds.
  const auto scaled = [](double low, double high, int64_t steps) -> Elements {
    return [=](int64_t row, int64_t, double noise) {
      return noise * std::exp2(low + (high - low) * static_cast<double>(row % steps) /
                                         static_cast<double>(steps));
    };
  };
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16, DType::kFloat64}) {
    CheckEveryMetric({.queries = 30, .dtype = dtype}, scaled(-150, 126, 260), scaled(-150, 60, 30));
  }
  CheckEveryMetric({.dtype = DType::kFloat16}, scaled(-26, 14, 260), scaled(-30, 30, 5));
  CheckEveryMetric({.queries = 9, .dtype = DType::kFloat64}, scaled(-1070, 1020, 260),
                   scaled(-400, 50, 9));
  for (const double size : {-140.0, -75.0, -60.0, -39.0, 29.0}) {
    CheckEveryMetric({}, scaled(size, size, 1), scaled(size, size, 1));
    CheckEveryMetric({}, scaled(size, size, 1), Plain);
  }
  EXPECT_GT(pairs_checked(), 50'000);
}

TEST_F(SketchTest, RowsThatDifferByLessThanTheirScoresErr) {
  for (const double spread : {0.0, 1e-7, 1e-5, 1e-3}) {
    const Elements alike = [&](int64_t, int64_t column, double noise) {
      return 1000 * (1.5 + std::sin(static_cast<double>(column)) / 4 + spread * noise);
    };
    CheckEveryMetric({.queries = 2, .rows = 40, .width = 2000}, alike, alike);
    CheckEveryMetric({.width = 3}, alike, alike);
    CheckEveryMetric({.width = 3}, alike, Plain);
  }
  EXPECT_GT(pairs_checked(), 10'000);
}

// All elements but one are rounded by nearly half a step, towards the other vector or away from it.
// Rows come in opposite pairs, which keeps the centre near zero.
TEST_F(SketchTest, EveryRoundingGoesOneWay) {
  for (const auto& [whole, unit] :
       {std::pair{0.0, 1.0}, {1, 1}, {126, 1}, {0.25, 1.0 / 256}, {126, 1.0 / 256}}) {
    const Elements rounded = [whole, unit](int64_t row, int64_t column, double) {
      const double size = column == 0 ? 127 : whole + unit * (row / 2 % 2 == 0 ? 0.499 : 0.501);
      return row % 2 == 0 ? size : -size;
    };
    const Elements level = [](int64_t row, int64_t column, double) {
      return column == 0 ? 0 : row % 2 - 0.5;
    };
    CheckEveryMetric({.queries = 4, .rows = 288, .width = 200}, rounded, rounded);
    CheckEveryMetric({.queries = 2, .rows = 288, .width = 200}, rounded, level);
  }
  EXPECT_GT(pairs_checked(), 10'000);
}

TEST_F(SketchTest, ZerosInfinitiesAndNans) {
  const Elements odd = [](int64_t row, int64_t column, double noise) {
    const double values[] = {0, NAN, INFINITY, -INFINITY, column == 0 ? 1e9 : noise};
    return row % 7 < 5 && (row % 7 == 0 || column < 2) ? values[row % 7] : noise;
  };
  for (const DType dtype : {DType::kFloat32, DType::kFloat64}) {
    CheckEveryMetric({.queries = 7, .dtype = dtype}, odd, odd);
  }
  EXPECT_GT(pairs_checked(), 2000);
}

}  // namespace
}  // namespace vecreduce::test::sketch_test
