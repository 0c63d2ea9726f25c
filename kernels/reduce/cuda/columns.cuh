// The segmented walk when inner > 1. Neighbouring threads take neighbouring columns, so that each
// row is read in whole cache lines, and the block's other dimension shares a piece's runs.
#pragma once

#include "kernels/reduce/cuda/piece.cuh"

namespace vecreduce::kernels::cuda {

template <typename Ops, bool kLean>
class ColumnTile {
  using Acc = typename Ops::Acc;

 public:
  __device__ ColumnTile(const PlannedTask& task, int64_t tile)
      : task_(task), across_log2_(kBlockThreadsLog2 - task.lanes_log2) {
    const int64_t item = (tile << across_log2_) + (threadIdx.x & ((1 << across_log2_) - 1));
    const int64_t number = item / task.inner;
    column_ = item - number * task.inner;
    active_ = FindPiece(number);
    const int count = active_ ? piece_.Count(task) : 0;
    const int runs = (count + kRun<Acc> - 1) / kRun<Acc>;
    const int share = kRun<Acc> << max(CeilLog2(runs) - task.lanes_log2, 0);
    first_ = Lane() * share;
    end_ = min(first_ + share, count);
  }

  template <typename Op>
  __device__ void Reduce(const Op& op, void* shared) const {
    Pairwise<Op> pairwise;
    const bool full = (end_ - first_) % kRun<Acc> == 0;
    ForEachRun([&](const auto& place) { pairwise.Push(op, FoldRun<Acc, kLean>(op, place, full)); });

    auto* states = static_cast<typename Op::State*>(shared);
    states[threadIdx.x] = pairwise.Total(op);
    __syncthreads();
    for (int step = 1; step < 1 << task_.lanes_log2; step *= 2) {
      if ((Lane() & (2 * step - 1)) == 0) {
        const auto right = states[threadIdx.x + (step << across_log2_)];
        states[threadIdx.x] = op.Merge(states[threadIdx.x], right);
      }
      __syncthreads();
    }
    if (!active_) return;

    const auto total = states[threadIdx.x & ((1 << across_log2_) - 1)];
    if (piece_.chunks == 1) {
      if (Lane() == 0) FinishVector(op, total, piece_.segment, column_, piece_.length);
      if constexpr (kScales<Ops>) Scale(op, total);
    } else if (Lane() == 0) {
      const Partials partials = piece_.PartialsOf(task_, column_);
      partials.Store(piece_.chunk, total);
      if (kLean || task_.long_vectors == LongVectors::kMergeLater) {
        partials.ClearCounter(piece_.chunk);
      } else {
        FinishChunk(op, piece_, column_);
      }
    }
  }

  template <typename Op>
  __device__ void ScaleLong(const Op& op) const {
    if (!active_ || piece_.chunks == 1) return;
    const Partials partials = piece_.PartialsOf(task_, column_);
    partials.AwaitTotal();
    Scale(op, partials.Load<typename Op::State>(0));
  }

 private:
  __device__ int Lane() const { return static_cast<int>(threadIdx.x >> across_log2_); }

  // With `offsets`, each segment's first chunk comes first. Then comes one number for each window
  // of `chunk` rows, in which at most one later chunk starts: that of the segment at its top.
  __device__ bool FindPiece(int64_t number) {
    if (task_.offsets == nullptr) {
      piece_ = Piece::Numbered(task_, number);
      return piece_.segment < task_.segments;
    }
    if (number < task_.segments) {
      piece_ = Piece::Of(task_, number, 0);
      return true;
    }
    const int64_t top = (number - task_.segments) * task_.chunk;
    if (top >= task_.rows) return false;
    int64_t low = 0;
    for (int64_t high = task_.segments; high - low > 1;) {
      const int64_t middle = (low + high) / 2;
      (task_.offsets[middle] <= top ? low : high) = middle;
    }
    piece_ = Piece::Of(task_, low, 0);
    piece_.chunk = static_cast<int>(CeilDiv(top - piece_.begin, task_.chunk));
    return piece_.chunk > 0 && piece_.chunk < piece_.chunks;
  }

  template <typename Body>
  __device__ void ForEachRun(Body body) const {
#pragma unroll 1
    for (int first = first_; first < end_; first += kRun<Acc>) {
      const int64_t position = piece_.Position(task_) + first;
      const int64_t row = piece_.begin + position;
      // Opaque each time, or the compiler keeps every multiple of it in registers, and spills.
      int64_t inner = task_.inner;
      asm volatile("" : "+l"(inner));
      body(RunPlace<int64_t>{task_.input, row * inner + column_, inner,
                             min(end_ - first, kRun<Acc>), position, row, column_});
    }
  }

  template <typename Op>
  __device__ void Scale(const Op& op, typename Op::State total) const {
    if (task_.normalized == nullptr) return;
    ForEachRun([&](const auto& place) { ScaleRun(op, total, place, task_.normalized); });
  }

  const PlannedTask& task_;
  int across_log2_;
  int64_t column_;
  Piece piece_{};
  bool active_;
  int first_;  // this thread's rows within the piece
  int end_;
};

}  // namespace vecreduce::kernels::cuda
