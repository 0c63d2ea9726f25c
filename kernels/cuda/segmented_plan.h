// How the CUDA backend cuts a SegmentedTask into blocks. It is plain C++, tested without a GPU.
//
// The order of a reduction: a vector is cut into runs of RunLength consecutive elements, counted
// from its own start. One thread folds a run from left to right. Runs are then merged pairwise,
// 0 with 1, 2 with 3, then the pairs likewise. Every aligned power-of-two span of runs is a subtree
// of that tree, so all the rest of this file is scheduling, and may be retuned without moving a
// bit.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "kernels/portable.h"
#include "kernels/segmented.h"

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
inline constexpr int kTileBytes = 53 << 10;
inline constexpr int kMaxChunksPerTile = 6;
inline constexpr int kMaxPassesPerTile = 16;
inline constexpr int kMaxRunsPerThreadLog2 = 4;
inline constexpr int kStateBytes = 32;  // room for any fold's state
// A block leaves the memory idle while it searches offsets or merges partials. From this many
// tiles on, a launch before or after does that for all of them.
inline constexpr int kTilesForExtraLaunch = 2048;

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
  // A launch of its own merges, and another scales.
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
  // If not 0, cards with a bulk copy engine load a tile with it, in copies of this size at most.
  int32_t bulk_bytes = 0;

  int64_t tiles = 0;
  LongVectors long_vectors = LongVectors::kMergeOnArrival;
  int64_t slots = 0;  // for partials

  int64_t first_block = 0;
  Boundary* boundaries = nullptr;  // tiles + 1 of them, if found ahead
  void* partials = nullptr;
  uint32_t* arrivals = nullptr;  // one zeroed counter for each slot

  int64_t blocks() const {
    const bool twice =
        normalized != nullptr && slots > 0 && long_vectors == LongVectors::kMergeOnArrival;
    return twice ? 2 * tiles : tiles;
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

inline int CeilLog2(int64_t n) {
  return static_cast<int>(std::bit_width(static_cast<uint64_t>(std::max<int64_t>(n, 1) - 1)));
}

inline void SetChunk(PlannedTask& task, int chunk) {
  task.chunk = chunk;
  if (task.offsets != nullptr) {
    task.slots = task.rows > chunk ? 2 * CeilDiv(task.rows, chunk) * task.inner : 0;
  } else if (task.length > chunk) {
    task.chunks = static_cast<int32_t>(CeilDiv(task.length, chunk));
    task.slots = task.segments * task.chunks * task.inner;
  }
}

inline void PlanRows(PlannedTask& task, int run) {
  SetChunk(task, run << kWidestGroupLog2);
  const int size = SizeOf(task.dtype);
  const int capacity = std::min(kTileBytes / size, kMaxChunksPerTile * task.chunk);
  int64_t bytes = std::min<int64_t>(capacity, task.rows) * size;
  task.bulk_bytes = 2 * kTileBytes;
  if (task.offsets != nullptr) {
    task.per_tile = capacity - task.chunk;
    task.tiles = CeilDiv(task.rows + task.segments, task.per_tile);
  } else {
    const int piece = static_cast<int>(std::clamp<int64_t>(task.length, 1, task.chunk));
    task.lanes_log2 = CeilLog2(CeilDiv(piece, run));
    const bool gaps = piece * size % 32 == 0 && piece % 16 == 0 && task.lanes_log2 < 4;
    if (gaps) {
      task.gap_factor = static_cast<int32_t>(CeilDiv(1 << 20, piece * size / 16));
      task.bulk_bytes = piece * size >= 512 ? piece * size : 0;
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
  // A tile is loaded from the 16-byte boundary before it.
  task.shared_bytes = static_cast<int32_t>(bytes + 32);
}

inline void PlanColumns(PlannedTask& task, int run) {
  const int64_t typical = task.offsets != nullptr ? task.rows / task.segments : task.length;
  const int across_log2 = std::min(CeilLog2(task.inner), 5);
  task.lanes_log2 = std::min(CeilLog2(CeilDiv(typical, run)), kBlockThreadsLog2 - across_log2);
  // As much work for a thread as leaves thousands of blocks, and at least 8 runs in a chunk.
  const int64_t runs = task.rows * task.inner / run;
  const int per_thread_log2 = std::clamp(CeilLog2(runs / kBlockThreads / 8192),
                                         std::max(3 - task.lanes_log2, 0), kMaxRunsPerThreadLog2);
  SetChunk(task, run << (task.lanes_log2 + per_thread_log2));
  const int64_t later_chunks = task.slots > 0 ? CeilDiv(task.rows, task.chunk) : 0;
  const int64_t pieces =
      task.offsets != nullptr ? task.segments + later_chunks : task.segments * task.chunks;
  task.tiles = CeilDiv(pieces * task.inner, kBlockThreads >> task.lanes_log2);
  task.shared_bytes = kBlockThreads * kStateBytes;
}

}  // namespace plan_internal

// Fills all but the task's place in its batch. The task has at least one vector.
inline PlannedTask Plan(const SegmentedTask& given, DType accumulator, int multiprocessors) {
  PlannedTask task{given};
  task.length = std::min(task.length, task.rows);
  const int run = RunLength(SizeOf(accumulator));
  if (task.inner == 1) {
    plan_internal::PlanRows(task, run);
  } else {
    plan_internal::PlanColumns(task, run);
  }
  if (task.slots == 0 || task.inner > 1 || task.offsets != nullptr) return task;

  // Blocks that hold a tile may wait for blocks that have yet to start. Even eight kernels at once,
  // with one block on each multiprocessor, must leave room for those.
  const int64_t tiles_per_vector = CeilDiv(task.chunks, task.per_tile) + 1;
  if (task.normalized != nullptr && tiles_per_vector <= multiprocessors / 8 &&
      task.chunks <= 1 << kWidestGroupLog2) {
    task.long_vectors = LongVectors::kHoldTile;
    task.bulk_bytes = 0;  // a tenth slower here, unlike everywhere else
  } else if (task.tiles >= kTilesForExtraLaunch) {
    task.long_vectors = LongVectors::kMergeLater;
  }
  return task;
}

}  // namespace vecreduce::kernels::cuda
