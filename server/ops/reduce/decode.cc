#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/reduce/reduce.h"

namespace vecreduce::api {

Decoded Decode(const v1::ReduceRequest& request, const DecodeContext& context) {
  RequestReader reader(context);
  auto job = std::make_unique<ops::ReduceJob>();
  VR_ASSIGN_OR_RETURN(job->vectors, reader.Vectors(request));
  VR_ASSIGN_OR_RETURN(job->folding, DecodeFolding(request.op(), request.skip_nan(), request.ddof(),
                                                  job->vectors.input, job->vectors.weights));
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
