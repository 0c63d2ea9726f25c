#include "server/ops/normalize/normalize.h"

#include <vector>

#include "server/engine/batch.h"
#include "server/plan/inputs.h"

namespace vecreduce::ops {
namespace {

DType NormalizedDType(const NormalizeJob& job) {
  return IsFloat(job.vectors.input.dtype) ? job.vectors.input.dtype : DType::kFloat32;
}

DType NormsDType(const NormalizeJob& job) {
  return job.vectors.input.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

// Positions matter even for the norms alone, so that `norms_only` does not change their bits.
Vectors::Form FormOf(const NormalizeJob& job) {
  return {NormalizedDType(job), NormsDType(job),
          job.norms_only ? Vectors::Order::kPositions : Vectors::Order::kRowMajor};
}

}  // namespace

batch::Demand NormalizeJob::Describe() const {
  batch::Demand demand = vectors.Demand(FormOf(*this));
  demand.key = {static_cast<uint32_t>(NormsDType(*this))};
  if (!norms_only) demand.work_bytes += vectors.input.elements() * SizeOf(NormalizedDType(*this));
  return demand;
}

Fields NormalizeJob::ReplyFields() const {
  Fields fields = {{"norms", NormsDType(*this), vectors.count()}};
  if (!norms_only)
    fields.push_back({"normalized", NormalizedDType(*this), vectors.input.elements()});
  return fields;
}

void NormalizeJob::RunBatch(Batch& batch) const {
  const std::vector<NormalizeJob*> jobs = batch.Live<NormalizeJob>();
  Inputs inputs(batch.workspace());
  std::vector<kernels::SegmentedTask> tasks;
  tasks.reserve(jobs.size());
  for (NormalizeJob* job : jobs) tasks.push_back(job->vectors.Task(*job, inputs, FormOf(*job)));
  inputs.Prepare();

  size_t kept = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    NormalizeJob& job = *jobs[i];
    kernels::SegmentedTask task = tasks[i];
    task.fold = job.norm;
    if (job.ok())
      task.values = batch.Emit(job, "norms", NormsDType(job), job.vectors.ResultShape());
    if (job.ok() && !job.norms_only) {
      task.normalized = batch.Emit(job, "normalized", task.dtype, job.vectors.input.shape);
    }
    if (job.ok() && job.vectors.count() > 0) tasks[kept++] = task;
  }
  tasks.resize(kept);
  if (!tasks.empty()) batch.workspace().Launch(kernels::Segmented{NormsDType(*this), tasks});
}

}  // namespace vecreduce::ops
