#include "tests/support/grouping.h"

#include <cmath>
#include <map>
#include <utility>

#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace vecreduce::test {
namespace {

// Each group's key and rows.
using Members = std::vector<std::pair<int64_t, std::vector<int64_t>>>;

Members MembersOf(const v1::ReduceByKeyRequest& request, int64_t rows) {
  if (request.has_keys()) {
    std::map<int64_t, std::vector<int64_t>> by_key;
    for (int64_t key = 0; key < request.num_groups(); ++key) by_key[key] = {};
    int64_t row = 0;
    for (const int64_t key : ToInts(request.keys())) by_key[key].push_back(row++);
    return {by_key.begin(), by_key.end()};
  }
  Members members;
  if (request.has_offsets()) {
    v1::Along along;
    *along.mutable_offsets() = request.offsets();
    for (const std::vector<int64_t>& own : VectorsAlong({rows}, along))
      members.emplace_back(0, own);
    return members;
  }
  const auto keys = request.has_run_keys() ? ToInts(request.run_keys()) : std::vector<int64_t>{};
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t key = request.has_run_keys() ? keys[row] : row / request.group_size();
    if (row == 0 || key != members.back().first) members.push_back({key, {}});
    members.back().second.push_back(row);
  }
  return members;
}

}  // namespace

Grouped ReferenceGroups(const v1::ReduceByKeyRequest& request) {
  const std::vector<double> values = ToDoubles(request.values());
  const bool weighted = request.has_weights();
  const std::vector<double> weights =
      weighted ? ToDoubles(request.weights()) : std::vector<double>{};
  Grouped grouped = {ResultDType(request.op(), DTypeOf(request.values()),
                                 weighted && IsFloat(DTypeOf(request.weights()))),
                     ShapeOf(request.values())};
  const int64_t columns = grouped.shape.size() == 2 ? grouped.shape[1] : 1;
  const Members members = MembersOf(request, grouped.shape[0]);
  grouped.shape[0] = std::ssize(members);

  for (const auto& [key, rows] : members) {
    grouped.keys.push_back(key);
    if (!request.skip_nan()) grouped.counts.push_back(std::ssize(rows));
    for (int64_t column = 0; column < columns; ++column) {
      std::vector<double> own_values;
      std::vector<double> own_weights;
      int64_t numbers = 0;
      for (const int64_t row : rows) {
        const int64_t at = row * columns + column;
        own_values.push_back(values[at]);
        if (weighted) own_weights.push_back(weights[weights.size() == values.size() ? at : row]);
        numbers += std::isnan(values[at] * (weighted ? own_weights.back() : 1)) ? 0 : 1;
      }
      const Expected expected = ReferenceFold({request.op(), request.skip_nan(), request.ddof()},
                                              own_values, own_weights, grouped.dtype);
      grouped.values.push_back(expected.value);
      grouped.tolerances.push_back(expected.tolerance);
      if (request.skip_nan()) grouped.counts.push_back(numbers);
    }
  }
  return grouped;
}

}  // namespace vecreduce::test
