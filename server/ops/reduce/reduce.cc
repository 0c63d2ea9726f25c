#include "server/ops/reduce/reduce.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "kernels/group/quantiles.h"
#include "kernels/reduce/segmented.h"
#include "server/engine/batch.h"
#include "server/plan/inputs.h"
#include "server/plan/overflow.h"

namespace vecreduce::ops {
namespace {

using kernels::FoldKind;

Vectors::Form FormOf(const ReduceJob& job, const Aggregate& aggregate) {
  const bool ranks = job.Asks(FoldKind::kRanking);
  return {job.vectors.input.dtype, aggregate.folding.accumulator,
          ranks ? Vectors::Order::kPositions : Vectors::Order::kAny};
}

Shape ShapeOf(const ReduceJob& job, const Aggregate& aggregate) {
  const bool only_quantiles =
      aggregate.folding.fold == kernels::Fold::kQuantile && job.vectors.ResultIsScalar();
  return job.aggregates.ShapeOf(aggregate, only_quantiles ? Shape{} : job.vectors.ResultShape());
}

// One for each aggregate of each job. A job's tasks share its input.
std::vector<kernels::SegmentedTask> Read(const std::vector<ReduceJob*>& jobs, Batch& batch) {
  Inputs inputs(batch.workspace());
  std::vector<kernels::SegmentedTask> tasks;
  tasks.reserve(jobs.size());
  for (ReduceJob* job : jobs) {
    const Vectors::Form first = FormOf(*job, job->aggregates.list.front());
    const kernels::SegmentedTask shared = job->vectors.Task(*job, inputs, first);
    const void* other_weights = nullptr;  // integers have two accumulators
    for (const Aggregate& aggregate : job->aggregates.list) {
      kernels::SegmentedTask& task = tasks.emplace_back(shared);
      aggregate.folding.ApplyTo(task);
      if (!job->vectors.weights || aggregate.folding.accumulator == first.weights_dtype) continue;
      if (!other_weights)
        other_weights = job->vectors.Weights(*job, inputs, FormOf(*job, aggregate));
      task.weights = other_weights;
    }
  }
  inputs.Prepare();
  return tasks;
}

// Collects the work of a batch, so that its launches grow with neither jobs nor aggregates.
class Launches {
 public:
  Launches(Batch& batch, int64_t tasks) : batch_(batch), overflow_(batch.workspace(), tasks) {}

  // `tasks` has one for each of the job's aggregates.
  void Add(ReduceJob& job, kernels::SegmentedTask* tasks) {
    const size_t count = job.aggregates.list.size();
    for (size_t i = 0; i < count; ++i) {
      const Aggregate& aggregate = job.aggregates.list[i];
      tasks[i].values =
          batch_.Emit(job, aggregate.field, aggregate.dtype(), ShapeOf(job, aggregate));
    }
    if (!job.ok() || job.vectors.count() == 0) return;

    kernels::QuantilesTask order = OrderOf(tasks[0]);
    for (size_t i = 0; i < count; ++i) {
      const Aggregate& aggregate = job.aggregates.list[i];
      if (aggregate.folding.fold == kernels::Fold::kMedian) {
        order.medians = tasks[i].values;
      } else if (aggregate.folding.fold == kernels::Fold::kQuantile) {
        order.quantiles = tasks[i].values;
        order.fractions = batch_.workspace().Upload(job.aggregates.quantiles);
        order.fraction_count = std::ssize(job.aggregates.quantiles);
      } else {
        AddFold(job, aggregate, tasks[i]);
      }
    }
    if (order.answers_per_cell() > 0) orders_.push_back(order);
  }

  void Run() {
    device::Workspace& workspace = batch_.workspace();
    for (const auto& [kind, tasks] : folds_)
      workspace.Launch(kernels::Segmented{kind.first, tasks});
    if (!orders_.empty()) workspace.Launch(kernels::Quantiles{orders_});
    overflow_.FailJobs();
  }

 private:
  static kernels::QuantilesTask OrderOf(const kernels::SegmentedTask& task) {
    const DType of_floats = task.dtype == DType::kFloat64 ? task.dtype : DType::kFloat32;
    return {{.summands = {.number = IsFloat(task.dtype) ? of_floats : DType::kInt64,
                          .values = task.input,
                          .dtype = task.dtype,
                          .rows = task.rows,
                          .width = task.inner,
                          .skip_nan = task.skip_nan},
             .segments = {task.rows, task.segments, task.offsets, task.length}}};
  }

  void AddFold(ReduceJob& job, const Aggregate& aggregate, kernels::SegmentedTask task) {
    const DType accumulator = aggregate.folding.accumulator;
    if (aggregate.kind() == FoldKind::kRanking) {
      task.indices = static_cast<int64_t*>(task.values);
      task.values = batch_.workspace().ScratchBytes(job.vectors.count() * SizeOf(accumulator));
    }
    task.overflow = overflow_.Watch(job, accumulator);
    folds_[{accumulator, aggregate.kind()}].push_back(task);
  }

  Batch& batch_;
  OverflowCheck overflow_;
  std::map<std::pair<DType, FoldKind>, std::vector<kernels::SegmentedTask>> folds_;
  std::vector<kernels::QuantilesTask> orders_;
};

}  // namespace

bool ReduceJob::Asks(FoldKind kind) const {
  return std::ranges::any_of(aggregates.list, [&](const auto& one) { return one.kind() == kind; });
}

batch::Demand ReduceJob::Describe() const {
  batch::Demand demand;
  DType last_accumulator = {};
  for (const Aggregate& aggregate : aggregates.list) {
    const DType accumulator = aggregate.folding.accumulator;
    const batch::Demand walk = vectors.Demand(FormOf(*this, aggregate));
    demand.work_bytes += walk.work_bytes;
    if (std::exchange(last_accumulator, accumulator) != accumulator) {
      demand.scratch_bytes += walk.scratch_bytes;
    }
    if (aggregate.kind() == FoldKind::kRanking) {
      demand.scratch_bytes += vectors.count() * SizeOf(accumulator);
    }
  }
  if (Asks(FoldKind::kOrder)) {
    const int64_t sorted = vectors.input.elements() * kernels::kQuantileScratchBytesPerElement;
    demand.scratch_bytes += sorted;
    demand.work_bytes += 2 * sorted;
  }
  demand.key = {static_cast<uint32_t>(last_accumulator)};
  return demand;
}

Fields ReduceJob::ReplyFields() const { return aggregates.ReplyFields(vectors.count()); }

void ReduceJob::RunBatch(Batch& batch) const {
  const std::vector<ReduceJob*> jobs = batch.Live<ReduceJob>();
  std::vector<kernels::SegmentedTask> tasks = Read(jobs, batch);
  Launches launches(batch, std::ssize(tasks));
  kernels::SegmentedTask* next = tasks.data();
  for (ReduceJob* job : jobs) {
    launches.Add(*job, next);
    next += job->aggregates.list.size();
  }
  launches.Run();
}

}  // namespace vecreduce::ops
