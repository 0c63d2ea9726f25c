// Searches by scanning a sketch, as docs/search.md describes.
#include <algorithm>
#include <optional>

#include "kernels/search/resolve.h"
#include "kernels/search/sketch.h"
#include "server/metrics/metrics.h"
#include "server/ops/similarity/scan.h"

namespace vecreduce::ops {
namespace {

using kernels::kTileRows;
using RowSketch = kernels::Sketch<kernels::RowTerms>;
using QuerySketch = kernels::Sketch<kernels::QueryTerms>;

// Queries that were declined are tried again with room for this many times the survivors.
constexpr int64_t kGrowth = 8;

PrunePlan::Setting FirstSetting(const Scan& scan, int64_t block_bytes) {
  // A threshold may be met by any number of rows. Guessing low is best, as a query that is declined
  // has cost little.
  const int64_t likely_matches = std::clamp<int64_t>(scan.columns.count / 64, 1, 16);
  const bool all_count = std::ranges::all_of(scan.searches, &kernels::Search::counts);
  return {.on_gpu = scan.on_gpu,
          .block_bytes = block_bytes,
          .sketched = scan.stored != nullptr,
          .results = all_count ? std::min(scan.k, likely_matches) : scan.k,
          .guessed = all_count};
}

// The sketch of a scan's columns. The leading ones come from the sketch that a resident corpus
// keeps, and any others are sketched as they are needed.
class Sketches {
 public:
  Sketches(Batch& batch, const Scan& scan, int digits)
      : workspace_(batch.workspace()), scan_(scan), digits_(digits) {
    frame_.form = TraitsOf(scan.metric).dot_form;
    if (scan.stored != nullptr) UseKept(batch);
  }

  int digits() const { return digits_; }
  bool mostly_kept() const { return 2 * kept_columns_ >= scan_.columns.count; }

  // Comes before anything below.
  void Prepare() {
    const int64_t width = scan_.corpus.width;
    if (frame_.centre == nullptr) {
      frame_.centre = workspace_.Scratch<float>(kernels::SketchPitch(width));
      workspace_.Launch(kernels::FindCentre{frame_, scan_.corpus});
    }
    if (room_ > 0 || kept_columns_ == scan_.columns.count) return;
    const int64_t row_bytes = RowSketch::BytesPerVector(width, digits_);
    room_ = kernels::RoundUp(
        std::min(scan_.columns.count - kept_columns_, kPassBytes / 2 / row_bytes), kTileRows);
    passing_ = RowSketch::In(workspace_.ScratchBytes(room_ * row_bytes), room_, width, digits_);
  }

  const kernels::Frame& frame() const { return frame_; }

  // Sets the window of `args` to at most `most` columns from `begin` on. Both are whole tiles.
  void Present(int64_t begin, int64_t most, kernels::ScanSketch& args) {
    args.first_tile = begin / kTileRows;
    if (begin < kept_columns_) {
      args.sketch = kept_;
      args.columns = scan_.columns.Part(begin, std::min(most, kept_columns_ - begin));
      return;
    }
    if (begin < held_.begin || begin >= held_.end) {
      held_ = {begin, std::min(begin + room_, scan_.columns.count)};
      workspace_.Launch(kernels::SketchRows{frame_, scan_.corpus,
                                            scan_.columns.Part(begin, held_.size()), passing_,
                                            /*packed=*/true});
    }
    args.sketch = passing_;
    args.columns = {begin - held_.begin, std::min(most, held_.end - begin)};
  }

 private:
  void UseKept(Batch& batch) {
    const kernels::Rows& corpus = scan_.corpus;
    const int64_t centre_bytes =
        kernels::RoundUp(kernels::SketchPitch(corpus.width) * int64_t{sizeof(float)}, 256);
    // The two forms of distance sketch rows alike.
    const kernels::DotForm form =
        kernels::bounds::IsDistance(frame_.form) ? kernels::DotForm::kDistance : frame_.form;
    const store::Derived block = batch.Derive(
        *scan_.stored, {.key = 2 * static_cast<int>(form) + digits_,
                        .fixed_bytes = centre_bytes,
                        .bytes_per_row = RowSketch::BytesPerVector(corpus.width, digits_),
                        .humble = digits_ > 1});
    if (!block) return;
    frame_.centre = reinterpret_cast<float*>(block.data);
    kept_ = RowSketch::In(block.data + centre_bytes, block.capacity_rows, corpus.width, digits_);
    if (block.needs_filling()) {
      if (block.current_rows == 0) workspace_.Launch(kernels::FindCentre{frame_, corpus});
      const kernels::Numbers added = {block.current_rows, block.rows - block.current_rows};
      const kernels::Numbers stale = {0, std::ssize(block.stale_rows),
                                      workspace_.Upload(block.stale_rows)};
      for (const kernels::Numbers& rows : {added, stale}) {
        if (rows.count > 0) workspace_.Launch(kernels::SketchRows{frame_, corpus, rows, kept_});
      }
      batch.DeclareCurrent(block);
    }
    if (block.rows == corpus.count) {
      kept_columns_ = scan_.columns.count;
    } else if (scan_.columns.list == nullptr) {
      kept_columns_ = block.rows / kTileRows * kTileRows;
    }
  }

  device::Workspace& workspace_;
  const Scan& scan_;
  const int digits_;
  kernels::Frame frame_;
  RowSketch kept_;
  int64_t kept_columns_ = 0;
  RowSketch passing_;
  int64_t room_ = 0;        // in `passing_`
  kernels::Interval held_;  // the columns that it holds
};

// Reads the sketch once for `resolve.queries`, and resolves them. False if nobody waits for that.
bool Pass(device::Workspace& workspace, Pacer& pacer, const Scan& scan, const PrunePlan& plan,
          Sketches& sketches, kernels::Resolve resolve) {
  const device::Workspace::ScratchScope scope(workspace);
  const int64_t queries = resolve.queries.count();
  const int64_t columns = scan.columns.count;
  const int64_t width = scan.corpus.width;
  kernels::ScanSketch args = {
      .queries = QuerySketch::In(
          workspace.ScratchBytes(queries * QuerySketch::BytesPerVector(width, plan.digits)),
          queries, width, plan.digits),
      .query_count = queries,
      .cells = {.tiles = kernels::CeilDiv(columns, kTileRows), .columns = plan.cell_columns}};
  args.cells.data = workspace.Scratch<kernels::Cell>(queries * args.cells.per_query());
  workspace.Launch(
      kernels::SketchQueries{sketches.frame(), resolve.queries, args.queries, scan.all_allowed});

  const auto windows = static_cast<int64_t>(plan.ScanCost(queries, columns) / kSliceBytes) + 1;
  const int64_t most = kernels::CeilDiv(args.cells.tiles, windows) * kTileRows;
  for (int64_t begin = 0; begin < columns; begin += args.columns.count) {
    if (!pacer.Spend(plan.ScanCost(queries, std::min(most, columns - begin))) || !scan.Wanted())
      return false;
    sketches.Present(begin, most, args);
    workspace.WillRead(args.columns.count * args.sketch.pitch);
    workspace.Launch(args);
  }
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
                              .thresholds = scan.HasThresholds(),
                              .k = scan.k,
                              .survivors = plan.survivors,
                              .in_blocks = plan.in_blocks,
                              .columns = scan.columns,
                              .declined = workspace.Scratch<int64_t>(count),
                              .tally = workspace.StageFilled<kernels::PruneTally>(0)};
  sketches.Prepare();
  for (int64_t first = 0; first < count; first += plan.height) {
    resolve.queries = scan.queries.Part(first, std::min(plan.height, count - first));
    if (Pass(workspace, pacer, scan, plan, sketches, resolve)) continue;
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
  PrunePlan::Setting setting = FirstSetting(scan, batch.workspace().block_bytes());
  std::optional<Sketches> sketches;
  while (scan.corpus.count <= kernels::kMaxSketchRows) {
    const std::optional<PrunePlan> plan = PrunePlan::IfFaster(scan.pairs(), scan.k, setting);
    if (!plan) break;
    if (!sketches || sketches->digits() != plan->digits) {
      // The plan may have counted on a sketch for which there is no room. A coarser one may fit.
      setting.sketched = sketches.emplace(batch, scan, plan->digits).mostly_kept();
      const bool coarser =
          scan.stored != nullptr && !setting.sketched && setting.least_digits < plan->digits;
      setting.least_digits = setting.most_digits = coarser ? 1 : plan->digits;
      setting.sketched |= coarser;
      continue;
    }
    const int64_t tried = scan.queries.count();
    if (setting.retries()) counters.retried.Add(tried);
    const int64_t crowded = Attempt(batch, pacer, scan, *plan, *sketches);
    // If most were declined, the estimate was far off for these rows. Only that is worth the
    // memory of a finer sketch.
    const bool most = 2 * crowded > tried;
    setting.growth *= most && plan->digits == 2 ? kGrowth * kGrowth : kGrowth;
    setting.least_digits = setting.most_digits = most ? 2 : plan->digits;
    if (crowded == 0) break;
  }
  // A search with offsets scans some of its queries a second time.
  if (scan.searches.front().offsets != nullptr) return;
  counters.pruned.Add(asked - scan.queries.count());
  (setting.retries() ? counters.fell_back : counters.exact).Add(scan.queries.count());
}

}  // namespace vecreduce::ops
