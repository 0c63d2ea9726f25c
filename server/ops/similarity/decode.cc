#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/api/condition.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/similarity/similarity.h"

namespace vecreduce::api {
namespace {

absl::Status WrongShape(const ops::Operand& operand, absl::string_view right) {
  return absl::InvalidArgumentError(absl::StrCat(operand.field, " has the shape ",
                                                 ToString(operand.shape), "; it must be ", right));
}

// Whether the corpus is a column that can be searched where it lies, with a bitmap for the rows.
// Candidates and other masks count among those rows alone, which must then be gathered.
bool SearchesInPlace(const v1::SimilarityRequest& request) {
  return IsColumn(request.corpus()) && (request.has_top_k() || request.has_threshold()) &&
         !request.has_candidates() &&
         (!request.has_mask() || request.mask().table() == request.corpus().table());
}

absl::Status ReadVectors(const v1::SimilarityRequest& request, RequestReader& reader,
                         ops::SimilarityJob& job) {
  VR_ASSIGN_OR_RETURN(job.queries, reader.Tensor(request.queries(), "queries"));
  if (job.queries.rank() > 2) return WrongShape(job.queries, "[m, d], or [d] for one query");
  if (!request.has_corpus()) return absl::OkStatus();
  if (SearchesInPlace(request)) {
    const v1::Tensor* mask = request.has_mask() ? &request.mask() : nullptr;
    VR_ASSIGN_OR_RETURN(job.corpus, reader.WholeColumn(request.corpus(), "corpus", mask));
    job.filter = &job.corpus->view->filter;
  } else {
    VR_ASSIGN_OR_RETURN(job.corpus, reader.Tensor(request.corpus(), "corpus"));
  }
  if (job.corpus->rank() == 2 && job.corpus->shape[1] == job.width()) return absl::OkStatus();
  // A column's shape would count dead rows, and those that `where` leaves out.
  if (IsColumn(request.corpus()) && job.corpus->rank() == 2) {
    return absl::InvalidArgumentError(absl::StrCat(
        "corpus is the column \"", request.corpus().column(), "\", whose vectors have the width ",
        job.corpus->shape[1], ", but queries has the shape ", ToString(job.queries.shape)));
  }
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

absl::Status ReadGroupBy(const v1::SimilarityRequest& request, ops::SimilarityJob& job) {
  if (!IsColumn(request.corpus()) || job.top_k == 0) {
    return Invalid("group_by is set; it needs top_k, and a column of a table as corpus");
  }
  if (job.filter == nullptr) {
    return Invalid(
        "group_by is set beside candidates or a mask from outside the corpus's table; choose the "
        "rows with where");
  }
  table::View& view = *job.corpus->view;
  VR_ASSIGN_OR_RETURN(job.group_by, FindColumn(view.table(), request.group_by(), "group_by"));
  VR_RETURN_IF_ERROR(CheckGroups(*job.group_by, "group_by"));
  view.filter.RequireValue(*job.group_by);
  return absl::OkStatus();
}

absl::Status ReadLookups(const v1::SimilarityRequest& request, const ops::SimilarityJob& job) {
  ReplyWithIds(job.queries, "query_ids");
  table::View* const view = job.scanned().view;
  if (view == nullptr || !job.searches()) {
    ReplyWithIds(job.scanned(), "ids");
    if (request.columns().empty()) return absl::OkStatus();
    return Invalid(
        "columns is set; it needs top_k or threshold, and a column of a table as corpus");
  }
  if (request.columns_size() > table::kMaxColumns) {
    return Invalid("columns has %d names, and a table has at most %d", request.columns_size(),
                   table::kMaxColumns);
  }
  ReplyWithIds(job.scanned(), "ids", "indices");
  view->lookups.back().replaces_source = true;
  for (const std::string& name : request.columns()) {
    VR_ASSIGN_OR_RETURN(const table::Column* column, FindColumn(view->table(), name, "columns"));
    if (std::ranges::count(view->lookups, column->name, &table::Lookup::key) > 0) continue;
    view->lookups.push_back(
        {.field = "columns", .key = column->name, .column = column, .source = "indices"});
  }
  return absl::OkStatus();
}

}  // namespace

Decoded Decode(const v1::SimilarityRequest& request, const DecodeContext& context) {
  RequestReader reader(context, request, &request.corpus());
  auto job = std::make_unique<ops::SimilarityJob>();
  if (request.metric() != v1::METRIC_UNSPECIFIED) {
    job->metric = static_cast<kernels::Metric>(request.metric());
  }
  VR_RETURN_IF_ERROR(ReadVectors(request, reader, *job));
  if (request.pairs() == v1::PAIRS_ROW_BY_ROW || request.pairs() == v1::PAIRS_CONDENSED) {
    VR_RETURN_IF_ERROR(ReadPairs(request, *job));
  }
  VR_RETURN_IF_ERROR(ReadSelection(request, context.limits.max_k, *job));
  if (request.has_mask() && job->filter == nullptr) {
    VR_RETURN_IF_ERROR(ReadMask(request.mask(), reader, *job));
  }
  if (request.has_candidates()) {
    VR_RETURN_IF_ERROR(ReadCandidates(request.candidates(), reader, *job));
  }
  if (!request.group_by().empty()) VR_RETURN_IF_ERROR(ReadGroupBy(request, *job));
  VR_RETURN_IF_ERROR(ReadLookups(request, *job));
  reader.Compares(job->query_count(), job->columns(), job->width());
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
