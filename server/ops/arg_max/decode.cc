#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/arg_max/arg_max.h"

namespace vecreduce::api {

Decoded Decode(const v1::ArgMaxRequest& request, const DecodeContext& context) {
  if (request.k() < 0) {
    return Invalid("k is %d; choose from 1 to %d, or leave it out for the best alone", request.k(),
                   context.limits.max_k);
  }
  if (request.k() > context.limits.max_k) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "k is %d; this server's --max_k allows at most %d", request.k(), context.limits.max_k));
  }
  RequestReader reader(context, request);
  auto job = std::make_unique<ops::ArgMaxJob>();
  VR_ASSIGN_OR_RETURN(job->vectors, reader.Vectors(request, Takes::kTimestampsToo));
  if (job->vectors.RunsDownRows()) ReplyWithIds(job->vectors.input, "ids", "indices");
  job->k = request.k();
  job->smallest = request.smallest();
  job->skip_nan = request.skip_nan();
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
