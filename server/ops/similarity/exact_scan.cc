// Searches by scoring every column: Pairwise, a step that drops what is not allowed, and Select.
// For a few columns or candidates, a GPU does all three in one kernel. A scan that collects has one
// step after Pairwise instead.
#include <utility>

#include "kernels/search/allowed.h"
#include "kernels/search/matches.h"
#include "kernels/search/resolve.h"
#include "kernels/search/steps.h"
#include "kernels/select/select.h"
#include "server/ops/similarity/scan.h"

namespace vecreduce::ops {
namespace {

using kernels::Interval;
using kernels::Queries;
using kernels::Ranking;
using kernels::Search;

// Some queries of a scan against some of its columns.
struct Part {
  const Scan* scan;
  Queries queries;
  Interval window;
  Ranking ranking;  // for a window that has not all the columns: where its best go
};

// The launches that some parts share.
class Steps {
 public:
  explicit Steps(device::Workspace& workspace) : workspace_(workspace) {}

  void Add(const Part& part) {
    const Scan& scan = *part.scan;
    const int64_t lines = part.queries.count();
    const int64_t length = part.window.size();
    const bool less_is_closer = scan.less_is_closer();
    dtype_ = scan.score_dtype();
    const kernels::Scores scores = {workspace_.ScratchBytes(lines * length * SizeOf(dtype_)),
                                    dtype_};
    const int64_t* candidates = scan.listed ? ListCandidates(part) : nullptr;
    if (length > 0) Score(part, candidates, scores);

    const kernels::Numbers columns = scan.columns.Part(part.window.begin, length);
    if (scan.collects) return collects_.push_back({part.queries, less_is_closer, scores, columns});
    const auto leaves_out = [&](const Search& each) {
      return (each.allowed != nullptr && !scan.all_allowed) || each.skips_self;
    };
    if (!scan.listed && std::ranges::any_of(scan.searches, leaves_out))
      sifts_.push_back({part.queries, scores, columns});

    const Ranking ranking = part.ranking.k > 0 ? part.ranking : FinalRanking(part);
    selects_.push_back(ranking.Of(scores, lines, length, less_is_closer));
    selects_.back().ids = candidates;
    selects_.back().id_limit = scan.corpus.count;
    selects_.back().index_base = part.window.begin;
    selects_.back().names = part.ranking.k > 0 ? nullptr : scan.columns.list;
  }

  void Launch() {
    LaunchEach(workspace_, points_);
    LaunchEach(workspace_, candidates_);
    if (!scores_.empty()) workspace_.Launch(kernels::Pairwise{dtype_, scores_});
    LaunchEach(workspace_, collects_);
    LaunchEach(workspace_, sifts_);
    workspace_.Launch(kernels::Select{dtype_, selects_});
    LaunchEach(workspace_, deliveries_);
  }

 private:
  // The search that the part's queries are consecutive ones of, if there is such.
  static const Search* OnlySearch(const Part& part) {
    const bool only = part.scan->searches.size() == 1 && part.queries.numbers.list == nullptr;
    return only ? part.scan->searches.data() : nullptr;
  }

  const int64_t* ListCandidates(const Part& part) {
    using Task = kernels::DistinctCandidatesTask;
    const int64_t lines = part.queries.count();
    const int64_t length = part.window.size();
    candidates_.push_back({part.queries, length, part.scan->corpus.count,
                           workspace_.Scratch<int64_t>(lines * length),
                           workspace_.ZeroedScratch<uint32_t>(lines << Task::TableBits(length))});
    return candidates_.back().rows;
  }

  void Score(const Part& part, const int64_t* candidates, kernels::Scores scores) {
    const Scan& scan = *part.scan;
    const int64_t lines = part.queries.count();
    kernels::PairwiseTask task = {
        .metric = scan.metric,
        .queries = {.dtype = scan.query_dtype(), .count = lines, .width = scan.corpus.width},
        .corpus = scan.corpus,
        .columns = scan.columns.count,
        .query_window = {0, lines},
        .column_window = part.window,
        .scores = scores.data,
        .scores_hold_window = true};
    if (scan.listed || scan.columns.list != nullptr) {
      task.pairing = kernels::Pairing::kListed;
      task.lists = {.entries = scan.listed ? candidates : scan.columns.list,
                    .stride = scan.listed ? scan.columns.count : 0};
    }
    if (const Search* search = OnlySearch(part)) {
      const int64_t first = part.queries.numbers.first;
      task.queries.data = search->queries.row(first);
      if (search->queries.stats != nullptr) task.queries.stats = search->queries.stats + first;
    } else {
      points_.push_back({part.queries, workspace_.Scratch<const std::byte*>(lines)});
      task.query_vectors = points_.back().vectors;
    }
    scores_.push_back(task);
  }

  // The results themselves if Select can write those, and otherwise scratch to deliver them from.
  Ranking FinalRanking(const Part& part) {
    const Scan& scan = *part.scan;
    const Search* search = OnlySearch(part);
    if (search != nullptr) {
      const int64_t first = (part.queries.numbers.first - search->first_line) * scan.k;
      return {search->scores.From(first), search->indices + first, scan.k, scan.k};
    }
    const int64_t k = std::clamp<int64_t>(scan.columns.count, 1, scan.k);
    const Ranking ranking = Ranking::In(workspace_, dtype_, part.queries.count(), k, k);
    deliveries_.push_back({part.queries, scan.k, ranking});
    return ranking;
  }

  device::Workspace& workspace_;
  DType dtype_ = DType::kFloat32;  // of the scores, which a batch has in common
  std::vector<kernels::PointAtQueriesTask> points_;
  std::vector<kernels::DistinctCandidatesTask> candidates_;
  std::vector<kernels::PairwiseTask> scores_;
  std::vector<kernels::CollectTask> collects_;
  std::vector<kernels::SiftTask> sifts_;
  std::vector<kernels::SelectTask> selects_;
  std::vector<kernels::DeliverTask> deliveries_;
};

void Run(device::Workspace& workspace, std::span<const Part> parts) {
  if (parts.empty()) return;
  const device::Workspace::ScratchScope scope(workspace);
  Steps steps(workspace);
  for (const Part& part : parts) steps.Add(part);
  steps.Launch();
}

// A line of `merging` holds the best so far, and then the best of the latest window.
void RunInWindows(device::Workspace& workspace, Pacer& pacer, const Scan& scan,
                  const Queries& queries, const ExactPlan& plan) {
  const device::Workspace::ScratchScope scope(workspace);
  const DType dtype = scan.score_dtype();
  const int64_t lines = queries.count();
  const int64_t k = std::min(scan.k, scan.columns.count);
  Ranking merging = Ranking::In(workspace, dtype, lines, k, 2 * k);
  Ranking merged = Ranking::In(workspace, dtype, lines, k, 2 * k);
  for (int64_t begin = 0; begin < scan.columns.count; begin += plan.across) {
    const Interval window = {begin, std::min(begin + plan.across, scan.columns.count)};
    const double cost = plan.pair_cost * static_cast<double>(lines * window.size());
    if (!pacer.Spend(cost) || !scan.Wanted()) return;
    const Ranking latest = {merging.scores.From(k), merging.indices + k, k, 2 * k};
    const Part part = {&scan, queries, window, begin == 0 ? merging : latest};
    Run(workspace, {&part, 1});
    if (begin == 0) continue;

    const device::Workspace::ScratchScope inner(workspace);
    kernels::SelectTask merge = merged.Of(merging.scores, lines, 2 * k, scan.less_is_closer());
    merge.ids = merging.indices;
    workspace.Launch(kernels::Select{dtype, {&merge, 1}});
    std::swap(merging, merged);
  }
  LaunchOne(workspace, kernels::DeliverTask{queries, scan.k, merging, scan.columns.list});
}

kernels::Resolve DirectResolve(const Scan& scan) {
  return {.metric = scan.metric,
          .corpus = scan.corpus,
          .queries = scan.queries,
          .query_dtype = scan.query_dtype(),
          .k = scan.k,
          .survivors = scan.columns.count,
          .in_blocks = true,
          .columns = scan.columns,
          .listed = scan.listed};
}

bool CanRunDirectly(const Scan& scan) {
  return scan.on_gpu && !scan.collects && scan.corpus.count <= kernels::kMaxSketchRows;
}

// False if the other way is faster.
bool RunDirectly(device::Workspace& workspace, Pacer& pacer, const Scan& scan, bool alone) {
  if (!CanRunDirectly(scan)) return false;
  const std::optional<double> cost = DirectCost(scan.pairs(), scan.k, alone);
  if (!cost) return false;
  // A query may need up to 12 bytes for each of its candidates, to find those that repeat.
  const int64_t fitting = kPassBytes / 2 / (scan.listed ? 12 * scan.columns.count : 1);
  const int64_t height =
      std::max(std::min(static_cast<int64_t>(2 * kSliceBytes / *cost), fitting), int64_t{512});
  for (int64_t first = 0; first < scan.queries.count() && scan.Wanted(); first += height) {
    const Queries some = scan.queries.Part(first, std::min(height, scan.queries.count() - first));
    if (!pacer.Spend(*cost * static_cast<double>(some.count()))) break;
    const device::Workspace::ScratchScope scope(workspace);
    kernels::Resolve resolve = DirectResolve(scan);
    resolve.queries = some;
    workspace.Launch(resolve);
  }
  return true;
}

}  // namespace

int64_t ScanIfFew(device::Workspace& workspace, const Scan& scan, const int64_t* count) {
  const int64_t most = CanRunDirectly(scan) ? MostColumnsToRisk(scan.pairs(), scan.k) : 0;
  if (most == 0) return -1;
  kernels::Resolve resolve = DirectResolve(scan);
  resolve.survivors = resolve.columns.count = most;
  resolve.column_count = count;
  workspace.Launch(resolve);
  return most;
}

void ScanExactly(device::Workspace& workspace, Pacer& pacer, std::span<const Scan> scans) {
  std::vector<Part> waiting;
  int64_t waiting_bytes = 0;
  for (const Scan& scan : scans) {
    if (RunDirectly(workspace, pacer, scan, scans.size() == 1)) continue;
    const ExactPlan plan =
        scan.collects ? ExactPlan::Collecting(scan.pairs()) : ExactPlan(scan.pairs(), scan.k);
    for (int64_t first = 0; first < scan.queries.count() && scan.Wanted(); first += plan.height) {
      const Queries some =
          scan.queries.Part(first, std::min(plan.height, scan.queries.count() - first));
      if (plan.across < scan.columns.count && !scan.collects) {
        RunInWindows(workspace, pacer, scan, some, plan);
        continue;
      }
      for (int64_t part = 0; part == 0 || part * plan.across < scan.columns.count; ++part) {
        const Interval window = Interval{0, scan.columns.count}.Part(part, plan.across);
        const double cost = plan.pair_cost * static_cast<double>(some.count() * window.size());
        if (!pacer.Fits(cost) || waiting_bytes + plan.scratch_bytes > kPassBytes / 2) {
          Run(workspace, std::exchange(waiting, {}));
          waiting_bytes = 0;
        }
        if (!pacer.Spend(cost)) return;
        if (!scan.Wanted()) break;
        waiting.push_back({&scan, some, window});
        waiting_bytes += plan.scratch_bytes;
      }
    }
  }
  Run(workspace, waiting);
}

}  // namespace vecreduce::ops
