// Makes one key of several columns, and small keys of large ones. Either keeps the groups' order.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

#include "kernels/core/for_each.h"
#include "server/ops/reduce_by_key/plan.h"

namespace vecreduce::ops::by_key {
namespace {

// A set of keys has a place for this many rows, and at most 2^this places.
constexpr int64_t kRowsPerSetPlace = 16;
constexpr int kMaxSetBits = 18;

// Two columns of ranks fit, since rows are numbered in 31 bits.
constexpr int64_t kMaxJoinedKeys = int64_t{1} << 62;

template <typename Task>
void Run(const Task& task, device::Workspace& workspace) {
  workspace.Launch(kernels::ForEach<Task>{{&task, 1}});
}

// One of two columns that are being joined.
struct Side {
  kernels::GroupTask column;
  kernels::KeyCode code;
  bool ranked = false;

  // Or kMaxJoinedKeys + 1, if there are more.
  int64_t codes() const {
    if (ranked) return column.keys.rows;
    return static_cast<int64_t>(std::min<uint64_t>(column.span(), kMaxJoinedKeys)) + 1;
  }
};

Side SideOf(const kernels::Keys& keys, int64_t low, int64_t high) {
  return {{.keys = keys, .sort = true, .low = low, .high = high}, {.low = low}};
}

// Gives each side a dictionary of its keys, by sorting them.
void MakeDictionaries(const std::vector<Side*>& sides, device::Workspace& workspace) {
  if (sides.empty()) return;
  auto* sizes = workspace.Scratch<int64_t>(std::ssize(sides));
  std::vector<kernels::GroupTask> tasks;
  std::vector<int64_t*> dictionaries;
  for (Side* side : sides) {
    dictionaries.push_back(workspace.Scratch<int64_t>(side->column.max_groups()));
    side->code = {.dictionary = dictionaries.back(), .size = sizes + tasks.size()};
    tasks.push_back(side->column);
  }
  const device::Workspace::ScratchScope scope(workspace);
  std::vector<kernels::Groups> groups(sides.size());
  workspace.Launch(kernels::GroupRows{tasks, groups, sizes});
  for (size_t i = 0; i < sides.size(); ++i) {
    workspace.Copy(dictionaries[i], groups[i].keys, tasks[i].max_groups() * sizeof(int64_t));
  }
}

// The columns of a job that have been joined so far, and the next.
struct Join {
  Plan* plan;
  const kernels::KeySummary* summaries;  // one for each column
  int64_t* joined;
  Side first;
  Side second;

  // Ranks take a sort, so they stand in only for keys whose range is too wide to be joined.
  void ChooseRanks(std::vector<Side*>& ranked, Batch& batch) {
    while (first.codes() > kMaxJoinedKeys / second.codes()) {
      Side& wider = first.codes() > second.codes() ? first : second;
      wider.ranked = true;
      if (batch.Charge(*plan->job, plan->keys.rows * SizeOf(DType::kInt64)))
        ranked.push_back(&wider);
    }
  }
};

}  // namespace

std::span<const kernels::KeySummary> Summarize(std::span<const kernels::Keys> columns,
                                               device::Workspace& workspace) {
  if (columns.empty()) return {};
  auto* on_device = workspace.Scratch<kernels::KeySummary>(std::ssize(columns));
  workspace.Launch(kernels::SummarizeKeys{columns, on_device});
  const auto summaries = workspace.Read(on_device, std::ssize(columns));
  workspace.Wait();
  return summaries;
}

void JoinKeyColumns(Plans& plans, Batch& batch) {
  device::Workspace& workspace = batch.workspace();
  std::vector<Join> joins;
  std::vector<kernels::Keys> columns;
  for (Plan& plan : plans) {
    plan.keys = plan.key_columns.front();
    if (plan.key_columns.size() == 1 || plan.keys.rows == 0) continue;
    joins.push_back({.plan = &plan, .joined = workspace.Scratch<int64_t>(plan.keys.rows)});
    columns.insert(columns.end(), plan.key_columns.begin(), plan.key_columns.end());
  }
  const kernels::KeySummary* summaries = Summarize(columns, workspace).data();
  for (Join& join : joins) {
    join.summaries = summaries;
    join.first = SideOf(join.plan->keys, summaries->low(), summaries->high());
    summaries += join.plan->key_columns.size();
  }

  for (size_t next = 1; !joins.empty(); ++next) {
    std::vector<Side*> ranked;
    for (Join& join : joins) {
      const kernels::KeySummary& summary = join.summaries[next];
      join.second = SideOf(join.plan->key_columns[next], summary.low(), summary.high());
      join.ChooseRanks(ranked, batch);
    }
    MakeDictionaries(ranked, workspace);
    std::vector<kernels::JoinKeysTask> tasks;
    for (auto& [plan, summary, joined, first, second] : joins) {
      if (!plan->job->ok()) continue;
      plan->joints.push_back({first.code, second.code, second.codes()});
      tasks.push_back({plan->joints.back(), first.column.keys, second.column.keys, joined});
      plan->keys = {joined, DType::kInt64, plan->keys.rows};
      first = SideOf(plan->keys, 0, first.codes() * second.codes() - 1);
    }
    workspace.Launch(kernels::ForEach<kernels::JoinKeysTask>{tasks});
    std::erase_if(joins, [&](const Join& join) {
      return !join.plan->job->ok() || join.plan->key_columns.size() == next + 1;
    });
  }
  DropFailed(plans);
}

int64_t RankFewKeys(Plan& plan, int64_t some_key, device::Workspace& workspace) {
  const int64_t rows = plan.keys.rows;
  const int bits = std::min(kernels::CeilLog2(rows / kRowsPerSetPlace), kMaxSetBits);
  const kernels::KeySet set = {workspace.Scratch<int64_t>(int64_t{1} << bits), bits, some_key};
  auto* ranks = workspace.Scratch<int32_t>(rows);
  auto* full = workspace.ZeroedScratch<int32_t>(1);
  auto* size = workspace.Scratch<int64_t>(1);
  Run(kernels::ClearKeySetTask{set}, workspace);
  Run(kernels::CollectKeysTask{set, plan.keys, ranks, full}, workspace);
  const kernels::GroupTask sort = {.keys = {set.places, DType::kInt64, set.size()},
                                   .sort = true,
                                   .low = std::numeric_limits<int64_t>::min(),
                                   .high = std::numeric_limits<int64_t>::max()};
  kernels::Groups sorted;
  workspace.Launch(kernels::GroupRows{{&sort, 1}, {&sorted, 1}, size});
  const auto was_full = workspace.Read(full, 1);
  const auto found = workspace.Read(size, 1);
  workspace.Wait();
  if (was_full[0] != 0) return 0;

  plan.code = {.dictionary = sorted.keys, .size = size};
  Run(kernels::RankKeySetTask{set, plan.code}, workspace);
  Run(kernels::RankKeysTask{set, ranks, rows}, workspace);
  plan.keys = {ranks, DType::kInt32, rows};
  return found[0];
}

kernels::SplitKeysTask SplitKeys(const Plan& plan, const int64_t* keys,
                                 device::Workspace& workspace) {
  return {.keys = keys,
          .groups = plan.grouped.segments.groups,
          .code = plan.code,
          .joints = plan.joints.empty() ? nullptr : workspace.Upload(plan.joints),
          .columns = std::ssize(plan.key_columns),
          .split = plan.reply_keys};
}

}  // namespace vecreduce::ops::by_key
