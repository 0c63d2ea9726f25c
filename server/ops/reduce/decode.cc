#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "server/api/aggregates.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/reduce/reduce.h"

namespace vecreduce::api {

Decoded Decode(const v1::ReduceRequest& request, const DecodeContext& context) {
  RequestReader reader(context);
  auto job = std::make_unique<ops::ReduceJob>();
  VR_ASSIGN_OR_RETURN(job->vectors, reader.Vectors(request));
  VR_ASSIGN_OR_RETURN(
      const ops::Aggregates aggregates,
      DecodeAggregates(OperatorFields::Of(request), job->vectors.input, job->vectors.weights));
  if (!request.ops().empty() || request.op() == v1::OP_STD || request.op() == v1::OP_COUNT ||
      aggregates.list.front().family() != kernels::Family::kReduction) {
    return absl::UnimplementedError("Reduce takes no such operator, and no list; ReduceByKey does");
  }
  job->folding = aggregates.list.front().folding;
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
