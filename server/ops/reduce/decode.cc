#include <algorithm>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/group/quantiles.h"
#include "server/api/aggregates.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/reduce/reduce.h"

namespace vecreduce::api {

Decoded Decode(const v1::ReduceRequest& request, const DecodeContext& context) {
  RequestReader reader(context, request);
  auto job = std::make_unique<ops::ReduceJob>();
  VR_ASSIGN_OR_RETURN(job->vectors, reader.Vectors(request, Takes::kAnything));
  VR_ASSIGN_OR_RETURN(job->aggregates, DecodeAggregates(OperatorFields::Of(request),
                                                        job->vectors.input, job->vectors.weights));
  if (job->vectors.RunsDownRows()) ReplyWithIds(job->aggregates, job->vectors.input);
  const int64_t size = std::max(job->vectors.input.elements(), job->vectors.count());
  if (job->Asks(kernels::FoldKind::kOrder) && size > kernels::kMaxQuantileElements) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "input has %d elements or vectors; medians and quantiles take at most %d. Split the call",
        size, kernels::kMaxQuantileElements));
  }
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
