#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/score_features/score_features.h"

namespace vecreduce::api {
namespace {

absl::StatusOr<ops::Operand> ReadSide(const v1::Tensor& tensor, absl::string_view field,
                                      RequestReader& reader) {
  VR_ASSIGN_OR_RETURN(ops::Operand side, reader.Integers(tensor, field));
  if (side.rank() != 2 || (side.shape[0] > 0 && side.shape[1] == 0)) {
    return Invalid(
        "%s has shape %s; it must be a matrix with a row of one or more column numbers for each "
        "feature",
        field, ToString(side.shape));
  }
  return side;
}

absl::StatusOr<ops::Operand> ReadPerSample(const v1::Tensor& tensor, absl::string_view field,
                                           int64_t samples, RequestReader& reader) {
  VR_ASSIGN_OR_RETURN(ops::Operand operand, reader.Tensor(tensor, field));
  VR_RETURN_IF_ERROR(RequireVector(operand));
  if (operand.elements() != samples) {
    return Invalid("%s has %d entries; it needs one for each of the %d rows of samples", field,
                   operand.elements(), samples);
  }
  return operand;
}

}  // namespace

Decoded Decode(const v1::ScoreFeaturesRequest& request, const DecodeContext& context) {
  RequestReader reader(context, request);
  auto job = std::make_unique<ops::ScoreFeaturesJob>();
  VR_ASSIGN_OR_RETURN(job->samples, reader.Tensor(request.samples(), "samples"));
  if (job->samples.rank() != 2) {
    return Invalid("samples has shape %s; it must be [n, d]", ToString(job->samples.shape));
  }
  VR_ASSIGN_OR_RETURN(job->high, ReadSide(request.high(), "high", reader));
  VR_ASSIGN_OR_RETURN(job->low, ReadSide(request.low(), "low", reader));
  if (job->low.shape[0] != job->features()) {
    return Invalid("low has %d rows and high has %d; each needs one for each feature",
                   job->low.shape[0], job->features());
  }
  if (request.has_labels()) {
    VR_ASSIGN_OR_RETURN(job->labels,
                        ReadPerSample(request.labels(), "labels", job->rows(), reader));
  }
  if (request.has_weights()) {
    VR_ASSIGN_OR_RETURN(job->weights,
                        ReadPerSample(request.weights(), "weights", job->rows(), reader));
  }
  reader.Compares(job->rows(), job->features(), job->high.shape[1] + job->low.shape[1]);
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
