#include "server/ops/reduce_by_key/reduce_by_key.h"

#include <algorithm>
#include <vector>

#include "kernels/core/materialize.h"
#include "kernels/group/quantiles.h"
#include "server/engine/batch.h"
#include "server/ops/reduce_by_key/plan.h"
#include "server/plan/inputs.h"
#include "server/plan/overflow.h"

namespace vecreduce::ops {
namespace {

using by_key::Plan;
using Grouping = ReduceByKeyJob::Grouping;

constexpr int64_t kWordBytes = sizeof(int64_t);

// A sort this large fills the device, and alone it has more bits to spare for its keys.
constexpr int64_t kRowsSortedAlone = 1 << 22;

DType KeysDType(const Operand& keys) {
  return keys.dtype == DType::kInt64 ? DType::kInt64 : DType::kInt32;
}

// As in kernels::Summands.
DType NumberOf(const ReduceByKeyJob& job) {
  if (IsFloat(job.values.dtype)) return job.aggregates.list.front().folding.accumulator;
  return job.weights ? DType::kFloat64 : DType::kInt64;
}

template <typename Predicate>
bool AsksFor(const ReduceByKeyJob& job, const Predicate& predicate) {
  return std::ranges::any_of(job.aggregates.list, predicate);
}

bool Selects(const Aggregate& aggregate) { return aggregate.kind() == kernels::FoldKind::kOrder; }

bool WorksInIntegers(const ReduceByKeyJob& job) {
  return AsksFor(job, [](const Aggregate& one) { return !IsFloat(one.folding.accumulator); });
}

// Whether the rows that `take` names can be read where they are stored.
bool TakesInPlace(const ReduceByKeyJob& job) {
  const Operand& values = job.values;
  if (!values.take || values.column_major || values.take->elements() != job.rows()) return false;
  return job.columns() > 1 && !AsksFor(job, [&](const Aggregate& aggregate) {
           return !by_key::IsTallied(aggregate, job) && !Selects(aggregate);
         });
}

bool RowsShareWeights(const ReduceByKeyJob& job) { return job.weights->shape[0] != job.rows(); }

// Weights that all rows share are written out for each, by `repeats`.
const void* ReadWeights(ReduceByKeyJob& job, DType dtype, Inputs& inputs,
                        std::vector<kernels::MaterializeTask>& repeats,
                        device::Workspace& workspace) {
  const void* weights = inputs.RowMajor(job, *job.weights, dtype);
  const int64_t elements = job.rows() * job.weights->shape[1];
  if (!RowsShareWeights(job) || elements == 0 || !job.ok()) return weights;
  repeats.push_back({.from = weights,
                     .from_dtype = dtype,
                     .to = workspace.ScratchBytes(elements * SizeOf(dtype)),
                     .to_dtype = dtype,
                     .elements = elements,
                     .take = workspace.ZeroedScratch<int64_t>(job.rows()),
                     .row_elements = job.weights->shape[1],
                     .from_rows = 1});
  return repeats.back().to;
}

Plan Read(ReduceByKeyJob& job, Inputs& inputs) {
  Plan plan = {&job};
  kernels::Summands& summands = plan.grouped.summands;
  summands = {.number = NumberOf(job),
              .dtype = job.values.dtype,
              .rows = job.rows(),
              .width = job.columns(),
              .weights_per_row = job.weights && job.weights->shape[1] != job.columns(),
              .skip_nan = job.skip_nan};
  if (TakesInPlace(job)) {
    const auto& stored = *job.values.resident;
    summands.values = stored.data;
    summands.take = inputs.Indices(job, *job.values.take, IndexRule::Range(0, stored.shape[0]));
  } else {
    summands.values = inputs.RowMajor(job, job.values, job.values.dtype);
  }
  kernels::Segments& segments = plan.grouped.segments;
  segments.rows = job.rows();
  if (job.grouping == Grouping::kGroupSize) segments.length = job.group_size;
  if (job.grouping == Grouping::kOffsets) {
    segments.offsets = inputs.Indices(job, job.offsets, IndexRule::Offsets(job.rows()));
  }
  for (const Operand& keys : job.keys) {
    plan.key_columns.push_back(
        {inputs.RowMajor(job, keys, KeysDType(keys)), KeysDType(keys), job.rows()});
  }
  return plan;
}

int64_t InputScratchBytes(const ReduceByKeyJob& job) {
  int64_t bytes = TakesInPlace(job) ? Inputs::ScratchBytes(*job.values.take, DType::kInt64)
                                    : Inputs::ScratchBytes(job.values, job.values.dtype);
  if (job.weights) {
    const int64_t repeated = RowsShareWeights(job) ? job.weights->shape[1] + 1 : 0;
    const int64_t sorted = job.may_sort() && job.columns() == 1 ? 1 : 0;
    const int64_t copy = Inputs::ScratchBytes(*job.weights, NumberOf(job)) +
                         job.rows() * (repeated + sorted) * kWordBytes;
    bytes += WorksInIntegers(job) ? 2 * copy : copy;
  }
  if (job.grouping == Grouping::kOffsets) bytes += Inputs::ScratchBytes(job.offsets, DType::kInt64);
  for (const Operand& keys : job.keys) bytes += Inputs::ScratchBytes(keys, KeysDType(keys));
  return bytes;
}

// A table takes less than the sort.
int64_t GroupingScratchBytes(const ReduceByKeyJob& job) {
  if (!job.may_sort()) return job.has_keys() ? 2 * (job.rows() + 1) * kWordBytes : 0;
  // With key columns, the joined key, and a second sort beside the first if both sides need ranks.
  const int64_t joining = job.keys.size() > 1 ? kWordBytes + kernels::kGroupScratchBytesPerRow : 0;
  const int64_t ranks = by_key::IsLarge(job) ? 12 : 0;
  return job.rows() * (kernels::kGroupScratchBytesPerRow + joining + ranks) +
         (job.columns() == 1 ? job.values.bytes() : 0) + (job.num_groups + 1) * kWordBytes;
}

}  // namespace

int64_t ReduceByKeyJob::KnownGroups() const {
  if (has_keys()) return num_groups;
  if (grouping == Grouping::kOffsets) return offsets.elements() - 1;
  return kernels::CeilDiv(rows(), group_size);
}

batch::Demand ReduceByKeyJob::Describe() const {
  const int64_t read =
      values.bytes() + (weights ? weights->elements() * SizeOf(NumberOf(*this)) : 0);
  const int64_t walks = std::ssize(aggregates.list);
  const int64_t cells = CappedProduct(KnownGroups(), columns());
  int64_t scratch = InputScratchBytes(*this) + GroupingScratchBytes(*this);
  if (AsksFor(*this, Selects))
    scratch += values.elements() * kernels::kQuantileScratchBytesPerElement;
  // Long groups keep a few partial results for each of their parts.
  constexpr int64_t kBytesReadPerPartialByte = 32;
  const int64_t partials =
      walks * read / kBytesReadPerPartialByte +
      kernels::SegmentsScratchBytes(values.elements(), cells > 0 ? cells : values.elements());
  // Jobs with keys wait for the device on the way, which the others need not.
  const uint32_t variant = 2 * static_cast<uint32_t>(NumberOf(*this)) + (has_keys() ? 1 : 0);
  return {
      .key = {variant},
      .scratch_bytes = scratch + partials,
      .work_bytes = walks * (read + cells * kWordBytes) + 2 * scratch + KnownGroups() * kWordBytes,
      .alone = may_sort() && rows() >= kRowsSortedAlone};
}

Fields ReduceByKeyJob::ReplyFields() const {
  const int64_t cells = CappedProduct(KnownGroups(), columns());
  Fields fields = aggregates.ReplyFields(cells);
  fields.push_back({"counts", DType::kInt64, skip_nan ? cells : KnownGroups()});
  if (has_keys()) fields.push_back({"keys", DType::kInt64, KnownGroups()});
  return fields;
}

void ReduceByKeyJob::RunBatch(Batch& batch) const {
  device::Workspace& workspace = batch.workspace();
  const std::vector<ReduceByKeyJob*> jobs = batch.Live<ReduceByKeyJob>();
  Inputs inputs(workspace);
  OverflowCheck overflow(workspace, std::ssize(jobs));
  by_key::Plans plans;
  plans.reserve(jobs.size());
  std::vector<kernels::MaterializeTask> repeats;
  for (ReduceByKeyJob* job : jobs) {
    Plan& plan = plans.emplace_back(Read(*job, inputs));
    // Memory for large results takes a while to get, and the device should not wait for it midway.
    if (!job->has_keys() || job->num_groups > 0) by_key::Emit(plan, job->KnownGroups(), batch);
    const auto weights_as = [&](DType dtype) {
      return job->weights ? ReadWeights(*job, dtype, inputs, repeats, workspace) : nullptr;
    };
    plan.grouped.summands.weights = weights_as(NumberOf(*job));
    if (!WorksInIntegers(*job)) continue;
    plan.whole_weights = static_cast<const int64_t*>(weights_as(DType::kInt64));
    plan.overflow = overflow.Watch(*job, DType::kInt64);
  }
  inputs.Prepare();
  if (!repeats.empty()) workspace.Launch(kernels::Materialize{repeats});
  by_key::DropFailed(plans);

  if (has_keys()) {
    by_key::JoinKeyColumns(plans, batch);
    by_key::TallyInTables(plans, batch);
    by_key::SortByKeys(plans, batch);
  }
  by_key::ReduceSegments(plans, batch);
  overflow.FailJobs();
}

}  // namespace vecreduce::ops
