#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/group/group.h"
#include "kernels/group/quantiles.h"
#include "server/api/aggregates.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/reduce_by_key/reduce_by_key.h"

namespace vecreduce::api {
namespace {

using Grouping = ops::ReduceByKeyJob::Grouping;
using Request = v1::ReduceByKeyRequest;

using KeyValues = std::vector<table::Lookup>;  // one for each of the job's keys

constexpr int kMaxKeyColumns = 32;

// Gives the weights two axes, each of which is that of the values or 1.
absl::Status ShapeWeights(ops::ReduceByKeyJob& job) {
  const Shape given = job.weights->shape;
  Shape& shape = job.weights->shape;
  if (given.size() == 1) {
    // How many rows of a table match must not decide what the weights mean.
    const bool for_each_row = given[0] == job.rows() || job.values.column != nullptr;
    shape = for_each_row ? Shape{given[0], 1} : Shape{1, given[0]};
  }
  if (shape.size() == 2 && (shape[0] == job.rows() || shape[0] == 1) &&
      (shape[1] == job.columns() || shape[1] == 1)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "weights has shape %s; it must have one for each row, [%d], or have two axes and broadcast "
      "to the shape of values, %s",
      ToString(given), job.rows(), ToString(job.values.shape)));
}

absl::Status ReadValues(const Request& request, RequestReader& reader, ops::ReduceByKeyJob& job) {
  VR_ASSIGN_OR_RETURN(job.values, reader.Tensor(request.values(), "values", Takes::kAnything));
  if (job.values.rank() > 2) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "values has shape %s; it must be [n] or [n, d]", ToString(job.values.shape)));
  }
  if (!request.has_weights()) return absl::OkStatus();
  VR_ASSIGN_OR_RETURN(job.weights, reader.Tensor(request.weights(), "weights"));
  return ShapeWeights(job);
}

absl::Status ReadKeys(const v1::Tensor& tensor, absl::string_view field, RequestReader& reader,
                      ops::ReduceByKeyJob& job, KeyValues& values) {
  static const auto* const plain = new table::Column();  // for integers from elsewhere
  VR_ASSIGN_OR_RETURN(RequestReader::Keys read, reader.KeyVector(tensor, field));
  ops::Operand& keys = read.operand;
  values.push_back({.field = "key_values",
                    .column = keys.column != nullptr ? keys.column : plain,
                    .source = "keys",
                    .replaces_source = true,
                    .key_column = std::ssize(values),
                    .order = std::move(read.order)});
  if (keys.elements() != job.rows()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d entries; it needs one for each of the %d rows of values", field,
                        keys.elements(), job.rows()));
  }
  job.keys.push_back(std::move(keys));
  if (job.may_sort() && job.rows() > kernels::kMaxSortedRows) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "%s has %d entries; one call can sort at most %d. Split the call, or use run_keys", field,
        job.rows(), kernels::kMaxSortedRows));
  }
  return absl::OkStatus();
}

absl::Status ReadKeyColumns(const Request& request, RequestReader& reader, ops::ReduceByKeyJob& job,
                            KeyValues& values) {
  if (request.groups_case() != Request::GROUPS_NOT_SET) {
    return absl::InvalidArgumentError(
        "key_columns is set beside keys, run_keys, offsets or group_size; set only one of them");
  }
  job.grouping = Grouping::kKeyColumns;
  for (int i = 0; i < request.key_columns_size(); ++i) {
    VR_RETURN_IF_ERROR(ReadKeys(request.key_columns(i), absl::StrFormat("key_columns[%d]", i),
                                reader, job, values));
  }
  return absl::OkStatus();
}

absl::Status ReadGroups(const Request& request, RequestReader& reader, ops::ReduceByKeyJob& job,
                        KeyValues& values) {
  if (request.key_columns_size() > 0) return ReadKeyColumns(request, reader, job, values);
  switch (request.groups_case()) {
    case Request::kKeys:
      job.grouping = Grouping::kKeys;
      return ReadKeys(request.keys(), "keys", reader, job, values);
    case Request::kRunKeys:
      job.grouping = Grouping::kRunKeys;
      return ReadKeys(request.run_keys(), "run_keys", reader, job, values);
    case Request::kOffsets: {
      job.grouping = Grouping::kOffsets;
      VR_ASSIGN_OR_RETURN(job.offsets, reader.Offsets(request.offsets(), "offsets"));
      return absl::OkStatus();
    }
    case Request::kGroupSize:
      if (request.group_size() < 1) {
        return absl::InvalidArgumentError(
            absl::StrFormat("group_size is %d; it must be 1 or more", request.group_size()));
      }
      job.grouping = Grouping::kGroupSize;
      job.group_size = std::clamp<int64_t>(job.rows(), 1, request.group_size());
      return absl::OkStatus();
    case Request::GROUPS_NOT_SET:
      break;
  }
  return absl::InvalidArgumentError(
      "the request has no groups; set one of keys, key_columns, run_keys, offsets and group_size");
}

absl::Status CheckQuantileSize(const ops::ReduceByKeyJob& job) {
  const int64_t size =
      std::max(job.values.elements(), CappedProduct(job.KnownGroups(), job.columns()));
  const bool selects = std::ranges::any_of(job.aggregates.list, [](const auto& aggregate) {
    return aggregate.kind() == kernels::FoldKind::kOrder;
  });
  if (!selects || size <= kernels::kMaxQuantileElements) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "medians and quantiles take at most %d elements or results in one call, and this has %d; "
      "split it by columns or by groups",
      kernels::kMaxQuantileElements, size));
}

absl::Status CheckNumGroups(const Request& request) {
  if (request.num_groups() < 0) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "num_groups is %d; it must be 1 or more, or left out for the keys that occur",
        request.num_groups()));
  }
  if (request.num_groups() > 0 && !request.has_keys()) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "num_groups is %d, but it applies only with keys; leave it out", request.num_groups()));
  }
  return absl::OkStatus();
}

// Keys from a table come back as `key_values`, unless they are to be stored as integers.
absl::Status ReplyWithKeys(const Request& request, const ops::ReduceByKeyJob& job,
                           const KeyValues& values) {
  const auto column = std::ranges::find_if(job.keys, [](const auto& keys) { return keys.view; });
  if (column == job.keys.end()) return absl::OkStatus();
  const bool texts =
      std::ranges::any_of(values, [](const auto& one) { return one.order != nullptr; });
  if (request.num_groups() > 0 && column->column->type != table::Type::kInteger) {
    return Invalid("num_groups is set and keys is the column \"%s\"; it applies only to integers",
                   column->column->name);
  }
  if (request.output().store().contains("keys")) {
    return texts ? Invalid("output.store names keys, which are text; only numbers can be stored")
                 : absl::OkStatus();
  }
  column->view->lookups.insert(column->view->lookups.end(), values.begin(), values.end());
  return absl::OkStatus();
}

}  // namespace

Decoded Decode(const Request& request, const DecodeContext& context) {
  if (request.key_columns_size() > kMaxKeyColumns) {
    return absl::InvalidArgumentError(
        absl::StrFormat("key_columns has %d columns; it may have at most %d",
                        request.key_columns_size(), kMaxKeyColumns));
  }
  RequestReader reader(context, request);
  auto job = std::make_unique<ops::ReduceByKeyJob>();
  VR_RETURN_IF_ERROR(ReadValues(request, reader, *job));
  KeyValues key_values;
  VR_RETURN_IF_ERROR(ReadGroups(request, reader, *job, key_values));
  VR_RETURN_IF_ERROR(CheckNumGroups(request));
  VR_RETURN_IF_ERROR(ReplyWithKeys(request, *job, key_values));
  // So many groups are past every limit, and Finish says which. More could overflow sizes.
  job->num_groups = std::min(request.num_groups(), kMaxElements);
  job->skip_nan = request.skip_nan();
  VR_ASSIGN_OR_RETURN(job->aggregates,
                      DecodeAggregates(OperatorFields::Of(request), job->values, job->weights));
  VR_RETURN_IF_ERROR(CheckQuantileSize(*job));
  ReplyWithIds(job->aggregates, job->values);
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
