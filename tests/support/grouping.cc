#include "tests/support/grouping.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "tests/support/reference.h"
#include "tests/support/tensors.h"

namespace vecreduce::test::by_key {
namespace {

struct Groups {
  std::vector<int64_t> keys;
  Positions rows;
};

template <typename Key>
Positions RowsOf(const std::map<Key, std::vector<int64_t>>& by_key) {
  Positions rows;
  for (const auto& [key, own] : by_key) rows.push_back(own);
  return rows;
}

Groups GroupsOf(const Request& request) {
  const int64_t rows = ShapeOf(request.values())[0];
  Groups groups;
  if (request.has_keys()) {
    std::map<int64_t, std::vector<int64_t>> by_key;
    for (int64_t key = 0; key < request.num_groups(); ++key) by_key[key] = {};
    int64_t row = 0;
    for (const int64_t key : ToInts(request.keys())) by_key[key].push_back(row++);
    for (const auto& [key, own] : by_key) groups.keys.push_back(key);
    groups.rows = RowsOf(by_key);
  } else if (request.key_columns_size() > 0) {
    Positions keys(rows);
    for (const v1::Tensor& column : request.key_columns()) {
      int64_t row = 0;
      for (const int64_t key : ToInts(column)) keys[row++].push_back(key);
    }
    std::map<std::vector<int64_t>, std::vector<int64_t>> by_key;
    for (int64_t row = 0; row < rows; ++row) by_key[keys[row]].push_back(row);
    for (const auto& [key, own] : by_key)
      groups.keys.insert(groups.keys.end(), key.begin(), key.end());
    groups.rows = RowsOf(by_key);
  } else if (request.has_offsets()) {
    v1::Along along;
    *along.mutable_offsets() = request.offsets();
    groups.rows = VectorsAlong({rows}, along);
  } else {
    const auto keys = request.has_run_keys() ? ToInts(request.run_keys()) : std::vector<int64_t>{};
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t key = request.has_run_keys() ? keys[row] : row / request.group_size();
      if (row == 0 || key != groups.keys.back()) {
        groups.keys.push_back(key);
        groups.rows.emplace_back();
      }
      groups.rows.back().push_back(row);
    }
  }
  return groups;
}

// One for each value, or none.
std::vector<double> WeightsOf(const Request& request, int64_t rows, int64_t columns) {
  if (!request.has_weights()) return {};
  const std::vector<double> given = ToDoubles(request.weights());
  Shape shape = ShapeOf(request.weights());
  if (shape.size() == 1) shape = shape[0] == rows ? Shape{rows, 1} : Shape{1, shape[0]};
  std::vector<double> weights(rows * columns);
  for (int64_t i = 0; i < rows * columns; ++i) {
    weights[i] = given[i / columns % shape[0] * shape[1] + i % columns % shape[1]];
  }
  return weights;
}

void ExpectAggregate(const Request& request, const Groups& groups, v1::Op op,
                     const v1::Tensor& answer) {
  SCOPED_TRACE(v1::Op_Name(op));
  Shape shape = ShapeOf(request.values());
  const int64_t columns = shape.size() == 2 ? shape[1] : 1;
  const std::vector<double> values = ToDoubles(request.values());
  const std::vector<double> weights = WeightsOf(request, shape[0], columns);
  const DType dtype = ResultDType(op, DTypeOf(request.values()),
                                  request.has_weights() && IsFloat(DTypeOf(request.weights())));
  shape[0] = std::ssize(groups.rows);
  std::vector<double> quantiles = {0.5};
  if (op == v1::OP_QUANTILE) {
    quantiles.assign(request.quantiles().begin(), request.quantiles().end());
    shape.push_back(std::ssize(quantiles));
  }
  std::vector<double> expected;
  std::vector<double> tolerances;
  for (const std::vector<int64_t>& rows : groups.rows) {
    for (int64_t column = 0; column < columns; ++column) {
      std::vector<int64_t> places = rows;
      for (int64_t& place : places) place = place * columns + column;
      for (const double quantile : quantiles) {
        const auto [value, tolerance] =
            ReferenceFold({op, request.skip_nan(), request.ddof(), quantile}, Pick(values, places),
                          weights.empty() ? weights : Pick(weights, places), dtype);
        const bool is_row = (op == v1::OP_ARGMAX || op == v1::OP_ARGMIN) && value >= 0;
        expected.push_back(is_row ? static_cast<double>(rows[static_cast<size_t>(value)]) : value);
        tolerances.push_back(tolerance);
      }
    }
  }
  ASSERT_EQ(ShapeOf(answer), shape);
  EXPECT_EQ(DTypeOf(answer), dtype);
  EXPECT_TRUE(Within(answer, expected, tolerances));
}

}  // namespace

Request Of(const v1::Tensor& values) {
  Request request;
  *request.mutable_values() = values;
  request.mutable_output()->set_raw(true);
  return request;
}

Request ByKeys(const v1::Tensor& values, const std::vector<int64_t>& keys, DType dtype) {
  Request request = Of(values);
  *request.mutable_keys() = RawInts(dtype, {std::ssize(keys)}, keys);
  return request;
}

Request ByRuns(const v1::Tensor& values, const std::vector<int64_t>& keys) {
  Request request = Of(values);
  *request.mutable_run_keys() = Ints(keys);
  return request;
}

Request ByOffsets(const v1::Tensor& values, const std::vector<int64_t>& offsets) {
  Request request = Of(values);
  *request.mutable_offsets() = Ints(offsets);
  return request;
}

Request BySize(const v1::Tensor& values, int64_t size) {
  Request request = Of(values);
  request.set_group_size(size);
  return request;
}

std::vector<Request> EachGrouping(const v1::Tensor& values, int64_t groups) {
  const int64_t rows = ShapeOf(values)[0];
  std::vector<int64_t> offsets = RandomInts(groups, 0, rows + 1, 1);
  offsets.insert(offsets.end(), {0, 0, rows, rows});
  std::ranges::sort(offsets);
  Request dense = ByKeys(values, RandomInts(rows, 2, groups + 2, 2), DType::kInt32);
  dense.set_num_groups(groups + 13);
  return {ByKeys(values, RandomInts(rows, -groups / 2, groups / 2, 3)),
          dense,
          ByRuns(values, RandomInts(rows, -1, 1, 4)),
          ByOffsets(values, offsets),
          BySize(values, rows / groups + 1),
          ByColumns(values, {RandomInts(rows, -1, 1, 5), RandomInts(rows, 7, 7 + groups / 2, 6)})};
}

Request ByColumns(const v1::Tensor& values, const std::vector<std::vector<int64_t>>& columns) {
  Request request = Of(values);
  for (const std::vector<int64_t>& keys : columns) {
    *request.add_key_columns() = RawInts(DType::kInt64, {std::ssize(keys)}, keys);
  }
  return request;
}

std::vector<v1::Op> EveryOp() {
  std::vector<v1::Op> ops;
  for (int op = v1::OP_SUM; op <= v1::Op_MAX; ++op) ops.push_back(static_cast<v1::Op>(op));
  return ops;
}

Request With(const std::vector<v1::Op>& ops, Request request) {
  request.set_op(ops.size() == 1 ? ops[0] : v1::OP_UNSPECIFIED);
  request.clear_ops();
  if (ops.size() > 1) request.mutable_ops()->Assign(ops.begin(), ops.end());
  request.clear_quantiles();
  if (std::ranges::count(ops, v1::OP_QUANTILE) > 0) {
    for (const double quantile : {0.9, 0.0, 1.0, 0.25}) request.add_quantiles(quantile);
  }
  return request;
}

void ExpectRight(const Request& request, const Reply<Request>& reply) {
  SCOPED_TRACE(absl::StrCat(Describe(request.values()), " groups ",
                            static_cast<int>(request.groups_case()), " num_groups ",
                            request.num_groups(), " weights ",
                            request.has_weights() ? Describe(request.weights()) : "none"));
  ASSERT_TRUE(IsOk(reply));
  const Groups groups = GroupsOf(request);
  ASSERT_EQ(reply->has_values(), request.ops().empty());
  ASSERT_EQ(std::ssize(reply->aggregates()), request.ops_size());
  if (reply->has_values()) ExpectAggregate(request, groups, request.op(), reply->values());
  for (const int op : request.ops()) {
    const std::string name = absl::AsciiStrToLower(v1::Op_Name(op).substr(3));
    ASSERT_EQ(reply->aggregates().count(name), 1) << name;
    ExpectAggregate(request, groups, static_cast<v1::Op>(op), reply->aggregates().at(name));
  }

  Shape shape = {std::ssize(groups.rows)};
  if (request.skip_nan()) {
    ExpectAggregate(request, groups, v1::OP_COUNT, reply->counts());
  } else {
    std::vector<int64_t> counts;
    for (const std::vector<int64_t>& rows : groups.rows) counts.push_back(std::ssize(rows));
    EXPECT_TRUE(SameBits(reply->counts(), RawInts(DType::kInt64, shape, counts)));
  }
  ASSERT_EQ(reply->has_keys(), !request.has_offsets() && !request.has_group_size());
  if (request.key_columns_size() > 0) shape.push_back(request.key_columns_size());
  if (reply->has_keys()) {
    EXPECT_TRUE(SameBits(reply->keys(), RawInts(DType::kInt64, shape, groups.keys)));
  }
}

void Check(const Request& request) { ExpectRight(request, TestServer::Shared().Call(request)); }

void CheckTogether(const std::vector<Request>& requests) {
  const auto replies = TestServer::Shared().CallTogether(requests);
  for (size_t i = 0; i < requests.size(); ++i) ExpectRight(requests[i], replies[i]);
}

double LaunchesFor(const std::vector<Request>& requests) {
  const double before = TestServer::Shared().Metric("vecreduce_kernel_launches_total");
  CheckTogether(requests);
  return TestServer::Shared().Metric("vecreduce_kernel_launches_total") - before;
}

}  // namespace vecreduce::test::by_key
