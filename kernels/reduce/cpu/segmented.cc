// Shares the vectors of a segmented launch among threads. A vector of up to one piece is finished
// where it is read, and so is one to normalize that fits a tile. The pieces of longer ones are read
// apart, joined in a second launch and, for Normalize, divided in a third.
#include "kernels/reduce/segmented.h"

#include <algorithm>
#include <vector>

#include "kernels/core/cpu/context.h"
#include "kernels/reduce/cpu/folder.h"
#include "kernels/reduce/cpu/tiles.h"
#include "kernels/reduce/operators.h"
#include "kernels/reduce/ranking.h"

namespace vecreduce::kernels {
namespace cpu {
namespace {

enum class Phase : uint8_t { kRead, kJoin, kNormalize };

template <typename Op>
void RunTile(const Op& op, const Tile& tile, Phase phase, std::byte* partials) {
  const SegmentedTask& task = *tile.task;
  BlockCutter cutter(tile);
  BlockFolder<Op> folder(task);
  if (!tile.is_long()) {
    for (int64_t segment = tile.segment; segment < tile.segment + tile.count;) {
      const Block block = cutter.Segments(segment);
      folder.Fold(block, [&](const auto& state_of) {
        folder.Finish(block, segment * task.inner + tile.first_column, state_of,
                      [&](int s) { return block.length(s); });
        if (task.normalized) folder.Normalize(block, state_of);
      });
      segment += block.segments;
    }
    return;
  }

  // [pieces, width]. Joining leaves the states of whole vectors in the first row.
  auto* states = reinterpret_cast<typename Op::State*>(partials + tile.partials * kStateBytes);
  const auto joined = [&](int v) { return states[v]; };
  const int width = tile.width;
  const int64_t end = tile.first_piece + tile.count;
  const bool at_once = tile.is_finished_at_once();
  for (int64_t piece = tile.first_piece; (at_once || phase == Phase::kRead) && piece < end;) {
    const Block block = cutter.Pieces(piece, end - piece);
    folder.Fold(block, [&](const auto& state_of) {
      for (int v = 0; v < block.vectors(); ++v) states[piece * width + v] = state_of(v);
    });
    piece += block.vectors() / width;
  }
  if (at_once || phase == Phase::kJoin) {
    const int64_t count = tile.pieces() * width;
    for (int64_t step = width; step < count; step *= 2) {
      for (int64_t row = 0; row + step < count; row += 2 * step) {
        for (int64_t i = row; i < row + width; ++i)
          states[i] = op.Merge(states[i], states[i + step]);
      }
    }
    folder.Finish(cutter.Pieces(0, 1), tile.segment * task.inner + tile.first_column, joined,
                  [rows = tile.rows()](int) { return rows; });
  }
  if (at_once || phase == Phase::kNormalize) {
    for (int64_t piece = tile.first_piece; piece < end; ++piece) {
      folder.Normalize(cutter.Pieces(piece, 1), joined);
    }
  }
}

template <typename Acc>
void RunTile(const Tile& tile, Phase phase, std::byte* partials) {
  const SegmentedTask& task = *tile.task;
  const auto run = [&](const auto& op) __attribute__((noinline)) {  // each has a large frame
    RunTile(op, tile, phase, partials);
  };
  const FoldKind kind = TraitsOf(task.fold)->kind;
  if (kind == FoldKind::kReduction) return reduce::Reductions<Acc>::Visit(task, run);
  if constexpr (reduce::kIsFloat<Acc>) {
    if (kind == FoldKind::kNorm) return run(reduce::Norm<Acc, double>{task});
    if (task.weights) return run(reduce::WeightedArgExtreme<Acc>{task});
  }
  run(reduce::ArgExtreme<Acc>{task});
}

}  // namespace
}  // namespace cpu

void Launch(const Segmented& args, cpu::Context& context) {
  using cpu::Phase;
  using cpu::Tile;
  cpu::TilePlan plan(args, context.pool.threads());
  std::byte* partials =
      plan.partials ? context.runner.ScratchBytes(plan.partials * kStateBytes) : nullptr;

  const auto run = [&](Phase phase, std::span<const Tile> tiles) {
    if (tiles.empty()) return;
    // Waking a thread takes longer than a tile's worth of work.
    const size_t together = plan.work <= cpu::kTileElements ? tiles.size() : 1;
    context.Start(static_cast<int64_t>(tiles.size() / together), [&](int64_t turn, int) {
      for (const Tile& tile : tiles.subspan(turn * together, together)) {
        if (args.accumulator == DType::kFloat32) cpu::RunTile<float>(tile, phase, partials);
        if (args.accumulator == DType::kFloat64) cpu::RunTile<double>(tile, phase, partials);
        if (args.accumulator == DType::kInt64) cpu::RunTile<int64_t>(tile, phase, partials);
      }
    });
  };
  run(Phase::kRead, plan.tiles);

  std::erase_if(plan.tiles, [](const Tile& tile) { return tile.is_finished_at_once(); });
  std::vector<Tile> firsts = plan.tiles;
  std::erase_if(firsts, [](const Tile& tile) { return tile.first_piece != 0; });
  run(Phase::kJoin, firsts);

  std::erase_if(plan.tiles, [](const Tile& tile) { return !tile.task->normalized; });
  run(Phase::kNormalize, plan.tiles);
}

}  // namespace vecreduce::kernels
