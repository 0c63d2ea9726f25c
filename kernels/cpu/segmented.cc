// Shares the vectors of a segmented launch among threads. A vector of up to one piece is finished
// where it is read. The pieces of longer ones are read apart, joined in a second launch and, for
// Normalize, divided in a third.
#include "kernels/segmented.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/context.h"
#include "kernels/cpu/segmented_folds.h"

namespace vecreduce::kernels::cpu {
namespace {

// Scheduling. Retune freely: no result depends on these.
constexpr int64_t kTileElements = 1 << 16;
constexpr int64_t kRowsPerSegment = 8;  // what a segment costs beyond its rows

// The first row of a segment, or for `segments` the end of the last.
int64_t StartOf(const SegmentedTask& task, int64_t segment) {
  return task.offsets ? task.offsets[segment] : std::min(segment * task.length, task.rows);
}

// The first of the numbers in [begin, end) for which `reached` holds, or `end`.
template <typename Predicate>
int64_t FirstWhere(int64_t begin, int64_t end, Predicate reached) {
  while (begin < end) {
    const int64_t middle = begin + (end - begin) / 2;
    if (reached(middle)) {
      end = middle;
    } else {
      begin = middle + 1;
    }
  }
  return begin;
}

// One thread's turn: some columns of either a run of short segments or some pieces of a long one.
struct Tile {
  const SegmentedTask* task;
  int64_t first_column;
  int width;
  int64_t segment;
  int64_t count;  // of segments or pieces
  // For a long segment: where the partial results of these columns start, [width, pieces].
  int64_t partials = -1;
  int64_t first_piece = 0;

  bool is_long() const { return partials >= 0; }
  int64_t rows() const { return StartOf(*task, segment + 1) - StartOf(*task, segment); }
  int64_t pieces() const { return CeilDiv(rows(), kPieceTerms); }
};

struct Plan {
  std::vector<Tile> tiles;
  int64_t partials = 0;
  int64_t work = 0;  // in elements

  void Add(const SegmentedTask& task) {
    for (int64_t column = 0; column < task.inner; column += kBlockVectors) {
      const auto width = static_cast<int>(std::min<int64_t>(kBlockVectors, task.inner - column));
      for (int64_t segment = 0; segment < task.segments;) {
        const Tile tile{&task, column, width, segment, 1};
        segment += tile.rows() > kPieceTerms ? AddLong(tile) : AddShort(tile);
      }
    }
    work += (task.rows + task.segments * kRowsPerSegment) * task.inner;
  }

  // Each returns the number of segments that it took.
  int64_t AddLong(Tile tile) {
    const int64_t step = CeilDiv(kTileElements, int64_t{kPieceTerms} * tile.width);
    tile.partials = partials;
    partials += tile.pieces() * tile.width;
    for (; tile.first_piece < tile.pieces(); tile.first_piece += step) {
      tile.count = std::min(step, tile.pieces() - tile.first_piece);
      tiles.push_back(tile);
    }
    return 1;
  }

  int64_t AddShort(Tile tile) {
    const SegmentedTask& task = *tile.task;
    const auto cost = [&](int64_t s) { return StartOf(task, s) + s * kRowsPerSegment; };
    const int64_t limit = cost(tile.segment) + kTileElements / tile.width;
    int64_t end =
        FirstWhere(tile.segment + 1, task.segments, [&](int64_t s) { return cost(s) >= limit; });
    // Stop at the first long segment. Each step passes all the segments that end within a piece.
    for (int64_t s = tile.segment; s < end;) {
      const int64_t reach = StartOf(task, s) + kPieceTerms;
      const int64_t next =
          FirstWhere(s, end, [&](int64_t t) { return StartOf(task, t + 1) > reach; });
      if (next == s) end = s;
      s = next;
    }
    tile.count = end - tile.segment;
    tiles.push_back(tile);
    return tile.count;
  }
};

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
    if (phase == Phase::kJoin) return JoinPieces();
    for (int64_t piece = tile_.first_piece; piece < tile_.first_piece + tile_.count; ++piece) {
      if (phase == Phase::kRead) {
        folder_.Summarize(PieceBlock(piece));
        for (int v = 0; v < tile_.width; ++v) PiecesOf(v)[piece] = folder_.Get(v);
      } else {
        for (int v = 0; v < tile_.width; ++v) folder_.Set(v, PiecesOf(v)[0]);
        folder_.Normalize(PieceBlock(piece));
      }
    }
  }

 private:
  void FoldShortSegments() {
    const int64_t end = tile_.segment + tile_.count;
    for (int64_t segment = tile_.segment; segment < end;) {
      const int64_t first_row = StartOf(task_, segment);
      const int segments = FillBounds(segment, task_.inner == 1 ? end - segment : 1);
      const Block block{first_row,         tile_.first_column,
                        bounds_[segments], segments * tile_.width,
                        bounds_,           longest_};
      folder_.Summarize(block);
      folder_.Finish(block.vectors, segment * task_.inner + tile_.first_column);
      if (task_.normalized) folder_.Normalize(block);
      WriteLengths(segment, segments);
      segment += segments;
    }
  }

  // Takes as many of the `available` segments as fit a block.
  int FillBounds(int64_t segment, int64_t available) {
    const int64_t first_row = StartOf(task_, segment);
    const auto most = static_cast<int>(std::min<int64_t>(available, kBlockVectors));
    const auto count = static_cast<int>(FirstWhere(1, most, [&](int64_t s) {
      return StartOf(task_, segment + s + 1) - first_row > kPieceTerms;
    }));
    if (task_.offsets) {
      const int64_t* offsets = task_.offsets + segment;
      for (int s = 0; s < count; ++s) bounds_[s] = static_cast<int32_t>(offsets[s] - first_row);
    } else {
      const auto length = static_cast<int32_t>(StartOf(task_, segment + 1) - first_row);
      for (int s = 0; s < count; ++s) bounds_[s] = s * length;
    }
    bounds_[count] = static_cast<int32_t>(StartOf(task_, segment + count) - first_row);
    int longest = 0;
    for (int s = 0; s < count; ++s) longest = std::max(longest, bounds_[s + 1] - bounds_[s]);
    longest_ = longest;
    return count;
  }

  // Leaves each whole vector's result in place of its first piece's.
  void JoinPieces() {
    for (int v = 0; v < tile_.width; ++v) {
      PiecesOf(v)[0] = folder_.Join(PiecesOf(v));
      folder_.Set(v, PiecesOf(v)[0]);
    }
    folder_.Finish(tile_.width, tile_.segment * task_.inner + tile_.first_column);
    WriteLengths(tile_.segment, 1);
  }

  void WriteLengths(int64_t first, int count) const {
    if (!task_.lengths || tile_.first_column != 0) return;
    for (int64_t s = first; s < first + count; ++s) {
      task_.lengths[s] = StartOf(task_, s + 1) - StartOf(task_, s);
    }
  }

  Block PieceBlock(int64_t piece) {
    const int64_t begin = piece * kPieceTerms;
    bounds_[0] = 0;
    bounds_[1] = static_cast<int32_t>(std::min<int64_t>(kPieceTerms, tile_.rows() - begin));
    return {StartOf(task_, tile_.segment) + begin,
            tile_.first_column,
            bounds_[1],
            tile_.width,
            bounds_,
            longest_};
  }

  std::span<Partial<Wide<T>>> PiecesOf(int vector) const {
    const int64_t pieces = tile_.pieces();
    return {partials_ + tile_.partials + vector * pieces, static_cast<size_t>(pieces)};
  }

  const Tile& tile_;
  const SegmentedTask& task_;
  Partial<Wide<T>>* partials_;
  BlockFolder<T> folder_;
  int longest_ = kPieceTerms;
  int32_t bounds_[kBlockVectors + 1];
};

void RunTile(const Tile& tile, Phase phase, DType accumulator, std::byte* partials) {
  // In single precision, a variance loses data that lie close together, and a product's lanes can
  // overflow where the whole does not.
  const bool needs_double = tile.task->fold == Fold::kVariance || tile.task->fold == Fold::kProduct;
  if (accumulator == DType::kInt64) {
    TileWorker<int64_t>(tile, accumulator, partials).Run(phase);
  } else if (accumulator == DType::kFloat64 || needs_double) {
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
  cpu::Plan plan;
  for (const SegmentedTask& task : args.tasks) plan.Add(task);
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

  std::erase_if(plan.tiles, [](const Tile& tile) { return !tile.is_long(); });
  std::vector<Tile> firsts = plan.tiles;
  std::erase_if(firsts, [](const Tile& tile) { return tile.first_piece != 0; });
  run(Phase::kJoin, firsts);

  std::erase_if(plan.tiles, [](const Tile& tile) { return !tile.task->normalized; });
  run(Phase::kNormalize, plan.tiles);
}

}  // namespace vecreduce::kernels
