// Cuts the tasks of a segmented launch into turns for threads, and those into blocks. No result
// depends on how.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/reduce/cpu/block.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels::cpu {

inline constexpr int64_t kTileElements = 1 << 16;

// The first row of a segment, or for `segments` the end of the last.
inline int64_t StartOf(const SegmentedTask& task, int64_t segment) {
  return task.offsets ? task.offsets[segment] : std::min(segment * task.length, task.rows);
}

// One thread's turn: some columns of either a run of short segments or some pieces of a long one.
// With inner == 1, a long tile's `width` counts neighbouring segments of one length instead.
struct Tile {
  const SegmentedTask* task;
  bool in_place;  // FoldsInPlace
  int64_t first_column;
  int width;
  int64_t segment;
  int64_t count;  // of segments or pieces
  // For a long segment: where the partial results of these columns start, [pieces, width].
  int64_t partials = -1;
  int64_t first_piece = 0;

  bool is_long() const { return partials >= 0; }
  // Dividing a vector while it is in the cache saves reading it from memory twice.
  bool is_finished_at_once() const { return !is_long() || (task->normalized && count == pieces()); }
  int abreast() const { return task->inner == 1 ? width : 1; }
  int64_t rows() const { return StartOf(*task, segment + 1) - StartOf(*task, segment); }
  int64_t pieces() const { return CeilDiv(rows(), kPieceTerms); }
};

class TilePlan {
 public:
  TilePlan(const Segmented& args, int threads);

  std::vector<Tile> tiles;
  int64_t partials = 0;
  int64_t work = 0;  // in elements

 private:
  // Each returns the number of segments that it took.
  int64_t AddLong(Tile tile);
  int64_t AddShort(Tile tile);
};

// A block lasts until the next is cut.
class BlockCutter {
 public:
  explicit BlockCutter(const Tile& tile) : tile_(tile), task_(*tile.task) {}

  // As many of a tile's short segments as fit a block.
  Block Segments(int64_t first);
  // A piece of its long segment. Up to `most` whole ones come together, as streams for the loops.
  Block Pieces(int64_t first, int64_t most);

 private:
  static constexpr int kSegments = 1024;  // few enough for their results to stay in the cache

  // The most rows that a block may span from `first_row` on, with inner == 1.
  int64_t MostRows(int64_t first_row) const;

  const Tile& tile_;
  const SegmentedTask& task_;
  int spaced_ = 0;  // how many of `bounds_` are multiples of the task's `length`
  int32_t bounds_[kSegments + 1];
};

}  // namespace vecreduce::kernels::cpu
