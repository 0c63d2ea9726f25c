// How a warp scores a query against a list of rows, in the order of pair_score.cuh.
//
// The query waits in shared memory. The warp goes along it a stretch at a time: a lane takes one
// chunk of the stretch, and multiplies that chunk of one row after another. Then a lane for each
// row adds up the chunks' sums.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "kernels/score/cuda/chunk_reader.cuh"
#include "kernels/score/cuda/pair_score.cuh"
#include "kernels/score/pairwise.h"

namespace vecreduce::kernels::cuda {

struct ListShape {
  // The chunks' sums that a warp holds at a time, and the room for them with padding.
  static constexpr int kSums = 32 * kRunChunks;
  static constexpr int kPaddedSums = kSums + 32;

  ListShape(Metric metric, const Rows& corpus)
      : traits(TraitsOf(metric)),
        chunks(static_cast<int>(CeilDiv(corpus.width, kChunkTerms))),
        row_bytes(static_cast<uint32_t>(corpus.width * SizeOf(corpus.dtype))),
        even(corpus.width % kChunkTerms == 0 && reinterpret_cast<uintptr_t>(corpus.data) % 16 == 0),
        cached(corpus.count * row_bytes < 24 << 20) {
    const int64_t read_bytes = even ? row_bytes : chunks * kChunkTerms * SizeOf(corpus.dtype) + 16;
    whole_rows = std::max<int64_t>(corpus.count - CeilDiv(read_bytes - row_bytes, row_bytes), 0);
  }

  MetricTraits traits;
  int chunks;
  uint32_t row_bytes;
  uint32_t whole_rows;  // the first so many can be read in packets
  bool even;            // whether every chunk is whole, and aligned to a packet
  bool cached;          // whether the rows are likely to be in L2
};

// A chunk of a query in shared memory. Its size spreads neighbours over the banks.
template <typename T>
struct alignas(16) QueryChunk {
  T terms[kChunkTerms];
  T squares;
};

// The whole block calls this, and passes a barrier before it scores.
template <typename T>
__device__ __forceinline__ void HoldQuery(const ListShape& shape, VectorRef query, int64_t width,
                                          QueryChunk<T>* held) {
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < shape.chunks; i += static_cast<int>(blockDim.x)) {
    QueryChunk<T> chunk;
    LoadChunk(query, i * kChunkTerms, width, chunk.terms);
    chunk.squares = shape.traits.needs_norms ? SumChunk<metrics::Dot>(chunk.terms, chunk.terms) : 0;
    held[i] = chunk;
  }
}

// Adds `count` chunks' sums, which lie `apart` and begin a run.
template <typename T>
__device__ __forceinline__ void AddChunks(const T* sums, int apart, int count, Total<T>& total) {
#pragma unroll 1
  for (; count > 0; count -= kRunChunks, sums += kRunChunks * apart) {
    T run = 0;
#pragma unroll
    for (int i = 0; i < kRunChunks; ++i) {
      if (i < count) run += sums[i * apart];
    }
    total.Add(run);
  }
}

template <typename T>
__device__ __forceinline__ double InverseNormOf(const QueryChunk<T>* held, int chunks) {
  Total<T> squares;
  AddChunks(&held->squares, sizeof(QueryChunk<T>) / sizeof(T), chunks, squares);
  return InverseNorm<T>(sqrt(squares.value()));
}

// The scores of the lanes in `wanted`, by the slow way that suits any pair. The others keep theirs.
template <typename T>
__device__ __noinline__ T ScoreByTeams(Metric metric, VectorRef query, VectorRef row, int64_t width,
                                       unsigned wanted, T score) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  for (int turn = 0; turn < kTeamLanes; ++turn) {
    if ((wanted >> turn & 0x0101'0101U) == 0) continue;
    const bool own = (wanted >> lane & 1) != 0;
    const uint64_t address = own ? std::bit_cast<uint64_t>(row.data) : 0;
    const VectorRef taken = {
        std::bit_cast<const std::byte*>(__shfl_sync(~0U, address, turn, kTeamLanes)), row.dtype};
    const T found = ScoreByTeam<T>(metric, query, taken, width);
    if (own && lane % kTeamLanes == turn) score = found;
  }
  return score;
}

// The whole warp calls each method.
template <typename T>
class ListScorer {
 public:
  // Of shared memory, for each warp.
  static constexpr __host__ __device__ int Bytes(const ListShape& shape) {
    return 32 * sizeof(uint32_t) +
           (shape.traits.needs_norms ? 2 : 1) * ListShape::kPaddedSums * sizeof(T);
  }

  __device__ ListScorer(const ListShape& shape, const Rows& corpus, const QueryChunk<T>* held,
                        std::byte* memory)
      : shape_(shape),
        corpus_(corpus),
        held_(held),
        rows_(reinterpret_cast<uint32_t*>(memory)),
        sums_(reinterpret_cast<T*>(rows_ + 32)) {}

  // The score of each lane's row, or NaN if that is negative. `query` is the one held, and
  // `inverse_norm` its own if the metric needs it. Both are read late, which spares registers.
  __device__ __forceinline__ T Score(const VectorRef& query, const double& inverse_norm,
                                     int row) const {
    const bool whole = static_cast<uint32_t>(row) < shape_.whole_rows;
    const unsigned listed = __ballot_sync(~0U, whole);
    const int line = whole ? __popc(listed & ((1U << lane()) - 1)) : -1;
    if (whole) rows_[line] = row;
    __syncwarp();

    Total<T> sum;
    Total<T> squares;
    VisitDType(corpus_.dtype, [&]<typename Element>(Element) {
      // Other rows have scores of the other type.
      if constexpr ((sizeof(Element) < 4 || std::is_same_v<Element, float>) == (sizeof(T) == 4)) {
        if (shape_.even) return Sum<Element, true>(__popc(listed), line, sum, squares);
        Sum<Element, false>(__popc(listed), line, sum, squares);
      }
    });
    const FirstTry<T> tried(
        shape_.traits.metric, sum.value(),
        shape_.traits.needs_norms ? inverse_norm * InverseNorm<T>(sqrt(squares.value())) : 1);
    const T score = row < 0 ? std::numeric_limits<T>::quiet_NaN() : tried.score;
    const unsigned slow = __ballot_sync(~0U, row >= 0 && (!whole || tried.in_doubt));
    if (slow == 0) return score;
    return ScoreByTeams(shape_.traits.metric, query, corpus_[max(row, 0)], corpus_.width, slow,
                        score);
  }

 private:
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  // Few rows would otherwise wait for memory once in every stretch.
  __device__ __forceinline__ void Prefetch(int count) const {
#pragma unroll 1
    for (uint32_t at = 128 * lane(); at < shape_.row_bytes; at += 128 * 32) {
#pragma unroll 1
      for (int line = 0; line < count; ++line) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(
            corpus_.data + uint64_t{rows_[line]} * shape_.row_bytes + at));
      }
    }
  }

  // For `count` rows, of which this lane has the one at `line`, or none if that is negative.
  template <typename Element, bool kEven>
  __device__ __forceinline__ void Sum(int count, int line, Total<T>& sum, Total<T>& squares) const {
    const int longest = count > 16 ? 8 : count > 8 ? 16 : 32;
    static_assert(ListShape::kSums == 32 * 8);
    if (!shape_.cached && count * shape_.row_bytes <= 8192 && shape_.chunks > longest)
      Prefetch(count);
#pragma unroll 1
    for (int first = 0; first < shape_.chunks; first += longest) {
      const int length = min(shape_.chunks - first, longest);
      MultiplyStretch<Element, kEven>(first, length, count);
      __syncwarp();
      const T* own = sums_ + max(line, 0) * (length | 1);
      AddChunks(own, 1, line < 0 ? 0 : length, sum);
      if (shape_.traits.needs_norms)
        AddChunks(own + ListShape::kPaddedSums, 1, line < 0 ? 0 : length, squares);
      __syncwarp();
    }
  }

  // The lanes form as many teams of `length` as they can, which take the rows in turn.
  template <typename Element, bool kEven>
  __device__ __forceinline__ void MultiplyStretch(int first, int length, int count) const {
    // Two small chunks make as many loads on their way as one large one.
    constexpr int kAtOnce = sizeof(Element) < sizeof(T) ? 2 : 1;
    const float share = __fdividef(1, static_cast<float>(length));
    const auto teams = static_cast<int>(32.5F * share);
    const auto team = static_cast<int>((static_cast<float>(lane()) + 0.5F) * share);
    if (team >= min(teams, count)) return;
    const int place = lane() - team * length;
    const int first_term = (first + place) * kChunkTerms;
    const QueryChunk<T> query = held_[first + place];
    const ChunkReader<Element, kEven> reader(static_cast<int>(corpus_.width) - first_term);
    const std::byte* from = corpus_.data + first_term * sizeof(Element);
#pragma unroll 1
    for (int line = team; line < count; line += kAtOnce * teams) {
      typename ChunkReader<Element, kEven>::Loaded loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int own = line + i * teams < count ? line + i * teams : line;
        loaded[i] = reader.Load(from + uint64_t{rows_[own]} * shape_.row_bytes);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (line + i * teams >= count) break;
        T terms[kChunkTerms];
        reader.Convert(loaded[i], terms);
        T* to = sums_ + (line + i * teams) * (length | 1) + place;
        if (shape_.traits.needs_norms)
          to[ListShape::kPaddedSums] = SumChunk<metrics::Dot>(terms, terms);
        VisitTerm(shape_.traits.metric,
                  [&]<typename M>(M) { *to = SumChunk<M>(query.terms, terms); });
      }
    }
  }

  const ListShape& shape_;
  const Rows& corpus_;
  const QueryChunk<T>* const held_;
  uint32_t* const rows_;
  T* const sums_;  // and then the squares
};

}  // namespace vecreduce::kernels::cuda
