#include <cmath>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/similarity/similarity.h"

namespace vecreduce::api {
namespace {

absl::Status WrongShape(const ops::Operand& operand, absl::string_view right) {
  return absl::InvalidArgumentError(absl::StrCat(operand.field, " has the shape ",
                                                 ToString(operand.shape), "; it must be ", right));
}

absl::Status ReadVectors(const v1::SimilarityRequest& request, RequestReader& reader,
                         ops::SimilarityJob& job) {
  VR_ASSIGN_OR_RETURN(job.queries, reader.Tensor(request.queries(), "queries"));
  if (job.queries.rank() > 2) return WrongShape(job.queries, "[m, d], or [d] for one query");
  if (!request.has_corpus()) return absl::OkStatus();
  VR_ASSIGN_OR_RETURN(job.corpus, reader.Tensor(request.corpus(), "corpus"));
  if (job.corpus->rank() == 2 && job.corpus->shape[1] == job.width()) return absl::OkStatus();
  return WrongShape(*job.corpus,
                    absl::StrCat("[n, ", job.width(), "], since queries has the shape ",
                                 ToString(job.queries.shape)));
}

// For PAIRS_ROW_BY_ROW and PAIRS_CONDENSED.
absl::Status ReadPairs(const v1::SimilarityRequest& request, ops::SimilarityJob& job) {
  const std::pair<const char*, bool> options[] = {{"top_k", request.has_top_k()},
                                                  {"threshold", request.has_threshold()},
                                                  {"mask", request.has_mask()},
                                                  {"candidates", request.has_candidates()}};
  for (const auto& [field, set] : options) {
    if (!set) continue;
    return absl::InvalidArgumentError(absl::StrCat(field, " is set and pairs is ",
                                                   v1::Pairs_Name(request.pairs()), "; ", field,
                                                   " applies only to PAIRS_ALL"));
  }
  if (request.pairs() == v1::PAIRS_CONDENSED) {
    job.pairing = kernels::Pairing::kCondensed;
    if (!job.corpus) return absl::OkStatus();
    return absl::InvalidArgumentError(
        "corpus is set and pairs is PAIRS_CONDENSED, which scores the queries against each other; "
        "leave corpus out");
  }
  job.pairing = kernels::Pairing::kRowByRow;
  if (job.row_count() == job.query_count()) return absl::OkStatus();
  return WrongShape(job.scanned(), absl::StrFormat("[%d, %d] with PAIRS_ROW_BY_ROW, like queries",
                                                   job.query_count(), job.width()));
}

absl::Status ReadSelection(const v1::SimilarityRequest& request, int64_t max_k,
                           ops::SimilarityJob& job) {
  job.top_k = request.top_k();
  if (request.has_top_k() && job.top_k < 1) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "top_k is %d; choose a value from 1 to %d, or leave it out", job.top_k, max_k));
  }
  if (job.top_k > max_k) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("top_k is %d, and --max_k is %d; ask for fewer", job.top_k, max_k));
  }
  if (!request.has_threshold()) return absl::OkStatus();
  job.threshold = request.threshold();
  if (!std::isnan(request.threshold())) return absl::OkStatus();
  return absl::InvalidArgumentError("threshold is NaN; give a number, or leave it out");
}

absl::Status ReadMask(const v1::Tensor& tensor, RequestReader& reader, ops::SimilarityJob& job) {
  if (!job.searches()) {
    return absl::InvalidArgumentError(
        "mask is set without top_k or threshold; set one of them, or score some rows alone with "
        "candidates");
  }
  VR_ASSIGN_OR_RETURN(job.mask, reader.Tensor(tensor, "mask"));
  const int64_t rows = job.row_count();
  if (job.mask->shape == Shape{rows} || job.mask->shape == Shape{rows, 1}) {
    return RequireVector(*job.mask);
  }
  return WrongShape(*job.mask, absl::StrCat("[", rows, "], one for each row of the corpus"));
}

absl::Status ReadCandidates(const v1::Tensor& tensor, RequestReader& reader,
                            ops::SimilarityJob& job) {
  VR_ASSIGN_OR_RETURN(job.candidates, reader.Integers(tensor, "candidates"));
  job.pairing = kernels::Pairing::kListed;
  const Shape& shape = job.candidates->shape;
  if (shape.size() == 1 || (shape.size() == 2 && shape[0] == job.query_count())) {
    return absl::OkStatus();
  }
  if (shape.size() == 2 && shape[1] == 1) return RequireVector(*job.candidates);
  return WrongShape(*job.candidates, absl::StrCat("[c] for all queries, or [", job.query_count(),
                                                  ", c] with a list for each"));
}

}  // namespace

Decoded Decode(const v1::SimilarityRequest& request, const DecodeContext& context) {
  RequestReader reader(context);
  auto job = std::make_unique<ops::SimilarityJob>();
  if (request.metric() != v1::METRIC_UNSPECIFIED) {
    job->metric = static_cast<kernels::Metric>(request.metric());
  }
  VR_RETURN_IF_ERROR(ReadVectors(request, reader, *job));
  if (request.pairs() == v1::PAIRS_ROW_BY_ROW || request.pairs() == v1::PAIRS_CONDENSED) {
    VR_RETURN_IF_ERROR(ReadPairs(request, *job));
  }
  VR_RETURN_IF_ERROR(ReadSelection(request, context.limits.max_k, *job));
  if (request.has_mask()) VR_RETURN_IF_ERROR(ReadMask(request.mask(), reader, *job));
  if (request.has_candidates()) {
    VR_RETURN_IF_ERROR(ReadCandidates(request.candidates(), reader, *job));
  }
  reader.Compares(job->query_count(), job->columns(), job->width());
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
