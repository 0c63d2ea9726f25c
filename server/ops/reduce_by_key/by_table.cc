// Large jobs with unsorted keys try the table of kernels/group/table.h, which reads the rows once.
// A sample of the keys decides how. A wrong guess costs time, and never changes an answer.
#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include "kernels/core/for_each.h"
#include "kernels/core/materialize.h"
#include "kernels/group/table.h"
#include "server/ops/reduce_by_key/plan.h"

namespace vecreduce::ops::by_key {
namespace {

constexpr int64_t kLargeRows = 1 << 17;
constexpr int64_t kSampledKeys = 1024;
constexpr int64_t kMostCountedRuns = 16384;  // of slots, whose counts the host adds up

// Where a table beats the sort. One that fits a block's shared memory does so for wider rows than
// one that only fits the cache. Extremes and a second pass make a large one slower.
constexpr int64_t kSmallTableBytes = 440 << 10;
constexpr int64_t kSmallTableWidth = 16;
constexpr int64_t kLargeTableWidth = 4;
constexpr int64_t kMaxTableBytes = 48 << 20;
constexpr int64_t kMaxBusyTableBytes = 16 << 20;
static_assert(kSmallTableWidth <= kernels::kMaxTableWidth);
// The CPU sorts this many keys in one pass, which only the simplest table beats.
constexpr uint64_t kKeysOfQuickSort = 1 << 15;

struct Range {
  int64_t low;
  int64_t high;

  uint64_t span() const { return static_cast<uint64_t>(high) - static_cast<uint64_t>(low); }
};

enum class Outcome : uint8_t { kDone, kStrayKey, kGivenUp };

// In the order of their rows, and at uneven distances, since keys often repeat with a period.
std::vector<int64_t> SampleOf(const kernels::Keys& keys, device::Workspace& workspace) {
  const int64_t step = keys.rows / kSampledKeys;
  std::vector<int64_t> rows(kSampledKeys);
  for (uint64_t i = 0; i < kSampledKeys; ++i) {
    rows[i] = i * step + (i * i * 0x9e37'79b9'7f4a'7c15U >> 32) % step;
  }
  rows.back() = keys.rows - 1;
  auto* on_device = workspace.Scratch<int64_t>(kSampledKeys);
  const kernels::MaterializeTask gather = {.from = keys.data,
                                           .from_dtype = keys.dtype,
                                           .to = on_device,
                                           .to_dtype = DType::kInt64,
                                           .elements = kSampledKeys,
                                           .take = workspace.Upload(rows),
                                           .from_rows = keys.rows};
  workspace.Launch(kernels::Materialize{{&gather, 1}});
  const auto sample = workspace.Read(on_device, kSampledKeys);
  workspace.Wait();
  return {sample.begin(), sample.end()};
}

// Leaves room for keys that the sample has missed.
Range Widened(Range sampled) {
  const auto room = static_cast<int64_t>(sampled.span() / 8 + 16);
  const int64_t least = sampled.low >= 0 ? 0 : std::numeric_limits<int64_t>::min();
  const int64_t most = std::numeric_limits<int64_t>::max();
  return {std::max(sampled.low, least + room) - room, std::min(sampled.high, most - room) + room};
}

bool HasRepeats(std::vector<int64_t> sample) {
  std::ranges::sort(sample);
  return std::ranges::unique(sample).size() >= 4;
}

class TablePlan {
 public:
  TablePlan(Plan& plan, Batch& batch)
      : plan_(plan), batch_(batch), workspace_(batch.workspace()), passes_(PassesOf(plan)) {}

  // Says whether the job has been answered.
  bool Run() {
    const std::vector<int64_t> sample = SampleOf(plan_.keys, workspace_);
    if (std::ranges::is_sorted(sample)) return false;  // such keys need no sort either
    const int64_t num_groups = plan_.job->num_groups;
    if (num_groups > 0) return Try({0, num_groups - 1}, /*every_slot=*/true) == Outcome::kDone;

    const Range sampled = {std::ranges::min(sample), std::ranges::max(sample)};
    if (sampled.span() > static_cast<uint64_t>(plan_.keys.rows / 4) && HasRepeats(sample)) {
      const int64_t ranks = RankFewKeys(plan_, sample.front(), workspace_);
      if (ranks > 0) return Try({0, ranks - 1}, /*every_slot=*/true) == Outcome::kDone;
    }
    if (!Suits(sampled)) return false;
    if (const Range guess = Widened(sampled); Suits(guess)) {
      const Outcome outcome = Try(guess, /*every_slot=*/false);
      if (outcome != Outcome::kStrayKey) return outcome == Outcome::kDone;
    }
    const kernels::KeySummary all = Summarize({&plan_.keys, 1}, workspace_).front();
    return Try({all.low(), all.high()}, /*every_slot=*/false) == Outcome::kDone;
  }

 private:
  const kernels::Summands& summands() const { return plan_.grouped.summands; }
  kernels::Pass first_pass() const {
    return kernels::FirstPass(summands(), passes_.extremes, passes_.second);
  }

  bool Suits(Range range) const {
    const ReduceByKeyJob& job = *plan_.job;
    const auto tallied = [&](const Aggregate& aggregate) { return IsTallied(aggregate, job); };
    const int64_t width = summands().width;
    if (!std::ranges::all_of(job.aggregates.list, tallied) || summands().take != nullptr ||
        width == 0 || job.values.elements() > kernels::kMaxTableElements ||
        std::cmp_greater(range.span(), kMaxTableBytes)) {
      return false;
    }
    if (!workspace_.on_gpu() && range.span() < kKeysOfQuickSort && (passes_.second || width > 1)) {
      return false;
    }
    const int words = std::max(CellWords(summands(), first_pass()),
                               passes_.second ? CellWords(summands(), kernels::Pass::kSpread) : 0);
    const auto bytes = static_cast<int64_t>((range.span() + 1) * width * words * sizeof(uint64_t));
    const int64_t most = passes_.extremes || passes_.second ? kMaxBusyTableBytes : kMaxTableBytes;
    return bytes <= std::min(job.rows() * kernels::kTableBytesPerRow, most) &&
           width <= (bytes <= kSmallTableBytes ? kSmallTableWidth : kLargeTableWidth);
  }

  Outcome Try(Range range, bool every_slot) {
    if (!Suits(range)) return Outcome::kGivenUp;
    const device::Workspace::ScratchScope scope(workspace_);
    kernels::Table table = {.summands = summands(),
                            .keys = plan_.keys,
                            .low = range.low,
                            .slots = static_cast<int64_t>(range.span()) + 1,
                            .units = workspace_.Scratch<double>(kernels::Table::kMaxSums),
                            .verdict = workspace_.ZeroedScratch<kernels::Verdict>(1)};
    if (passes_.second) {
      table.centers =
          workspace_.ScratchBytes(table.cells() * kernels::CenterBytes(summands().number));
    }
    int64_t* const slot_keys = plan_.coded() ? workspace_.Scratch<int64_t>(table.slots) : nullptr;
    const auto group_keys = [&] { return plan_.coded() ? slot_keys : plan_.reply_keys; };
    const auto read = [&](kernels::Answers answers) {
      answers.centers = table.centers;
      workspace_.Launch(kernels::ReadTable{table, plan_.grouped.segments.groups, group_keys(),
                                           every_slot, answers});
    };
    {
      const device::Workspace::ScratchScope first_words(workspace_);
      Fill(table, first_pass());
      if (every_slot) {
        if (!Emit(plan_, table.slots, batch_)) return Outcome::kDone;
      } else {
        kernels::FindGroupsTask find = CountGroups(table);
        const auto counts = workspace_.Read(find.counts, find.items());
        if (const Outcome outcome = Await(table); outcome != Outcome::kDone) return outcome;
        if (!Emit(plan_, std::reduce(counts.begin(), counts.end()), batch_)) return Outcome::kDone;
        std::vector<int32_t> firsts(counts.size());
        std::exclusive_scan(counts.begin(), counts.end(), firsts.begin(), 0);
        find.firsts = workspace_.Upload(firsts);
        find.keys = group_keys();
        workspace_.Launch(kernels::ForEach<kernels::FindGroupsTask>{{&find, 1}});
      }
      passes_ = PassesOf(plan_);
      read(passes_.first_answers);
    }
    if (passes_.second) {
      Fill(table, kernels::Pass::kSpread);
      read(passes_.second_answers);
    }
    if (plan_.coded()) {
      const kernels::SplitKeysTask split = SplitKeys(plan_, slot_keys, workspace_);
      workspace_.Launch(kernels::ForEach<kernels::SplitKeysTask>{{&split, 1}});
    }
    return Await(table);
  }

  void Fill(kernels::Table& table, kernels::Pass pass) {
    table.pass = pass;
    table.words = workspace_.ZeroedScratch<uint64_t>(table.cells() * CellWords(summands(), pass));
    workspace_.Launch(kernels::FillTable{table});
  }

  kernels::FindGroupsTask CountGroups(const kernels::Table& table) {
    kernels::FindGroupsTask find = {
        .words = table.words,
        .words_per_slot = summands().width * CellWords(summands(), table.pass),
        .low = table.low,
        .slots = table.slots,
        .run = std::max<int64_t>(kernels::CeilDiv(table.slots, kMostCountedRuns), 4)};
    find.counts = workspace_.Scratch<int32_t>(find.items());
    workspace_.Launch(kernels::ForEach<kernels::FindGroupsTask>{{&find, 1}});
    return find;
  }

  Outcome Await(const kernels::Table& table) {
    const auto verdict = workspace_.ReadWithSmallResults(table.verdict, 1);
    if (verdict[0].stray_key != 0) return Outcome::kStrayKey;
    return verdict[0].unsettled != 0 ? Outcome::kGivenUp : Outcome::kDone;
  }

  Plan& plan_;
  Batch& batch_;
  device::Workspace& workspace_;
  Passes passes_;
};

}  // namespace

bool IsLarge(const ReduceByKeyJob& job) { return job.may_sort() && job.rows() >= kLargeRows; }

void TallyInTables(Plans& plans, Batch& batch) {
  Plans left;
  for (Plan& plan : plans) {
    const ReduceByKeyJob& job = *plan.job;
    const bool tries = IsLarge(job) && (!job.partial || job.partial->first_tallies());
    if (!tries || !TablePlan(plan, batch).Run()) left.push_back(std::move(plan));
  }
  plans = std::move(left);
}

}  // namespace vecreduce::ops::by_key
