#include "server/ops/similarity/costs.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/search/resolve.h"

namespace vecreduce::ops {
namespace {

using kernels::CeilDiv;

// Measured on an H100. A CPU has about the same ratios.
constexpr double kFloat32TermCost = 0.3;
constexpr double kFloat64TermCost = 0.5;
constexpr double kRankingCost = 36;    // writing a score, sifting it and selecting among such
constexpr double kSurvivorCost = 700;  // listing and ranking it
constexpr double kCellCost = 48;
constexpr double kQueryCost = 6000;
constexpr double kListedCost = 150;  // for a row that a block scores, besides reading it
constexpr double kLaunchCost = 5e7;

// It takes about this many blocks to keep a GPU busy.
constexpr double kBlocks = 132;
constexpr double kCacheBytes = 30e6;

// Queries that share one reading of a row in the exact kernels, and in a scan.
constexpr int64_t kTileQueries = 64;
constexpr int64_t kScanQueries = 128;

double Real(int64_t value) { return static_cast<double>(value); }

// Scoring a row that is read for one query alone.
double LoneRowCost(const Pairs& pairs) {
  return 200 + std::max(pairs.row_bytes(), 3 * Real(pairs.width));
}

// The same by the query's own block, if the card has `queries` of those.
double ListedRowCost(const Pairs& pairs, int64_t queries) {
  const bool cached = pairs.shares_rows && Real(pairs.columns) * pairs.row_bytes() < kCacheBytes;
  return (kListedCost + std::max(pairs.row_bytes(), Real(pairs.width)) * (cached ? 0.9 : 1.1)) *
         std::max(1.0, kBlocks / Real(queries));
}

}  // namespace

ExactPlan::ExactPlan(const Pairs& pairs, int64_t k) {
  const int score_bytes = SizeOf(kernels::ScoreDTypeFor(pairs.dtype));
  const double term = score_bytes == sizeof(float) ? kFloat32TermCost : kFloat64TermCost;
  const double terms = Real(pairs.width) * term;
  const double reading =
      pairs.shares_rows
          ? pairs.row_bytes() / Real(std::clamp<int64_t>(pairs.queries, 1, kTileQueries))
          : LoneRowCost(pairs);
  pair_cost = std::max(terms, reading) + (k > 0 ? kRankingCost : score_bytes);

  // Lists of candidates are copied and hashed, and large k are sorted.
  const int64_t pair_bytes = k == 0 ? 0 : score_bytes + (pairs.shares_rows ? 4 : 28);
  // A part fills the device even if its vectors are so long that it then takes longer.
  int64_t most =
      std::max(static_cast<int64_t>(kSliceBytes / pair_cost), kTileQueries * kTileQueries);
  if (k > 0) most = std::min(most, kPassBytes / 2 / pair_bytes);

  // Narrow parts would spend their time on merging. A query's own candidates are never cut.
  const int64_t kept = std::min(k, pairs.columns);
  const bool whole = k > 0 && !pairs.shares_rows;
  const int64_t wide =
      whole ? pairs.columns : std::min(pairs.columns, std::max<int64_t>(32'768, 16 * kept));
  const int64_t fitting = std::max<int64_t>(most / std::max<int64_t>(wide + 2 * kept, 16), 1);
  const int64_t tiles =
      pairs.shares_rows && fitting >= 8 ? kernels::RoundUp(fitting, 2 * kTileQueries) : fitting;
  height = std::clamp<int64_t>(pairs.queries, 1, tiles);
  across = whole ? pairs.columns : std::max(kernels::RoundUp(most / height, 256), 2 * kept);
  across = std::clamp<int64_t>(pairs.columns, 1, std::max<int64_t>(across, 1));
  scratch_bytes = height * (across * pair_bytes + kept * 96);
}

std::optional<double> DirectCost(const Pairs& pairs, int64_t k, bool alone) {
  constexpr int64_t kMostColumns = 1 << 14;
  if (pairs.count() == 0 || pairs.columns > kMostColumns || pairs.width == 0 ||
      pairs.width > kernels::Resolve::kMostDirectWidth ||
      std::min(k, pairs.columns) > kernels::Resolve::kMostDirectK) {
    return std::nullopt;
  }
  const double cost = kQueryCost / 2 + Real(pairs.columns) * ListedRowCost(pairs, pairs.queries);
  const double exact = pairs.count() * ExactPlan(pairs, k).pair_cost;
  if (cost * Real(pairs.queries) >= exact + (alone ? 2 * kLaunchCost : -kLaunchCost)) {
    return std::nullopt;
  }
  return cost;
}

bool ShouldListRows(const Pairs& pairs, bool on_gpu, bool alone) {
  const double least = Real(pairs.columns) * pairs.row_bytes() / 2 +
                       pairs.count() * (2 + pairs.row_bytes() / 200) +
                       Real(pairs.queries) * kQueryCost;
  if (!on_gpu) return least >= kLaunchCost / 50;
  return least >= (alone ? kLaunchCost / 10 : 2 * kLaunchCost);
}

int64_t PrunePlan::LikelySurvivors(const Pairs& pairs, int64_t k) {
  // Bounds are as wide as this many deviations of the scores, and the k-th best lies `far` out.
  const double wide = 0.0145 * std::sqrt(Real(pairs.width));
  const double far = std::sqrt(2 * std::log(std::max(Real(pairs.columns) / Real(k), 1.0)));
  return static_cast<int64_t>(1.4 * Real(k) * std::exp(std::min(wide * far, 3.0))) + 1;
}

std::optional<PrunePlan> PrunePlan::IfFaster(const Pairs& pairs, kernels::Metric metric, int64_t k,
                                             int64_t survivors, Setting setting) {
  if (pairs.queries == 0 || !pairs.shares_rows ||
      TraitsOf(metric).dot_form == kernels::DotForm::kNone || pairs.width == 0 ||
      pairs.width > kernels::kMaxSketchWidth || survivors > pairs.columns / 2) {
    return std::nullopt;
  }
  const double columns = Real(pairs.columns);
  const int64_t pitch = kernels::SketchPitch(pairs.width);

  // Without blocks, the steps take a dozen launches.
  PrunePlan plan{};
  const double spread_cost = LoneRowCost(pairs) + kSurvivorCost;
  const double listed_cost = ListedRowCost(pairs, pairs.queries);
  plan.in_blocks = setting.on_gpu && k <= kernels::Resolve::kMostBlockK &&
                   pairs.width <= kernels::Resolve::kMostBlockWidth &&
                   Real(pairs.queries * survivors) * (listed_cost - spread_cost) < 6 * kLaunchCost;
  const double survivor_cost = plan.in_blocks ? listed_cost : spread_cost;

  // Wide cells are fewer to write and to read, but all the columns of a cell survive if two do.
  const double crowding = Real(survivors) * Real(survivors) / (2 * columns);
  double best = std::cbrt(kCellCost * columns / (2 * crowding * survivor_cost));
  // A few blocks all wait for the one with the most crowded cells.
  if (plan.in_blocks && Real(pairs.queries) < 16 * kBlocks && columns < 16'384 * best) best *= 0.6;
  plan.cell_columns = static_cast<int>(std::bit_floor(static_cast<unsigned>(
      std::clamp<double>(best * 1.3, kernels::Cells::kMinColumns, kernels::kTileRows))));
  plan.survivors =
      survivors + static_cast<int64_t>(crowding * plan.cell_columns * plan.cell_columns);
  const int64_t cells = kernels::RoundUp(pairs.columns, kernels::kTileRows) / plan.cell_columns;

  plan.row_cost = Real(pitch + int64_t{sizeof(kernels::RowTerms)});
  plan.pair_cost = setting.on_gpu ? 1.5 + 0.005 * Real(pitch) : 2 + 0.05 * Real(pitch);
  plan.query_cost = kQueryCost + Real(cells) * kCellCost + Real(plan.survivors) * survivor_cost;
  plan.bytes_per_query = kernels::Sketch<kernels::QueryTerms>::BytesPerVector(pairs.width) +
                         cells * int64_t{sizeof(kernels::Cell)} +
                         kernels::Resolve::BytesPerQuery(k, plan.survivors, plan.in_blocks);
  plan.height = std::max<int64_t>(
      std::min(kPassBytes / plan.bytes_per_query,
               std::max(static_cast<int64_t>(kSliceBytes / plan.query_cost), 2 * kScanQueries)),
      1);
  if (plan.height > kScanQueries) plan.height -= plan.height % kScanQueries;
  // A little more scratch is better than reading the sketch again for a few queries.
  if (4 * pairs.queries <= 5 * plan.height) plan.height = pairs.queries;

  const double launch_cost = setting.on_gpu ? kLaunchCost : kLaunchCost / 150;
  double cost = Real(CeilDiv(pairs.queries, plan.height)) *
                    (launch_cost + plan.ScanCost(plan.height, pairs.columns)) +
                Real(pairs.queries) * plan.query_cost;
  if (!setting.sketched) {
    cost +=
        8 * launch_cost + columns * (pairs.row_bytes() + Real(pitch) * (setting.on_gpu ? 3 : 20));
  }
  if (setting.retry) cost *= 2;
  if (cost >= pairs.count() * ExactPlan(pairs, k).pair_cost) return std::nullopt;
  return plan;
}

double PrunePlan::ScanCost(int64_t queries, int64_t columns) const {
  return Real(columns) * std::max(row_cost, Real(queries) * pair_cost);
}

}  // namespace vecreduce::ops
