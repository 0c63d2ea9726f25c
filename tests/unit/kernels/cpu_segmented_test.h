// A fixture that folds vectors on the CPU in many layouts, and a reference to compare with.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "kernels/reduce/segmented.h"
#include "tests/unit/kernels/cpu_kernel_test.h"

namespace vecreduce::test::segmented {

using kernels::Fold;
using kernels::Segmented;
using kernels::SegmentedTask;
using Values = std::vector<double>;

inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline constexpr Fold kFolds[] = {Fold::kSum,    Fold::kMean,    Fold::kVariance,     Fold::kMin,
                                  Fold::kMax,    Fold::kProduct, Fold::kCountNonzero, Fold::kCount,
                                  Fold::kArgMax, Fold::kArgMin,  Fold::kNormL2,       Fold::kNormL1,
                                  Fold::kNormMax};

inline bool IsArg(Fold fold) { return fold == Fold::kArgMax || fold == Fold::kArgMin; }
inline bool IsCount(Fold fold) { return fold == Fold::kCountNonzero || fold == Fold::kCount; }
inline bool IsNorm(Fold fold) { return TraitsOf(fold)->kind == kernels::FoldKind::kNorm; }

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

inline bool SameBits(double a, double b) {
  return std::bit_cast<int64_t>(a) == std::bit_cast<int64_t>(b);
}

inline bool SameBits(const Answer& a, const Answer& b) {
  return SameBits(a.value, b.value) && a.index == b.index &&
         std::ranges::equal(a.normalized, b.normalized,
                            [](double x, double y) { return SameBits(x, y); });
}

struct Expected {
  long double value;
  long double tolerance = 0;
  int64_t index = 0;
};

inline Expected Reference(const Options& options, const Values& x, const Values& w) {
  const bool least = options.fold == Fold::kMin || options.fold == Fold::kArgMin;
  long double sum = 0, magnitudes = 0, squares = 0, weight = 0, product = 1, largest = 0;
  long double nonzero = 0, count = 0, best = least ? kInfinity : -kInfinity;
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
    weight += weight_of(i), nonzero += term != 0, ++count;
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
    case Fold::kCount:
      return {count};
    case Fold::kArgMax:
    case Fold::kArgMin:
      return {index < 0 ? kNan : best, 0, index};
    case Fold::kNormL2:
      return {std::sqrt(squares), accuracy * std::sqrt(squares)};
    case Fold::kNormL1:
      return {magnitudes, accuracy * magnitudes};
    default:  // kNormMax
      break;
  }
  return {largest};
}

class CpuSegmentedTest : public CpuKernelTest {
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
        .normalized = IsNorm(options.fold) ? Allocate<double>(std::ssize(x)) : nullptr};
    Run(Segmented{options.accumulator(), {&task, 1}});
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

}  // namespace vecreduce::test::segmented
