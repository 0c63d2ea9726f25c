// How a warp scores a list of up to 32 rows, in the order of pair_score.cuh. Either they all have
// one query, which waits in shared memory, or each has its own.
//
// The warp goes along the rows a stretch at a time: a lane takes one chunk of the stretch, and
// multiplies that chunk of one row after another. Then a lane for each row adds up the chunks'
// sums.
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

// Its size spreads neighbours over the banks of shared memory.
template <typename T>
struct alignas(16) QueryChunk {
  T terms[kChunkTerms];
  T squares;

  __device__ __forceinline__ void Read(const ListShape& shape, VectorRef query, int first_term,
                                       int64_t width) {
    LoadChunk(query, first_term, width, terms);
    squares = shape.traits.needs_norms ? SumChunk<metrics::Dot>(terms, terms) : 0;
  }
};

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

// A query in shared memory.
template <typename T>
struct HeldQuery {
  QueryChunk<T>* chunks;
  double* inverse_norm;  // if the metric needs it

  // The whole block calls this. It ends with a barrier.
  __device__ __forceinline__ void Hold(const ListShape& shape, VectorRef query,
                                       int64_t width) const {
#pragma unroll 1
    for (auto i = static_cast<int>(threadIdx.x); i < shape.chunks;
         i += static_cast<int>(blockDim.x)) {
      QueryChunk<T> chunk;
      chunk.Read(shape, query, i * kChunkTerms, width);
      chunks[i] = chunk;
    }
    __syncthreads();
    if (!shape.traits.needs_norms) return;
    if (threadIdx.x == 0) {
      Total<T> squares;
      AddChunks(&chunks->squares, sizeof(QueryChunk<T>) / sizeof(T), shape.chunks, squares);
      *inverse_norm = InverseNorm<T>(sqrt(squares.value()));
    }
    __syncthreads();
  }
};

// The scores of the lanes in `wanted`, by the slow way that suits any pair. The others keep theirs.
template <typename T>
__device__ __noinline__ T ScoreByTeams(Metric metric, VectorRef query, VectorRef row, int64_t width,
                                       unsigned wanted, T score) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  for (int turn = 0; turn < kTeamLanes; ++turn) {
    if ((wanted >> turn & 0x0101'0101U) == 0) continue;
    const bool own = (wanted >> lane & 1) != 0;
    const auto taken = [&](VectorRef vector) {
      const uint64_t address = own ? std::bit_cast<uint64_t>(vector.data) : 0;
      return VectorRef{std::bit_cast<const std::byte*>(__shfl_sync(~0U, address, turn, kTeamLanes)),
                       vector.dtype};
    };
    const T found = ScoreByTeam<T>(metric, taken(query), taken(row), width);
    if (own && lane % kTeamLanes == turn) score = found;
  }
  return score;
}

// The whole warp calls each method.
template <typename T, bool kOneQuery>
class ListScorer {
 public:
  // Of shared memory, for each warp.
  static constexpr __host__ __device__ int Bytes(const ListShape& shape) {
    const int sums = !shape.traits.needs_norms ? 1 : kOneQuery ? 2 : 3;
    return kListBytes + sums * ListShape::kPaddedSums * sizeof(T);
  }

  __device__ ListScorer(const ListShape& shape, const Rows& corpus, std::byte* memory,
                        const HeldQuery<T>& held = {})
      : shape_(shape),
        corpus_(corpus),
        held_(held),
        rows_(reinterpret_cast<uint32_t*>(memory)),
        queries_(reinterpret_cast<const std::byte**>(rows_ + 32)),
        sums_(reinterpret_cast<T*>(memory + kListBytes)) {}

  // The score of each lane's row, or NaN if that is negative. The lanes' queries have one dtype.
  // Neighbours that have the same query share the reading of it.
  __device__ __forceinline__ T Score(const VectorRef& query, int row) const {
    const bool whole = static_cast<uint32_t>(row) < shape_.whole_rows;
    const unsigned listed = __ballot_sync(~0U, whole);
    const int line = whole ? __popc(listed & ((1U << lane()) - 1)) : -1;
    if (whole) rows_[line] = row;
    if (whole && !kOneQuery) queries_[line] = query.data;
    __syncwarp();

    Totals totals;
    VisitDType(corpus_.dtype, [&]<typename Element>(Element) {
      // Other rows have scores of the other type.
      if constexpr ((sizeof(Element) < 4 || std::is_same_v<Element, float>) == (sizeof(T) == 4)) {
        if (shape_.even) return Sum<Element, true>(query, __popc(listed), line, totals);
        Sum<Element, false>(query, __popc(listed), line, totals);
      }
    });
    double inverse_norms = 1;
    if (shape_.traits.needs_norms) {
      inverse_norms =
          (kOneQuery ? *held_.inverse_norm : InverseNorm<T>(sqrt(totals.query_squares.value()))) *
          InverseNorm<T>(sqrt(totals.row_squares.value()));
    }
    const FirstTry<T> tried(shape_.traits.metric, totals.terms.value(), inverse_norms);
    const T score = row < 0 ? std::numeric_limits<T>::quiet_NaN() : tried.score;
    const unsigned slow = __ballot_sync(~0U, row >= 0 && (!whole || tried.in_doubt));
    if (slow == 0) return score;
    return ScoreByTeams(shape_.traits.metric, query, corpus_[max(row, 0)], corpus_.width, slow,
                        score);
  }

 private:
  static constexpr int kListBytes = 32 * (sizeof(uint32_t) + (kOneQuery ? 0 : sizeof(void*)));

  // Their chunks' sums lie in this order, kPaddedSums apart.
  struct Totals {
    Total<T> terms;
    Total<T> row_squares;
    Total<T> query_squares;
  };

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
  __device__ __forceinline__ void Sum(const VectorRef& query, int count, int line,
                                      Totals& totals) const {
    const int longest = count > 16 ? 8 : count > 8 ? 16 : 32;
    static_assert(ListShape::kSums == 32 * 8);
    if (!shape_.cached && count * shape_.row_bytes <= 8192 && shape_.chunks > longest)
      Prefetch(count);
#pragma unroll 1
    for (int first = 0; first < shape_.chunks; first += longest) {
      const int length = min(shape_.chunks - first, longest);
      MultiplyStretch<Element, kEven>(query, first, length, count);
      __syncwarp();
      const T* own = sums_ + max(line, 0) * (length | 1);
      const int chunks = line < 0 ? 0 : length;
      AddChunks(own, 1, chunks, totals.terms);
      if (shape_.traits.needs_norms) {
        AddChunks(own + ListShape::kPaddedSums, 1, chunks, totals.row_squares);
        if (!kOneQuery)
          AddChunks(own + 2 * ListShape::kPaddedSums, 1, chunks, totals.query_squares);
      }
      __syncwarp();
    }
  }

  // The lanes form as many teams of `length` as they can, which share out the rows.
  template <typename Element, bool kEven>
  __device__ __forceinline__ void MultiplyStretch(const VectorRef& query, int first, int length,
                                                  int count) const {
    using Reader = ChunkReader<Element, kEven>;
    const float share = __fdividef(1, static_cast<float>(length));
    const auto teams = static_cast<int>(32.5F * share);
    const auto team = static_cast<int>((static_cast<float>(lane()) + 0.5F) * share);
    if (team >= min(teams, count)) return;
    const int place = lane() - team * length;
    const int first_term = (first + place) * kChunkTerms;
    const Reader reader(static_cast<int>(corpus_.width) - first_term);
    const std::byte* from = corpus_.data + first_term * sizeof(Element);
    const auto load = [&](int line) {
      return reader.Load(from + uint64_t{rows_[line]} * shape_.row_bytes);
    };
    const auto multiply = [&](const QueryChunk<T>& chunk, typename Reader::Loaded row, int line) {
      T terms[kChunkTerms];
      reader.Convert(row, terms);
      T* to = sums_ + line * (length | 1) + place;
      if (shape_.traits.needs_norms) {
        to[ListShape::kPaddedSums] = SumChunk<metrics::Dot>(terms, terms);
        if (!kOneQuery) to[2 * ListShape::kPaddedSums] = chunk.squares;
      }
      VisitTerm(shape_.traits.metric,
                [&]<typename M>(M) { *to = SumChunk<M>(chunk.terms, terms); });
    };

    if constexpr (kOneQuery) {
      // Two small chunks make as many loads on their way as one large one.
      constexpr int kAtOnce = sizeof(Element) < sizeof(T) ? 2 : 1;
      const QueryChunk<T> chunk = held_.chunks[first + place];
#pragma unroll 1
      for (int line = team; line < count; line += kAtOnce * teams) {
        typename Reader::Loaded loaded[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          loaded[i] = load(line + i * teams < count ? line + i * teams : line);
#pragma unroll
        for (int i = 0; i < kAtOnce && line + i * teams < count; ++i)
          multiply(chunk, loaded[i], line + i * teams);
      }
    } else {
      const auto each = static_cast<int>(
          __fdividef(static_cast<float>(count + teams) - 0.5F, static_cast<float>(teams)));
      QueryChunk<T> chunk = {};
      const std::byte* read = nullptr;
#pragma unroll 1
      for (int line = team * each; line < min(team * each + each, count); ++line) {
        const typename Reader::Loaded loaded = load(line);
        if (queries_[line] != read) {
          read = queries_[line];
          chunk.Read(shape_, {read, query.dtype}, first_term, corpus_.width);
        }
        multiply(chunk, loaded, line);
      }
    }
  }

  const ListShape& shape_;
  const Rows& corpus_;
  const HeldQuery<T> held_;
  uint32_t* const rows_;
  const std::byte** const queries_;
  T* const sums_;
};

}  // namespace vecreduce::kernels::cuda
