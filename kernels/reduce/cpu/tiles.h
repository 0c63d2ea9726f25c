// Cuts the tasks of a segmented launch into turns for threads. No result depends on how.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/reduce/cpu/loops.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels::cpu {

inline constexpr int64_t kTileElements = 1 << 16;

// The first row of a segment, or for `segments` the end of the last.
inline int64_t StartOf(const SegmentedTask& task, int64_t segment) {
  return task.offsets ? task.offsets[segment] : std::min(segment * task.length, task.rows);
}

// The first of the numbers in [begin, end) for which `reached` holds, or `end`.
template <typename Predicate>
int64_t FirstWhere(int64_t begin, int64_t end, Predicate reached) {
  if (begin < end && !reached(end - 1)) return end;  // which is common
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
// With inner == 1, a long tile's `width` counts neighbouring segments of one length instead.
struct Tile {
  const SegmentedTask* task;
  bool in_place;  // FoldsInPlace
  int64_t first_column;
  int width;
  int64_t segment;
  int64_t count;  // of segments or pieces
  // For a long segment: where the partial results of these columns start, [width, pieces].
  int64_t partials = -1;
  int64_t first_piece = 0;

  bool is_long() const { return partials >= 0; }
  // Dividing a vector while it is in the cache saves reading it from memory twice.
  bool is_finished_at_once() const { return !is_long() || (task->normalized && count == pieces()); }
  int segments_abreast() const { return task->inner == 1 ? width : 1; }
  int64_t rows() const { return StartOf(*task, segment + 1) - StartOf(*task, segment); }
  int64_t pieces() const { return CeilDiv(rows(), kPieceTerms); }

  // The most rows that a block may span from `first_row` on, with inner == 1.
  int64_t MostRows(int64_t first_row) const {
    return std::max<int64_t>(in_place ? task->rows - kLanes - first_row : 0, kPieceTerms);
  }
};

class TilePlan {
 public:
  TilePlan(const Segmented& args, int threads);
  TilePlan(const TilePlan&) = delete;  // tiles point into it
  TilePlan& operator=(const TilePlan&) = delete;

  std::vector<Tile> tiles;
  int64_t partials = 0;
  int64_t work = 0;  // in elements

 private:
  void Add(const SegmentedTask& task, bool in_place);
  int64_t TileColumns(const SegmentedTask& task, bool in_place) const;
  // Each returns the number of segments that it took.
  int64_t AddLong(Tile tile);
  int64_t AddShort(Tile tile);

  const int threads_;
  std::vector<SegmentedTask> tasks_;
};

}  // namespace vecreduce::kernels::cpu
