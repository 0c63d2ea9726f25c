#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/normalize/normalize.h"

namespace vecreduce::api {

Decoded Decode(const v1::NormalizeRequest& request, const DecodeContext& context) {
  RequestReader reader(context, request);
  auto job = std::make_unique<ops::NormalizeJob>();
  VR_ASSIGN_OR_RETURN(job->vectors, reader.Vectors(request));
  if (request.norm() == v1::NORM_L1) job->norm = kernels::Fold::kNormL1;
  if (request.norm() == v1::NORM_MAX) job->norm = kernels::Fold::kNormMax;
  job->norms_only = request.norms_only();
  reader.Mirrors("normalized", job->vectors.input);
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
