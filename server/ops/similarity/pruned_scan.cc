// Ranks by scanning a sketch into cells, as docs/search.md describes.
#include <algorithm>
#include <optional>

#include "kernels/search/resolve.h"
#include "kernels/search/sketch.h"
#include "server/metrics/metrics.h"
#include "server/ops/similarity/scan.h"
#include "server/ops/similarity/sketches.h"

namespace vecreduce::ops {
namespace {

// Queries that were declined are tried again with room for this many times the survivors.
constexpr int64_t kGrowth = 8;

// Reads the sketch once for `resolve.queries`, and resolves them. False if nobody waits for that.
bool Pass(device::Workspace& workspace, Pacer& pacer, const PrunePlan& plan, Sketches& sketches,
          kernels::Resolve resolve) {
  const device::Workspace::ScratchScope scope(workspace);
  const int64_t queries = resolve.queries.count();
  kernels::ScanSketch args = {.cells = {.tiles = sketches.tiles(), .columns = plan.cell_columns}};
  args.cells.data = workspace.Scratch<kernels::Cell>(queries * args.cells.per_query());
  if (!sketches.ScanFor(resolve.queries, plan, pacer, args)) return false;
  if (!pacer.Spend(plan.query_cost * static_cast<double>(queries))) return false;
  resolve.terms = args.queries.terms;
  resolve.cells = args.cells;
  workspace.Launch(resolve);
  return true;
}

// Leaves the queries that it declines in `scan.queries`, and returns how many of them another try
// could help.
int64_t Attempt(Batch& batch, Pacer& pacer, Scan& scan, const PrunePlan& plan, Sketches& sketches) {
  device::Workspace& workspace = batch.workspace();
  const int64_t count = scan.queries.count();
  kernels::Resolve resolve = {.metric = scan.metric,
                              .corpus = scan.corpus,
                              .query_dtype = scan.query_dtype(),
                              .k = scan.k,
                              .survivors = plan.survivors,
                              .in_blocks = plan.in_blocks,
                              .columns = scan.columns,
                              .declined = workspace.Scratch<int64_t>(count),
                              .tally = workspace.StageFilled<kernels::PruneTally>(0)};
  for (int64_t first = 0; first < count; first += plan.height) {
    resolve.queries = scan.queries.Part(first, std::min(plan.height, count - first));
    if (Pass(workspace, pacer, plan, sketches, resolve)) continue;
    scan.queries.numbers = {};
    return 0;
  }
  // Mostly none is declined, and then this download is the batch's last.
  const kernels::PruneTally& tally = workspace.ReadWithSmallResults(resolve.tally, 1).front();
  scan.queries.numbers = {.count = tally.declined, .list = resolve.declined};
  batch.metrics().searches.survivors.Add(tally.survivors);
  return tally.declined - tally.unbounded;
}

}  // namespace

void ScanPruned(Batch& batch, Pacer& pacer, Scan& scan) {
  metrics::Searches& counters = batch.metrics().searches;
  const int64_t asked = scan.queries.count();
  SketchPlan::Setting setting = SettingOf(scan, batch.workspace());
  int64_t growth = 1;
  std::optional<Sketches> sketches;
  while (scan.corpus.count <= kernels::kMaxSketchRows) {
    const std::optional<PrunePlan> plan =
        PrunePlan::IfFaster(scan.pairs(), scan.k, setting, growth);
    if (!plan) break;
    if (!Sketches::Suit(batch, scan, *plan, setting, sketches)) continue;
    const int64_t tried = scan.queries.count();
    if (growth > 1) counters.retried.Add(tried);
    const int64_t crowded = Attempt(batch, pacer, scan, *plan, *sketches);
    // If most were declined, the estimate was far off for these rows. Only that is worth the
    // memory of a fine sketch. Coarse queries get one try.
    const bool most = 2 * crowded > tried;
    growth *= most && plan->precision == Precision::kFine ? kGrowth * kGrowth : kGrowth;
    setting.least = setting.most =
        most ? Finer(plan->precision) : std::max(plan->precision, Precision::kPlain);
    if (crowded == 0) break;
  }
  if (scan.repeats) return;
  counters.pruned.Add(asked - scan.queries.count());
  (growth > 1 || scan.gave_up ? counters.fell_back : counters.exact).Add(scan.queries.count());
}

}  // namespace vecreduce::ops
