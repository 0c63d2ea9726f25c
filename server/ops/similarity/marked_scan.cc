// Collects matches by scanning a sketch into marks, as docs/search.md describes. A pass counts its
// marks before it scores any, so it knows what each way of going on would cost.
#include <algorithm>
#include <cmath>
#include <optional>
#include <span>

#include "kernels/search/matches.h"
#include "server/metrics/metrics.h"
#include "server/ops/similarity/scan.h"
#include "server/ops/similarity/sketches.h"

namespace vecreduce::ops {
namespace {

using Next = MarkPlan::Next;

// Waits for the device. Nothing if nobody waits for the scan.
std::optional<kernels::ScoreMarked> Mark(device::Workspace& workspace, Pacer& pacer,
                                         const Scan& scan, const MarkPlan& plan,
                                         Sketches& sketches) {
  const kernels::Queries queries =
      scan.queries.Part(0, std::min(plan.height, scan.queries.count()));
  kernels::ScanSketch args = {.marks = {.tiles = sketches.tiles()}};
  args.marks.data = workspace.Scratch<uint64_t>(queries.count() * args.marks.per_query());
  int64_t* count = workspace.Counters(1);
  if (!sketches.ScanFor(queries, plan, pacer, args)) return std::nullopt;
  const bool unmasked = std::ranges::none_of(scan.searches, &kernels::Search::allowed);
  LaunchOne(workspace,
            kernels::CountMarksTask{queries, args.marks, scan.all_allowed || unmasked, count});
  const std::span<const int64_t> marked = workspace.Read(count, 1);
  workspace.Wait();
  return kernels::ScoreMarked{scan.metric,  scan.corpus, queries,       scan.query_dtype(),
                              scan.columns, args.marks,  marked.front()};
}

void Score(device::Workspace& workspace, Pacer& pacer, const Scan& scan, const MarkPlan& plan,
           kernels::ScoreMarked score) {
  const double cost = static_cast<double>(score.marked) * plan.marked_cost;
  score.parts = static_cast<int64_t>(std::ceil(cost / kSliceBytes));
  for (; score.part < score.parts; ++score.part) {
    if (!pacer.Spend(cost / static_cast<double>(score.parts)) || !scan.Wanted()) return;
    workspace.Launch(score);
  }
}

}  // namespace

bool ScanMarked(Batch& batch, Pacer& pacer, Scan& scan, int64_t matches) {
  device::Workspace& workspace = batch.workspace();
  metrics::Searches& counters = batch.metrics().searches;
  const int64_t asked = scan.queries.count();
  SketchPlan::Setting setting = SettingOf(scan, workspace);
  std::optional<Sketches> sketches;
  std::optional<Next> next;
  while (scan.corpus.count <= kernels::kMaxSketchRows && next != Next::kGiveUp &&
         next != Next::kRank) {
    const std::optional<MarkPlan> plan = MarkPlan::IfFaster(scan.pairs(), matches, setting);
    if (!plan) break;
    if (!Sketches::Suit(batch, scan, *plan, setting, sketches)) continue;
    const device::Workspace::ScratchScope scope(workspace);
    const std::optional<kernels::ScoreMarked> score =
        Mark(workspace, pacer, scan, *plan, *sketches);
    if (!score) {
      scan.queries.numbers = {};
      return true;
    }
    Pairs pairs = scan.pairs();
    pairs.queries = score->queries.count();
    next = plan->Judge(pairs, scan.k, score->marked, setting, matches);
    if (next == Next::kRefine) {
      counters.retried.Add(pairs.queries);
      setting.least = setting.most = Finer(plan->precision);
    }
    if (next != Next::kScore) continue;
    counters.survivors.Add(score->marked);
    Score(workspace, pacer, scan, *plan, *score);
    scan.queries = scan.queries.Part(pairs.queries, scan.queries.count() - pairs.queries);
  }
  if (!scan.repeats) counters.pruned.Add(asked - scan.queries.count());
  if (next == Next::kRank) return false;
  if (!scan.repeats) (next ? counters.fell_back : counters.exact).Add(scan.queries.count());
  return true;
}

}  // namespace vecreduce::ops
