#include "server/ops/arg_max/arg_max.h"

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/core/for_each.h"
#include "kernels/reduce/segmented.h"
#include "kernels/reduce/terms.h"
#include "kernels/select/select.h"
#include "server/engine/batch.h"
#include "server/plan/folding.h"
#include "server/plan/inputs.h"
#include "server/plan/overflow.h"

namespace vecreduce::ops {
namespace {

// The best one is a fold, which reads any dtype and layout. More than one is a selection.
bool Selects(const ArgMaxJob& job) { return job.k > 1; }

// Such elements are ranked by their true products, which no float holds.
bool SelectsRanks(const ArgMaxJob& job) {
  return job.vectors.weights && IsFloat(job.accumulator());
}

Vectors::Form FormOf(const ArgMaxJob& job) {
  const bool converts = Selects(job) && !job.vectors.weights;
  return {converts ? job.accumulator() : job.vectors.input.dtype, job.accumulator(),
          Vectors::Order::kPositions};
}

// A selection reads contiguous vectors without weights.
bool MayNeedTerms(const Vectors& vectors) {
  const bool last_axis =
      vectors.axis.value_or(vectors.input.rank() - 1) == vectors.input.rank() - 1;
  return vectors.weights || !last_axis || vectors.input.column_major;
}

// A job with its vectors and the memory for its results.
struct Planned {
  const ArgMaxJob* job;
  kernels::SegmentedTask task;
};

std::vector<Planned> Plan(std::span<ArgMaxJob* const> jobs, Batch& batch, OverflowCheck& overflow) {
  Inputs inputs(batch.workspace());
  std::vector<Planned> plans;
  plans.reserve(jobs.size());
  for (ArgMaxJob* job : jobs) plans.push_back({job, job->vectors.Task(*job, inputs, FormOf(*job))});
  inputs.Prepare();

  for (size_t i = 0; i < jobs.size(); ++i) {
    ArgMaxJob& job = *jobs[i];
    if (!job.ok()) continue;
    kernels::SegmentedTask& task = plans[i].task;
    task.fold = job.smallest ? kernels::Fold::kArgMin : kernels::Fold::kArgMax;
    task.skip_nan = job.skip_nan;
    if (task.weights != nullptr) task.overflow = overflow.Watch(job, job.accumulator());
    const Shape shape = job.ResultShape();
    task.indices = reinterpret_cast<int64_t*>(batch.Emit(job, "indices", DType::kInt64, shape));
    if (job.ok()) task.values = batch.Emit(job, "values", job.accumulator(), shape);
  }
  std::erase_if(plans, [](const Planned& plan) {
    return !plan.job->ok() || plan.task.segments * plan.task.inner == 0;
  });
  return plans;
}

void FindBest(std::span<const Planned> plans, DType accumulator, device::Workspace& workspace) {
  std::vector<kernels::SegmentedTask> tasks;
  tasks.reserve(plans.size());
  for (const Planned& plan : plans) tasks.push_back(plan.task);
  workspace.Launch(kernels::Segmented{accumulator, tasks});
}

void SelectBest(std::span<const Planned> plans, DType accumulator, device::Workspace& workspace) {
  std::vector<kernels::WriteTermsTask> terms;
  std::vector<kernels::ReadTermsTask> reads;
  std::vector<kernels::SelectTask> selections;
  std::vector<kernels::SelectTask> of_ranks;
  for (const auto& [job, task] : plans) {
    const int64_t elements = task.rows * task.inner;
    kernels::SelectTask select{.input = task.input,
                               .elements = elements,
                               .vectors = task.segments * task.inner,
                               .offsets = task.offsets,
                               .length = task.length,
                               .k = job->k,
                               .smallest = job->smallest,
                               .skip_nan = job->skip_nan,
                               .values = task.values,
                               .indices = task.indices};
    if (SelectsRanks(*job)) {
      terms.push_back({{task, accumulator},
                       workspace.Scratch<int64_t>(elements),
                       workspace.Scratch<int64_t>(elements)});
      select.input = terms.back().terms;
      select.ids = terms.back().ids;
      select.smallest = true;
      select.values = workspace.Scratch<int64_t>(select.vectors * job->k);
      of_ranks.push_back(select);
      reads.push_back({{task, accumulator}, job->k});
      continue;
    }
    if (job->vectors.weights || task.inner > 1) {
      terms.push_back(
          {{task, accumulator}, workspace.ScratchBytes(elements * SizeOf(accumulator))});
      select.input = terms.back().terms;
    }
    selections.push_back(select);
  }
  workspace.Launch(kernels::ForEach<kernels::WriteTermsTask>{terms});
  workspace.Launch(kernels::Select{accumulator, selections});
  if (of_ranks.empty()) return;
  workspace.Launch(kernels::Select{DType::kInt64, of_ranks});
  workspace.Launch(kernels::ForEach<kernels::ReadTermsTask>{reads});
}

}  // namespace

DType ArgMaxJob::accumulator() const {
  return AccumulatorFor(kernels::Fold::kArgMax, vectors.input, vectors.weights);
}

Shape ArgMaxJob::ResultShape() const {
  if (k == 0) return vectors.ResultShape();
  Shape shape = vectors.ResultIsScalar() ? Shape{} : vectors.ResultShape();
  shape.push_back(k);
  return shape;
}

batch::Demand ArgMaxJob::Describe() const {
  batch::Demand demand = vectors.Demand(FormOf(*this));
  demand.key = {2 * static_cast<uint32_t>(accumulator()) + (Selects(*this) ? 1 : 0)};
  if (!Selects(*this)) return demand;

  const int64_t elements = vectors.input.elements();
  int64_t terms = MayNeedTerms(vectors) ? elements * SizeOf(accumulator()) : 0;
  if (SelectsRanks(*this))
    terms = (2 * elements + CappedProduct(vectors.count(), k)) * SizeOf(DType::kInt64);
  const int64_t scratch =
      terms + kernels::SelectScratchBytes(elements, std::min(vectors.count(), kMaxElements / k),
                                          vectors.length(), k);
  demand.scratch_bytes += scratch;
  // Keeping candidates in order takes a few times as long as reading them.
  demand.work_bytes = 4 * (demand.work_bytes + scratch + 16 * CappedProduct(vectors.count(), k));
  return demand;
}

Fields ArgMaxJob::ReplyFields() const {
  const int64_t elements = CappedProduct(vectors.count(), std::max<int64_t>(k, 1));
  return {{"indices", DType::kInt64, elements}, {"values", accumulator(), elements}};
}

void ArgMaxJob::RunBatch(Batch& batch) const {
  const std::vector<ArgMaxJob*> jobs = batch.Live<ArgMaxJob>();
  OverflowCheck overflow(batch.workspace(), std::ssize(jobs));
  const std::vector<Planned> plans = Plan(jobs, batch, overflow);
  if (plans.empty()) return;
  if (Selects(*this)) {
    SelectBest(plans, accumulator(), batch.workspace());
  } else {
    FindBest(plans, accumulator(), batch.workspace());
  }
  overflow.FailJobs();
}

}  // namespace vecreduce::ops
