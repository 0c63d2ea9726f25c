#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "server/plan/aggregates.h"
#include "server/plan/operand.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::api {

// The fields that ReduceRequest and ReduceByKeyRequest share.
struct OperatorFields {
  v1::Op op;
  std::span<const int> ops;
  std::span<const double> quantiles;
  bool skip_nan;
  int32_t ddof;

  template <typename Request>
  static OperatorFields Of(const Request& request) {
    const auto all = [](const auto& list) { return std::span(list.data(), list.size()); };
    return {request.op(), all(request.ops()), all(request.quantiles()), request.skip_nan(),
            request.ddof()};
  }
};

absl::StatusOr<ops::Aggregates> DecodeAggregates(const OperatorFields& fields,
                                                 const ops::Operand& values,
                                                 const std::optional<ops::Operand>& weights);

// If `values` is a column of a table, the reply gets the ids of the rows that argmax and argmin
// find.
void ReplyWithIds(const ops::Aggregates& aggregates, const ops::Operand& values);

}  // namespace vecreduce::api
