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
  int64_t position;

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

Expected PositionOfExtreme(std::span<const Term> terms, double sign) {
  const Term* best = nullptr;
  for (const Term& term : terms) {
    if (std::isnan(term.product())) return {static_cast<double>(term.position), 0};
    if (best == nullptr || sign * term.product() > sign * best->product()) best = &term;
  }
  return {best == nullptr ? -1 : static_cast<double>(best->position), 0};
}

Expected Quantile(std::vector<Term> terms, double quantile, double rounding) {
  if (terms.empty() || std::ranges::any_of(terms, [](Term t) { return std::isnan(t.value); })) {
    return {kNan, 0};
  }
  std::ranges::sort(terms, {}, &Term::value);
  const double place = quantile * static_cast<double>(terms.size() - 1);
  const long double low = terms[static_cast<size_t>(std::floor(place))].value;
  const long double high = terms[static_cast<size_t>(std::ceil(place))].value;
  if (low == high) return {static_cast<double>(low), 0};
  return {static_cast<double>(low + (high - low) * (place - std::floor(place))),
          static_cast<double>(2 * rounding * std::max(-low, high))};
}

// Shewchuk's expansion: doubles that do not overlap, from the smallest, and add up exactly.
void Grow(std::vector<double>& parts, double term) {
  size_t kept = 0;
  for (double part : parts) {
    if (std::abs(term) < std::abs(part)) std::swap(term, part);
    const double sum = term + part;
    if (const double lost = part - (sum - term); lost != 0) parts[kept++] = lost;
    term = sum;
  }
  parts.resize(kept);
  if (term != 0) parts.push_back(term);
}

// Starts near the sum, and steps to a neighbour if the sum lies past half way to it.
template <typename T>
T Nearest(const std::vector<double>& parts) {
  const auto guess = static_cast<T>(std::accumulate(parts.begin(), parts.end(), 0.0L));
  for (const T sign : {T{-1}, T{1}}) {
    const T neighbour = std::nextafter(guess, sign * std::numeric_limits<T>::infinity());
    std::vector<double> twice_beyond = parts;
    for (double& part : twice_beyond) part *= 2;
    Grow(twice_beyond, -guess);
    Grow(twice_beyond, -neighbour);
    if (twice_beyond.empty()) return static_cast<T>((0.0L + guess + neighbour) / 2);
    if (sign * twice_beyond.back() > 0) return neighbour;
  }
  return guess;
}

}  // namespace

double RoundedSum(std::span<const double> terms, DType result) {
  std::vector<double> parts;
  double not_finite = 0;
  for (const double term : terms) {
    if (std::isfinite(term)) {
      Grow(parts, term);
    } else {
      not_finite += term;
    }
  }
  if (not_finite != 0) return not_finite;
  return result == DType::kFloat32 ? Nearest<float>(parts) : Nearest<double>(parts);
}

Expected ReferenceFold(const FoldOptions& options, std::span<const double> values,
                       std::span<const double> weights, DType result) {
  std::vector<Term> terms;
  terms.reserve(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const Term term = {values[i], weights.empty() ? 1 : weights[i], static_cast<int64_t>(i)};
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
    case v1::OP_STD: {
      const auto [variance, tolerance] = Variance(terms, options.ddof, accuracy);
      return {std::sqrt(variance), std::sqrt(variance + tolerance) - std::sqrt(variance)};
    }
    case v1::OP_COUNT:
      return {static_cast<double>(terms.size()), 0};
    case v1::OP_ARGMAX:
    case v1::OP_ARGMIN:
      return PositionOfExtreme(terms, options.op == v1::OP_ARGMAX ? 1 : -1);
    case v1::OP_MEDIAN:
    case v1::OP_QUANTILE:
      return Quantile(terms, options.quantile, rounding);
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
  const auto is_one_of = [&](std::initializer_list<v1::Op> ops) {
    return std::ranges::count(ops, op) > 0;
  };
  if (is_one_of({v1::OP_COUNT_NONZERO, v1::OP_COUNT, v1::OP_ARGMAX, v1::OP_ARGMIN})) {
    return DType::kInt64;
  }
  if (IsFloat(values)) return values == DType::kFloat64 ? values : DType::kFloat32;
  const bool fractions = float_weights || is_one_of({v1::OP_MEAN, v1::OP_VARIANCE, v1::OP_STD,
                                                     v1::OP_MEDIAN, v1::OP_QUANTILE});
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
