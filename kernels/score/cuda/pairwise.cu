// Gives each task the way of scoring that suits its shape, and launches each way once. All follow
// pair_score.cuh, so the choice changes no bit.
#include "kernels/score/pairwise.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

#include "kernels/core/cuda/context.h"
#include "kernels/core/work_list.h"
#include "kernels/score/cuda/byte_tile.cuh"
#include "kernels/score/cuda/pair_score.cuh"
#include "kernels/score/cuda/tile.cuh"

namespace vecreduce::kernels {
namespace cuda {
namespace {

using Blocks = InlineWorkList<PairwiseTask>;

// By rising number of pairs. The first few are bound by memory, and the last by arithmetic.
using FloatTiles = std::tuple<Tile<float, 1, 32, 1, 1, 64, 16>, Tile<float, 1, 64, 4, 2, 32, 8>,
                              Tile<float, 1, 64, 8, 2, 32, 8>, Tile<float, 4, 32, 4, 4, 32, 4>,
                              Tile<float, 8, 4, 4, 8, 32, 3, 4>, Tile<float, 8, 16, 4, 8, 32, 3>,
                              Tile<float, 16, 16, 8, 8, 32, 1, 1, 128>>;
using DoubleTiles =
    std::tuple<Tile<double, 1, 32, 1, 1, 32, 16>, Tile<double, 1, 64, 4, 1, 32, 8>,
               Tile<double, 8, 4, 4, 4, 16, 3, 4>, Tile<double, 8, 16, 4, 4, 16, 3>>;

struct TileSize {
  int held;
  int swept;
  bool may_hold_rows;
  int bytes = 0;
  bool splits_vectors = false;
  bool overlaps = false;
};

constexpr int kTeamThreads = 128;
constexpr int kTeams = kTeamThreads / kTeamLanes;
// Fewer pairs in a launch, or a shorter list for each query, would leave tiles mostly idle.
constexpr int64_t kFewestTiledPairs = 1 << 14;
constexpr int64_t kShortestTiledList = 12;

// How a task's tiles are dealt to blocks. A block keeps one tile's worth of held vectors, and takes
// every `turns`-th tile of the swept ones, so that tiles past a list's count cost nothing.
struct Sweep {
  static constexpr int64_t kBlocks = 1 << 14;  // enough to share a task out evenly
  static constexpr int64_t kFewRows = 64;
  static constexpr int64_t kBand = 16;

  VR_HOST_DEVICE Sweep(const PairwiseTask& task, TileSize size)
      : holds_rows(size.may_hold_rows && task.SharesRows() && task.pairing != Pairing::kCondensed &&
                   task.column_window.size() <
                       std::min(task.query_window.size(), int64_t{kFewRows})),
        held(holds_rows ? task.column_window : task.query_window),
        swept(holds_rows ? task.query_window : task.column_window),
        held_tiles(CeilDiv(held.size(), size.held)),
        swept_tiles(CeilDiv(swept.size(), size.swept)),
        turns(std::min(swept_tiles, CeilDiv(kBlocks, held_tiles))),
        band(std::min(held_tiles, int64_t{kBand})) {}

  int64_t blocks() const { return RoundUp(held_tiles, band) * turns; }

  bool holds_rows;
  Interval held;
  Interval swept;
  int64_t held_tiles;
  int64_t swept_tiles;
  int64_t turns;
  int64_t band;  // held tiles that sweep side by side, and so share what they read in L2
};

template <typename Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerMultiprocessor)
    TileKernel(const __grid_constant__ Blocks blocks) {
  extern __shared__ uint4 memory[];
  const auto [task, number] = blocks[blockIdx.x];
  const Sweep sweep(task, {Tile::kHeld, Tile::kSwept, Tile::kMayHoldRows});
  const auto block = static_cast<uint32_t>(number);
  const auto band = static_cast<uint32_t>(sweep.band);
  const auto turns = static_cast<uint32_t>(sweep.turns);
  const Interval held = sweep.held.Part(block / band / turns * band + block % band, Tile::kHeld);
  if (held.size() <= 0) return;
  const Interval wanted = task.ColumnsOf(sweep.holds_rows ? sweep.swept.begin : held.begin);
  for (int64_t tile = block / band % turns; tile < sweep.swept_tiles; tile += turns) {
    const Interval swept = sweep.swept.Part(tile, Tile::kSwept);
    const Interval offered = sweep.holds_rows ? held : swept;
    if (offered.begin >= wanted.end) return;
    if (offered.end <= wanted.begin) continue;
    reinterpret_cast<Tile*>(memory)->Score(task, sweep.holds_rows ? swept : held, offered & wanted,
                                           sweep.holds_rows);
  }
}

template <typename Tile>
void LaunchTiles(std::span<const PairwiseTask> tasks, Context& context) {
  if (tasks.empty()) return;
  const Blocks blocks(context.runner, tasks, [](const PairwiseTask& task) {
    return Sweep(task, {Tile::kHeld, Tile::kSwept, Tile::kMayHoldRows}).blocks();
  });
  context.Start(TileKernel<Tile>, blocks.items(), Tile::kThreads, sizeof(Tile), blocks);
}

// A team for each pair.
template <typename T>
__global__ void __launch_bounds__(kTeamThreads, sizeof(T) == 4 ? 8 : 4)
    TeamKernel(const __grid_constant__ Blocks blocks) {
  const auto [task, block] = blocks[blockIdx.x];
  const int64_t pair = block * kTeams + threadIdx.x / kTeamLanes;
  const int64_t query = task.query_window.begin + pair / task.column_window.size();
  const int64_t column = task.column_window.begin + pair % task.column_window.size();
  const Interval own = query < task.query_window.end ? task.ColumnsOf(query) : Interval{};
  const bool wanted = column >= own.begin && column < own.end;
  if (!__any_sync(~0U, wanted)) return;
  const int64_t row = wanted ? task.RowOf(query, column) : -1;
  const T score = ScoreByTeam<T>(
      task.metric, {row >= 0 ? task.Query(query).data : nullptr, task.queries.dtype},
      {row >= 0 ? task.corpus.row(row) : nullptr, task.corpus.dtype}, task.corpus.width);
  if (!wanted || threadIdx.x % kTeamLanes != 0) return;
  static_cast<T*>(task.scores)[task.PlaceOf(query) + column] =
      row >= 0 ? score : std::numeric_limits<T>::quiet_NaN();
}

int64_t PairsOf(const PairwiseTask& task) {
  return task.query_window.size() * task.column_window.size();
}

template <typename T>
void LaunchTeams(std::span<const PairwiseTask> tasks, Context& context) {
  if (tasks.empty()) return;
  const Blocks blocks(context.runner, tasks,
                      [](const PairwiseTask& task) { return CeilDiv(PairsOf(task), kTeams); });
  context.Start(TeamKernel<T>, blocks.items(), kTeamThreads, 0, blocks);
}

// Whether a tile is worth its padding and fits the card, and the launch's `pairs` fill the card.
bool Suits(const TileSize& size, const PairwiseTask& task, const Sweep& sweep, int64_t pairs,
           const Context& context) {
  if (size.bytes > context.max_shared_bytes || 2 * sweep.swept.size() < size.swept) return false;
  if (sweep.held.size() <= (size.held > 4 ? size.held / 2 : 1)) return false;
  // Long vectors are split unless a tile of more pairs fills the card twice.
  const bool is_long = task.corpus.width > 2 * kRunTerms;
  if (size.splits_vectors) return is_long;
  // A block that has its multiprocessor to itself leaves it idle at both ends of a tile.
  if (size.overlaps && !is_long) return false;
  const int rounds = size.overlaps ? 4 : is_long && size.held >= 32 ? 2 : 1;
  return pairs >= int64_t{context.multiprocessors} * size.held * size.swept * rounds;
}

template <typename T, typename... Tiles>
void LaunchEachWay(std::span<const PairwiseTask> tasks, Context& context,
                   std::type_identity<std::tuple<Tiles...>>) {
  constexpr TileSize kSizes[] = {{Tiles::kHeld, Tiles::kSwept, Tiles::kMayHoldRows, sizeof(Tiles),
                                  Tiles::kSplitsVectors, Tiles::kOverlaps}...};
  int64_t pairs = 0;
  for (const PairwiseTask& task : tasks) pairs += PairsOf(task);

  std::vector<PairwiseTask> by_teams;
  std::vector<PairwiseTask> by_bytes;
  std::array<std::vector<PairwiseTask>, sizeof...(Tiles)> by_tiles;
  for (const PairwiseTask& task : tasks) {
    if (PairsOf(task) == 0) continue;
    const Sweep sweep(task, kSizes[0]);
    if (pairs < kFewestTiledPairs || sweep.swept.size() < kShortestTiledList ||
        task.corpus.count == 0 || task.pairing == Pairing::kRowByRow) {
      by_teams.push_back(task);
      continue;
    }
    if (sizeof(T) == sizeof(float) && task.SharesRows() &&
        sizeof(ByteTile) <= context.max_shared_bytes &&
        SuitsTensorCores(task.metric, task.queries.dtype, task.corpus.dtype, task.corpus.width,
                         task.query_window.size(), task.column_window.size())) {
      by_bytes.push_back(task);
      continue;
    }
    size_t way = 0;
    for (size_t next = 1; next < by_tiles.size() && task.SharesRows(); ++next) {
      if (Suits(kSizes[next], task, sweep, pairs, context)) way = next;
    }
    by_tiles[way].push_back(task);
  }
  LaunchTeams<T>(by_teams, context);
  LaunchTiles<ByteTile>(by_bytes, context);
  size_t way = 0;
  (LaunchTiles<Tiles>(by_tiles[way++], context), ...);
}

}  // namespace
}  // namespace cuda

void Launch(const Pairwise& args, cuda::Context& context) {
  if (args.score_dtype == DType::kFloat64) {
    cuda::LaunchEachWay<double>(args.tasks, context, std::type_identity<cuda::DoubleTiles>());
  } else {
    cuda::LaunchEachWay<float>(args.tasks, context, std::type_identity<cuda::FloatTiles>());
  }
}

}  // namespace vecreduce::kernels
