// Vectors that lie side by side must get the bits that each gets alone.
#include "tests/unit/kernels/cpu_segmented_test.h"

namespace vecreduce::test::segmented::cpu_columns_test {
namespace {

class CpuColumns : public CpuSegmentedTest {
 protected:
  // Folds segments of the given lengths in one task, and checks their first and last columns.
  void CheckRagged(const Options& options, const std::vector<int64_t>& lengths, int64_t inner,
                   bool weighted = false) {
    std::vector<int64_t> offsets(lengths.size() + 1);
    std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
    const int64_t rows = offsets.back();
    const int64_t results = std::ssize(lengths) * inner;
    Values x = Gaussian(rows * inner, 1, 0.05);
    Values w = Gaussian(weighted ? rows : 0, 1, 0.05);
    // One vector needs a scale, or has a NaN to skip.
    x[rows / 2 * inner + inner - 1] = options.skip_nan ? kNan : IsNorm(options.fold) ? 1e30 : 0;
    const SegmentedTask task{
        .fold = options.fold,
        .skip_nan = options.skip_nan,
        .input = Store(x, options.dtype),
        .dtype = options.dtype,
        .rows = rows,
        .inner = inner,
        .segments = std::ssize(lengths),
        .offsets = offsets.data(),
        .weights = weighted ? Store(w, options.accumulator()) : nullptr,
        .weights_layout = SegmentedTask::Weights::kPerRow,
        .values = Allocate<double>(results),
        .indices = Allocate<int64_t>(results),
        .normalized = IsNorm(options.fold)
                          ? Allocate<std::byte>(std::ssize(x) * SizeOf(options.dtype))
                          : nullptr};
    Run(Segmented{options.accumulator(), {&task, 1}});

    for (int64_t s = 0; s < task.segments; s += 1 + s / 16) {
      for (const int64_t column : {int64_t{0}, inner - 1}) {
        const int64_t at = s * inner + column;
        Answer answer{
            Load(task.values, IsCount(task.fold) ? DType::kInt64 : options.accumulator(), at)};
        if (IsArg(task.fold)) answer.index = task.indices[at];
        Values alone;
        Values weights;
        for (int64_t row = offsets[s]; row < offsets[s + 1]; ++row) {
          alone.push_back(x[row * inner + column]);
          if (weighted) weights.push_back(w[row]);
          if (task.normalized)
            answer.normalized.push_back(Load(task.normalized, task.dtype, row * inner + column));
        }
        ASSERT_TRUE(SameBits(answer, FoldOne(options, alone, weights)))
            << "segment " << s << ", column " << column << " of " << inner << ", fold "
            << static_cast<int>(options.fold) << ", " << NameOf(options.dtype);
      }
    }
  }
};

TEST_P(CpuColumns, WideColumnsHaveTheBitsOfEachAlone) {
  constexpr int64_t kRows = 128 + 64 + 32 + 19;  // every number of rows that is read in step
  for (const int inner : {37, 2100}) {
    const Values x = Gaussian(kRows * inner);
    for (const Fold fold : {Fold::kSum, Fold::kMax}) CheckAll({fold}, x, kRows, inner, inner / 9);
  }
}

TEST_P(CpuColumns, ShortColumnsOfEveryLength) {
  for (int64_t length = 1; length <= 50; ++length) {
    const int64_t inner = length % 2 == 0 ? 3 : 35;
    Values x = Gaussian(length * inner * 5);
    for (int64_t row = 0; row < length; ++row) x[(row + 1) * inner * 5 - 1] = -0.0;
    for (const Fold fold : {Fold::kSum, Fold::kArgMin, Fold::kNormL2}) {
      CheckAll({fold}, x, length, inner, 2 * inner + 1);
    }
  }
}

TEST_P(CpuColumns, ShortAndLongSegmentsShareATask) {
  const std::vector<int64_t> lengths = {3, 0, 1, 48, 17, 49, 2, 257, 0, 256, 5, 1};
  for (const Fold fold : kFolds) {
    for (const int64_t inner : {2, 7, 15, 32, 37}) CheckRagged({fold}, lengths, inner);
    CheckRagged({fold, DType::kBFloat16}, lengths, 3, /*weighted=*/true);
    CheckRagged({fold, DType::kFloat64, !IsNorm(fold)}, lengths, 5, /*weighted=*/true);
  }
}

// Each column is a hard case. They are read in place or from a buffer, at once or in parts.
TEST_P(CpuColumns, TheFirstExtremeOrNanOfEachColumnWins) {
  constexpr int64_t kRows = 600;
  for (const Fold fold : {Fold::kArgMax, Fold::kArgMin}) {
    const double best = fold == Fold::kArgMax ? kInfinity : -kInfinity;
    std::vector<Values> cases(7, Values(kRows, std::copysign(1, -best)));
    cases[0].assign(kRows, -best);
    cases[1][7] = cases[1][8] = cases[1][256] = best;
    cases[2][3] = best, cases[2][256] = cases[2][257] = cases[2][599] = kNan;
    cases[3][0] = kNan, cases[3][300] = best;
    cases[4][255] = -0.0, cases[4][256] = 0.0;
    cases[5][8] = 0.0, cases[5][9] = cases[5][512] = -0.0;
    cases[6][599] = best;
    for (const int64_t inner : {2, 7, 37}) {
      const int64_t segments = inner == 2 ? 4 : 2;
      Values x(segments * kRows * inner);
      for (int64_t v = 0; v < segments * inner; ++v) {
        for (int64_t i = 0; i < kRows; ++i) x[Place(v, i, kRows, inner)] = cases[v % 7][i];
      }
      for (const DType dtype : {DType::kFloat16, DType::kFloat32, DType::kFloat64}) {
        CheckAll({fold, dtype}, x, kRows, inner, inner == 37 ? 4 : 1);
      }
    }
  }
}

TEST_P(CpuColumns, IntegerExtremesAreExactAndMayEqualTheIdentity) {
  constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
  constexpr int64_t kRows = 300;
  std::vector<int64_t> input(kRows * 2, kLeast);
  input[2 * 5 + 1] = int64_t{1} << 60;
  input[2 * 290 + 1] = input[2 * 295 + 1] = (int64_t{1} << 60) + 1;
  const int64_t offsets[] = {0, 0, kRows};
  int64_t values[4];
  int64_t indices[4];
  const SegmentedTask task{.fold = Fold::kArgMax,
                           .input = input.data(),
                           .dtype = DType::kInt64,
                           .rows = kRows,
                           .inner = 2,
                           .segments = 2,
                           .offsets = offsets,
                           .values = values,
                           .indices = indices};
  Run(Segmented{DType::kInt64, {&task, 1}});
  EXPECT_EQ(std::to_array(indices), (std::array<int64_t, 4>{-1, -1, 0, 290}));
  EXPECT_EQ(values[2], kLeast);
  EXPECT_EQ(values[3], (int64_t{1} << 60) + 1);
}

TEST_P(CpuColumns, SegmentsFillSeveralBlocks) {
  for (const Fold fold : {Fold::kMean, Fold::kVariance, Fold::kArgMax, Fold::kNormL1}) {
    CheckRagged({fold}, std::vector<int64_t>(800, 2), 3);
    CheckRagged({fold}, std::vector<int64_t>(80, 47), 5);
  }
}

TEST_P(CpuColumns, RowsWiderThanABufferOrABlock) {
  for (const Fold fold : {Fold::kSum, Fold::kArgMax, Fold::kNormL2}) {
    for (const int64_t inner : {515, 2051}) CheckRagged({fold}, {2, 20, 0, 50}, inner);
  }
}

VR_TEST_ON_EACH_SIMD_TARGET(CpuColumns);

}  // namespace
}  // namespace vecreduce::test::segmented::cpu_columns_test
