#include "tests/support/vector_calls.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test {
namespace {

template <typename Request>
std::string DescribeVectors(const Request& request) {
  const v1::Along& along = request.along();
  return absl::StrCat(Describe(request.input()), " along ",
                      along.has_offsets() ? "offsets " + Describe(along.offsets())
                                          : "{" + along.ShortDebugString() + "}",
                      request.has_weights() ? ", weights " + Describe(request.weights()) : "");
}

template <typename Request>
Shape ResultShape(const Request& request) {
  const v1::Along& along = request.along();
  if (along.has_offsets()) return {ElementsOf(ShapeOf(along.offsets())) - 1};
  Shape shape = ShapeOf(request.input());
  if (along.all() || shape.size() == 1) return {1};
  const int axis = along.kind_case() == v1::Along::kAxis ? along.axis() : -1;
  shape.erase((axis < 0 ? shape.end() : shape.begin()) + axis);
  return shape;
}

// A request's elements and weights, vector by vector.
class RequestVectors {
 public:
  template <typename Request>
  explicit RequestVectors(const Request& request)
      : positions_(VectorsAlong(ShapeOf(request.input()), request.along())),
        values_(ToDoubles(request.input())),
        weights_(ToDoubles(request.weights())),
        per_element_(ShapeOf(request.weights()) == ShapeOf(request.input())) {}

  const Positions& positions() const { return positions_; }
  std::vector<double> Values(size_t vector) const { return Pick(values_, positions_[vector]); }
  std::vector<double> Weights(size_t vector) const {
    return per_element_ && !weights_.empty() ? Pick(weights_, positions_[vector]) : weights_;
  }

 private:
  Positions positions_;
  std::vector<double> values_;
  std::vector<double> weights_;
  bool per_element_;
};

struct Expectation {
  std::vector<double> values;
  std::vector<double> tolerances;

  explicit Expectation(size_t count) : values(count), tolerances(count) {}

  testing::AssertionResult MetBy(const v1::Tensor& actual, DType dtype, const Shape& shape) const {
    if (actual.dtype() == static_cast<v1::DataType>(dtype) && actual.shape_size() > 0 &&
        ShapeOf(actual) == shape) {
      return Within(actual, values, tolerances);
    }
    return testing::AssertionFailure()
           << Describe(actual) << " instead of " << NameOf(dtype) << " " << ToString(shape);
  }
};

testing::AssertionResult CheckReply(const v1::ReduceRequest& request,
                                    const v1::ReduceResponse& reply) {
  const DType result = ResultDType(request.op(), DTypeOf(request.input()),
                                   request.has_weights() && IsFloat(DTypeOf(request.weights())));
  const RequestVectors vectors(request);
  Expectation expected(vectors.positions().size());
  for (size_t i = 0; i < expected.values.size(); ++i) {
    const Expected fold = ReferenceFold({request.op(), request.skip_nan(), request.ddof()},
                                        vectors.Values(i), vectors.Weights(i), result);
    expected.values[i] = fold.value;
    expected.tolerances[i] = fold.tolerance;
  }
  return expected.MetBy(reply.values(), result, ResultShape(request));
}

// So few that a product of integers fits a double.
void MultiplyAFew(std::vector<double>& units, double factor, uint64_t seed) {
  if (units.empty()) return;
  for (const int64_t at : RandomInts(16, 0, std::ssize(units), seed)) {
    units[at] = std::copysign(factor, units[at]);
  }
}

// Summed by halves, in a type whose range holds the square of any double.
long double Magnitude(v1::Norm norm, std::span<const long double> terms) {
  if (terms.empty()) return 0;
  if (terms.size() == 1) {
    return norm == v1::NORM_L1 || norm == v1::NORM_MAX ? std::abs(terms[0]) : terms[0] * terms[0];
  }
  const long double left = Magnitude(norm, terms.first(terms.size() / 2));
  const long double right = Magnitude(norm, terms.subspan(terms.size() / 2));
  return norm == v1::NORM_MAX && !std::isnan(left + right) ? std::max(left, right) : left + right;
}

// How far rounding to `dtype` may move `value`.
double Rounding(DType dtype, double value) {
  if (dtype == DType::kFloat16) return std::max(0x1p-11 * std::abs(value), 0x1p-25);
  if (dtype == DType::kBFloat16) return std::max(0x1p-8 * std::abs(value), 0x1p-134);
  return dtype == DType::kFloat32 ? 0x1p-149 : std::numeric_limits<double>::denorm_min();
}

testing::AssertionResult CheckReply(const v1::NormalizeRequest& request,
                                    const v1::NormalizeResponse& reply) {
  const Shape shape = ShapeOf(request.input());
  const DType dtype =
      IsFloat(DTypeOf(request.input())) ? DTypeOf(request.input()) : DType::kFloat32;
  const DType wide = dtype == DType::kFloat64 ? dtype : DType::kFloat32;
  const double accuracy = wide == DType::kFloat64 ? 1e-14 : 2e-6;
  const RequestVectors vectors(request);
  Expectation norms(vectors.positions().size());
  Expectation normalized(ElementsOf(shape));
  for (size_t i = 0; i < norms.values.size(); ++i) {
    const std::vector<double> values = vectors.Values(i);
    const std::vector<double> weights = vectors.Weights(i);
    std::vector<long double> terms(values.begin(), values.end());
    for (size_t j = 0; j < weights.size(); ++j) terms[j] *= weights[j];
    long double norm = Magnitude(request.norm(), terms);
    if (request.norm() != v1::NORM_L1 && request.norm() != v1::NORM_MAX) norm = std::sqrt(norm);
    norms.values[i] =
        wide == DType::kFloat64 ? static_cast<double>(norm) : static_cast<float>(norm);
    norms.tolerances[i] = accuracy * norms.values[i] + Rounding(wide, 0);
    for (size_t j = 0; j < terms.size(); ++j) {
      const auto unit = static_cast<double>(norm == 0 ? 0 : terms[j] / norm);
      normalized.values[vectors.positions()[i][j]] = unit;
      normalized.tolerances[vectors.positions()[i][j]] =
          accuracy * std::abs(unit) + Rounding(dtype, unit);
    }
  }
  if (auto result = norms.MetBy(reply.norms(), wide, ResultShape(request)); !result) {
    return result << " in norms";
  }
  if (request.norms_only()) {
    return testing::AssertionResult(!reply.has_normalized()) << "more than the norms";
  }
  return normalized.MetBy(reply.normalized(), dtype, shape) << " in normalized";
}

template <typename Request>
testing::AssertionResult CallAndCheck(const Request& request) {
  const auto reply = TestServer::Shared().Call(request);
  return reply.ok() ? CheckReply(request, *reply) : IsOk(reply);
}

}  // namespace

v1::Along AlongAxis(int axis) {
  v1::Along along;
  along.set_axis(axis);
  return along;
}

v1::Along AlongAll() {
  v1::Along along;
  along.set_all(true);
  return along;
}

v1::Along AlongLengths(const std::vector<int64_t>& lengths) {
  std::vector<int64_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  v1::Along along;
  *along.mutable_offsets() = Ints(offsets);
  return along;
}

v1::ReduceRequest ReduceOf(const v1::Tensor& input, v1::Op op, const v1::Along& along) {
  v1::ReduceRequest request;
  *request.mutable_input() = input;
  request.set_op(op);
  *request.mutable_along() = along;
  request.mutable_output()->set_raw(true);
  return request;
}

v1::NormalizeRequest NormalizeOf(const v1::Tensor& input, v1::Norm norm, const v1::Along& along) {
  v1::NormalizeRequest request;
  *request.mutable_input() = input;
  request.set_norm(norm);
  *request.mutable_along() = along;
  request.mutable_output()->set_raw(true);
  return request;
}

v1::Tensor ValuesFor(v1::Op op, DType dtype, const Shape& shape, uint64_t seed) {
  if (op != v1::OP_PRODUCT && op != v1::OP_COUNT_NONZERO) return Random(dtype, shape, seed);
  std::vector<double> values = ToDoubles(Random(dtype, shape, seed));
  for (double& value : values) {
    if (op == v1::OP_COUNT_NONZERO) {
      if (std::abs(value) < (IsFloat(dtype) ? 0.5 : 40)) value = std::copysign(0.0, value);
    } else if (IsFloat(dtype)) {
      value = (std::abs(value) < 0.5 ? -1 : 1) * std::exp(value / 100);
    } else {
      value = value < 0 ? -1 : 1;
    }
  }
  if (op == v1::OP_PRODUCT && !IsFloat(dtype)) MultiplyAFew(values, 3, seed);
  return Raw(dtype, shape, values);
}

v1::Tensor WeightsFor(v1::Op op, DType dtype, const Shape& shape, uint64_t seed) {
  std::vector<double> weights = ToDoubles(Random(DType::kFloat64, shape, seed));
  for (double& weight : weights) {
    weight = IsFloat(dtype) ? std::exp(weight / (op == v1::OP_PRODUCT ? 100 : 2))
                            : 1 + 2 * std::floor(std::abs(weight));
  }
  if (op == v1::OP_PRODUCT && !IsFloat(dtype)) {
    std::ranges::fill(weights, 1);
    MultiplyAFew(weights, 2, seed);
  }
  return Raw(dtype, shape, weights);
}

std::vector<int64_t> BoundaryLengths() {
  std::set<int64_t> lengths = {0, 25, 400, 769};
  const auto add_around = [&](int64_t length) { lengths.insert({length - 1, length, length + 1}); };
  // On CUDA a thread takes 33 elements, or 17 wide ones, and a vector a power of two of threads.
  for (int64_t threads = 1; threads <= 256; threads *= 2) {
    add_around(17 * threads);
    add_around(33 * threads);
  }
  for (const int64_t tile : {6'784, 13'568, 25'344}) add_around(tile);
  // The CPU's lanes, blocks and chunks are powers of two.
  for (int64_t length = 1; length <= 32'768; length *= 2) add_around(length);
  return {lengths.begin(), lengths.end()};
}

std::vector<int64_t> RaggedLengths(int64_t count, int64_t longest, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<int64_t> lengths(count);
  for (int64_t i = 1; i + 1 < count; ++i) {
    // One in n is longer than 4 n.
    const auto pareto = static_cast<int64_t>(4'000'000 / (1 + random() % 1'000'000));
    lengths[i] = random() % 4 == 0 ? 0 : std::min(pareto - 3, longest);
  }
  lengths[count / 2] = longest;
  return lengths;
}

testing::AssertionResult AnswersRight(const v1::ReduceRequest& request) {
  return CallAndCheck(request) << "\n  for " << v1::Op_Name(request.op()) << " of "
                               << DescribeVectors(request)
                               << (request.skip_nan() ? ", skip_nan" : "");
}

testing::AssertionResult AnswersRight(const v1::NormalizeRequest& request) {
  return CallAndCheck(request) << "\n  for " << v1::Norm_Name(request.norm()) << " of "
                               << DescribeVectors(request)
                               << (request.norms_only() ? ", norms_only" : "");
}

v1::Tensor Reduced(const v1::ReduceRequest& request) {
  const auto reply = TestServer::Shared().Call(request);
  EXPECT_TRUE(IsOk(reply)) << DescribeVectors(request);
  return reply.ok() ? reply->values() : v1::Tensor();
}

v1::NormalizeResponse Normalized(const v1::NormalizeRequest& request) {
  const auto reply = TestServer::Shared().Call(request);
  EXPECT_TRUE(IsOk(reply)) << DescribeVectors(request);
  return reply.value_or(v1::NormalizeResponse());
}

}  // namespace vecreduce::test
