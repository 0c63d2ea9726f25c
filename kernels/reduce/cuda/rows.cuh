// The segmented walk when inner is 1. A block copies a stretch of consecutive pieces into shared
// memory, 16 bytes at a time whatever their lengths and alignment. Each piece then gets a group of
// threads, one for each run, and Normalize scales its runs in place and copies the stretch out.
#pragma once

#include "kernels/reduce/cuda/piece.cuh"
#include "kernels/reduce/cuda/shared_tile.cuh"

namespace vecreduce::kernels::cuda {

// With `offsets`, tiles are equal windows over rows plus segments, so that neither long segments
// nor a crowd of empty ones can overload one. This finds the first piece from `key` on. One whole
// warp calls it.
__device__ inline Boundary FindBoundary(const PlannedTask& task, int64_t key) {
  if (key == 0) return {0, 0, 0};
  int64_t low = 0;  // becomes the last segment that starts before `key`
  for (int64_t high = min(task.segments, key); high - low > 1;) {
    const int64_t step = (high - low + 31) / 32;
    const int64_t probe = low + step * (threadIdx.x % 32);
    const bool before = probe < high && task.offsets[probe] + probe < key;
    low += step * (__popc(__ballot_sync(~0U, before)) - 1);
    high = min(high, low + step);
  }
  const int64_t begin = task.offsets[low];
  const int64_t end = task.offsets[low + 1];
  const int64_t chunk = CeilDiv(key - begin - low, task.chunk);
  if (begin + chunk * task.chunk >= end) return {low + 1, end, 0};
  return {low, begin + chunk * task.chunk, chunk};
}

// A block's work. One that scales waits only for blocks before it, which have started.
struct Turn {
  int64_t tile;
  bool scales;
};

struct RowShared {
  struct Short {
    uint16_t begin;  // from the tile's
    uint16_t length;
    uint16_t segment;  // from the round's first
  };

  uint64_t load_barrier;
  GroupMerger::Shared merger;
  Boundary boundaries[2];
  Piece longs[2 * kMaxChunksPerTile + 2];
  int long_count;
  // Short segments of a round, widest group first, which keeps every group aligned.
  Short shorts[kBlockThreads];
  int with_lanes_log2[kWidestGroupLog2 + 1];
};

template <typename Ops, bool kLean>
class RowTile {
  using Acc = typename Ops::Acc;

 public:
  __device__ RowTile(const PlannedTask& task, RowShared& shared, std::byte* buffer)
      : task_(task), shared_(shared), buffer_(buffer), merger_(shared.merger) {}

  __device__ void Walk(Turn turn) {
    const bool ragged = task_.offsets != nullptr;
    if (ragged) {
      FindRagged(turn.tile);
    } else {
      FindUniform(turn.tile);
    }
    const SharedTile tile(task_, buffer_, shared_.load_barrier, begin_, count_);
    // Most second blocks of a ragged task find nothing long, and should load nothing.
    if (!(ragged && turn.scales)) tile.StartLoad();
    const int longs = task_.slots == 0 ? 0
                      : ragged         ? ListRaggedLongs()
                                       : ListUniformLongs(turn.tile);
    if (ragged && turn.scales) {
      if (longs == 0) return;
      tile.StartLoad();
    }
    const bool owns_long = static_cast<int>(threadIdx.x) < longs;
    const bool writes = kScales<Ops> && task_.normalized != nullptr;
#pragma unroll 1
    for (bool scales = turn.scales;; scales = true) {
      if (scales && owns_long) AwaitNorm(shared_.longs[threadIdx.x]);
      tile.AwaitLoad();

      // A tile with part of a long vector is written whole, once that vector's norm is known.
      const bool deferred = writes && longs > 0 && !scales;
      FoldPieces(tile.elements(), longs, deferred || task_.chunks > 1 ? 0 : segments_, scales);
      if (!scales && task_.long_vectors == LongVectors::kMergeLater) {
        if (owns_long) ClearCounter(shared_.longs[threadIdx.x]);
        return;
      }

      if (longs > 0 || writes) __syncthreads();
      if (!scales && owns_long) Report(shared_.longs[threadIdx.x]);
      if (writes && !deferred) tile.Store();
      if (!deferred || !Holds()) return;
      // No thread may start to wait while another of its warp has yet to report its chunk.
      __syncwarp();
    }
  }

 private:
  // One thread's part in a pass.
  struct Share {
    int segment = -1;  // from the tile's first, or in `longs`; negative for an idle thread
    int begin = 0;     // of the piece, from the tile's
    int count = 0;     // in the piece
    int lanes_log2 = 0;
  };

  __device__ bool Holds() const {
    return kScales<Ops> && task_.long_vectors == LongVectors::kHoldTile;
  }

  __device__ void ClearCounter(const Piece& chunk) const {
    chunk.PartialsOf(task_, 0).ClearCounter(chunk.chunk);
  }

  __device__ void Report(const Piece& chunk) const {
    if (Holds()) return chunk.PartialsOf(task_, 0).CountStored();
    if constexpr (!kLean) {  // which is never kMergeOnArrival
      Ops::Visit(task_, [&](const auto& op) { FinishChunk(op, chunk, 0); });
    }
  }

  __device__ void AwaitNorm(const Piece& chunk) const {
    if (task_.long_vectors == LongVectors::kMergeLater) return;
    const Partials partials = chunk.PartialsOf(task_, 0);
    Holds() ? partials.Await(chunk.chunks) : partials.AwaitTotal();
  }

  // Every thread of the block takes part, and gets the total of its group's vector.
  template <typename Op, typename State = typename Op::State>
  __device__ State TotalOf(const Op& op, const Piece& chunk, bool leads) {
    const Partials partials = chunk.PartialsOf(task_, 0);
    if (!Holds()) return partials.Load<State>(0);
    const int lane = static_cast<int>(threadIdx.x) & ((1 << kWidestGroupLog2) - 1);
    const State own = lane < chunk.chunks ? partials.Load<State>(lane) : op.Identity();
    const State total = merger_.Merge(op, own, kWidestGroupLog2, kWidestGroupLog2);
    if (leads && chunk.chunk == 0) FinishVector(op, total, chunk.segment, 0, chunk.length);
    return total;
  }

  __device__ void SetBounds(int64_t first_segment, int64_t end_segment, int64_t begin,
                            int64_t end) {
    first_segment_ = first_segment;
    segments_ = static_cast<int>(end_segment - first_segment);
    begin_ = begin;
    count_ = static_cast<int>(end - begin);
  }

  __device__ void FindUniform(int64_t tile) {
    const int64_t first = tile * task_.per_tile;
    const int64_t last = min(first + task_.per_tile, task_.segments * task_.chunks) - 1;
    const Piece head = Piece::Numbered(task_, first);
    const Piece tail = Piece::Numbered(task_, last);
    SetBounds(head.segment, tail.segment + 1, head.begin + head.Position(task_),
              tail.begin + tail.Position(task_) + tail.Count(task_));
  }

  __device__ void FindRagged(int64_t tile) {
    if (task_.boundaries != nullptr) {
      if (threadIdx.x < 2) shared_.boundaries[threadIdx.x] = task_.boundaries[tile + threadIdx.x];
    } else if (threadIdx.x < 64) {
      const Boundary found = FindBoundary(task_, (tile + threadIdx.x / 32) * task_.per_tile);
      if (threadIdx.x % 32 == 0) shared_.boundaries[threadIdx.x / 32] = found;
    }
    if (threadIdx.x == 0) shared_.long_count = 0;
    __syncthreads();
    const Boundary& from = shared_.boundaries[0];
    const Boundary& to = shared_.boundaries[1];
    SetBounds(from.segment, to.segment + (to.chunk > 0 ? 1 : 0), from.row, to.row);
  }

  __device__ int ListUniformLongs(int64_t tile) {
    const int64_t first = tile * task_.per_tile;
    const auto longs =
        static_cast<int>(min(int64_t{task_.per_tile}, task_.segments * task_.chunks - first));
    if (static_cast<int>(threadIdx.x) < longs) {
      shared_.longs[threadIdx.x] = Piece::Numbered(task_, first + threadIdx.x);
    }
    return longs;
  }

  __device__ int ListRaggedLongs() {
    const Boundary& from = shared_.boundaries[0];
    const Boundary& to = shared_.boundaries[1];
    for (int i = static_cast<int>(threadIdx.x); i < segments_; i += kBlockThreads) {
      Piece piece = Piece::Of(task_, first_segment_ + i, i == 0 ? static_cast<int>(from.chunk) : 0);
      if (piece.chunks == 1) continue;
      for (; piece.chunk < (piece.segment == to.segment ? to.chunk : piece.chunks); ++piece.chunk) {
        shared_.longs[atomicAdd(&shared_.long_count, 1)] = piece;
      }
    }
    __syncthreads();
    return shared_.long_count;
  }

  // The long pieces are one round. Short vectors of one length are another; those of many lengths
  // are sorted a round at a time. All rounds share one loop, so that the folds are compiled once.
  __device__ void FoldPieces(std::byte* elements, int longs, int segments, bool scales_longs) {
    const bool ragged = task_.offsets != nullptr;
    const int per_round = ragged ? kBlockThreads : task_.per_tile;
    const int gap = task_.gap_factor == 0 ? 0 : 16 / SizeOf(task_.dtype);
    for (int first = longs > 0 ? -per_round : 0; first < segments; first += per_round) {
      int lanes = segments << task_.lanes_log2;
      if (first < 0) {
        lanes = longs << kWidestGroupLog2;
      } else if (ragged) {
        lanes = SortShorts(first);
      }
#pragma unroll 1
      for (int pass = 0; pass < lanes; pass += kBlockThreads) {
        const int lane = pass + static_cast<int>(threadIdx.x);
        int widest_log2 = first < 0 ? kWidestGroupLog2 : task_.lanes_log2;
        const Share share = first < 0 ? LongShare(lane >> kWidestGroupLog2, longs)
                            : ragged  ? SortedShare(first, lane, widest_log2)
                                      : UniformShare(lane);
        FoldShare(share, elements, gap, widest_log2, first < 0, scales_longs);
      }
    }
  }

  __device__ Share LongShare(int number, int longs) const {
    if (number >= longs) return {.lanes_log2 = kWidestGroupLog2};
    const Piece& piece = shared_.longs[number];
    const auto begin = static_cast<int>(piece.begin + piece.Position(task_) - begin_);
    return {number, begin, piece.Count(task_), kWidestGroupLog2};
  }

  __device__ Share UniformShare(int lane) const {
    const int segment = lane >> task_.lanes_log2;
    if (segment >= segments_) return {.lanes_log2 = task_.lanes_log2};
    const auto length = static_cast<int>(task_.length);
    return {segment, segment * length, min(length, count_ - segment * length), task_.lanes_log2};
  }

  // A counting sort by the width of each segment's group. Returns the threads that they need.
  __device__ int SortShorts(int first) {
    const int thread = static_cast<int>(threadIdx.x);
    const int64_t segment = first_segment_ + first + thread;
    const bool within = first + thread < segments_;
    const int64_t begin = within ? task_.offsets[segment] : 0;
    const int64_t length = within ? task_.offsets[segment + 1] - begin : 0;
    const bool is_short = within && length <= task_.chunk;
    const int own = is_short ? CeilLog2((static_cast<int>(length) + kRun<Acc> - 1) / kRun<Acc>) : 0;

    if (first > 0) __syncthreads();
    if (thread <= kWidestGroupLog2) shared_.with_lanes_log2[thread] = 0;
    __syncthreads();
    int place = is_short ? atomicAdd(&shared_.with_lanes_log2[own], 1) : 0;
    __syncthreads();
    int lanes = 0;
#pragma unroll
    for (int log2 = 0; log2 <= kWidestGroupLog2; ++log2) {
      lanes += shared_.with_lanes_log2[log2] << log2;
      if (log2 > own) place += shared_.with_lanes_log2[log2];
    }
    if (is_short) {
      shared_.shorts[place] = {static_cast<uint16_t>(begin - begin_), static_cast<uint16_t>(length),
                               static_cast<uint16_t>(thread)};
    }
    __syncthreads();
    return lanes;
  }

  __device__ Share SortedShare(int first, int lane, int& widest_log2) const {
    int place = -1;
    int own = 0;
    int places = 0;  // of the wider groups
    widest_log2 = 0;
#pragma unroll
    for (int log2 = kWidestGroupLog2; log2 >= 0; --log2) {
      const int count = shared_.with_lanes_log2[log2];
      if (lane - static_cast<int>(threadIdx.x) < count << log2)
        widest_log2 = max(widest_log2, log2);
      if (lane >= 0 && lane < count << log2) {
        place = places + (lane >> log2);
        own = log2;
      }
      lane -= count << log2;
      places += count;
    }
    if (place < 0) return {};
    const RowShared::Short found = shared_.shorts[place];
    return {first + found.segment, found.begin, found.length, own};
  }

  // `gap` is the elements left free after each vector.
  __device__ void FoldShare(const Share& share, std::byte* elements, int gap, int widest_log2,
                            bool is_long, bool scales_longs) {
    const int skipped = static_cast<int>(threadIdx.x & ((1 << share.lanes_log2) - 1)) * kRun<Acc>;
    const Piece& chunk = shared_.longs[is_long ? max(share.segment, 0) : 0];
    const RunPlace<int> place{.base = elements,
                              .first = share.begin + share.segment * gap + skipped,
                              .stride = 1,
                              .count = max(min(share.count - skipped, kRun<Acc>), 0),
                              .position = (is_long ? chunk.Position(task_) : 0) + skipped,
                              .row = begin_ + share.begin + skipped};
    const bool leads = skipped == 0 && share.segment >= 0;

    Ops::Visit(task_, [&]<typename Op>(const Op& op) {
      typename Op::State total;
      if (kScales<Ops> && is_long && scales_longs) {
        total = TotalOf(op, chunk, leads);
      } else {
        const bool full = share.count == kRun<Acc> << share.lanes_log2;
        total =
            merger_.Merge(op, FoldRun<Acc, kLean>(op, place, full), share.lanes_log2, widest_log2);
        if (is_long) {
          if (leads) chunk.PartialsOf(task_, 0).Store(chunk.chunk, total);
          return;
        }
        if (leads) FinishVector(op, total, first_segment_ + share.segment, 0, share.count);
      }
      if constexpr (kScales<Ops>) {
        if (task_.normalized != nullptr && place.count > 0) ScaleRun(op, total, place, elements);
      }
    });
  }

  const PlannedTask& task_;
  RowShared& shared_;
  std::byte* buffer_;
  GroupMerger merger_;
  int64_t first_segment_ = 0;
  int segments_ = 0;  // that the tile touches
  int64_t begin_ = 0;
  int count_ = 0;
};

}  // namespace vecreduce::kernels::cuda
