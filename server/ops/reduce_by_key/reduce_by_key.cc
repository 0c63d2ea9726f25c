// However a request describes its groups, they end as segments of consecutive rows, in the rows'
// own order, for the segmented kernel. That is why a group has the same bits in every description.
#include "server/ops/reduce_by_key/reduce_by_key.h"

#include <algorithm>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "kernels/core/for_each.h"
#include "kernels/core/materialize.h"
#include "kernels/group/group.h"
#include "kernels/group/lists.h"
#include "kernels/reduce/segmented.h"
#include "server/engine/batch.h"
#include "server/plan/inputs.h"
#include "server/plan/overflow.h"

namespace vecreduce::ops {
namespace {

using Grouping = ReduceByKeyJob::Grouping;
using Weights = kernels::SegmentedTask::Weights;

// A sort this large fills the device, and alone it has more bits to spare for its keys.
constexpr int64_t kRowsSortedAlone = 1 << 22;

// A job as far as it has been worked out.
struct Planned {
  ReduceByKeyJob* job;
  kernels::SegmentedTask task;
  kernels::GroupTask grouping;  // with keys
};
using Plans = std::vector<Planned>;

void DropFailed(Plans& plans) {
  std::erase_if(plans, [](const Planned& plan) { return !plan.job->ok(); });
}

DType KeysDType(const ReduceByKeyJob& job) {
  return job.groups.dtype == DType::kInt64 ? DType::kInt64 : DType::kInt32;
}

// 0 where the keys decide.
int64_t KnownGroups(const ReduceByKeyJob& job) {
  if (job.has_keys()) return job.num_groups;
  if (job.grouping == Grouping::kOffsets) return job.groups.elements() - 1;
  return kernels::CeilDiv(job.rows(), job.group_size);
}

Planned Read(ReduceByKeyJob& job, Inputs& inputs) {
  Planned plan = {&job};
  kernels::SegmentedTask& task = plan.task;
  job.folding.ApplyTo(task);
  task.input = inputs.RowMajor(job, job.values, job.values.dtype);
  task.dtype = job.values.dtype;
  task.rows = job.rows();
  task.inner = job.columns();
  task.segments = KnownGroups(job);
  if (job.weights) {
    task.weights = inputs.RowMajor(job, *job.weights, job.folding.accumulator);
    const bool per_element = job.weights->elements() == job.values.elements();
    task.weights_layout = per_element ? Weights::kPerElement : Weights::kPerRow;
  }
  if (job.has_keys()) {
    plan.grouping.keys = {inputs.RowMajor(job, job.groups, KeysDType(job)), KeysDType(job),
                          task.rows};
  } else if (job.grouping == Grouping::kOffsets) {
    task.offsets = inputs.Indices(job, job.groups, IndexRule::Offsets(task.rows));
  } else {
    task.length = job.group_size;
  }
  return plan;
}

// Checks `keys` against `num_groups`, and finds which need sorting and on how many bits.
void InspectKeys(Plans& plans, device::Workspace& workspace) {
  std::vector<Planned*> inspected;
  std::vector<kernels::Keys> keys;
  for (Planned& plan : plans) {
    if (plan.job->grouping != Grouping::kKeys || plan.task.rows == 0) continue;
    inspected.push_back(&plan);
    keys.push_back(plan.grouping.keys);
  }
  if (keys.empty()) return;
  auto* on_device = workspace.Scratch<kernels::KeySummary>(std::ssize(keys));
  workspace.Launch(kernels::SummarizeKeys{keys, on_device});
  const auto summaries = workspace.Read(on_device, std::ssize(keys));
  workspace.Wait();

  for (size_t i = 0; i < inspected.size(); ++i) {
    auto& [job, task, grouping] = *inspected[i];
    grouping.sort = summaries[i].falls != 0;
    grouping.low = summaries[i].low();
    grouping.high = summaries[i].high();
    if (task.inner == 1 && task.weights == nullptr) {
      grouping.values = task.input;
      grouping.value_bytes = SizeOf(task.dtype);
    }
    if (job->num_groups > 0 && (grouping.low < 0 || grouping.high >= job->num_groups)) {
      job->Fail(absl::InvalidArgumentError(absl::StrFormat(
          "keys holds %d; with num_groups %d, every key must be from 0 to %d",
          grouping.low < 0 ? grouping.low : grouping.high, job->num_groups, job->num_groups - 1)));
    }
  }
  DropFailed(plans);
}

// Makes `task` read its rows in sorted order. Wide rows are read where they lie; single values are
// gathered first, or each would cost the walk a cache line.
void FollowSort(const kernels::Groups& groups, DType accumulator, kernels::SegmentedTask& task,
                std::vector<kernels::MaterializeTask>& gathers, device::Workspace& workspace) {
  if (groups.values != nullptr) task.input = groups.values;
  if (task.inner > 1) task.order = groups.order;
  if (task.inner != 1 || groups.order == nullptr) return;
  const auto gather = [&](const void* from, DType dtype) {
    void* to = workspace.ScratchBytes(task.rows * SizeOf(dtype));
    gathers.push_back({.from = from,
                       .from_dtype = dtype,
                       .to = to,
                       .to_dtype = dtype,
                       .elements = task.rows,
                       .take = groups.order,
                       .from_rows = task.rows});
    return to;
  };
  task.input = gather(task.input, task.dtype);
  if (task.weights != nullptr) task.weights = gather(task.weights, accumulator);
}

// Turns each job's keys into offsets, and emits the keys of its groups.
void GroupByKeys(Plans& plans, DType accumulator, Batch& batch) {
  device::Workspace& workspace = batch.workspace();
  std::vector<kernels::GroupTask> tasks;
  for (const Planned& plan : plans) tasks.push_back(plan.grouping);
  std::vector<kernels::Groups> groups(plans.size());
  auto* on_device = workspace.Scratch<int64_t>(std::ssize(plans));
  workspace.Launch(kernels::GroupRows{tasks, groups, on_device});
  const std::span<const int64_t> found = workspace.Read(on_device, std::ssize(plans));
  if (!batch.Continue()) return plans.clear();

  std::vector<kernels::ListGroupsTask> lists;
  std::vector<kernels::MaterializeTask> gathers;
  for (size_t i = 0; i < plans.size(); ++i) {
    auto& [job, task, grouping] = plans[i];
    if (!job->ok()) continue;
    const bool with_empty = job->num_groups > 0;
    task.segments = with_empty ? job->num_groups : found[i];
    auto* keys =
        reinterpret_cast<int64_t*>(batch.Emit(*job, "keys", DType::kInt64, {task.segments}));
    if (!job->ok()) continue;
    int64_t* offsets = with_empty ? workspace.Scratch<int64_t>(task.segments + 1) : nullptr;
    lists.push_back({found[i], groups[i].keys, groups[i].offsets, task.segments, keys, offsets});
    task.offsets = with_empty ? offsets : groups[i].offsets;
    FollowSort(groups[i], accumulator, task, gathers, workspace);
  }
  workspace.Launch(kernels::ForEach<kernels::ListGroupsTask>{lists});
  if (!gathers.empty()) workspace.Launch(kernels::Materialize{gathers});
  DropFailed(plans);
}

void FoldGroups(Plans& plans, DType accumulator, Batch& batch) {
  std::vector<kernels::SegmentedTask> folds;
  std::vector<kernels::CountRowsTask> without_columns;
  folds.reserve(plans.size());
  OverflowCheck overflow(batch.workspace(), std::ssize(plans));
  for (auto& [job, task, grouping] : plans) {
    Shape shape = job->values.shape;
    shape[0] = task.segments;
    task.values = batch.Emit(*job, "values", job->folding.result(), shape);
    if (!job->ok()) continue;
    if (!task.skip_nan) shape.resize(1);
    auto* counts = reinterpret_cast<int64_t*>(batch.Emit(*job, "counts", DType::kInt64, shape));
    if (!job->ok() || ElementsOf(shape) == 0) continue;

    task.overflow = overflow.Watch(*job, accumulator);
    if (task.skip_nan) {
      kernels::SegmentedTask counting = task;
      counting.fold = kernels::Fold::kCountNotNan;
      counting.values = counts;
      folds.push_back(counting);
    } else {
      task.lengths = counts;
    }
    if (task.inner > 0) {
      folds.push_back(task);
    } else {
      without_columns.push_back({task});
    }
  }
  if (!folds.empty()) batch.workspace().Launch(kernels::Segmented{accumulator, folds});
  batch.workspace().Launch(kernels::ForEach<kernels::CountRowsTask>{without_columns});
  overflow.FailJobs();
}

}  // namespace

batch::Demand ReduceByKeyJob::Describe() const {
  int64_t read = values.bytes();
  int64_t scratch = Inputs::ScratchBytes(values, values.dtype);
  if (weights) {
    read += weights->elements() * SizeOf(folding.accumulator);
    scratch += Inputs::ScratchBytes(*weights, folding.accumulator);
  }
  if (grouping == Grouping::kOffsets) scratch += Inputs::ScratchBytes(groups, DType::kInt64);
  if (has_keys()) scratch += Inputs::ScratchBytes(groups, KeysDType(*this));
  if (grouping == Grouping::kRunKeys) scratch += 2 * (rows() + 1) * SizeOf(DType::kInt64);
  if (grouping == Grouping::kKeys) {
    scratch += rows() * kernels::kGroupScratchBytesPerRow + (columns() == 1 ? read : 0) +
               (num_groups + 1) * SizeOf(DType::kInt64);
  }
  // Long groups keep a few partial results for each of their chunks.
  constexpr int64_t kBytesReadPerPartialByte = 32;
  const int64_t results = CappedProduct(KnownGroups(*this), columns() + 1) * SizeOf(DType::kInt64);
  // Jobs with keys wait for the device twice, which the others need not.
  const uint32_t variant = 2 * static_cast<uint32_t>(folding.accumulator) + (has_keys() ? 1 : 0);
  return {.key = {variant},
          .scratch_bytes = scratch + read / kBytesReadPerPartialByte,
          .work_bytes = read + 2 * scratch + results,
          .alone = grouping == Grouping::kKeys && rows() >= kRowsSortedAlone};
}

Fields ReduceByKeyJob::ReplyFields() const {
  const int64_t count = KnownGroups(*this);
  const int64_t results = CappedProduct(count, columns());
  Fields fields = {{"values", folding.result(), results},
                   {"counts", DType::kInt64, folding.skip_nan ? results : count}};
  if (has_keys()) fields.push_back({"keys", DType::kInt64, count});
  return fields;
}

void ReduceByKeyJob::RunBatch(Batch& batch) const {
  Inputs inputs(batch.workspace());
  Plans plans;
  for (ReduceByKeyJob* job : batch.Live<ReduceByKeyJob>()) plans.push_back(Read(*job, inputs));
  inputs.Prepare();
  DropFailed(plans);

  if (has_keys()) {
    InspectKeys(plans, batch.workspace());
    if (!plans.empty()) GroupByKeys(plans, folding.accumulator, batch);
  }
  FoldGroups(plans, folding.accumulator, batch);
}

}  // namespace vecreduce::ops
