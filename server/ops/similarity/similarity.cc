#include "server/ops/similarity/similarity.h"

#include <algorithm>
#include <vector>

#include "server/engine/batch.h"
#include "server/ops/similarity/costs.h"
#include "server/ops/similarity/group_by.h"
#include "server/ops/similarity/search.h"

namespace vecreduce::ops {
namespace {

using kernels::Pairing;
using Way = SimilarityJob::Way;

// Kernels read operands as they are, but FLOAT64 queries are rounded to the scores' dtype.
DType DeviceDType(const Operand& operand, DType score_dtype) {
  return operand.dtype == DType::kFloat64 ? score_dtype : operand.dtype;
}

// Whether kernels read `operand` where it is stored, with the rows that it was stored with.
bool IsStoredMatrix(const Operand& operand) {
  return operand.resident != nullptr && operand.take == nullptr && !operand.column_major &&
         operand.shape == operand.resident->shape;
}

kernels::Rows LoadRows(SimilarityJob& job, const Operand& operand, int64_t count, Inputs& inputs) {
  const DType dtype = DeviceDType(operand, job.score_dtype());
  // Stored norms have the precision of their own dtype's scores.
  const bool stored =
      IsStoredMatrix(operand) && kernels::ScoreDTypeFor(operand.dtype) == job.score_dtype();
  return {inputs.RowMajor(job, operand, dtype), dtype, count, job.width(),
          stored ? operand.resident->row_stats : nullptr};
}

Pairs PairsOf(const SimilarityJob& job) {
  const bool own_rows =
      job.pairing == Pairing::kRowByRow ||
      (job.searches() ? job.Listed() : job.candidates && job.candidates->rank() == 2);
  return {job.query_count(),   job.columns(), job.width(),
          job.scanned().dtype, job.metric,    !own_rows};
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

// What a job adds to its batch on a GPU. A shared scan counts for nothing, and neither does the
// scratch that the batch uses for all its jobs in turn.
struct Weight {
  double work;
  int64_t scratch_bytes = 0;
  int64_t pass_bytes = 0;  // more scratch
};

Weight WeightOf(const SimilarityJob& job) {
  Pairs pairs = PairsOf(job);
  const int64_t queries = pairs.queries;
  const double count = pairs.count();
  if (!job.searches()) return {count * ExactPlan(pairs, 0).pair_cost};

  const int64_t k = job.group_by ? kRowsPerGroup * job.top_k : job.ResultLimit();
  const bool collects = job.way() == Way::kCollect;
  // For each query's place in the lists of later scans, and for a bitmap and its list of rows.
  int64_t scratch_bytes = CappedProduct(queries, 32);
  if (job.mask || (job.candidates && !job.Listed()))
    scratch_bytes += job.row_count() / 8 + 8 * FirstListRoom(job.row_count());
  if (job.way() != Way::kRank) {
    // For the list of matches, and for the ranking that a search with a limit may take them from.
    const int64_t ranked = collects && job.top_k == 0 ? 0 : CappedProduct(queries, k);
    scratch_bytes += 16 * (job.MatchRoom() + std::min(ranked, std::max(k, kMostRankedMatches)));
  }
  if (job.group_by) scratch_bytes += CappedProduct(queries, 128 + 24 * k);  // on the host
  if (job.SharesScan()) pairs.queries = batch::kMaxScanQueries;
  const SketchPlan::Setting setting = {.on_gpu = true, .sketched = job.StoredCorpus() != nullptr};
  std::optional<SketchPlan> sketching;
  if (collects) sketching = MarkPlan::IfFaster(pairs, 1, setting);
  if (!collects) sketching = PrunePlan::IfFaster(pairs, k, setting);
  if (sketching) {
    const double scan = job.SharesScan() ? 0 : sketching->ScanCost(queries, pairs.columns);
    return {scan + sketching->query_cost * static_cast<double>(queries), scratch_bytes,
            sketching->bytes_per_query * std::min(queries, sketching->height)};
  }
  const ExactPlan plan = collects ? ExactPlan::Collecting(pairs) : ExactPlan(pairs, k);
  return {count * plan.pair_cost, scratch_bytes,
          plan.scratch_bytes / plan.height * std::min(queries, plan.height)};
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
    Pairs pairs = PairsOf(job);
    if (workspace.on_gpu()) pairs.gpu_query_dtype = task.queries.dtype;
    const ExactPlan plan(pairs, 0);
    for (int64_t query = 0; query < job.query_count() && job.ok(); query += plan.height) {
      task.query_window = {query, std::min(query + plan.height, job.query_count())};
      const int64_t first = task.pairing == Pairing::kCondensed ? query : 0;
      for (int64_t column = first; column < task.columns && job.ok(); column += plan.across) {
        task.column_window = {column, std::min(column + plan.across, task.columns)};
        const double cost = plan.pair_cost * static_cast<double>(task.query_window.size() *
                                                                 task.column_window.size());
        if (!pacer.Fits(cost)) launch();
        if (!pacer.Spend(cost)) return;
        slice.push_back(task);
      }
    }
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

int64_t SimilarityJob::ResultLimit() const {
  if (!threshold) return top_k;
  return std::max<int64_t>(top_k > 0 ? std::min(top_k, columns()) : columns(), 1);
}

SimilarityJob::Way SimilarityJob::way() const {
  if (!threshold || group_by != nullptr) return Way::kRank;
  if (!Listed() && (top_k == 0 || top_k > kSmallK)) return Way::kCollect;
  const bool fits = CappedProduct(query_count(), ResultLimit()) <= 1 << 20;
  return fits ? Way::kRankAndMatch : Way::kRankInParts;
}

int64_t SimilarityJob::MatchRoom() const {
  const int64_t queries = query_count();
  if (way() == Way::kRankAndMatch) return queries * ResultLimit();
  return std::min(CappedProduct(queries, std::min<int64_t>(columns(), 1024)), int64_t{1} << 21);
}

int64_t SimilarityJob::PassBytes() const { return WeightOf(*this).pass_bytes; }

const store::Pin* SimilarityJob::StoredCorpus() const {
  return IsStoredMatrix(scanned()) ? &scanned().resident : nullptr;
}

// A job that fills scans by itself would only keep the corpus's other callers waiting.
bool SimilarityJob::SharesScan() const {
  return searches() && !candidates && StoredCorpus() != nullptr &&
         query_count() <= batch::kMaxScanQueries;
}

SimilarityJob::Matrices SimilarityJob::Load(Inputs& inputs) {
  const kernels::Rows query_rows = LoadRows(*this, queries, query_count(), inputs);
  return {query_rows, corpus ? LoadRows(*this, *corpus, row_count(), inputs) : query_rows};
}

batch::Demand SimilarityJob::Describe() const {
  const Weight weight = WeightOf(*this);
  const uint32_t plan = group_by != nullptr ? 2 : static_cast<uint32_t>(searches());
  // The versions of a column differ only in length, so they share a scan of the longest.
  const void* shared = scanned().resident.get();
  if (filter != nullptr) shared = corpus->resident->storage.get();
  return {
      .key = {static_cast<uint32_t>(score_dtype()) | plan << 8, SharesScan() ? shared : nullptr},
      .scratch_bytes = InputScratchBytes(*this) + weight.scratch_bytes + weight.pass_bytes,
      .work_bytes = static_cast<int64_t>(std::min<double>(weight.work, kMaxElements)),
      .scan_queries = SharesScan() ? query_count() : 0};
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
  if (group_by != nullptr) {
    RunGroupedSearches(batch, score_dtype());
  } else if (searches()) {
    RunSearches(batch, score_dtype());
  } else {
    RunScores(batch, score_dtype());
  }
}

}  // namespace vecreduce::ops
