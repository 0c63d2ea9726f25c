#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/segmented.h"
#include "tests/unit/cpu_kernel_test.h"

namespace vecreduce::test {
namespace {

using kernels::Fold;
using kernels::Segmented;
using kernels::SegmentedTask;
using Values = std::vector<double>;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

constexpr Fold kFolds[] = {Fold::kSum,    Fold::kMean,    Fold::kVariance,     Fold::kMin,
                           Fold::kMax,    Fold::kProduct, Fold::kCountNonzero, Fold::kCountNotNan,
                           Fold::kArgMax, Fold::kArgMin,  Fold::kNormL2,       Fold::kNormL1,
                           Fold::kNormMax};

bool IsArg(Fold fold) { return fold == Fold::kArgMax || fold == Fold::kArgMin; }
bool IsCount(Fold fold) { return fold == Fold::kCountNonzero || fold == Fold::kCountNotNan; }
bool IsNorm(Fold fold) { return fold >= Fold::kNormL2; }

struct Options {
  Fold fold;
  DType dtype = DType::kFloat32;
  bool skip_nan = false;

  DType accumulator() const { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }
  double accuracy() const { return dtype == DType::kFloat64 ? 1e-14 : 2e-6; }
};

struct Answer {
  double value = 0;
  int64_t index = 0;
  Values normalized;
};

bool SameBits(double a, double b) { return std::bit_cast<int64_t>(a) == std::bit_cast<int64_t>(b); }

bool SameBits(const Answer& a, const Answer& b) {
  return SameBits(a.value, b.value) && a.index == b.index &&
         std::ranges::equal(a.normalized, b.normalized,
                            [](double x, double y) { return SameBits(x, y); });
}

struct Expected {
  long double value;
  long double tolerance = 0;
  int64_t index = 0;
};

Expected Reference(const Options& options, const Values& x, const Values& w) {
  const bool least = options.fold == Fold::kMin || options.fold == Fold::kArgMin;
  long double sum = 0, magnitudes = 0, squares = 0, weight = 0, product = 1, largest = 0;
  long double nonzero = 0, not_nan = 0, best = least ? kInfinity : -kInfinity;
  int64_t index = -1;
  const auto weight_of = [&](size_t i) { return w.empty() ? 1 : w[i]; };
  const auto skipped = [&](size_t i) {
    return options.skip_nan && std::isnan(x[i] * weight_of(i));
  };
  for (size_t i = 0; i < x.size(); ++i) {
    if (skipped(i)) continue;
    long double term = x[i] * weight_of(i);
    if (options.accumulator() == DType::kFloat32) term = static_cast<float>(term);
    sum += term, magnitudes += std::abs(term), squares += term * term, product *= term;
    weight += weight_of(i), nonzero += term != 0, not_nan += !std::isnan(term);
    largest = std::max(largest, std::abs(term));
    if (index < 0 || (!std::isnan(best) && !(least ? term >= best : term <= best))) {
      best = term, index = static_cast<int64_t>(i);
    }
  }
  long double spread = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    if (!skipped(i)) spread += weight_of(i) * (x[i] - sum / weight) * (x[i] - sum / weight);
  }
  const double accuracy = options.accuracy();
  switch (options.fold) {
    case Fold::kSum:
      return {sum, accuracy * magnitudes};
    case Fold::kMean:
      return {sum / weight, accuracy * magnitudes / weight};
    case Fold::kVariance:
      return {spread / weight, 5 * accuracy * spread / weight + 1e-14};
    case Fold::kMin:
    case Fold::kMax:
      return {best};
    case Fold::kProduct:
      return {product, accuracy * x.size() * std::abs(product)};
    case Fold::kCountNonzero:
      return {nonzero};
    case Fold::kCountNotNan:
      return {not_nan};
    case Fold::kArgMax:
    case Fold::kArgMin:
      return {index < 0 ? kNan : best, 0, index};
    case Fold::kNormL2:
      return {std::sqrt(squares), accuracy * std::sqrt(squares)};
    case Fold::kNormL1:
      return {magnitudes, accuracy * magnitudes};
    case Fold::kNormMax:
      break;
  }
  return {largest};
}

class CpuSegmented : public CpuKernelTest {
 protected:
  // Folds the vector `x` as the last column of a matrix, with `before` rows of another segment
  // above it. Rounds `x` and `w` to their dtypes.
  Answer FoldOne(const Options& options, Values& x, Values& w, int64_t inner = 1,
                 int64_t before = 0, int threads = 1) {
    Store(x, options.dtype);
    Store(w, options.accumulator());
    const int64_t rows = before + std::ssize(x);
    const auto place = [&](size_t i) { return (before + i + 1) * inner - 1; };
    Values matrix(rows * inner, 3);
    Values weights(before, 1);
    for (size_t i = 0; i < x.size(); ++i) matrix[place(i)] = x[i];
    weights.insert(weights.end(), w.begin(), w.end());
    // With offsets, a last segment lets the vector be read in place.
    const int64_t after = before > 0 ? 20 : 0;
    matrix.resize((rows + after) * inner, kNan);
    weights.resize(rows + after, 1);
    const int64_t offsets[] = {0, before, rows, rows + after};

    const SegmentedTask task{
        .fold = options.fold,
        .skip_nan = options.skip_nan,
        .input = Store(matrix, options.dtype),
        .dtype = options.dtype,
        .rows = rows + after,
        .inner = inner,
        .segments = before > 0 ? 3 : 1,
        .offsets = before > 0 ? offsets : nullptr,
        .length = rows,
        .weights = w.empty() ? nullptr : Store(weights, options.accumulator()),
        .weights_layout = SegmentedTask::Weights::kPerRow,
        .values = Allocate<double>(3 * inner),
        .indices = Allocate<int64_t>(3 * inner),
        .normalized = IsNorm(options.fold)
                          ? Allocate<std::byte>(std::ssize(matrix) * SizeOf(options.dtype))
                          : nullptr};
    Run(Segmented{options.accumulator(), {&task, 1}}, threads);

    const int64_t at = (before > 0 ? 2 : 1) * inner - 1;
    Answer answer{
        Load(task.values, IsCount(task.fold) ? DType::kInt64 : options.accumulator(), at)};
    if (IsArg(task.fold)) answer.index = task.indices[at];
    for (size_t i = 0; task.normalized && i < x.size(); ++i) {
      answer.normalized.push_back(Load(task.normalized, task.dtype, place(i)));
    }
    return answer;
  }

  // Compares with the reference, and with the same vector laid out otherwise.
  Answer Check(const Options& options, Values x, Values w = {}) {
    SCOPED_TRACE(testing::Message() << "fold " << static_cast<int>(options.fold) << " of "
                                    << x.size() << " " << NameOf(options.dtype));
    Answer answer = FoldOne(options, x, w);
    const Expected expected = Reference(options, x, w);
    const double rounded = options.accumulator() == DType::kFloat32
                               ? static_cast<float>(expected.value)
                               : static_cast<double>(expected.value);
    if (std::isnan(rounded)) {
      EXPECT_TRUE(std::isnan(answer.value)) << answer.value;
    } else if (answer.value != rounded) {
      EXPECT_LE(std::abs(answer.value - expected.value), expected.tolerance) << answer.value;
    }
    EXPECT_EQ(answer.index, expected.index);
    const double accuracy = SizeOf(options.dtype) == 2 ? 1e-2 : options.accuracy();
    for (size_t i = 0; i < answer.normalized.size() && expected.value > 0; i += 1 + i / 64) {
      const auto unit = static_cast<double>(x[i] * (w.empty() ? 1 : w[i]) / expected.value);
      EXPECT_NEAR(answer.normalized[i], unit, accuracy * (std::abs(unit) + 1e-5)) << i;
    }
    EXPECT_TRUE(SameBits(answer, FoldOne(options, x, w, 1, 5, 3))) << "by offsets";
    EXPECT_TRUE(SameBits(answer, FoldOne(options, x, w, x.size() < 40 ? 531 : 2, 1))) << "a column";
    return answer;
  }

  // Folds all the vectors of `x`, [segments, length, inner], in one task.
  std::vector<Answer> FoldAll(const Options& options, Values& x, int64_t length, int64_t inner) {
    const int64_t vectors = std::ssize(x) / length;
    const SegmentedTask task{
        .fold = options.fold,
        .input = Store(x, options.dtype),
        .dtype = options.dtype,
        .rows = std::ssize(x) / inner,
        .inner = inner,
        .segments = vectors / inner,
        .length = length,
        .values = Allocate<double>(vectors),
        .indices = Allocate<int64_t>(vectors),
        .normalized = IsNorm(options.fold) ? Allocate<double>(std::ssize(x)) : nullptr,
        .lengths = Allocate<int64_t>(vectors / inner)};
    Run(Segmented{options.accumulator(), {&task, 1}});
    EXPECT_EQ(std::count(task.lengths, task.lengths + task.segments, length), task.segments);
    std::vector<Answer> answers(vectors);
    for (int64_t v = 0; v < vectors; ++v) {
      answers[v].value = Load(task.values, options.accumulator(), v);
      if (IsArg(task.fold)) answers[v].index = task.indices[v];
      for (int64_t i = 0; task.normalized && i < length; ++i) {
        answers[v].normalized.push_back(
            Load(task.normalized, task.dtype, Place(v, i, length, inner)));
      }
    }
    return answers;
  }

  static int64_t Place(int64_t vector, int64_t i, int64_t length, int64_t inner) {
    return (vector / inner * length + i) * inner + vector % inner;
  }

  // Compares every `step`th vector of `x` with the same vector alone, and that with the reference.
  void CheckAll(const Options& options, Values x, int64_t length, int64_t inner = 1, int step = 1) {
    const std::vector<Answer> answers = FoldAll(options, x, length, inner);
    for (int64_t v = std::ssize(answers) - 1; v >= 0; v -= step) {
      Values alone(length);
      for (int64_t i = 0; i < length; ++i) alone[i] = x[Place(v, i, length, inner)];
      EXPECT_TRUE(SameBits(answers[v], Check(options, alone)))
          << "vector " << v << " of length " << length << ", fold "
          << static_cast<int>(options.fold);
    }
  }
};

TEST_P(CpuSegmented, EveryFoldIsRightAndHasTheSameBitsInEveryLayout) {
  for (const Fold fold : kFolds) {
    for (const int length : {0, 1, 4, 17, 255, 257, 769}) {
      const Values x = fold == Fold::kProduct ? Gaussian(length, 1, 0.05) : Gaussian(length);
      Check({fold}, x);
      Check({fold, DType::kFloat64}, x, Gaussian(length, 1, 0.05));
      Check({fold, length % 2 ? DType::kFloat16 : DType::kBFloat16}, x);
    }
  }
}

TEST_P(CpuSegmented, LongVectorsJoinTheirPieces) {
  const Values x = Gaussian(2 * 8192 + 1, 1, 0.05);
  for (const Fold fold : kFolds) Check({fold}, x);
  Check({Fold::kVariance, DType::kFloat64}, x, x);
}

TEST_P(CpuSegmented, EqualVectorsHaveTheBitsOfEachAlone) {
  for (const int length : {1, 3, 17, 64, 100, 769}) {
    Values x = Gaussian(int64_t{11} * length);
    std::fill_n(x.begin() + length, length, -0.0);
    x[4 * length - 1] = x[3 * length + length / 2] = kInfinity;
    x[6 * length - 1] = kNan;
    for (const Fold fold : {Fold::kSum, Fold::kMin, Fold::kArgMax}) {
      CheckAll({fold}, x, length);
      CheckAll({fold, DType::kFloat64}, x, length);
    }
    x = Gaussian(int64_t{11} * length);
    x[0] = 1e30, x[length] = 1e-40;
    CheckAll({Fold::kNormL2}, x, length);
  }
}

TEST_P(CpuSegmented, LongEqualVectorsHaveTheBitsOfEachAlone) {
  for (const int length : {4100, 8193, 8300}) {
    Values x = Gaussian(int64_t{6} * length);
    std::fill_n(x.begin() + int64_t{3} * length, length, -0.0);
    for (const Fold fold : {Fold::kMean, Fold::kArgMin}) CheckAll({fold}, x, length, 1, 2);
  }
}

TEST_P(CpuSegmented, PiecesReadInStepKeepTheirPlacesAndScales) {
  Values x = Gaussian(9 * 8192 + 5);
  Check({Fold::kSum}, x);
  x[30'000] = x[50'000] = 1e30;
  EXPECT_EQ(Check({Fold::kArgMax}, x).index, 30'000);
  Check({Fold::kNormL2}, x);
}

TEST_P(CpuSegmented, NormsWithoutQuotientsRescaleEachOfManyVectors) {
  for (const int length : {1000, 8200}) {
    Values x = Gaussian(int64_t{13} * length);
    x[3 * length - 1] = 1e30;
    const SegmentedTask task{.fold = Fold::kNormL2,
                             .input = Store(x, DType::kFloat32),
                             .rows = std::ssize(x),
                             .segments = 13,
                             .length = length,
                             .values = Allocate<float>(13)};
    Run(Segmented{DType::kFloat32, {&task, 1}});
    for (int64_t v = 0; v < task.segments; ++v) {
      const Expected expected =
          Reference({task.fold}, {x.begin() + v * length, x.begin() + (v + 1) * length}, {});
      EXPECT_LE(std::abs(Load(task.values, DType::kFloat32, v) - expected.value),
                expected.tolerance)
          << v;
    }
  }
}

TEST_P(CpuSegmented, WideColumnsHaveTheBitsOfEachAlone) {
  constexpr int64_t kRows = 128 + 64 + 32 + 19;  // every number of rows that is read in step
  for (const int inner : {37, 2100}) {
    const Values x = Gaussian(kRows * inner);
    for (const Fold fold : {Fold::kSum, Fold::kMax}) CheckAll({fold}, x, kRows, inner, inner / 9);
  }
}

TEST_P(CpuSegmented, NanPropagatesUnlessSkipped) {
  for (const Fold fold : kFolds) {
    if (IsNorm(fold)) continue;
    Values x = Gaussian(300, 1, 0.05);
    Values w(300, 1);
    x[270] = x[299] = kNan;
    x[20] = kInfinity, w[20] = 0;
    for (const bool skip_nan : {false, true}) {
      Check({fold, DType::kFloat32, skip_nan}, x, w);
      Check({fold, DType::kFloat64, skip_nan}, {kNan, -kNan, kNan});
      Check({fold, DType::kFloat32, skip_nan}, {kNan, -kInfinity, -kInfinity});
    }
  }
}

TEST_P(CpuSegmented, TheFirstOfTiedZerosWins) {
  EXPECT_TRUE(std::signbit(Check({Fold::kArgMax}, {-1, -0.0, 0.0}).value));
  EXPECT_FALSE(std::signbit(Check({Fold::kArgMin}, {1, 0.0, -0.0}).value));
  Check({Fold::kMax}, {0.0, -0.0, -0.0, 0.0, -0.0});
}

TEST_P(CpuSegmented, TheFirstOfTiedExtremesWinsWhereverItIs) {
  for (const int length : {300, 4100}) {
    for (const int first : {0, 63, 64, length / 2, length - 50, length - 2}) {
      Values x = Gaussian(length);
      x[first] = x[length - 1] = kInfinity;
      x[first == 0 ? 16 : first - 16] = -kInfinity;
      EXPECT_EQ(Check({Fold::kArgMax}, x).index, first);
    }
    EXPECT_EQ(Check({Fold::kArgMax}, Values(length, -kInfinity)).index, 0);
    EXPECT_EQ(Check({Fold::kArgMin}, Values(length, kInfinity)).index, 0);
  }
}

TEST_P(CpuSegmented, NormsKeepTheirRange) {
  for (const Fold fold : {Fold::kNormL2, Fold::kNormL1, Fold::kNormMax}) {
    for (const double size : {1e-30, 1e-15, 1e15, 5e37}) Check({fold}, Gaussian(100, 0, size));
    for (const double size : {1e-300, 1e300, 3e307}) {
      Check({fold, DType::kFloat64}, Gaussian(100, 0, size));
    }
    Check({fold}, {0x3p-149, 0x4p-149});
    Check({fold, DType::kFloat64}, {0x3p-1074, 0x4p-1074});
    EXPECT_EQ(Check({fold}, {0, 0}).normalized, (Values{0, 0}));
    Values mixed(8200, 1e-30);
    mixed.back() = 1e30;
    Check({fold}, mixed);
  }
  EXPECT_EQ(Check({Fold::kNormL2}, {3, 4}).normalized, (Values{0.6F, 0.8F}));
  EXPECT_EQ(Check({Fold::kNormMax}, {-41, 7}).normalized[0], -1);
  EXPECT_EQ(Check({Fold::kNormL2}, {0x1p70, 0x1.8p-50}).normalized[1], 0x1.8p-120);
}

TEST_P(CpuSegmented, VarianceIgnoresTheOrigin) {
  Values x(20'000, 1e7);
  EXPECT_EQ(Check({Fold::kVariance}, x).value, 0);
  x[12'345] += 1;
  Check({Fold::kVariance}, x);
  Check({Fold::kVariance, DType::kFloat64}, Gaussian(20'000, 1e9));
}

TEST_P(CpuSegmented, IntegersWrapAndFollowTheOrder) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  const int64_t input[] = {kMost, 2, 5, 7, 1, 3};
  const int64_t order[] = {2, 0, 1};
  int64_t sums[4];
  int64_t lengths[2];
  const SegmentedTask task{.input = input,
                           .dtype = DType::kInt64,
                           .rows = 3,
                           .inner = 2,
                           .segments = 2,
                           .length = 2,
                           .order = order,
                           .values = sums,
                           .lengths = lengths};
  Run(Segmented{DType::kInt64, {&task, 1}});
  EXPECT_EQ(std::vector(sums, sums + 4), (std::vector<int64_t>{-kMost - 1, 5, 5, 7}));
  EXPECT_EQ(std::vector(lengths, lengths + 2), (std::vector<int64_t>{2, 1}));
}

TEST_P(CpuSegmented, RaggedTasksShareLaunches) {
  std::vector<int64_t> offsets = {0};
  for (int s = 0; s < 3000; ++s)
    offsets.push_back(offsets.back() + (s % 1000 == 7 ? 8192 : s % 40));
  for (const int launches : {1, 2}) {
    Values ones(offsets.back(), 1);
    const SegmentedTask task{.input = Store(ones, DType::kFloat32),
                             .rows = offsets.back(),
                             .segments = 3000,
                             .offsets = offsets.data()};
    SegmentedTask tasks[] = {task, task};
    for (SegmentedTask& each : tasks) each.values = Allocate<float>(3000);
    EXPECT_EQ(Run(Segmented{DType::kFloat32, tasks}, 3), launches);
    for (int s = 0; s < 3000; ++s) {
      ASSERT_EQ(Load(tasks[s % 2].values, DType::kFloat32, s), offsets[s + 1] - offsets[s]) << s;
    }
    for (int s = 1008; s <= 3000; ++s) ++offsets[s];  // makes one segment long
  }
}

VR_TEST_ON_EACH_SIMD_TARGET(CpuSegmented);

}  // namespace
}  // namespace vecreduce::test
