#include "kernels/reduce/cpu/tiles.h"

#include <utility>

#include "kernels/reduce/cpu/folds.h"

namespace vecreduce::kernels::cpu {
namespace {

constexpr int64_t kRowsPerSegment = 3;  // what a segment costs beyond its rows
constexpr int kSegmentsInStep = 4;      // long ones that share a tile, as streams for the loops

// Vectors of one term lie end to end, whichever way the matrix is read.
SegmentedTask Flattened(SegmentedTask task) {
  const bool weighs_rows =
      task.weights && task.weights_layout != SegmentedTask::Weights::kPerElement;
  if (task.inner > 1 && task.length == 1 && !task.offsets && !task.order && !task.lengths &&
      !weighs_rows) {
    task.segments = task.rows *= std::exchange(task.inner, 1);
  }
  return task;
}

}  // namespace

TilePlan::TilePlan(const Segmented& args, int threads)
    : threads_(threads), tasks_(args.tasks.size()) {
  std::ranges::transform(args.tasks, tasks_.begin(), Flattened);
  for (const SegmentedTask& task : tasks_) Add(task, FoldsInPlace(task, args.accumulator));
}

void TilePlan::Add(const SegmentedTask& task, bool in_place) {
  const int64_t columns = TileColumns(task, in_place);
  for (int64_t column = 0; column < task.inner; column += columns) {
    const auto width = static_cast<int>(std::min(columns, task.inner - column));
    for (int64_t segment = 0; segment < task.segments;) {
      const Tile tile{&task, in_place, column, width, segment, 1};
      segment += tile.rows() > kPieceTerms ? AddLong(tile) : AddShort(tile);
    }
  }
  work += (task.rows + task.segments * kRowsPerSegment) * task.inner;
}

// A tile's part of each row is a stream, so wider is faster while every thread has a tile.
int64_t TilePlan::TileColumns(const SegmentedTask& task, bool in_place) const {
  if (!in_place) return kBufferedColumns;
  const int64_t down = std::max(task.segments, CeilDiv(task.rows, kPieceTerms));
  int64_t columns = kBlockVectors;
  while (columns > kBufferedColumns && CeilDiv(task.inner, columns) * down < threads_) {
    columns /= 2;
  }
  return columns;
}

int64_t TilePlan::AddLong(Tile tile) {
  const SegmentedTask& task = *tile.task;
  if (task.inner == 1 && !task.offsets && !task.normalized &&
      task.length <= tile.MostRows(StartOf(task, tile.segment)) / kSegmentsInStep) {
    tile.width = kSegmentsInStep;
  }
  const int64_t step = CeilDiv(kTileElements, int64_t{kPieceTerms} * tile.width);
  tile.partials = partials;
  partials += tile.pieces() * tile.width;
  for (; tile.first_piece < tile.pieces(); tile.first_piece += step) {
    tile.count = std::min(step, tile.pieces() - tile.first_piece);
    tiles.push_back(tile);
  }
  return tile.segments_abreast();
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

}  // namespace vecreduce::kernels::cpu
