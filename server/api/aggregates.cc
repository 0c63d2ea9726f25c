#include "server/api/aggregates.h"

#include <algorithm>
#include <map>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "server/api/column_reader.h"
#include "server/table/values.h"

namespace vecreduce::api {
namespace {

using kernels::Fold;

// "sum" for OP_SUM.
absl::string_view FieldOf(v1::Op op) {
  static const auto* const names = [] {
    auto* all = new std::map<int, std::string>;
    for (int i = 0; i < v1::Op_descriptor()->value_count(); ++i) {
      const auto& value = *v1::Op_descriptor()->value(i);
      (*all)[value.number()] = absl::AsciiStrToLower(absl::StripPrefix(value.name(), "OP_"));
    }
    return all;
  }();
  return names->at(op);
}

bool Has(const ops::Aggregates& aggregates, Fold fold) {
  return std::ranges::any_of(aggregates.list,
                             [&](const auto& aggregate) { return aggregate.folding.fold == fold; });
}

// Text can only be counted, and times have no sum.
absl::Status CheckMeaning(v1::Op op, const ops::Operand& values) {
  if (values.column == nullptr || op == v1::OP_COUNT) return absl::OkStatus();
  const table::Column& column = *values.column;
  const bool times = column.type == table::Type::kTimestamp;
  constexpr v1::Op kOfTimes[] = {v1::OP_MIN,  v1::OP_MAX,    v1::OP_ARGMIN,  v1::OP_ARGMAX,
                                 v1::OP_MEAN, v1::OP_MEDIAN, v1::OP_QUANTILE};
  if (times ? std::ranges::count(kOfTimes, op) > 0 : !table::HasText(column.type))
    return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is the column \"%s\", which holds %s and so has no %s; ask for %s", values.field,
      column.name, table::Describe(column), FieldOf(op),
      times ? "count, min, max, argmin, argmax, mean, median or quantile" : "count"));
}

absl::Status CheckQuantiles(const ops::Aggregates& aggregates) {
  if (Has(aggregates, Fold::kQuantile) == aggregates.quantiles.empty()) {
    return absl::InvalidArgumentError(
        aggregates.quantiles.empty()
            ? "OP_QUANTILE needs quantiles; give one or more numbers from 0 to 1"
            : "quantiles is set, but applies only to OP_QUANTILE; ask for that, or leave it out");
  }
  for (const double quantile : aggregates.quantiles) {
    if (quantile >= 0 && quantile <= 1) continue;
    return absl::InvalidArgumentError(
        absl::StrFormat("quantiles holds %g; each must be from 0 to 1", quantile));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ops::Aggregates> DecodeAggregates(const OperatorFields& fields,
                                                 const ops::Operand& values,
                                                 const std::optional<ops::Operand>& weights) {
  const bool listed = !fields.ops.empty();
  if (listed && fields.op != v1::OP_UNSPECIFIED) {
    return absl::InvalidArgumentError("op and ops are both set; put every operator in ops");
  }
  ops::Aggregates aggregates = {.quantiles = {fields.quantiles.begin(), fields.quantiles.end()}};
  bool takes_ddof = false;
  const int only = fields.op;
  for (const int number : listed ? fields.ops : std::span(&only, 1)) {
    const v1::Op op = number == v1::OP_UNSPECIFIED ? v1::OP_SUM : static_cast<v1::Op>(number);
    const auto fold = static_cast<Fold>(op);
    if (Has(aggregates, fold)) continue;
    VR_RETURN_IF_ERROR(CheckMeaning(op, values));
    const kernels::FoldTraits& traits = *kernels::TraitsOf(fold);
    if (weights && traits.kind == kernels::FoldKind::kOrder) {
      return absl::InvalidArgumentError(absl::StrFormat(
          "%s takes no weights; leave them out, or ask for it in another call", v1::Op_Name(op)));
    }
    takes_ddof |= traits.takes_ddof;
    aggregates.list.push_back(
        {listed ? FieldOf(op) : "values",
         {fold, fields.skip_nan, fields.ddof, ops::AccumulatorFor(fold, values, weights)}});
  }
  if (fields.ddof != 0 && !takes_ddof) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "ddof is %d, but applies only to OP_VARIANCE and OP_STD; leave it out", fields.ddof));
  }
  VR_RETURN_IF_ERROR(CheckQuantiles(aggregates));
  return aggregates;
}

void ReplyWithIds(const ops::Aggregates& aggregates, const ops::Operand& values) {
  for (const ops::Aggregate& aggregate : aggregates.list) {
    if (aggregate.kind() != kernels::FoldKind::kRanking) continue;
    ReplyWithIds(values, "ids", aggregate.field,
                 FieldOf(static_cast<v1::Op>(aggregate.folding.fold)));
  }
}

}  // namespace vecreduce::api
