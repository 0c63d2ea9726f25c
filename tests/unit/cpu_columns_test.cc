// Vectors that lie side by side must get the bits that each gets alone.
#include "tests/unit/cpu_segmented_test.h"

namespace vecreduce::test::segmented {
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
}  // namespace vecreduce::test::segmented
