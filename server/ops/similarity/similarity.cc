#include "server/ops/similarity/similarity.h"

#include <algorithm>
#include <vector>

#include "kernels/search/search_filter.h"
#include "server/engine/batch.h"
#include "server/ops/similarity/scan.h"
#include "server/ops/similarity/search.h"
#include "server/ops/similarity/slices.h"

namespace vecreduce::ops {
namespace {

using kernels::Interval;
using kernels::Pairing;

// Kernels read operands as they are, but FLOAT64 queries are rounded to the scores' dtype.
DType DeviceDType(const Operand& operand, DType score_dtype) {
  return operand.dtype == DType::kFloat64 ? score_dtype : operand.dtype;
}

// Whether kernels read `operand` where it is stored, with the rows that it was stored with.
bool IsStoredMatrix(const Operand& operand) {
  return operand.resident != nullptr && operand.resident->row_stats != nullptr &&
         operand.take == nullptr && !operand.column_major &&
         operand.shape == operand.resident->shape;
}

kernels::Rows LoadRows(SimilarityJob& job, const Operand& operand, int64_t count, Inputs& inputs) {
  const DType dtype = DeviceDType(operand, job.score_dtype());
  const bool stored = IsStoredMatrix(operand) && dtype == operand.dtype;
  return {inputs.RowMajor(job, operand, dtype), dtype, count, job.width(),
          stored ? operand.resident->row_stats : nullptr};
}

ExactWork WorkOf(const SimilarityJob& job) {
  return {job.query_count(), job.columns(), job.width(), job.score_dtype(),
          job.pairing == Pairing::kAll || job.pairing == Pairing::kCondensed};
}

int64_t InputScratchBytes(const SimilarityJob& job) {
  int64_t bytes = Inputs::ScratchBytes(job.queries, DeviceDType(job.queries, job.score_dtype()));
  if (job.corpus) {
    bytes += Inputs::ScratchBytes(*job.corpus, DeviceDType(*job.corpus, job.score_dtype()));
  }
  if (job.mask) bytes += Inputs::ScratchBytes(*job.mask, job.mask->dtype);
  if (job.candidates) bytes += Inputs::ScratchBytes(*job.candidates, DType::kInt64);
  return bytes;
}

// A batch scans one slice at a time, so its jobs need not each bring the scratch of a whole one.
int64_t SearchScratchBytes(const SimilarityJob& job, bool shares_scan) {
  const int64_t queries = job.query_count();
  const int64_t pairs = CappedProduct(queries, job.columns());
  int64_t bytes = std::min(pairs, kSlicePairs) * kScanBytesPerPair;
  if (shares_scan) bytes = std::min(bytes, queries * kernels::kFilterBytesPerQuery);
  bytes += CappedProduct(queries, kScanBytesPerQuery);
  if (job.threshold) bytes += CappedProduct(queries, job.FirstScanMatches()) * kScanBytesPerPair;
  if (job.candidates) bytes += job.candidates->elements() * 3 * int64_t{sizeof(int64_t)};
  return bytes;
}

void RunScores(Batch& batch, DType score_dtype) {
  device::Workspace& workspace = batch.workspace();
  const std::vector<SimilarityJob*> jobs = batch.Live<SimilarityJob>();
  std::vector<kernels::PairwiseTask> wholes;
  wholes.reserve(jobs.size());
  Inputs inputs(workspace);
  for (SimilarityJob* job : jobs) {
    const auto [queries, corpus] = job->Load(inputs);
    wholes.push_back({job->metric, job->pairing, queries, corpus, job->columns()});
    if (!job->candidates) continue;
    wholes.back().lists.entries =
        inputs.Indices(*job, *job->candidates, IndexRule::Range(-1, corpus.count));
    wholes.back().lists.stride = job->candidates->rank() == 2 ? job->columns() : 0;
  }
  inputs.Prepare();

  Pacer pacer(batch);
  std::vector<kernels::PairwiseTask> slice;
  const auto launch = [&] {
    if (!slice.empty()) workspace.Launch(kernels::Pairwise{score_dtype, slice});
    slice.clear();
  };
  for (size_t i = 0; i < jobs.size(); ++i) {
    SimilarityJob& job = *jobs[i];
    kernels::PairwiseTask& task = wholes[i];
    if (job.ok()) task.scores = batch.Emit(job, "scores", score_dtype, job.ResultShape());
    if (!job.ok() || task.columns == 0) continue;
    WorkOf(job).Cut(task.columns, [&](Interval queries, Interval columns, double share) {
      if (task.pairing == Pairing::kCondensed && columns.end <= queries.begin) return true;
      if (!pacer.Fits(share)) launch();
      if (!pacer.Spend(share) || !job.ok()) return false;
      task.query_window = queries;
      task.column_window = columns;
      slice.push_back(task);
      return true;
    });
  }
  launch();
}

}  // namespace

int64_t SimilarityJob::columns() const {
  if (candidates) return candidates->shape.back();
  return pairing == Pairing::kRowByRow ? 1 : row_count();
}

DType SimilarityJob::score_dtype() const { return kernels::ScoreDTypeFor(scanned().dtype); }

Shape SimilarityJob::ResultShape() const {
  const int64_t m = query_count();
  if (pairing == Pairing::kRowByRow) return {m};
  if (pairing == Pairing::kCondensed) return {m == 0 ? 0 : CappedProduct(m, m - 1) / 2};
  const int64_t each = top_k > 0 ? top_k : columns();
  return queries.rank() == 1 ? Shape{each} : Shape{m, each};
}

int64_t SimilarityJob::MatchLimit() const {
  return top_k > 0 ? std::min(top_k, columns()) : columns();
}

int64_t SimilarityJob::FirstScanMatches() const {
  constexpr int64_t kRoom = 1 << 20;
  constexpr int64_t kLeast = 16;
  const int64_t room =
      std::clamp(kRoom / std::max<int64_t>(query_count(), 1), kLeast, kernels::kFilterMaxK);
  return std::clamp<int64_t>(MatchLimit(), 1, room);
}

SimilarityJob::Matrices SimilarityJob::Load(Inputs& inputs) {
  const kernels::Rows query_rows = LoadRows(*this, queries, query_count(), inputs);
  return {query_rows, corpus ? LoadRows(*this, *corpus, row_count(), inputs) : query_rows};
}

batch::Demand SimilarityJob::Describe() const {
  // The filter takes a term in about this part of the time of an exact one.
  constexpr double kFilterCost = 0.05;
  const bool resident_scan = searches() && !candidates && IsStoredMatrix(scanned());
  // A job that fills passes by itself would only keep the corpus's other callers waiting.
  const bool shares_scan = resident_scan && query_count() <= kernels::kFilterMaxColumns;

  ExactWork work = WorkOf(*this);
  double slices = work.Share();
  if (resident_scan) {
    work.queries = kernels::kFilterMaxColumns;
    slices = work.Share() * static_cast<double>(query_count()) / kernels::kFilterMaxColumns;
    if (score_dtype() == DType::kFloat32 && top_k <= kernels::kFilterMaxK) slices *= kFilterCost;
  }

  batch::Demand demand;
  demand.key = {static_cast<uint32_t>(score_dtype()) | static_cast<uint32_t>(path) << 8 |
                    static_cast<uint32_t>(searches()) << 16,
                shares_scan ? scanned().resident.get() : nullptr};
  demand.scratch_bytes =
      InputScratchBytes(*this) + (searches() ? SearchScratchBytes(*this, shares_scan) : 0);
  demand.work_bytes = static_cast<int64_t>(std::min<double>(slices * kSliceBytes, kMaxElements));
  demand.scan_queries = shares_scan ? query_count() : 0;
  return demand;
}

Fields SimilarityJob::ReplyFields() const {
  if (threshold) {
    return {{"scores", score_dtype(), 0},
            {"indices", DType::kInt64, 0},
            {"offsets", DType::kInt64, query_count() + 1}};
  }
  const Shape shape = ResultShape();
  const int64_t elements = shape.size() == 1 ? shape[0] : CappedProduct(shape[0], shape[1]);
  Fields fields = {{"scores", score_dtype(), elements}};
  if (top_k > 0) fields.push_back({"indices", DType::kInt64, elements});
  return fields;
}

void SimilarityJob::RunBatch(Batch& batch) const {
  if (searches()) {
    RunSearches(batch, score_dtype(), path);
  } else {
    RunScores(batch, score_dtype());
  }
}

}  // namespace vecreduce::ops
