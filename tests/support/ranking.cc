#include "tests/support/ranking.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace vecreduce::test {
namespace {

Shape ResultShape(const v1::ArgMaxRequest& request, int64_t vectors) {
  const v1::Along& along = request.along();
  Shape shape = ShapeOf(request.input());
  if (along.has_offsets()) {
    shape = {vectors};
  } else if (along.all()) {
    shape = {};
  } else {
    const int axis = along.kind_case() == v1::Along::kAxis ? along.axis() : -1;
    shape.erase(axis < 0 ? shape.end() + axis : shape.begin() + axis);
  }
  if (request.k() > 0) shape.push_back(request.k());
  return shape.empty() ? Shape{1} : shape;
}

}  // namespace

Ranking ReferenceRanking(const v1::ArgMaxRequest& request) {
  const std::vector<double> input = ToDoubles(request.input());
  const bool weighted = request.has_weights();
  const std::vector<double> weights =
      weighted ? ToDoubles(request.weights()) : std::vector<double>{};
  const Positions vectors = VectorsAlong(ShapeOf(request.input()), request.along());
  Ranking ranking = {ResultDType(v1::OP_MAX, DTypeOf(request.input()),
                                 weighted && IsFloat(DTypeOf(request.weights()))),
                     ResultShape(request, std::ssize(vectors))};
  const auto as_returned = [&](double value) -> double {
    return ranking.dtype == DType::kFloat32 ? static_cast<float>(value) : value;
  };
  const double sign = request.smallest() ? 1 : -1;
  const double padding = IsFloat(ranking.dtype) ? std::numeric_limits<double>::quiet_NaN() : 0;
  const size_t k = std::max(request.k(), 1);

  for (const std::vector<int64_t>& positions : vectors) {
    std::vector<std::tuple<bool, long double, int64_t, double>> ranked;  // the last is the term
    for (int64_t i = 0; i < std::ssize(positions); ++i) {
      const double weight =
          weighted ? weights[weights.size() == input.size() ? positions[i] : i] : 1;
      const long double product =
          static_cast<long double>(input[positions[i]]) * as_returned(weight);
      const double term = as_returned(input[positions[i]] * as_returned(weight));
      const bool number = !std::isnan(term);
      if (number || !request.skip_nan())
        ranked.emplace_back(number, number ? sign * product : 0, i, term);
    }
    const auto kept = static_cast<int64_t>(std::min(k, ranked.size()));
    std::partial_sort(ranked.begin(), ranked.begin() + kept, ranked.end());
    for (size_t rank = 0; rank < k; ++rank) {
      ranking.indices.push_back(rank < ranked.size() ? std::get<2>(ranked[rank]) : -1);
      ranking.values.push_back(rank < ranked.size() ? std::get<3>(ranked[rank]) : padding);
    }
  }
  return ranking;
}

}  // namespace vecreduce::test
