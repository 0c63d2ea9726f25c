// What the walks along rows and down columns share: finding, folding and finishing a piece.
#pragma once

#include "kernels/reduce/cuda/runs.cuh"
#include "kernels/reduce/cuda/tree.cuh"
#include "kernels/reduce/norm.h"
#include "kernels/reduce/operators.h"
#include "kernels/reduce/ranking.h"

namespace vecreduce::kernels::cuda {

// Whether a kernel's operators are the one that Normalize divides with.
template <typename Ops>
inline constexpr bool kScales =
    std::is_same_v<Ops, reduce::Operators<reduce::Norm<typename Ops::Acc>>>;

template <typename Op>
__device__ const PlannedTask& TaskOf(const Op& op) {
  return static_cast<const PlannedTask&>(op.task);
}

// `full` promises a run of full length, and had better be the same for a whole warp. It is not
// derived from place.count, because ptxas 13.0 miscompiles that test after a clamp.
template <typename Acc, bool kLean, typename Op, typename Index>
__device__ typename Op::State FoldRun(const Op& op, const RunPlace<Index>& place, bool full) {
  // The variance reads its run three times, and only lean kernels have the registers to hold one.
  if constexpr (kLean && std::is_same_v<Op, reduce::Unbounded<reduce::Variance, Acc>>) {
    if (full) return op.Of(HeldRun<Acc, Index>(op.task, place));
  }
  if constexpr (!std::is_same_v<Op, reduce::Unbounded<reduce::WeightedMean, Acc>> &&
                !std::is_same_v<Op, reduce::WeightedArgExtreme<Acc>>) {
    if (IsPlain(op.task)) return op.Of(PlainRun<Acc, Index>(op.task, place));
  }
  return op.Of(GeneralRun<Acc, Index, kGeneralBurst<Acc, Index>>(op.task, place));
}

// Writes a run's terms, divided by their vector's norm, to its place in `out`.
template <typename Acc, typename Index>
__device__ void ScaleRun(const reduce::Norm<Acc>& op, typename reduce::Norm<Acc>::State total,
                         const RunPlace<Index>& place, void* out) {
  const GeneralRun<Acc, Index, kGeneralBurst<Acc, Index>> general(op.task, place);
  if (!op.IsOrdinary(total)) {
    return general.Compact().Write(
        out, [&](const auto& element) { return op.Quotient(element, total); });
  }
  const Acc norm = op.Root(total);
  const Acc reciprocal = 1 / norm;
  const auto divide = [&](const Element<Acc>& element) {
    // One Newton step makes a product with the reciprocal as good as a division.
    const Acc term = element.Term(op.task);
    const Acc quotient = term * reciprocal;
    return fma(-fma(quotient, norm, -term), reciprocal, quotient);
  };
  if (!IsPlain(op.task)) return general.Write(out, divide);
  PlainRun<Acc, Index>(op.task, place).Write(out, divide);
}

// A short vector, or one chunk of a long one; when inner > 1, of any column.
struct Piece {
  int64_t segment;
  int64_t begin;   // the segment's first row
  int64_t length;  // the whole segment's
  int chunk;
  int chunks;

  static __device__ Piece Of(const PlannedTask& task, int64_t segment, int chunk) {
    if (task.offsets == nullptr) {
      const int64_t begin = segment * task.length;
      return {segment, begin, min(task.length, task.rows - begin), chunk, task.chunks};
    }
    const int64_t begin = task.offsets[segment];
    const int64_t length = task.offsets[segment + 1] - begin;
    const int64_t chunks = length > task.chunk ? CeilDiv(length, task.chunk) : 1;
    return {segment, begin, length, chunk, static_cast<int>(chunks)};
  }

  // Without `offsets`, pieces are numbered segment by segment.
  static __device__ Piece Numbered(const PlannedTask& task, int64_t number) {
    if (task.chunks == 1) return Of(task, number, 0);
    const int64_t segment = number / task.chunks;
    return Of(task, segment, static_cast<int>(number - segment * task.chunks));
  }

  __device__ int64_t Position(const PlannedTask& task) const {
    return min(int64_t{chunk} * task.chunk, length);
  }

  __device__ int Count(const PlannedTask& task) const {
    return static_cast<int>(min(length - Position(task), int64_t{task.chunk}));
  }

  __device__ Partials PartialsOf(const PlannedTask& task, int64_t column) const {
    return {task, FirstSlot(task, segment, begin), column};
  }
};

template <typename Op>
__device__ void FinishVector(const Op& op, typename Op::State total, int64_t segment,
                             int64_t column, int64_t length) {
  const int64_t at = segment * op.task.inner + column;
  auto value = op.Finish(total, length);
  static_cast<decltype(value)*>(op.task.values)[at] = value;
  if constexpr (requires { total.index(); }) op.task.indices[at] = total.index();
}

// For one thread, once the chunk's partial is stored. It may stand for `span` chunks.
template <typename Op>
__device__ void FinishChunk(const Op& op, const Piece& piece, int64_t column, int span = 1) {
  const Partials partials = piece.PartialsOf(TaskOf(op), column);
  if (!partials.Arrive(op, piece.chunk, piece.chunks, span)) return;
  if (op.task.normalized != nullptr && TaskOf(op).long_vectors == LongVectors::kMergeOnArrival) {
    partials.AnnounceTotal();
  }
  FinishVector(op, partials.Load<typename Op::State>(0), piece.segment, column, piece.length);
}

}  // namespace vecreduce::kernels::cuda
