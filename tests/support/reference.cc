#include "tests/support/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "tests/support/tensors.h"

namespace vecreduce::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Term {
  long double value;
  long double weight;

  long double product() const { return value * weight; }
};

// By halves, so that even millions of terms lose nothing that a double could show.
template <typename Function>
long double Sum(std::span<const Term> terms, Function of) {
  if (terms.size() > 64) {
    return Sum(terms.first(terms.size() / 2), of) + Sum(terms.subspan(terms.size() / 2), of);
  }
  long double sum = 0;
  for (const Term& term : terms) sum += of(term);
  return sum;
}

Expected Extreme(std::span<const Term> terms, double sign, DType result, double rounding) {
  long double best = -(result == DType::kInt64 ? 0x1p63 : kInfinity);
  for (const Term& term : terms) {
    if (std::isnan(term.product())) return {kNan, 0};
    best = std::max(best, sign * term.product());
  }
  return {static_cast<double>(sign * best), static_cast<double>(rounding * std::abs(best))};
}

Expected Variance(std::span<const Term> terms, int ddof, double accuracy) {
  const long double weight = Sum(terms, [](Term t) { return t.weight; });
  if (terms.empty() || weight <= 0 || weight - ddof <= 0) return {kNan, 0};
  const long double mean = Sum(terms, [](Term t) { return t.product(); }) / weight;
  const auto square = [&](Term t) { return t.weight * (t.value - mean) * (t.value - mean); };
  const long double drift = Sum(terms, [&](Term t) { return t.weight * (t.value - mean); });
  const long double variance = (Sum(terms, square) - drift * drift / weight) / (weight - ddof);
  // Subtracting ddof magnifies the error of the summed weights. Rounding the mean leaves a trace
  // even where the variance is 0.
  const long double tolerance = 5 * accuracy * variance * std::max(1.0L, weight / (weight - ddof)) +
                                accuracy * accuracy * accuracy * mean * mean;
  return {static_cast<double>(variance), static_cast<double>(tolerance)};
}

}  // namespace

Expected ReferenceFold(const FoldOptions& options, std::span<const double> values,
                       std::span<const double> weights, DType result) {
  std::vector<Term> terms;
  terms.reserve(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const Term term = {values[i], weights.empty() ? 1 : weights[i]};
    if (!options.skip_nan || !std::isnan(term.product())) terms.push_back(term);
  }
  const double accuracy = result == DType::kFloat32 ? 2e-6 : result == DType::kFloat64 ? 1e-14 : 0;
  const double rounding = result == DType::kFloat32 ? 0x1p-23 : IsFloat(result) ? 0x1p-52 : 0;

  switch (options.op) {
    case v1::OP_MIN:
    case v1::OP_MAX:
      return Extreme(terms, options.op == v1::OP_MAX ? 1 : -1, result,
                     weights.empty() ? 0 : rounding);
    case v1::OP_PRODUCT: {
      long double product = 1;
      for (const Term& term : terms) product *= term.product();
      return {static_cast<double>(product),
              static_cast<double>(2 * rounding * terms.size() * std::abs(product))};
    }
    case v1::OP_COUNT_NONZERO:
      return {static_cast<double>(Sum(terms, [](Term t) { return t.product() != 0; })), 0};
    case v1::OP_VARIANCE:
      return Variance(terms, options.ddof, accuracy);
    default:
      break;
  }
  const long double sum = Sum(terms, [](Term t) { return t.product(); });
  const long double error = accuracy * Sum(terms, [](Term t) { return std::abs(t.product()); });
  if (options.op != v1::OP_MEAN) return {static_cast<double>(sum), static_cast<double>(error)};
  const long double weight = Sum(terms, [](Term t) { return t.weight; });
  if (weight <= 0) return {kNan, 0};
  return {static_cast<double>(sum / weight),
          static_cast<double>((weights.empty() ? 1 : 2) * error / weight)};
}

DType ResultDType(v1::Op op, DType values, bool float_weights) {
  if (op == v1::OP_COUNT_NONZERO) return DType::kInt64;
  if (IsFloat(values)) return values == DType::kFloat64 ? values : DType::kFloat32;
  const bool fractions = float_weights || op == v1::OP_MEAN || op == v1::OP_VARIANCE;
  return fractions ? DType::kFloat64 : DType::kInt64;
}

Positions VectorsAlong(const Shape& shape, const v1::Along& along) {
  Positions vectors;
  if (along.has_offsets() || along.all()) {
    const std::vector<int64_t> offsets =
        along.all() ? std::vector<int64_t>{0, ElementsOf(shape)} : ToInts(along.offsets());
    for (size_t i = 0; i + 1 < offsets.size(); ++i) {
      std::vector<int64_t>& positions = vectors.emplace_back(offsets[i + 1] - offsets[i]);
      std::iota(positions.begin(), positions.end(), offsets[i]);
    }
    return vectors;
  }
  const auto rank = static_cast<int>(shape.size());
  const int axis = along.kind_case() == v1::Along::kAxis ? (along.axis() + rank) % rank : rank - 1;
  const int64_t outer = ElementsOf(Shape(shape.begin(), shape.begin() + axis));
  const int64_t inner = ElementsOf(Shape(shape.begin() + axis + 1, shape.end()));
  for (int64_t vector = 0; vector < outer * inner; ++vector) {
    std::vector<int64_t>& positions = vectors.emplace_back(shape[axis]);
    for (int64_t i = 0; i < shape[axis]; ++i) {
      positions[i] = (vector / inner * shape[axis] + i) * inner + vector % inner;
    }
  }
  return vectors;
}

std::vector<double> Pick(const std::vector<double>& values, const std::vector<int64_t>& positions) {
  std::vector<double> picked;
  picked.reserve(positions.size());
  for (const int64_t position : positions) picked.push_back(values[position]);
  return picked;
}

}  // namespace vecreduce::test
