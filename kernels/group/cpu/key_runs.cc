// The kernels that compare each key with the one before it.
#include "kernels/group/cpu/key_runs.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/core/work_list.h"
#include "kernels/group/cpu/key_summary.h"

namespace vecreduce::kernels {
namespace {

constexpr int64_t kTileRows = 64 << 10;

int64_t TilesOf(const Keys& keys) { return CeilDiv(keys.rows, kTileRows); }

// Calls `visit(row)` for the rows of a tile, but for row 0, which has none before it. Whole
// vectors of lanes come first, in a loop that the compiler can give to SIMD.
constexpr int kLanes = 8;
template <typename Visit>
void ForEachLaterRow(const Keys& keys, int64_t tile, const Visit& visit) {
  int64_t row = std::max<int64_t>(tile * kTileRows, 1);
  const int64_t end = std::min((tile + 1) * kTileRows, keys.rows);
  for (; row + kLanes <= end; row += kLanes) {
#pragma GCC unroll kLanes
    for (int lane = 0; lane < kLanes; ++lane) visit(row + lane);
  }
  for (; row < end; ++row) visit(row);
}

KeySummary SummarizeTile(const Keys& keys, int64_t tile) {
  // From the row before the tile, to see a fall between the two.
  const int64_t begin = std::max<int64_t>(tile * kTileRows - 1, 0);
  return cpu::SummarizeRows(keys, begin, std::min((tile + 1) * kTileRows, keys.rows));
}

// These two leave out the run that row 0 begins.
int64_t CountHeads(const Keys& keys, int64_t tile) {
  return VisitKeys(keys, [&](const auto* data) {
    int32_t heads = 0;
    ForEachLaterRow(keys, tile, [&](int64_t row) { heads += data[row] != data[row - 1] ? 1 : 0; });
    return heads;
  });
}

int64_t Plus(int64_t base, int64_t key) {
  return static_cast<int64_t>(static_cast<uint64_t>(base) + static_cast<uint64_t>(key));
}

void WriteRuns(const cpu::RunsTask& task, int64_t tile, int64_t run, int64_t end_run) {
  VisitKeys(task.keys, [&, groups = task.groups, base = task.base](const auto* data) {
    // Every row is written in the next run's place, and only a head keeps it: no branch to miss.
    for (int64_t row = std::max<int64_t>(tile * kTileRows, 1); run < end_run; ++row) {
      groups.keys[run] = Plus(base, data[row]);
      groups.offsets[run] = row;
      run += data[row] != data[row - 1] ? 1 : 0;
    }
  });
}

}  // namespace

void Launch(const SummarizeKeys& args, cpu::Context& context) {
  const WorkList<Keys> tiles(context.runner, args.tasks, TilesOf);
  std::vector<KeySummary> partial(tiles.items);
  context.Start(tiles.items, [&](int64_t tile, int /*worker*/) {
    partial[tile] = SummarizeTile(tiles[tile].task, tiles[tile].number);
  });
  std::fill_n(args.summaries, args.tasks.size(), KeySummary{});
  for (int64_t tile = 0; tile < tiles.items; ++tile) {
    KeySummary& summary = args.summaries[&tiles[tile].task - tiles.tasks];
    summary = {std::max(summary.low_key, partial[tile].low_key),
               std::max(summary.high_key, partial[tile].high_key),
               std::max(summary.falls, partial[tile].falls)};
  }
}

void cpu::FindRuns(std::span<const RunsTask> tasks, Context& context) {
  if (tasks.empty()) return;
  const WorkList<RunsTask> tiles(context.runner, tasks,
                                 [](const RunsTask& task) { return TilesOf(task.keys); });
  std::vector<int64_t> heads(tiles.items);
  context.Start(tiles.items, [&](int64_t tile, int /*worker*/) {
    heads[tile] = CountHeads(tiles[tile].task.keys, tiles[tile].number);
  });

  std::vector<int64_t> first_runs;
  for (const RunsTask& task : tasks) {
    int64_t runs = 0;
    if (task.keys.rows > 0) {
      task.groups.keys[0] =
          VisitKeys(task.keys, [&](const auto* data) { return Plus(task.base, *data); });
      task.groups.offsets[runs++] = 0;
    }
    for (int64_t tile = 0; tile < TilesOf(task.keys); ++tile) {
      first_runs.push_back(runs);
      runs += heads[first_runs.size() - 1];
    }
    task.groups.offsets[runs] = task.keys.rows;
    *task.count = runs;
  }

  context.Start(tiles.items, [&](int64_t tile, int /*worker*/) {
    WriteRuns(tiles[tile].task, tiles[tile].number, first_runs[tile],
              first_runs[tile] + heads[tile]);
  });
}

}  // namespace vecreduce::kernels
