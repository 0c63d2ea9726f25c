// How the CUDA backend cuts a SegmentedTask into blocks. It is plain C++, tested without a GPU.
//
// The order of a reduction: a vector is cut into runs of RunLength consecutive elements, counted
// from its own start. One thread folds a run from left to right. Runs are then merged pairwise,
// 0 with 1, 2 with 3, then the pairs likewise. Every aligned power-of-two span of runs is a subtree
// of that tree, so all the rest of this file is scheduling, and may be retuned without moving a
// bit.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/portable.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels::cuda {

// Editing this changes the last bits of answers. It is odd so that the runs of neighbouring
// threads start in different banks of shared memory.
VR_HOST_DEVICE constexpr int RunLength(int accumulator_bytes) {
  return accumulator_bytes == 4 ? 33 : 17;
}

inline constexpr int kBlockThreadsLog2 = 8;
inline constexpr int kBlockThreads = 1 << kBlockThreadsLog2;
// Along a row, a chunk has one run for each thread of the widest group.
inline constexpr int kWidestGroupLog2 = 7;
// Four tiles fit a multiprocessor of an H100, and one fits a T4's.
inline constexpr int kTileBytes = (53 << 10) - 128;
// The lean kernel keeps up with memory on less, and memory is faster with fewer reads in flight.
inline constexpr int kLeanTileBytes = 34 << 10;
// A tile is held from the start of its first cache line, so that warps move whole lines.
inline constexpr int kLineBytes = 128;
inline constexpr int kMaxChunksPerTile = 6;
inline constexpr int kMaxPassesPerTile = 16;
inline constexpr int kMaxRunsPerThreadLog2 = 4;
// A block leaves the memory idle while it searches offsets or waits for a norm. From this many
// tiles on, that is worth launches of its own.
inline constexpr int kTilesForExtraLaunch = 2048;
inline constexpr int kPartialsPerMerger = 16;  // for each thread of the launch that merges

// Where a tile of a ragged task begins.
struct Boundary {
  int64_t segment;
  int64_t row;
  int64_t chunk;
};

// How the states of a long vector's chunks, its partials, are merged, and how Normalize then gets
// back to its elements.
enum class LongVectors : uint8_t {
  // The last block to arrive merges. Each tile has a second block, after all the first, to scale.
  kMergeOnArrival,
  // A launch of its own merges, and another scales. Only without `offsets`.
  kMergeLater,
  // Each block keeps its tile until all partials are there, merges them for itself and scales.
  kHoldTile,
};

// A vector longer than `chunk` is long. A piece is a short vector, or a chunk of a long one.
struct PlannedTask : SegmentedTask {
  int32_t chunk = 0;
  int32_t chunks = 1;      // in each vector, without `offsets`
  int32_t lanes_log2 = 0;  // threads that share a piece, unless each piece's length decides
  // When inner is 1: pieces in a tile; with `offsets`, elements plus segments that start in it.
  int32_t per_tile = 0;
  int32_t shared_bytes = 0;
  // If not 0, rows would all start in a few banks of shared memory, and each gets 16 bytes of gap
  // after it. The value is 2^20 over the 16-byte vectors in a row, rounded up: see Gapped.
  int32_t gap_factor = 0;
  // With gaps: this many tiles ahead, a block asks the L2 cache to start reading.
  int32_t prefetch_tiles = 0;
  // Whether the task has a launch to itself, of a kernel without the code for options.
  bool lean = false;

  int64_t tiles = 0;
  LongVectors long_vectors = LongVectors::kMergeOnArrival;
  int64_t slots = 0;  // for partials

  int64_t first_block = 0;
  int64_t first_merge_block = 0;
  Boundary* boundaries = nullptr;  // tiles + 1 of them, if found ahead
  void* partials = nullptr;
  uint32_t* arrivals = nullptr;  // a counter for each slot; zeroed unless kMergeLater

  int64_t blocks() const {
    const bool twice =
        normalized != nullptr && slots > 0 && long_vectors == LongVectors::kMergeOnArrival;
    return twice ? 2 * tiles : tiles;
  }

  // With kMergeLater, a team of threads in one block merges a span of one vector's partials.
  VR_HOST_DEVICE int team_log2() const {
    return std::min(CeilLog2((chunks + kPartialsPerMerger - 1) / kPartialsPerMerger),
                    int{kBlockThreadsLog2});
  }
  VR_HOST_DEVICE int team_span() const { return kPartialsPerMerger << team_log2(); }
  VR_HOST_DEVICE int teams_per_vector() const { return (chunks - 1) / team_span() + 1; }
  int64_t merge_blocks() const {
    if (long_vectors != LongVectors::kMergeLater) return 0;
    return CeilDiv(segments * teams_per_vector() * inner, kBlockThreads >> team_log2());
  }
};

// The slot of a long vector's first partial. With `offsets` it needs no prefix sum: a vector that
// covers k whole chunks has at most 2k partials, and the next starts at least k chunks later.
VR_HOST_DEVICE int64_t FirstSlot(const PlannedTask& task, int64_t segment, int64_t begin) {
  return task.offsets != nullptr ? 2 * (begin / task.chunk) : segment * task.chunks;
}

// The place in shared memory of a tile's 16-byte vector.
VR_HOST_DEVICE uint32_t Gapped(uint32_t vector, uint32_t gap_factor) {
  return vector + ((vector * gap_factor) >> 20);
}

namespace plan_internal {

inline void SetChunk(PlannedTask& task, int chunk) {
  task.chunk = chunk;
  if (task.offsets != nullptr) {
    task.slots = task.rows > chunk ? 2 * CeilDiv(task.rows, chunk) * task.inner : 0;
  } else if (task.length > chunk) {
    task.chunks = static_cast<int32_t>(CeilDiv(task.length, chunk));
    task.slots = task.segments * task.chunks * task.inner;
  }
}

inline void PlanRows(PlannedTask& task, int run, int multiprocessors) {
  SetChunk(task, run << kWidestGroupLog2);
  const int size = SizeOf(task.dtype);
  const bool may_hold = task.normalized != nullptr && task.slots > 0;
  const int tile_bytes = task.lean && size == 4 && !may_hold ? kLeanTileBytes : kTileBytes;
  const int capacity = std::min(tile_bytes / size, kMaxChunksPerTile * task.chunk);
  int64_t bytes = std::min<int64_t>(capacity, task.rows) * size;
  if (task.offsets != nullptr) {
    task.per_tile = capacity - task.chunk;
    task.tiles = CeilDiv(task.rows + task.segments, task.per_tile);
  } else {
    const int piece = static_cast<int>(std::clamp<int64_t>(task.length, 1, task.chunk));
    task.lanes_log2 = CeilLog2(CeilDiv(piece, run));
    const bool gaps = piece * size % 32 == 0 && piece % 16 == 0 && task.lanes_log2 < 4;
    if (gaps) {
      task.gap_factor = static_cast<int32_t>(CeilDiv(1 << 20, piece * size / 16));
      task.prefetch_tiles = multiprocessors;
    }
    const int pitch = piece * size + (gaps ? 16 : 0);
    const int per_pass = kBlockThreads >> task.lanes_log2;
    task.per_tile = std::min(capacity * size / pitch, per_pass * kMaxPassesPerTile);
    // A last pass that is mostly idle takes as long as a full one.
    if (2 * (task.per_tile % per_pass) < per_pass && task.per_tile > per_pass) {
      task.per_tile -= task.per_tile % per_pass;
    }
    task.tiles = CeilDiv(task.segments * task.chunks, task.per_tile);
    bytes = std::min<int64_t>(task.per_tile, task.segments * task.chunks) * pitch;
  }
  task.shared_bytes = static_cast<int32_t>(bytes + kLineBytes + 16);
}

inline void PlanColumns(PlannedTask& task, int run, bool merges_later) {
  const int64_t typical = task.offsets != nullptr ? task.rows / task.segments : task.length;
  const int across_log2 = std::min(CeilLog2(task.inner), 5);
  task.lanes_log2 = std::min(CeilLog2(CeilDiv(typical, run)), kBlockThreadsLog2 - across_log2);
  // As much work for a thread as leaves this many blocks, and at least 8 runs in a chunk. Memory is
  // faster with short blocks, but each that merges on arrival waits as it ends.
  const int blocks = merges_later ? 32'768 : 8192;
  const int64_t runs = task.rows * task.inner / run;
  const int per_thread_log2 = std::clamp(CeilLog2(runs / kBlockThreads / blocks),
                                         std::max(3 - task.lanes_log2, 0), kMaxRunsPerThreadLog2);
  SetChunk(task, run << (task.lanes_log2 + per_thread_log2));
  const int64_t later_chunks = task.slots > 0 ? CeilDiv(task.rows, task.chunk) : 0;
  const int64_t pieces =
      task.offsets != nullptr ? task.segments + later_chunks : task.segments * task.chunks;
  task.tiles = CeilDiv(pieces * task.inner, kBlockThreads >> task.lanes_log2);
  task.shared_bytes = kBlockThreads * kStateBytes;
}

inline LongVectors PlanLongVectors(const PlannedTask& task, int multiprocessors) {
  if (task.normalized == nullptr) return LongVectors::kMergeLater;
  // Blocks that hold a tile may wait for blocks that have yet to start. Even eight kernels at once,
  // with one block on each multiprocessor, must leave room for those.
  const int64_t tiles_per_vector = CeilDiv(task.chunks, task.per_tile) + 1;
  if (tiles_per_vector <= multiprocessors / 8 && task.chunks <= 1 << kWidestGroupLog2) {
    return LongVectors::kHoldTile;
  }
  return task.lean || task.tiles >= kTilesForExtraLaunch ? LongVectors::kMergeLater
                                                         : LongVectors::kMergeOnArrival;
}

}  // namespace plan_internal

// Whether every element counts once, from where it lies.
VR_HOST_DEVICE bool IsPlain(const SegmentedTask& task) {
  return task.all_count_once() && task.order == nullptr;
}

// Fills all but the task's place in its batch. The task has at least one vector, and is `alone` if
// it shares its launch with no other.
inline PlannedTask Plan(const SegmentedTask& given, DType accumulator, int multiprocessors,
                        bool alone) {
  PlannedTask task{given};
  task.length = std::min(task.length, task.rows);
  const int run = RunLength(SizeOf(accumulator));
  const bool uniform = task.offsets == nullptr;
  const bool scales_columns = task.inner > 1 && task.normalized != nullptr;
  task.lean =
      alone && uniform && IsPlain(task) && accumulator == DType::kFloat32 && !scales_columns;
  if (task.inner > 1) {
    plan_internal::PlanColumns(task, run, /*merges_later=*/uniform && !scales_columns);
  } else {
    plan_internal::PlanRows(task, run, multiprocessors);
  }
  if (uniform && task.slots > 0 && !scales_columns) {
    task.long_vectors = plan_internal::PlanLongVectors(task, multiprocessors);
  }
  return task;
}

}  // namespace vecreduce::kernels::cuda
