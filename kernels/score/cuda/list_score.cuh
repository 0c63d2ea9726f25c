// How one block scores a query against a list of rows, in the order of pair_score.cuh.
//
// A thread takes one chunk of the query, and multiplies that chunk of one row after another. The
// chunks' sums wait in shared memory, until a thread for each row adds them up.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "kernels/score/cuda/packets.cuh"
#include "kernels/score/cuda/pair_score.cuh"
#include "kernels/score/pairwise.h"

namespace vecreduce::kernels::cuda {

struct ListShape {
  static constexpr int kSumsPerThread = 8;

  ListShape(Metric metric, const Rows& corpus, int threads)
      : chunks(static_cast<int>(CeilDiv(corpus.width, kChunkTerms))),
        pitch(chunks | 1),
        at_once(std::max(threads / chunks, 1)),
        batch(std::min(threads, kSumsPerThread * std::max(threads, chunks) / pitch - 1) / at_once *
              at_once),
        sums(kSumsPerThread * std::max(threads, chunks) * (TraitsOf(metric).needs_norms ? 2 : 1)),
        whole_rows(static_cast<uint32_t>(corpus.count - RowsInLastPacket(corpus))),
        prefetches(corpus.count * corpus.width * SizeOf(corpus.dtype) > 16 << 20) {}

  int chunks;
  int pitch;            // between the sums of two rows; odd, so that they lie in different banks
  int at_once;          // rows that the block reads side by side
  int batch;            // the most rows of a list
  int sums;             // that shared memory must have room for
  uint32_t whole_rows;  // the first so many can be read in packets
  bool prefetches;

 private:
  static int64_t RowsInLastPacket(const Rows& corpus) {
    const int64_t row_bytes = corpus.width * SizeOf(corpus.dtype);
    return CeilDiv(corpus.count * row_bytes % 16, row_bytes);
  }
};

// One thread's chunk of the query, and where its sums go.
template <typename T>
struct HeldChunk {
  Metric metric;
  int pitch;
  T* sums;     // of the first row
  T* squares;  // likewise, if the metric needs norms. The query's come before
  T terms[kChunkTerms];

  __device__ __forceinline__ void Multiply(int line, const T (&row)[kChunkTerms]) const {
    VisitTerm(metric, [&]<typename M>(M) { sums[line * pitch] = SumChunk<M>(terms, row); });
    if (TraitsOf(metric).needs_norms) squares[line * pitch] = SumChunk<metrics::Dot>(row, row);
  }
};

// Takes every at_once-th line from `line` on. Returns whether it left any out, for not being whole.
template <typename Element, typename T>
__device__ __forceinline__ bool MultiplyRows(const ListShape& shape, const HeldChunk<T>& held,
                                             const Rows& corpus, int first_term,
                                             const uint32_t* rows, int line, int count) {
  constexpr int kSize = sizeof(Element);
  const uint32_t row_bytes = static_cast<uint32_t>(corpus.width) * kSize;
  const int terms = min(static_cast<int>(corpus.width) - first_term, kChunkTerms);
  const std::byte* own = corpus.data + first_term * kSize;
  bool left_out = false;
#pragma unroll 1
  for (; line < count; line += shape.at_once) {
    const uint32_t row = rows[line];
    left_out |= row >= shape.whole_rows;
    if (row >= shape.whole_rows) continue;
    const auto elements = std::bit_cast<std::array<Element, kChunkTerms>>(
        Packets<kSize>(own + uint64_t{row} * row_bytes, terms * kSize).template Shifted<kSize>());
    T read[kChunkTerms];
#pragma unroll
    for (int i = 0; i < kChunkTerms; ++i) read[i] = ExactOrNan<T>(elements[i]);
    if (corpus.width % kChunkTerms != 0) {
#pragma unroll
      for (int i = 1; i < kChunkTerms; ++i) read[i] = i < terms ? read[i] : T{0};
    }
    held.Multiply(line, read);
  }
  return left_out;
}

template <typename T>
__device__ __forceinline__ auto SumOfChunks(const T* sums, int chunks) {
  Total<T> total;
#pragma unroll 1
  for (int first = 0; first < chunks; first += kRunChunks) {
    T run = 0;
#pragma unroll
    for (int i = 0; i < kRunChunks; ++i) run += first + i < chunks ? sums[first + i] : T{0};
    total.Add(run);
  }
  return total.value();
}

// The final score of each lane's pair. The whole warp calls this, and looks for extremes together.
template <typename T>
__device__ __noinline__ T SettleByWarp(Metric metric, VectorRef a, VectorRef b, int64_t width,
                                       T first, unsigned doubts) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  const bool of_a = __any_sync(~0U, HasExtremes<T>(a, width, lane, 32));
  bool extreme = false;
  for (; doubts != 0; doubts &= doubts - 1) {
    const int owner = __ffs(static_cast<int>(doubts)) - 1;
    const auto* data =
        std::bit_cast<const std::byte*>(__shfl_sync(~0U, std::bit_cast<uint64_t>(b.data), owner));
    const bool found = of_a || __any_sync(~0U, HasExtremes<T>({data, b.dtype}, width, lane, 32));
    extreme |= found && lane == owner;
  }
  return extreme ? ScoreWidely<T>(metric, a, b, width) : first;
}

// Gives thread i the score of rows[i], for from 1 to a batch of rows. The whole block calls this,
// and passes a barrier before it uses `sums` again.
template <typename T>
__device__ __forceinline__ T ScoreList(const ListShape& shape, Metric metric, VectorRef query,
                                       const Rows& corpus, const uint32_t* rows, int count,
                                       T* sums) {
  const int thread = static_cast<int>(threadIdx.x);
  const bool needs_norms = TraitsOf(metric).needs_norms;
  // The query's squares are line -1 of these.
  T* squares = sums + shape.sums / 2 + shape.pitch;
  const int own_line = thread / shape.chunks;
  const int end = own_line < min(shape.at_once, count) ? shape.chunks : 0;
#pragma unroll 1
  for (int chunk = thread - own_line * shape.chunks; chunk < end;
       chunk += static_cast<int>(blockDim.x)) {
    const int first_term = chunk * kChunkTerms;
    const uint32_t row_bytes = static_cast<uint32_t>(corpus.width) * SizeOf(corpus.dtype);
    const std::byte* own = corpus.data + first_term * SizeOf(corpus.dtype);
#pragma unroll 2
    for (int line = own_line; shape.prefetches && line < count; line += shape.at_once) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(own + uint64_t{rows[line]} * row_bytes));
    }
    HeldChunk<T> held = {metric, shape.pitch, sums + chunk, squares + chunk};
    LoadChunk(query, first_term, corpus.width, held.terms);
    if (needs_norms && own_line == 0) {
      held.squares[-shape.pitch] = SumChunk<metrics::Dot>(held.terms, held.terms);
    }
    const bool left_out = VisitDType(corpus.dtype, [&]<typename Element>(Element) {
      if constexpr ((sizeof(Element) < 4 || std::is_same_v<Element, float>) == (sizeof(T) == 4)) {
        return MultiplyRows<Element>(shape, held, corpus, first_term, rows, own_line, count);
      } else {
        return false;  // such rows have scores of the other type
      }
    });
#pragma unroll 1
    for (int line = own_line; left_out && line < count; line += shape.at_once) {
      if (rows[line] < shape.whole_rows) continue;
      T read[kChunkTerms];
      LoadChunk(corpus[rows[line]], first_term, corpus.width, read);
      held.Multiply(line, read);
    }
  }
  __syncthreads();
  if ((thread & ~31) >= count) return 0;

  const int line = min(thread, count - 1);
  const auto inverse_norm = [&](int of) {
    return InverseNorm<T>(sqrt(SumOfChunks(squares + of * shape.pitch, shape.chunks)));
  };
  const FirstTry<T> tried(metric, SumOfChunks(sums + line * shape.pitch, shape.chunks),
                          needs_norms ? inverse_norm(-1) * inverse_norm(line) : 1);
  const unsigned doubts = __ballot_sync(~0U, tried.in_doubt && thread < count);
  if (doubts == 0) return tried.score;
  return SettleByWarp(metric, query, corpus[rows[line]], corpus.width, tried.score, doubts);
}

}  // namespace vecreduce::kernels::cuda
