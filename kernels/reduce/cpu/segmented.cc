// Shares the vectors of a segmented launch among threads. A vector of up to one piece is finished
// where it is read, and so is one to normalize that fits a tile. The pieces of longer ones are read
// apart, joined in a second launch and, for Normalize, divided in a third.
#include "kernels/reduce/segmented.h"

#include <algorithm>
#include <vector>

#include "kernels/core/cpu/context.h"
#include "kernels/reduce/cpu/folds.h"
#include "kernels/reduce/cpu/tiles.h"

namespace vecreduce::kernels::cpu {
namespace {

constexpr int kBlockSegments = 1024;  // few enough for their results to stay in the nearest cache

enum class Phase : uint8_t { kRead, kJoin, kNormalize };

template <typename T>
class TileWorker {
 public:
  TileWorker(const Tile& tile, DType accumulator, std::byte* partials)
      : tile_(tile),
        task_(*tile.task),
        partials_(reinterpret_cast<Partial<Wide<T>>*>(partials)),
        folder_(task_, accumulator) {}

  void Run(Phase phase) {
    if (!tile_.is_long()) return FoldShortSegments();
    const bool at_once = tile_.is_finished_at_once();
    if (at_once || phase == Phase::kRead) ReadPieces();
    if (at_once || phase == Phase::kJoin) JoinPieces();
    if (at_once || phase == Phase::kNormalize) NormalizePieces();
  }

 private:
  void FoldShortSegments() {
    const int64_t end = tile_.segment + tile_.count;
    for (int64_t segment = tile_.segment; segment < end;) {
      const int64_t first_row = StartOf(task_, segment);
      const int segments = FillBounds(segment, end - segment);
      const Block block{first_row, tile_.first_column, tile_.width, segments, bounds_, longest_};
      folder_.Summarize(block);
      folder_.Finish(block.vectors(), segment * task_.inner + tile_.first_column);
      if (task_.normalized) folder_.Normalize(block);
      WriteLengths(segment, segments);
      segment += segments;
    }
  }

  // Takes as many of the `available` segments as fit a block.
  int FillBounds(int64_t segment, int64_t available) {
    const int64_t first_row = StartOf(task_, segment);
    const int room = tile_.width == task_.inner ? std::max(kBlockSegments / tile_.width, 1) : 1;
    const auto most = static_cast<int>(std::min<int64_t>(available, room));
    const int64_t most_rows =
        task_.normalized || task_.inner > 1 ? kPieceTerms / tile_.width : tile_.MostRows(first_row);
    auto count = static_cast<int>(FirstWhere(1, most, [&](int64_t s) {
      return StartOf(task_, segment + s + 1) - first_row > most_rows;
    }));
    if (task_.inner > 1) count = std::max(ShortSegments(segment, count), 1);
    if (task_.offsets) {
      CopyBounds(task_.offsets + segment, count);
    } else {
      SpaceBounds(static_cast<int>(StartOf(task_, segment + count) - first_row), count);
    }
    return count;
  }

  // How many of `count` segments come before the first whose columns are not short.
  int ShortSegments(int64_t segment, int count) const {
    const int longest = ShortColumnRows(tile_.width);
    if (!task_.offsets) return task_.length <= longest ? count : 0;
    const int64_t* offsets = task_.offsets + segment;
    int s = 0;
    while (s < count && offsets[s + 1] - offsets[s] <= longest) ++s;
    return s;
  }

  void CopyBounds(const int64_t* offsets, int count) {
    for (int s = 0; s <= count; ++s) bounds_[s] = static_cast<int32_t>(offsets[s] - offsets[0]);
    int longest = 0;
    for (int s = 0; s < count; ++s) longest = std::max(longest, bounds_[s + 1] - bounds_[s]);
    longest_ = longest;
  }

  // Only a task's last segment may be short, so the bounds of one block serve the next.
  void SpaceBounds(int rows, int count) {
    const auto length = static_cast<int>(std::min<int64_t>(task_.length, rows));
    for (int s = spaced_; s < count; ++s) bounds_[s] = s * length;
    spaced_ = count;
    bounds_[count] = rows;
    longest_ = length;
  }

  void ReadPieces() {
    const int64_t end = tile_.first_piece + tile_.count;
    for (int64_t piece = tile_.first_piece; piece < end;) {
      const int pieces = PiecesInStep(piece, end - piece);
      folder_.Summarize(PieceBlock(piece, pieces));
      for (int p = 0; p < pieces; ++p, ++piece) {
        for (int v = 0; v < tile_.width; ++v) PiecesOf(v)[piece] = folder_.Get(p * tile_.width + v);
      }
    }
  }

  // A vector that has its tile to itself offers its whole pieces to the loops as streams.
  int PiecesInStep(int64_t piece, int64_t available) const {
    if (task_.inner > 1 || tile_.width > 1) return 1;
    const int64_t begin = piece * kPieceTerms;
    const int64_t rows =
        std::min(tile_.rows() - begin, tile_.MostRows(StartOf(task_, tile_.segment) + begin));
    return static_cast<int>(std::clamp<int64_t>(rows / kPieceTerms, 1, available));
  }

  void NormalizePieces() {
    for (int v = 0; v < tile_.width; ++v) folder_.Set(v, PiecesOf(v)[0]);
    for (int64_t p = 0; p < tile_.count; ++p) {
      folder_.Normalize(PieceBlock(tile_.first_piece + p, 1));
    }
  }

  // Leaves each whole vector's result in place of its first piece's.
  void JoinPieces() {
    for (int v = 0; v < tile_.width; ++v) {
      PiecesOf(v)[0] = folder_.Join(PiecesOf(v));
      folder_.Set(v, PiecesOf(v)[0]);
    }
    folder_.Finish(tile_.width, tile_.segment * task_.inner + tile_.first_column);
    WriteLengths(tile_.segment, tile_.segments_abreast());
  }

  void WriteLengths(int64_t first, int count) const {
    if (!task_.lengths || tile_.first_column != 0) return;
    for (int64_t s = first; s < first + count; ++s) {
      task_.lengths[s] = StartOf(task_, s + 1) - StartOf(task_, s);
    }
  }

  Block PieceBlock(int64_t piece, int pieces) {
    const int64_t begin = piece * kPieceTerms;
    const int64_t first_row = StartOf(task_, tile_.segment) + begin;
    const auto rows = static_cast<int>(std::min<int64_t>(kPieceTerms, tile_.rows() - begin));
    const int abreast = tile_.segments_abreast();
    const int segments = pieces * abreast;
    for (int s = 0; s <= segments; ++s) bounds_[s] = s * rows;
    const int64_t gap = abreast > 1 ? tile_.rows() - rows : 0;
    return {first_row, tile_.first_column, tile_.width / abreast, segments, bounds_, rows, gap};
  }

  std::span<Partial<Wide<T>>> PiecesOf(int vector) const {
    const int64_t pieces = tile_.pieces();
    return {partials_ + tile_.partials + vector * pieces, static_cast<size_t>(pieces)};
  }

  const Tile& tile_;
  const SegmentedTask& task_;
  Partial<Wide<T>>* partials_;
  BlockFolder<T> folder_;
  int longest_ = 0;
  int spaced_ = 0;  // how many of `bounds_` SpaceBounds has set
  int32_t bounds_[kBlockSegments + 1];
};

void RunTile(const Tile& tile, Phase phase, DType accumulator, std::byte* partials) {
  const DType working = WorkingDType(*tile.task, accumulator);
  if (working == DType::kInt64) {
    TileWorker<int64_t>(tile, accumulator, partials).Run(phase);
  } else if (working == DType::kFloat64) {
    TileWorker<double>(tile, accumulator, partials).Run(phase);
  } else {
    TileWorker<float>(tile, accumulator, partials).Run(phase);
  }
}

}  // namespace
}  // namespace vecreduce::kernels::cpu

namespace vecreduce::kernels {

void Launch(const Segmented& args, cpu::Context& context) {
  using cpu::Phase;
  using cpu::Tile;
  cpu::TilePlan plan(args, context.pool.threads());
  static_assert(sizeof(cpu::Partial<double>) == sizeof(cpu::Partial<int64_t>));
  std::byte* partials =
      plan.partials ? context.runner.ScratchBytes(plan.partials * sizeof(cpu::Partial<double>))
                    : nullptr;

  const auto run = [&](Phase phase, std::span<const Tile> tiles) {
    if (tiles.empty()) return;
    // Waking a thread takes longer than a tile's worth of work.
    const size_t together = plan.work <= cpu::kTileElements ? tiles.size() : 1;
    context.Start(static_cast<int64_t>(tiles.size() / together), [&](int64_t turn, int) {
      for (const Tile& tile : tiles.subspan(turn * together, together)) {
        RunTile(tile, phase, args.accumulator, partials);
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
