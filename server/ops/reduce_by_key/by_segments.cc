// The way that serves every job: its groups become segments of consecutive rows, in the rows' own
// order, if need be by a stable sort.
#include <algorithm>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"
#include "kernels/core/for_each.h"
#include "kernels/core/materialize.h"
#include "kernels/group/lists.h"
#include "kernels/group/partial.h"
#include "kernels/group/quantiles.h"
#include "kernels/reduce/segmented.h"
#include "server/ops/reduce_by_key/plan.h"

namespace vecreduce::ops::by_key {
namespace {

using kernels::FoldKind;

bool NamesRows(const ReduceByKeyJob& job) {
  return std::ranges::any_of(job.aggregates.list, [](const Aggregate& aggregate) {
    return aggregate.kind() == FoldKind::kRanking;
  });
}

// Checks the keys against `num_groups`, and finds which need sorting and on how many bits.
std::vector<kernels::GroupTask> InspectKeys(Plans& plans, device::Workspace& workspace) {
  const auto inspected = [](const Plan& plan) {
    return plan.job->may_sort() && plan.keys.rows > 0;
  };
  std::vector<kernels::Keys> columns;
  for (const Plan& plan : plans) {
    if (inspected(plan)) columns.push_back(plan.keys);
  }
  const kernels::KeySummary* summary = Summarize(columns, workspace).data();
  std::vector<kernels::GroupTask> tasks;
  for (const Plan& plan : plans) {
    ReduceByKeyJob& job = *plan.job;
    kernels::GroupTask task = {plan.keys};
    if (inspected(plan)) {
      task = {plan.keys, summary->falls != 0, summary->low(), summary->high()};
      ++summary;
    }
    if (job.columns() == 1 && !job.weights && !NamesRows(job)) {
      task.values = plan.grouped.summands.values;
      task.value_dtype = plan.grouped.summands.dtype;
    }
    if (job.num_groups > 0 && (task.low < 0 || task.high >= job.num_groups)) {
      job.Fail(absl::InvalidArgumentError(absl::StrFormat(
          "keys holds %d; with num_groups %d, every key must be from 0 to %d",
          task.low < 0 ? task.low : task.high, job.num_groups, job.num_groups - 1)));
    }
    if (job.ok()) tasks.push_back(task);
  }
  DropFailed(plans);
  return tasks;
}

// Makes `plan` read its rows in sorted order. Wide rows are read where they lie; single values are
// gathered first, or each would cost every walk a cache line.
void FollowSort(const kernels::Groups& groups, Plan& plan,
                std::vector<kernels::MaterializeTask>& gathers, device::Workspace& workspace) {
  kernels::Summands& summands = plan.grouped.summands;
  if (groups.values != nullptr) {
    summands.values = groups.values;
    summands.dtype = groups.value_dtype;
  }
  plan.order = groups.order;
  if (summands.width > 1) plan.grouped.order = groups.order;
  if (summands.width != 1 || groups.order == nullptr) return;
  const auto gather = [&](const void* from, DType dtype) -> void* {
    if (from == nullptr) return nullptr;
    void* to = workspace.ScratchBytes(summands.rows * SizeOf(dtype));
    gathers.push_back({.from = from,
                       .from_dtype = dtype,
                       .to = to,
                       .to_dtype = dtype,
                       .elements = summands.rows,
                       .take = groups.order,
                       .from_rows = summands.rows});
    return to;
  };
  summands.values = gather(summands.values, summands.dtype);
  summands.weights = gather(summands.weights, summands.number);
  plan.whole_weights = static_cast<int64_t*>(gather(plan.whole_weights, DType::kInt64));
}

// The tasks of all jobs, by the launch that they share.
class Launches {
 public:
  explicit Launches(Batch& batch) : batch_(batch) {}

  void Add(const Plan& plan) {
    const ReduceByKeyJob& job = *plan.job;
    const Passes passes = PassesOf(plan);
    const bool has_cells = plan.grouped.cells() > 0;
    if (!job.skip_nan && !(passes.first && has_cells)) {
      row_counts_.push_back({plan.grouped.segments, plan.counts});
    }
    if (job.partial && !job.partial->first_tallies()) AddLaterRound(plan);
    if (!has_cells) return;
    if (passes.first) AddPasses(plan, passes);
    kernels::QuantilesTask quantiles = {plan.grouped};
    for (size_t i = 0; i < plan.results.size(); ++i) {
      const Aggregate& aggregate = job.aggregates.list[i];
      if (aggregate.folding.fold == kernels::Fold::kMedian) {
        quantiles.medians = plan.results[i];
      } else if (aggregate.folding.fold == kernels::Fold::kQuantile) {
        quantiles.quantiles = plan.results[i];
        quantiles.fractions = batch_.workspace().Upload(job.aggregates.quantiles);
        quantiles.fraction_count = std::ssize(job.aggregates.quantiles);
      } else if (!IsTallied(aggregate, job)) {
        AddFold(plan, aggregate, plan.results[i]);
      }
    }
    if (quantiles.answers_per_cell() > 0) quantiles_.push_back(quantiles);
  }

  void Run() {
    device::Workspace& workspace = batch_.workspace();
    workspace.Launch(kernels::ForEach<kernels::CountRowsTask>{row_counts_});
    for (const auto& pass : passes_) {
      const device::Workspace::ScratchScope scope(workspace);
      if (!pass.empty()) workspace.Launch(kernels::TallySegments{pass});
    }
    workspace.Launch(kernels::ForEach<kernels::ExactSumsTask>{exact_sums_});
    for (const auto& [kind, tasks] : folds_)
      workspace.Launch(kernels::Segmented{kind.first, tasks});
    workspace.Launch(kernels::ForEach<kernels::LocateRowsTask>{locations_});
    if (!quantiles_.empty()) workspace.Launch(kernels::Quantiles{quantiles_});
  }

 private:
  // Null if there is no room, and then the job has failed.
  void* ForEachCell(const Plan& plan, int bytes) {
    const int64_t all = plan.grouped.cells() * bytes;
    return batch_.Charge(*plan.job, all) ? batch_.workspace().ScratchBytes(all) : nullptr;
  }

  void AddPasses(const Plan& plan, Passes passes) {
    if (passes.second) {
      void* centers = ForEachCell(plan, kernels::CenterBytes(plan.grouped.summands.number));
      if (centers == nullptr) return;
      passes.first_answers.centers = passes.second_answers.centers = centers;
      passes_[1].push_back({plan.grouped, passes.second_answers});
    }
    passes_[0].push_back({plan.grouped, passes.first_answers});
  }

  // For a shard that has handed over its first tallies. What it is asked may come from any caller.
  void AddLaterRound(const Plan& plan) {
    constexpr int64_t kItemsWanted = 1 << 16;
    const auto& [extremes, centers, exact_cells] = *plan.job->partial;
    const DType number = plan.grouped.summands.number;
    const kernels::Pass pass = PartialPass(plan);
    const int64_t cells = plan.grouped.cells();
    if ((centers && std::ssize(*centers) != cells * kernels::CenterBytes(number)) ||
        std::ranges::any_of(exact_cells, [&](int64_t cell) { return cell < 0 || cell >= cells; })) {
      return plan.job->Fail(absl::InvalidArgumentError("a part names cells that the shard lacks"));
    }
    if (cells == 0) return;
    device::Workspace& workspace = batch_.workspace();
    kernels::SegmentsTask task = {plan.grouped};
    if (centers) {
      const std::byte* uploaded = workspace.UploadBytes(std::as_bytes(std::span(*centers)));
      task.answers.centers = const_cast<std::byte*>(uploaded);
    }
    if (exact_cells.empty()) {
      task.answers.tallies = plan.partial;
      task.answers.tallies_pass = pass;
      return passes_[1].push_back(task);
    }
    const int64_t count = std::ssize(exact_cells);
    const int64_t words = count * kernels::ExactSumWords(number, pass);
    if (words == 0) return;
    workspace.Fill(plan.partial, 0, words * sizeof(int64_t));
    const auto* listed =
        reinterpret_cast<const int64_t*>(workspace.UploadBytes(std::as_bytes(exact_cells)));
    exact_sums_.push_back(
        {task, pass, listed, count, kernels::CeilDiv(kItemsWanted, count), plan.partial});
  }

  void AddFold(const Plan& plan, const Aggregate& aggregate, void* result) {
    using Weights = kernels::SegmentedTask::Weights;
    const auto& [summands, segments, order] = plan.grouped;
    const DType accumulator = aggregate.folding.accumulator;
    kernels::SegmentedTask task = {
        .input = summands.values,
        .dtype = summands.dtype,
        .rows = summands.rows,
        .inner = summands.width,
        .segments = segments.groups,
        .offsets = segments.offsets,
        .length = segments.length,
        .order = order,
        .weights = IsFloat(accumulator) ? summands.weights : plan.whole_weights,
        .weights_layout = summands.weights_per_row ? Weights::kPerRow : Weights::kPerElement,
        .values = result,
        .overflow = plan.overflow};
    aggregate.folding.ApplyTo(task);
    if (aggregate.kind() == FoldKind::kRanking) {
      task.indices = static_cast<int64_t*>(result);
      task.values = ForEachCell(plan, SizeOf(accumulator));
      if (task.values == nullptr) return;
      locations_.push_back({{summands, segments, plan.order}, task.indices});
    }
    folds_[{accumulator, aggregate.kind()}].push_back(task);
  }

  Batch& batch_;
  std::vector<kernels::CountRowsTask> row_counts_;
  std::vector<kernels::SegmentsTask> passes_[2];
  std::vector<kernels::ExactSumsTask> exact_sums_;
  std::map<std::pair<DType, FoldKind>, std::vector<kernels::SegmentedTask>> folds_;
  std::vector<kernels::LocateRowsTask> locations_;
  std::vector<kernels::QuantilesTask> quantiles_;
};

}  // namespace

void SortByKeys(Plans& plans, Batch& batch) {
  device::Workspace& workspace = batch.workspace();
  const std::vector<kernels::GroupTask> tasks = InspectKeys(plans, workspace);
  if (plans.empty()) return;
  std::vector<kernels::Groups> groups(plans.size());
  auto* on_device = workspace.Scratch<int64_t>(std::ssize(plans));
  workspace.Launch(kernels::GroupRows{tasks, groups, on_device});
  std::span<const int64_t> found;
  if (std::ranges::any_of(plans, [](const Plan& plan) { return plan.job->num_groups == 0; })) {
    found = workspace.Read(on_device, std::ssize(plans));
    if (!batch.Continue()) return plans.clear();
  }

  std::vector<kernels::ListGroupsTask> lists;
  std::vector<kernels::SplitKeysTask> splits;
  std::vector<kernels::MaterializeTask> gathers;
  for (size_t i = 0; i < plans.size(); ++i) {
    Plan& plan = plans[i];
    const int64_t num_groups = plan.job->num_groups;
    const int64_t count = num_groups > 0 ? num_groups : found[i];
    if (!plan.job->ok() || !Emit(plan, count, batch)) continue;
    plan.grouped.segments.offsets = groups[i].offsets;
    if (num_groups > 0) {
      auto* offsets = workspace.Scratch<int64_t>(count + 1);
      lists.push_back(
          {on_device + i, groups[i].keys, groups[i].offsets, count, plan.reply_keys, offsets});
      plan.grouped.segments.offsets = offsets;
    } else {
      splits.push_back(SplitKeys(plan, groups[i].keys, workspace));
    }
    FollowSort(groups[i], plan, gathers, workspace);
  }
  workspace.Launch(kernels::ForEach<kernels::ListGroupsTask>{lists});
  workspace.Launch(kernels::ForEach<kernels::SplitKeysTask>{splits});
  if (!gathers.empty()) workspace.Launch(kernels::Materialize{gathers});
  DropFailed(plans);
}

void ReduceSegments(const Plans& plans, Batch& batch) {
  if (plans.empty()) return;
  Launches launches(batch);
  for (const Plan& plan : plans) launches.Add(plan);
  launches.Run();
}

}  // namespace vecreduce::ops::by_key
