#include "server/ops/reduce/reduce.h"

#include <vector>

#include "kernels/reduce/segmented.h"
#include "server/engine/batch.h"
#include "server/plan/inputs.h"
#include "server/plan/overflow.h"

namespace vecreduce::ops {
namespace {

Vectors::Form FormOf(const ReduceJob& job) {
  return {job.vectors.input.dtype, job.folding.accumulator, Vectors::Order::kAny};
}

}  // namespace

batch::Demand ReduceJob::Describe() const {
  batch::Demand demand = vectors.Demand(FormOf(*this));
  demand.key = {static_cast<uint32_t>(folding.accumulator)};
  return demand;
}

Fields ReduceJob::ReplyFields() const { return {{"values", folding.result(), vectors.count()}}; }

void ReduceJob::RunBatch(Batch& batch) const {
  const std::vector<ReduceJob*> jobs = batch.Live<ReduceJob>();
  Inputs inputs(batch.workspace());
  std::vector<kernels::SegmentedTask> tasks;
  tasks.reserve(jobs.size());
  for (ReduceJob* job : jobs) tasks.push_back(job->vectors.Task(*job, inputs, FormOf(*job)));
  inputs.Prepare();

  OverflowCheck overflow(batch.workspace(), std::ssize(jobs));
  size_t kept = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    ReduceJob& job = *jobs[i];
    if (!job.ok()) continue;
    kernels::SegmentedTask task = tasks[i];
    job.folding.ApplyTo(task);
    task.overflow = overflow.Watch(job, folding.accumulator);
    task.values = batch.Emit(job, "values", job.folding.result(), job.vectors.ResultShape());
    if (job.ok() && job.vectors.count() > 0) tasks[kept++] = task;
  }
  tasks.resize(kept);
  if (!tasks.empty()) batch.workspace().Launch(kernels::Segmented{folding.accumulator, tasks});
  overflow.FailJobs();
}

}  // namespace vecreduce::ops
