#include "kernels/reduce/cpu/tiles.h"

#include "kernels/core/work_list.h"

namespace vecreduce::kernels::cpu {
namespace {

constexpr int64_t kRowsPerSegment = 3;  // what a segment costs beyond its rows
constexpr int kSegmentsInStep = 4;      // long ones that share a tile, as streams for the loops

// The first of the numbers in [begin, end) for which `reached` holds, or `end`.
int64_t FirstWhere(int64_t begin, int64_t end, const auto& reached) {
  if (begin >= end || !reached(end - 1)) return std::max(begin, end);  // which is common
  return begin + CountWhile(end - begin, [&](int64_t i) { return !reached(begin + i); });
}

// A tile's part of each row is a stream, so wider is faster while every thread has a tile.
int64_t TileColumns(const SegmentedTask& task, bool in_place, int threads) {
  if (!in_place) return kBufferedColumns;
  const int64_t down = std::max(task.segments, CeilDiv(task.rows, kPieceTerms));
  int64_t columns = kBlockVectors;
  while (columns > kBlockVectors / 4 && CeilDiv(task.inner, columns) * down < threads) columns /= 2;
  return columns;
}

}  // namespace

TilePlan::TilePlan(const Segmented& args, int threads) {
  for (const SegmentedTask& task : args.tasks) {
    const bool in_place = FoldsInPlace(task, args.accumulator);
    const int64_t columns = TileColumns(task, in_place, threads);
    for (int64_t column = 0; column < task.inner; column += columns) {
      const auto width = static_cast<int>(std::min(columns, task.inner - column));
      for (int64_t segment = 0; segment < task.segments;) {
        const Tile tile{&task, in_place, column, width, segment, 1};
        segment += tile.rows() > kPieceTerms ? AddLong(tile) : AddShort(tile);
      }
    }
    work += (task.rows + task.segments * kRowsPerSegment) * task.inner;
  }
}

int64_t TilePlan::AddLong(Tile tile) {
  const SegmentedTask& task = *tile.task;
  const int64_t reach = StartOf(task, tile.segment) + kSegmentsInStep * task.length + kLanes;
  if (tile.in_place && task.inner == 1 && !task.offsets && !task.normalized && reach <= task.rows) {
    tile.width = kSegmentsInStep;
  }
  const int64_t step = CeilDiv(kTileElements, int64_t{kPieceTerms} * tile.width);
  tile.partials = partials;
  partials += tile.pieces() * tile.width;
  for (; tile.first_piece < tile.pieces(); tile.first_piece += step) {
    tile.count = std::min(step, tile.pieces() - tile.first_piece);
    tiles.push_back(tile);
  }
  return tile.abreast();
}

int64_t TilePlan::AddShort(Tile tile) {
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

Block BlockCutter::Segments(int64_t first) {
  const int64_t first_row = StartOf(task_, first);
  const auto row_of = [&](int64_t s) { return StartOf(task_, first + s) - first_row; };
  const int room = tile_.width == task_.inner ? std::max(kSegments / tile_.width, 1) : 1;
  const int64_t most = std::min<int64_t>(tile_.segment + tile_.count - first, room);
  const int64_t most_rows =
      task_.normalized || task_.inner > 1 ? kPieceTerms / tile_.width : MostRows(first_row);
  auto count =
      static_cast<int>(FirstWhere(1, most, [&](int64_t s) { return row_of(s + 1) > most_rows; }));
  int longest = 0;
  if (task_.offsets) {
    for (int s = 0; s <= count; ++s) bounds_[s] = static_cast<int32_t>(row_of(s));
    for (int s = 0; s < count; ++s) longest = std::max(longest, bounds_[s + 1] - bounds_[s]);
  } else {
    // Only a task's last segment may be short, so the bounds of one block serve the next.
    longest = static_cast<int>(row_of(1));
    for (int s = spaced_; s < count; ++s) bounds_[s] = s * longest;
    spaced_ = count;
    bounds_[count] = static_cast<int32_t>(row_of(count));
  }
  if (task_.inner > 1 && longest > kLeafTerms) {  // then it has a block to itself
    int shorts = 0;
    while (bounds_[shorts + 1] - bounds_[shorts] <= kLeafTerms) ++shorts;
    count = std::max(shorts, 1);
  }
  return {first_row, tile_.first_column, tile_.width, count, bounds_, longest};
}

Block BlockCutter::Pieces(int64_t first, int64_t most) {
  const int64_t position = first * kPieceTerms;
  const int64_t first_row = StartOf(task_, tile_.segment) + position;
  const int64_t left = tile_.rows() - position;
  const int64_t whole =
      tile_.width > 1 || task_.inner > 1 ? 1 : std::min(left, MostRows(first_row)) / kPieceTerms;
  const int abreast = tile_.abreast();
  const int count = abreast * static_cast<int>(std::clamp<int64_t>(whole, 1, most));
  const auto rows = static_cast<int>(std::min<int64_t>(left, kPieceTerms));
  for (int s = 0; s <= count; ++s) bounds_[s] = s * rows;
  const int64_t gap = abreast > 1 ? tile_.rows() - rows : 0;
  return {first_row, tile_.first_column, tile_.width / abreast, count, bounds_, rows, position,
          gap};
}

int64_t BlockCutter::MostRows(int64_t first_row) const {
  return std::max<int64_t>(tile_.in_place ? task_.rows - kLanes - first_row : 0, kPieceTerms);
}

}  // namespace vecreduce::kernels::cpu
