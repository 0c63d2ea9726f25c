#include <algorithm>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/group/group.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/reduce_by_key/reduce_by_key.h"

namespace vecreduce::api {
namespace {

using Grouping = ops::ReduceByKeyJob::Grouping;
using Request = v1::ReduceByKeyRequest;

absl::Status ReadValues(const Request& request, RequestReader& reader, ops::ReduceByKeyJob& job) {
  VR_ASSIGN_OR_RETURN(job.values, reader.Tensor(request.values(), "values"));
  if (job.values.rank() > 2) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "values has shape %s; it must be [n] or [n, d]", ToString(job.values.shape)));
  }
  if (!request.has_weights()) return absl::OkStatus();
  VR_ASSIGN_OR_RETURN(job.weights, reader.Tensor(request.weights(), "weights"));
  const Shape& shape = job.weights->shape;
  if (shape != job.values.shape && shape != Shape{job.rows()} && shape != Shape{job.rows(), 1}) {
    return absl::InvalidArgumentError(
        absl::StrFormat("weights has shape %s; it must be shaped like values, %s, or have one for "
                        "each row, [%d]",
                        ToString(shape), ToString(job.values.shape), job.rows()));
  }
  return absl::OkStatus();
}

absl::Status ReadKeys(const v1::Tensor& keys, absl::string_view field, RequestReader& reader,
                      ops::ReduceByKeyJob& job) {
  VR_ASSIGN_OR_RETURN(job.groups, reader.IntegerVector(keys, field));
  if (job.groups.elements() != job.rows()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s has %d entries; it needs one for each of the %d rows of values", field,
                        job.groups.elements(), job.rows()));
  }
  if (job.grouping == Grouping::kKeys && job.rows() > kernels::kMaxSortedRows) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "keys has %d entries; one call can sort at most %d. Split the call, or use run_keys",
        job.rows(), kernels::kMaxSortedRows));
  }
  return absl::OkStatus();
}

absl::Status ReadGroups(const Request& request, RequestReader& reader, ops::ReduceByKeyJob& job) {
  switch (request.groups_case()) {
    case Request::kKeys:
      job.grouping = Grouping::kKeys;
      return ReadKeys(request.keys(), "keys", reader, job);
    case Request::kRunKeys:
      job.grouping = Grouping::kRunKeys;
      return ReadKeys(request.run_keys(), "run_keys", reader, job);
    case Request::kOffsets: {
      job.grouping = Grouping::kOffsets;
      VR_ASSIGN_OR_RETURN(job.groups, reader.Offsets(request.offsets(), "offsets"));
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
      "the request has no groups; set one of keys, run_keys, offsets and group_size");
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

}  // namespace

Decoded Decode(const Request& request, const DecodeContext& context) {
  RequestReader reader(context);
  auto job = std::make_unique<ops::ReduceByKeyJob>();
  VR_RETURN_IF_ERROR(ReadValues(request, reader, *job));
  VR_RETURN_IF_ERROR(ReadGroups(request, reader, *job));
  VR_RETURN_IF_ERROR(CheckNumGroups(request));
  // So many groups are past every limit, and Finish says which. More could overflow sizes.
  job->num_groups = std::min(request.num_groups(), kMaxElements);
  VR_ASSIGN_OR_RETURN(job->folding, DecodeFolding(request.op(), request.skip_nan(), request.ddof(),
                                                  job->values, job->weights));
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
