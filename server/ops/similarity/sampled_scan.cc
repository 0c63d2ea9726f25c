// Ranks for a large k by collecting. The best of a sample of the columns give each query a
// threshold that a few more than k rows nearly always reach. If at least k do, the best k are among
// them.
#include <algorithm>
#include <optional>

#include "kernels/search/steps.h"
#include "server/metrics/metrics.h"
#include "server/ops/similarity/match_sorter.h"
#include "server/ops/similarity/scan.h"
#include "server/ops/similarity/sketches.h"

namespace vecreduce::ops {
namespace {

using kernels::Search;

// For `count` queries from the search's first line on. It lists those that it leaves unanswered in
// `left`, and returns their number. Nothing if it answers none.
std::optional<int64_t> RankBySample(Batch& batch, Pacer& pacer, const Scan& scan,
                                    const SamplePlan& plan, Search search, int64_t count,
                                    int64_t* left) {
  device::Workspace& workspace = batch.workspace();
  const device::Workspace::ScratchScope scope(workspace);
  const DType dtype = scan.score_dtype();
  MatchSorter sorter(workspace, dtype,
                     {{.list = {workspace.Scratch<kernels::Match>(plan.room()), plan.room()},
                       .lines = count,
                       .rows = scan.corpus.count,
                       .limit = search.k,
                       .less_is_closer = scan.less_is_closer(),
                       .short_lines = left,
                       .first_line = search.first_line,
                       .scores = search.scores,
                       .indices = search.indices,
                       .stride = search.k}});
  const MatchSorter::Entry& entry = sorter.entries().front();

  const auto best = kernels::Ranking::In(workspace, dtype, count, plan.rank, plan.rank);
  Search probe = search;
  probe.k = plan.rank;
  probe.scores = best.scores;
  probe.indices = best.indices;
  Scan sampled = scan.Only(workspace, 0, probe, count);
  search.thresholds = best.scores.From(plan.rank - 1);
  search.threshold_stride = plan.rank;
  search.matches = entry.list;
  Scan collecting = scan.Only(workspace, 0, search, count);
  collecting.collects = collecting.repeats = true;

  const kernels::SampleTask sample = {scan.columns, plan.apart,
                                      workspace.Scratch<int64_t>(scan.columns.count / plan.apart)};
  LaunchOne(workspace, sample);
  sampled.columns = {.count = sample.items(), .list = sample.sample};
  ScanExactly(workspace, pacer, {&sampled, 1});
  if (!scan.Wanted() || !ScanMarked(batch, pacer, collecting, plan.matches())) return std::nullopt;
  const int64_t unpruned = collecting.queries.count();
  ScanExactly(workspace, pacer, {&collecting, 1});
  sorter.Count();
  if (!entry.complete()) return std::nullopt;
  if (!pacer.Spend(kMatchCost * static_cast<double>(entry.tally.found)) || !scan.Wanted())
    return std::nullopt;
  sorter.Sort();

  const int64_t answered = count - entry.tally.short_lines;
  metrics::Searches& counters = batch.metrics().searches;
  if (!scan.repeats) counters.fell_back.Add(std::min(unpruned, answered));
  if (!scan.repeats) counters.pruned.Add(std::max<int64_t>(answered - unpruned, 0));
  return entry.tally.short_lines;
}

}  // namespace

void ScanBySample(Batch& batch, Pacer& pacer, Scan& scan) {
  device::Workspace& workspace = batch.workspace();
  const Search& whole = scan.searches.front();
  if (scan.searches.size() > 1 || scan.jobs.front()->threshold) return;
  const auto plan = SamplePlan::IfFaster(scan.pairs(), scan.k, SettingOf(scan, workspace));
  // The list takes 16 bytes a match, and sorting it at most four times as many, and some more.
  if (!plan || !batch.ChargeIfRoom(*scan.jobs.front(), 80 * plan->room() + kPassBytes / 2)) return;

  scan.gave_up = true;  // on any that it leaves
  const kernels::Numbers all = scan.queries.numbers;
  auto* left = workspace.Scratch<int64_t>(all.count);
  int64_t left_count = 0;
  int64_t first = 0;
  for (; first < all.count; first += plan->height) {
    Search search = whole;
    search.first_line = first;
    search.scores = whole.scores.From(first * whole.k);
    search.indices = whole.indices + first * whole.k;
    const std::optional<int64_t> more =
        RankBySample(batch, pacer, scan, *plan, search, std::min(plan->height, all.count - first),
                     left + left_count);
    // Ties, or the order of the rows, have misled the sample.
    if (!more) break;
    left_count += *more;
  }
  if (first < all.count)
    LaunchOne(workspace,
              kernels::SampleTask{all.Part(first, all.count - first), 1, left + left_count});
  scan.queries.numbers = {.count = left_count + std::max<int64_t>(all.count - first, 0),
                          .list = left};
}

}  // namespace vecreduce::ops
