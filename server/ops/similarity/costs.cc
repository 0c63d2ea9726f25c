#include "server/ops/similarity/costs.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "kernels/search/resolve.h"

namespace vecreduce::ops {
namespace {

using kernels::CeilDiv;
using kernels::Resolve;

// Measured on an H100. A CPU has about the same ratios.
constexpr double kFloat32TermCost = 0.25;
constexpr double kFloat64TermCost = 0.46;
constexpr double kByteTermCost = 0.025;  // on tensor cores
constexpr double kRankingCost = 28;      // writing a score and selecting among such
constexpr double kCollectingCost = 14;   // or holding it against a threshold
constexpr double kSurvivorCost = 700;    // listing and ranking it
constexpr double kCellCost = 36;
constexpr double kQueryCost = 7500;
constexpr double kTeamQueryCost = 1000;
constexpr double kListedCost = 80;   // for a row that a block scores, besides reading it
constexpr double kLaunchCost = 4e7;  // the few launches of a small search

// To replace a plain plan, a fine one must be worth its memory too, and a coarse one the risk of
// another try.
constexpr double kMargin = 1.15;

// It takes about this many blocks to keep a GPU busy.
constexpr double kBlocks = 132;
constexpr double kCacheBytes = 30e6;

// Queries that share one reading of a row in the exact kernels, and in a scan.
constexpr int64_t kTileQueries = 64;
constexpr int64_t kScanQueries = 128;
// The exact kernels take columns in tiles of this many, and this many pairs fill the card once.
constexpr int64_t kTileColumns = 128;
constexpr int64_t kRoundPairs = int64_t{132} * 128 * 128;

double Real(int64_t value) { return static_cast<double>(value); }

// What resolving a query on a GPU costs, besides its cells and its survivors.
double QueryCost(const Pairs& pairs, int64_t k, int64_t survivors) {
  if (!Resolve::InTeams(pairs.queries, k, survivors, pairs.width)) return kQueryCost;
  return kTeamQueryCost + Real(survivors * (pairs.width + 32)) * 0.8;
}

// Scoring a row that is read for one query alone.
double LoneRowCost(const Pairs& pairs) {
  return 200 + std::max(pairs.row_bytes(), 3 * Real(pairs.width));
}

// The same by the query's own block. Rows that are no whole chunks take more instructions.
double ListedRowCost(const Pairs& pairs) {
  const bool cached = pairs.shares_rows && Real(pairs.columns) * pairs.row_bytes() < kCacheBytes;
  const double reading = pairs.row_bytes() * (cached && SizeOf(pairs.dtype) < 8 ? 0.7 : 1.15);
  const double adding = Real(pairs.width) * (pairs.width % 16 == 0 ? 1.1 : 1.7);
  return (kListedCost + std::max(reading, adding)) * std::max(1.0, kBlocks / Real(pairs.queries));
}

// One pair in the exact kernels, which are bound either by its terms or by reading its row.
double ExactScoreCost(const Pairs& pairs) {
  if (pairs.gpu_query_dtype && pairs.shares_rows &&
      kernels::SuitsTensorCores(pairs.metric, *pairs.gpu_query_dtype, pairs.dtype, pairs.width,
                                pairs.queries, pairs.columns)) {
    const double tiled = Real(kernels::RoundUp(pairs.queries, kScanQueries)) *
                         Real(kernels::RoundUp(pairs.columns, kTileColumns));
    return (8 + Real(pairs.width) * kByteTermCost) * tiled / pairs.count();
  }
  const bool narrow = kernels::ScoreDTypeFor(pairs.dtype) == DType::kFloat32;
  const bool subtracts = TraitsOf(pairs.metric).adds_as != kernels::Metric::kDot;
  double term = (narrow ? kFloat32TermCost : kFloat64TermCost) * (subtracts ? 1.25 : 1);
  // The largest tiles are faster, but they need long vectors and many pairs.
  if (narrow && pairs.width > 256 && pairs.count() >= 4 * kRoundPairs &&
      std::min(pairs.queries, pairs.columns) > kTileQueries) {
    term *= subtracts ? 0.9 : 0.68;
  }
  const double sharing = Real(std::clamp<int64_t>(pairs.queries, 1, kTileQueries));
  const double reading = std::max(1.4 * pairs.row_bytes(), 2 * Real(pairs.width)) / sharing;
  return std::max(Real(pairs.width) * term, pairs.shares_rows ? reading : LoneRowCost(pairs));
}

// How many rows survive for the best k of rows in random directions, which is more than usual.
double LikelySurvivors(const Pairs& pairs, int64_t k, Precision precision) {
  // Bounds are as wide as this many deviations of the scores, and the k-th best lies `far` out.
  const double wide =
      (precision == Precision::kFine ? 0.0003 : 0.0145) * std::sqrt(Real(pairs.width));
  const double far = std::sqrt(2 * std::log(std::max(Real(pairs.columns) / Real(k), 1.0)));
  const double excess = std::min(wide * std::max(far - wide / 2, 1.0), 3.0);
  return 1.15 * Real(k) * std::exp(precision == Precision::kCoarse ? 2 * excess : excess) + 2;
}

// The cost of a query, unless all of them cost `allowance` more than the exact kernels would.
std::optional<double> DirectCostIfBelow(const Pairs& pairs, int64_t k, double allowance) {
  constexpr int64_t kMostColumns = 1 << 14;
  if (pairs.count() == 0 || pairs.columns > kMostColumns || pairs.width == 0 ||
      !Resolve::FitsBlock(std::min(k, pairs.columns), pairs.width, pairs.dtype,
                          Resolve::kLeastBlockBytes)) {
    return std::nullopt;
  }
  const double cost =
      QueryCost(pairs, k, pairs.columns) / 2 + Real(pairs.columns) * ListedRowCost(pairs);
  const double exact = pairs.count() * ExactPlan(pairs, k).pair_cost;
  if (cost * Real(pairs.queries) >= exact + allowance) return std::nullopt;
  return cost;
}

bool CanSketch(const Pairs& pairs) {
  return pairs.count() > 0 && pairs.shares_rows && pairs.width > 0 &&
         pairs.width <= kernels::kMaxSketchWidth &&
         TraitsOf(pairs.metric).dot_form != kernels::DotForm::kNone;
}

double LaunchCost(bool on_gpu) { return on_gpu ? kLaunchCost : kLaunchCost / 120; }

double CostOf(const ExactPlan& plan, const Pairs& pairs, bool on_gpu) {
  // A CPU's exact loops come nearer to its limits.
  if (!on_gpu) return pairs.count() * plan.pair_cost * 0.8;
  constexpr double kStartingPairs = 2.5e5;  // a GPU could score them while it gets going
  return pairs.count() * plan.pair_cost + kStartingPairs * Real(pairs.width) * kFloat32TermCost;
}

// Completes a plan that has its precision, and what each query takes after the scan.
void PlanPasses(const Pairs& pairs, const SketchPlan::Setting& setting, double pass_cost,
                SketchPlan& plan) {
  const int64_t pitch = kernels::SketchPitch(pairs.width);
  const double products =
      Real((2 * plan.digits() - 1) * (setting.on_gpu ? kernels::RoundUp(pitch, 128) : pitch));
  plan.row_cost =
      Real(kernels::Sketch<kernels::RowTerms>::BytesPerVector(pairs.width, plan.digits()));
  const double cpu_product = plan.precision == Precision::kCoarse ? 0.029 : 0.05;
  plan.pair_cost = setting.on_gpu ? 1.7 + 0.005 * products : 2 + cpu_product * products;
  plan.query_cost += (setting.on_gpu ? 10 : 20) * Real(pitch);
  plan.bytes_per_query +=
      kernels::Sketch<kernels::QueryTerms>::BytesPerVector(pairs.width, plan.digits());
  plan.height = std::max<int64_t>(
      std::min(kPassBytes / plan.bytes_per_query,
               std::max(static_cast<int64_t>(kSliceBytes / plan.query_cost), 2 * kScanQueries)),
      1);
  if (plan.height > kScanQueries) plan.height -= plan.height % kScanQueries;
  // A little more scratch is better than reading the sketch again for a few queries.
  if (4 * pairs.queries <= 5 * plan.height) plan.height = pairs.queries;

  const int64_t tiled_columns = kernels::RoundUp(pairs.columns, kernels::kTileRows);
  // The exact scan takes launches too.
  plan.cost = Real(CeilDiv(pairs.queries, plan.height)) * pass_cost -
              LaunchCost(setting.on_gpu) / 2 +
              Real(pairs.queries) *
                  (plan.ScanCost(plan.height, tiled_columns) / Real(plan.height) + plan.query_cost);
  if (setting.sketched) return;
  plan.cost += 8 * LaunchCost(setting.on_gpu) +
               Real(pairs.columns) *
                   (pairs.row_bytes() + Real(plan.digits() * pitch) * (setting.on_gpu ? 3 : 20));
}

// Of the plans for each precision, if it costs less than `limit`.
template <typename Planner>
auto Cheapest(const SketchPlan::Setting& setting, double limit, const Planner& plan_for) {
  decltype(plan_for(Precision::kPlain)) best;
  for (const Precision precision : {Precision::kPlain, Precision::kCoarse, Precision::kFine}) {
    if (precision < setting.least || precision > setting.most) continue;
    const auto plan = plan_for(precision);
    if (!plan || plan->cost * (best ? kMargin : 1) >= limit) continue;
    limit = plan->cost;
    best = plan;
  }
  return best;
}

std::optional<PrunePlan> PlanPruning(const Pairs& pairs, int64_t k,
                                     const SketchPlan::Setting& setting, int64_t growth,
                                     Precision precision) {
  const double columns = Real(pairs.columns);
  const double survivors = LikelySurvivors(pairs, k, precision) * Real(growth);
  if (survivors > columns / 2) return std::nullopt;

  // Without blocks, the steps take a dozen launches. A block that barely fits has few threads.
  PrunePlan plan = {{.precision = precision}};
  const double spread_cost = LoneRowCost(pairs) + kSurvivorCost;
  const double listed_cost = ListedRowCost(pairs);
  const double spread_launches = 8 * kLaunchCost;
  plan.in_blocks =
      setting.on_gpu &&
      Resolve::FitsBlock(k + k / 2, pairs.width, pairs.dtype, setting.block_bytes) &&
      (Real(pairs.queries) >= kBlocks ||
       Real(pairs.queries) * survivors * (listed_cost - spread_cost) < spread_launches);
  const double survivor_cost = plan.in_blocks ? listed_cost : spread_cost;

  // Wide cells are fewer to write and to read, but all the columns of a cell survive if two do.
  const double crowding = survivors * survivors / (2 * columns);
  double best = std::cbrt(kCellCost * columns / (2 * crowding * survivor_cost));
  // A few blocks all wait for the one with the most crowded cells.
  if (plan.in_blocks && Real(pairs.queries) < 64 * kBlocks && columns < 16'384 * best) best *= 0.6;
  plan.cell_columns = static_cast<int>(std::bit_floor(static_cast<unsigned>(
      std::clamp<double>(best * 1.3, kernels::Cells::kMinColumns, kernels::kTileRows))));
  plan.survivors = static_cast<int64_t>(survivors + crowding * (plan.cell_columns - 1) *
                                                        (plan.cell_columns - 2));
  const int64_t cells = kernels::RoundUp(pairs.columns, kernels::kTileRows) / plan.cell_columns;
  plan.query_cost = (plan.in_blocks ? QueryCost(pairs, k, plan.survivors) : kQueryCost) +
                    Real(cells) * kCellCost + Real(plan.survivors) * survivor_cost;
  plan.bytes_per_query = cells * int64_t{sizeof(kernels::Cell)} +
                         Resolve::BytesPerQuery(k, plan.survivors, plan.in_blocks);
  PlanPasses(pairs, setting,
             LaunchCost(setting.on_gpu) + (setting.on_gpu && !plan.in_blocks ? spread_launches : 0),
             plan);
  if (growth > 1) plan.cost *= 2;
  return plan;
}

MarkPlan PlanMarking(const Pairs& pairs, int64_t matches, const SketchPlan::Setting& setting,
                     Precision precision) {
  MarkPlan plan = {{.precision = precision}};
  // A GPU takes the rows a band at a time, which its cache holds for the other queries.
  const double sharing = Real(pairs.queries * matches) / Real(pairs.columns);
  const double reading = pairs.row_bytes() * (sharing > 3 ? 0.65 : 1.15);
  const double adding = Real(pairs.width) * (pairs.width % 16 == 0 ? 1.1 : 1.5);
  // The query is read again for every few of its rows.
  const double query_share = 1 + 4 / (Real(matches) + 3);
  plan.marked_cost =
      setting.on_gpu ? kListedCost + std::max(reading, adding) * query_share : LoneRowCost(pairs);
  plan.bytes_per_query = kernels::RoundUp(pairs.columns, kernels::kTileRows) / 8;
  const double marked =
      std::min(LikelySurvivors(pairs, matches, precision) - 2, Real(pairs.columns));
  plan.query_cost = 200 + 3 * Real(plan.bytes_per_query);
  PlanPasses(pairs, setting, 6 * LaunchCost(setting.on_gpu), plan);
  plan.cost += Real(pairs.queries) * marked * plan.marked_cost;
  return plan;
}

// Of ranking without a sketch.
double ExactRankingCost(const Pairs& pairs, int64_t k, bool on_gpu) {
  const double cost = CostOf(ExactPlan(pairs, k), pairs, on_gpu);
  const auto direct = on_gpu ? DirectCost(pairs, k, /*alone=*/true) : std::nullopt;
  return direct ? std::min(cost, *direct * Real(pairs.queries)) : cost;
}

}  // namespace

ExactPlan::ExactPlan(const Pairs& pairs, int64_t k, bool collects) {
  const int score_bytes = SizeOf(kernels::ScoreDTypeFor(pairs.dtype));
  const bool tiled = pairs.shares_rows && std::min(pairs.queries, pairs.columns) >= kTileQueries;
  const double padding =
      tiled ? Real(kernels::RoundUp(pairs.columns, kTileColumns)) / Real(pairs.columns) : 1;
  const double keeping = collects ? kCollectingCost : kRankingCost;
  pair_cost = padding * (ExactScoreCost(pairs) + (k > 0 ? keeping : score_bytes));

  // Lists of candidates are copied and hashed, and large k are sorted.
  const int64_t ranking_bytes = pairs.shares_rows ? 4 : 28;
  const int64_t pair_bytes = k == 0 ? 0 : score_bytes + (collects ? 0 : ranking_bytes);
  // A part fills the device even if its vectors are so long that it then takes longer.
  int64_t most =
      std::max(static_cast<int64_t>(kSliceBytes / pair_cost), kTileQueries * kTileQueries);
  if (k > 0) most = std::min(most, kPassBytes / 2 / pair_bytes);
  // Its last round of tiles should be a full one.
  const auto round =
      static_cast<int64_t>(kRoundPairs / padding) * (score_bytes == sizeof(float) ? 8 : 3) / 8;
  if (most > round) most -= most % round;

  // Narrow parts would spend their time on merging. A query's own candidates are never cut.
  const int64_t kept = std::min(k, pairs.columns);
  const bool whole = k > 0 && !pairs.shares_rows;
  const int64_t wide =
      whole ? pairs.columns : std::min(pairs.columns, std::max<int64_t>(32'768, 16 * kept));
  int64_t fitting = std::max<int64_t>(
      most / std::max<int64_t>(wide < pairs.columns ? wide + 2 * kept : wide, 16), 1);
  if (k > 0)
    fitting = std::clamp<int64_t>(kPassBytes / 2 / 96 / std::max<int64_t>(kept, 1), 1, fitting);
  // Merging many results costs more than lower tiles do.
  const int64_t step =
      kept > 2048 && fitting < 2 * kTileQueries ? kTileQueries / 2 : 2 * kTileQueries;
  const int64_t tiles =
      pairs.shares_rows && fitting >= 8 ? std::max(fitting - fitting % step, step) : fitting;
  height = std::clamp<int64_t>(pairs.queries, 1, tiles);
  across = whole ? pairs.columns : std::max(kernels::RoundUp(most / height, 256), 2 * kept);
  across = std::clamp<int64_t>(pairs.columns, 1, std::max<int64_t>(across, 1));
  scratch_bytes = height * (across * pair_bytes + kept * 96);
}

std::optional<double> DirectCost(const Pairs& pairs, int64_t k, bool alone) {
  // The exact kernels take more launches, and with candidates more still.
  const double launches = pairs.shares_rows ? 1 : 3;
  return DirectCostIfBelow(pairs, k, (alone ? launches : -1) * kLaunchCost);
}

bool ShouldListRows(const Pairs& pairs, int64_t k, const SketchPlan::Setting& setting) {
  const std::optional<PrunePlan> pruned = PrunePlan::IfFaster(pairs, k, setting);
  const double unlisted = pruned ? pruned->cost : ExactRankingCost(pairs, k, setting.on_gpu);
  return unlisted >= (setting.on_gpu ? 5 : 3) * LaunchCost(setting.on_gpu);
}

int64_t MostColumnsToRisk(Pairs pairs, int64_t k) {
  const int64_t rows = pairs.columns;
  for (; pairs.columns > rows / 1024; pairs.columns = pairs.columns * 2 / 3) {
    const std::optional<double> cost = DirectCostIfBelow(pairs, k, 4 * kLaunchCost);
    if (cost && *cost * Real(pairs.queries) < 8 * kLaunchCost) return pairs.columns;
  }
  return 0;
}

std::optional<PrunePlan> PrunePlan::IfFaster(const Pairs& pairs, int64_t k, const Setting& setting,
                                             int64_t growth) {
  if (!CanSketch(pairs)) return std::nullopt;
  return Cheapest(setting, ExactRankingCost(pairs, k, setting.on_gpu), [&](Precision precision) {
    return PlanPruning(pairs, k, setting, growth, precision);
  });
}

std::optional<MarkPlan> MarkPlan::IfFaster(const Pairs& pairs, int64_t matches,
                                           const Setting& setting) {
  if (!CanSketch(pairs)) return std::nullopt;
  return Cheapest(setting, CostOf(ExactPlan::Collecting(pairs), pairs, setting.on_gpu),
                  [&](Precision precision) {
                    return std::optional(PlanMarking(pairs, matches, setting, precision));
                  });
}

MarkPlan::Next MarkPlan::Judge(const Pairs& pairs, int64_t k, int64_t marked, Setting setting,
                               int64_t& matches) const {
  const double each = Real(marked) / Real(pairs.queries);
  // Works LikelySurvivors backwards.
  for (int turn = 0; turn < 3; ++turn) {
    const double share = Real(matches) / (LikelySurvivors(pairs, matches, precision) - 2);
    matches = static_cast<int64_t>(std::max(each * share, 1.0));
  }
  if (k < pairs.columns && matches > 4 * k) return Next::kRank;
  const double scoring = Real(marked) * marked_cost;
  const double exact = CostOf(ExactPlan::Collecting(pairs), pairs, setting.on_gpu);
  const double least = std::min(scoring, exact);
  // The digits may have failed to tell the rows apart, so a cheap finer scan is tried in any case.
  // After coarse queries it need not be as cheap, since it takes no new sketch.
  const Precision finer = Finer(precision);
  const double odds = precision == Precision::kCoarse ? 2 : 8;
  if (finer != precision && (PlanMarking(pairs, matches, setting, finer).cost * kMargin < least ||
                             odds * PlanMarking(pairs, 1, setting, finer).cost < least)) {
    matches = 1;
    return Next::kRefine;
  }
  return scoring < exact ? Next::kScore : Next::kGiveUp;
}

std::optional<SamplePlan> SamplePlan::IfFaster(const Pairs& pairs, int64_t k,
                                               const SketchPlan::Setting& setting) {
  if (k < 512 || 4 * k > pairs.columns || !CanSketch(pairs)) return std::nullopt;
  const std::optional<PrunePlan> pruned = PrunePlan::IfFaster(pairs, k, setting);
  double least = pruned ? pruned->cost : ExactRankingCost(pairs, k, setting.on_gpu);
  std::optional<SamplePlan> best;
  for (int64_t apart = 8; apart <= k / 16; apart *= 2) {
    // The k-th best of all lies beyond this rank of the sample in one search of fifty, or fewer.
    const double deviations = std::sqrt(2 * std::log(50 * Real(pairs.queries))) - 0.6;
    const double expected = Real(k) / Real(apart);
    SamplePlan plan = {apart, static_cast<int64_t>(expected + deviations * std::sqrt(expected)) + 4,
                       1};
    plan.height = std::clamp<int64_t>(MostMatches(setting.on_gpu) / plan.room(), 1, pairs.queries);
    const int64_t passes = CeilDiv(pairs.queries, plan.height);
    plan.height = CeilDiv(pairs.queries, passes);
    Pairs pass = pairs;
    pass.queries = plan.height;
    const std::optional<MarkPlan> marking = MarkPlan::IfFaster(pass, plan.matches(), setting);
    if (!marking) continue;
    const double cost =
        Real(passes) *
        (CostOf(ExactPlan(pass, plan.rank), pass, setting.on_gpu) / Real(apart) + marking->cost +
         Real(plan.height * plan.matches()) * kMatchCost + 8 * LaunchCost(setting.on_gpu));
    if (cost >= least) continue;
    least = cost;
    best = plan;
  }
  return best;
}

double SketchPlan::ScanCost(int64_t queries, int64_t columns) const {
  return Real(columns) * std::max(row_cost, Real(queries) * pair_cost);
}

}  // namespace vecreduce::ops
