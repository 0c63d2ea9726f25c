// How one block scores a tile of pairs, in the order of pair_score.cuh.
//
// The block holds a few vectors of one side and sweeps over those of the other. It brings a stretch
// of all the tile's vectors into shared memory at a time, converted, with neighbouring threads
// reading neighbouring elements. Dtype, alignment and lists matter only there.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>
#include <tuple>

#include "kernels/score/cuda/pair_score.cuh"
#include "kernels/score/pairwise.h"

namespace vecreduce::kernels::cuda {

// A thread scores kHeldEach by kSweptEach pairs, and a stage is kStageTerms elements of each
// vector: whole chunks, and a part of a run. With kGroups, that many warps each have all the
// pairs and take the runs in turn, which keeps the card busy with few, long vectors. No score
// depends on these numbers.
//
// A tile lives in shared memory, and every thread of the block calls each method.
template <typename T, int kHeldThreads, int kSweptThreads, int kHeldEach, int kSweptEach,
          int kStageTerms, int kResident, int kGroups = 1>
class Tile {
 public:
  static constexpr int kMembers = kHeldThreads * kSweptThreads;  // of a group
  static constexpr int kThreads = kGroups * kMembers;
  static constexpr int kHeld = kHeldThreads * kHeldEach;
  static constexpr int kSwept = kSweptThreads * kSweptEach;
  static constexpr int kBlocksPerMultiprocessor = kResident;
  static constexpr bool kSplitsVectors = kGroups > 1;

  // The queries share their rows, and are the held side unless `holds_rows`. Neither is empty.
  __device__ __forceinline__ void Score(const PairwiseTask& task, Interval queries,
                                        Interval columns, bool holds_rows) {
    const Part part{queries, columns, holds_rows};
    const bool aligned = FindVectors(task, part);
    Sum(task, part, aligned);
    if (__syncthreads_or(Finish(task, part)) != 0) Settle(task, part);
  }

 private:
  static constexpr int kVectors = kSwept + kHeld;  // numbered with the swept ones first
  static constexpr int kVectorsEach = CeilDiv(kVectors, kMembers);
  static constexpr int kPacketTerms = 16 / sizeof(T);
  static constexpr int kChunkPackets = kChunkTerms / kPacketTerms;
  static constexpr int kStagePackets = kStageTerms / kPacketTerms;
  // A tile that is bound by arithmetic stages term by term: a packet then holds one term of
  // neighbouring vectors, which lets the compiler keep an FMA's operands in different register
  // banks. One that is bound by memory stages vector by vector, in fewer instructions.
  static constexpr bool kByTerm = kHeldThreads > 1;
  static_assert(kMembers % kStagePackets == 0 && kRunTerms % kStageTerms == 0);
  static_assert(kGroups == 1 || kMembers == 32);

  // Neighbouring terms, which one instruction moves.
  struct alignas(16) Packet : std::array<T, kPacketTerms> {};
  template <size_t kSize>
  using Bytes = std::tuple_element_t<std::countr_zero(kSize) - 1,
                                     std::tuple<uint16_t, uint32_t, uint2, uint4>>;

  struct Part {
    Interval queries;
    Interval columns;
    bool holds_rows;

    // The numbers of the first query and the first row among the tile's vectors.
    __device__ int first_query() const { return holds_rows ? 0 : kSwept; }
    __device__ int first_row() const { return holds_rows ? kSwept : 0; }
  };

  using Sums = T[kHeldEach][kSweptEach];

  static __device__ __forceinline__ int Group() { return kGroups > 1 ? threadIdx.x / kMembers : 0; }
  static __device__ __forceinline__ unsigned Member() {
    return kGroups > 1 ? threadIdx.x % kMembers : threadIdx.x;
  }
  static __device__ __forceinline__ void SyncGroup() {
    kGroups > 1 ? __syncwarp() : __syncthreads();
  }

  // A thread's i-th held vector, and its j-th swept one. Pairs of lanes share the swept ones, which
  // halves the time of reading them.
  static __device__ __forceinline__ int OwnHeld(int i) {
    if (!kByTerm) return i;
    const int own = Member() % 2 + Member() / (2 * kSweptThreads) * 2;
    return (own + i / kPacketTerms * kHeldThreads) * kPacketTerms + i % kPacketTerms;
  }
  static __device__ __forceinline__ int OwnSwept(int j) {
    if (!kByTerm) return Member() + j * kMembers;
    const int own = Member() / 2 % kSweptThreads;
    return (own + j / kPacketTerms * kSweptThreads) * kPacketTerms + j % kPacketTerms;
  }

  // Term t of a vector's p-th packet in the stage. This, and the next, are laid out so that a
  // warp's accesses spread over the banks.
  __device__ __forceinline__ T& Staged(int vector, int p, int t) {
    if (!kByTerm) return stage_[Group()][vector * (kStagePackets + 1) + p][t];
    return reinterpret_cast<T*>(stage_[Group()])[(t * kStagePackets + p) * kTermPitch + vector];
  }
  __device__ __forceinline__ Total<T>& TotalOf(unsigned held, unsigned swept) {
    return totals_[held * kTotalPitch + swept + (kByTerm ? held / 4 * 2 + swept / 16 : 0)];
  }
  __device__ __forceinline__ Packet StagedPacket(int vector, int p, int t = 0) {
    return reinterpret_cast<const Packet&>(Staged(vector, p, t));
  }
  __device__ __forceinline__ void SetStaged(int vector, int p, const Packet& terms) {
    if constexpr (kByTerm) {
#pragma unroll
      for (int t = 0; t < kPacketTerms; ++t) Staged(vector, p, t) = terms[t];
    } else {
      reinterpret_cast<Packet&>(Staged(vector, p, 0)) = terms;
    }
  }

  // Places past either side's end, and padding, read some real vector. Returns whether all can be
  // read in packets.
  __device__ __forceinline__ bool FindVectors(const PairwiseTask& task, const Part& part) {
    bool aligned = task.corpus.width % kPacketTerms == 0;
    __syncthreads();
#pragma unroll 1
    for (int v = threadIdx.x; v < kVectors; v += kThreads) {
      const int i = v < kSwept ? v : v - kSwept;
      VectorRef vector;
      if ((v < kSwept) == part.holds_rows) {
        const int64_t query = std::min(part.queries.begin + i, part.queries.end - 1);
        vector = task.Query(query);
        places_[v] = task.PlaceOf(query);
      } else {
        const int64_t column = std::min(part.columns.begin + i, part.columns.end - 1);
        vector = task.corpus[std::max<int64_t>(task.RowOf(part.queries.begin, column), 0)];
      }
      vectors_[v] = vector.data;
      squares_[v] = {};
      aligned &= (reinterpret_cast<uintptr_t>(vector.data) &
                  (kPacketTerms * SizeOf(vector.dtype) - 1) & 15) == 0;
    }
    return __syncthreads_and(aligned) != 0;
  }

  // Stages kCount vectors from element `begin` on, with zeros past `width`. A thread takes the same
  // packet of every kStep-th vector.
  template <int kFirst, int kCount>
  __device__ __forceinline__ void Stage(DType dtype, int64_t begin, int64_t width, bool aligned) {
    constexpr int kStep = kMembers / kStagePackets;
    constexpr int kEach = CeilDiv(kCount, kStep);
    const int packet = Member() % kStagePackets;
    const int own = kFirst + Member() / kStagePackets;
    if (kCount < kStep && own >= kFirst + kCount) return;
    const int64_t first = begin + packet * kPacketTerms;
    const int count = std::min<int64_t>(width - first, int{kPacketTerms});
    if (count <= 0) {
      for (int i = 0; i < kEach; ++i) SetStaged(own + i * kStep, packet, {});
      return;
    }
    VisitDType(dtype, [&]<typename Element>(Element) {
      // Every load of a batch is on its way before the first is waited for.
      const auto copy = [&]<int kBatch>(const auto& load, const auto& term) {
#pragma unroll 1
        for (int v = own; v < own + kEach * kStep; v += kBatch * kStep) {
          decltype(load(nullptr)) loaded[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const Element* from = reinterpret_cast<const Element*>(vectors_[v + i * kStep]) + first;
            __builtin_assume(__isGlobal(from));
            loaded[i] = load(from);
          }
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            Packet terms;
#pragma unroll
            for (int t = 0; t < kPacketTerms; ++t) terms[t] = term(loaded[i], t);
            SetStaged(v + i * kStep, packet, terms);
          }
        }
      };
      using Elements = std::array<Element, kPacketTerms>;
      // Integers that T may not hold are rare, and take many instructions each.
      constexpr bool kCommon = sizeof(Element) < sizeof(T) || std::is_same_v<Element, T>;
      if constexpr (kCommon) {
        using Words = Bytes<sizeof(Elements)>;
        if (aligned) {
          return copy.template operator()<std::min<int>(kEach, sizeof(Words) < 16 ? 16 : 8)>(
              [](const Element* from) { return __ldg(reinterpret_cast<const Words*>(from)); },
              [](Words words, int t) { return Cast<T>(std::bit_cast<Elements>(words)[t]); });
        }
      }
      copy.template operator()<std::min(kEach, kCommon ? 8 : 2)>(
          [&](const Element* from) {
            Elements elements;
#pragma unroll
            for (int t = 0; t < kPacketTerms; ++t) elements[t] = t < count ? from[t] : Element{};
            return elements;
          },
          [](const Elements& elements, int t) { return ExactOrNan<T>(elements[t]); });
    });
  }

  template <typename Function>
  static __device__ __forceinline__ void ForEachSum(const Function& function) {
#pragma unroll
    for (int i = 0; i < kHeldEach * kSweptEach; ++i) function(i / kSweptEach, i % kSweptEach);
  }

  // Term t of the p-th packet. Neighbouring calls share one read of shared memory.
  __device__ __forceinline__ T Term(int first_vector, int next, int p, int t) {
    return kByTerm ? StagedPacket(first_vector, p, t)[next]
                   : StagedPacket(first_vector + next, p)[t];
  }

  // Adds one staged chunk to the runs of this thread's pairs.
  template <typename M>
  __device__ __forceinline__ void AddChunk(int chunk, Sums& runs) {
    constexpr int kTogether = kByTerm ? kPacketTerms : 1;
    Sums sums = {};
#pragma unroll
    for (int term = 0; term < kChunkTerms; ++term) {
      const int p = chunk * kChunkPackets + term / kPacketTerms;
      const int t = term % kPacketTerms;
      T held[kHeldEach];
      T swept[kSweptEach];
#pragma unroll
      for (int i = 0; i < kHeldEach; ++i)
        held[i] = Term(kSwept + OwnHeld(i - i % kTogether), i % kTogether, p, t);
#pragma unroll
      for (int j = 0; j < kSweptEach; ++j)
        swept[j] = Term(OwnSwept(j - j % kTogether), j % kTogether, p, t);
      ForEachSum([&](int i, int j) { sums[i][j] = M::Add(held[i], swept[j], sums[i][j]); });
    }
    ForEachSum([&](int i, int j) { runs[i][j] += sums[i][j]; });
  }

  __device__ __forceinline__ T SquaresOfChunk(int vector, int chunk) {
    T sum = 0;
#pragma unroll
    for (int term = 0; term < kChunkTerms; ++term) {
      const int p = chunk * kChunkPackets + term / kPacketTerms;
      const T x = kByTerm ? Staged(vector, p, term % kPacketTerms)
                          : Term(vector, 0, p, term % kPacketTerms);
      sum = metrics::Dot::Add(x, x, sum);
    }
    return sum;
  }

  __device__ __forceinline__ void Sum(const PairwiseTask& task, const Part& part, bool aligned) {
    const Metric metric = task.metric;
    const bool needs_norms = TraitsOf(metric).needs_norms;
    const int64_t width = task.corpus.width;
    const DType held_dtype = part.holds_rows ? task.corpus.dtype : task.queries.dtype;
    const DType swept_dtype = part.holds_rows ? task.queries.dtype : task.corpus.dtype;
    // These vectors' squares come nearly free, since the thread reads their terms anyway.
    constexpr int kFree = kByTerm ? 0 : kSweptEach;
    int64_t round = 0;
    do {
      const int64_t first = round + Group() * kRunTerms;
      Sums runs = {};
      T squares[kVectorsEach] = {};
#pragma unroll 1
      for (int64_t begin = first; begin < width && begin < first + kRunTerms;
           begin += kStageTerms) {
        Stage<0, kSwept>(swept_dtype, begin, width, aligned);
        Stage<kSwept, kHeld>(held_dtype, begin, width, aligned);
        SyncGroup();
        if (needs_norms && (Member() & ~31) + kFree * kMembers < kVectors) {
#pragma unroll
          for (int i = 0; i < (kVectorsEach - kFree) * (kStageTerms / kChunkTerms); ++i) {
            const int k = kFree + i % (kVectorsEach - kFree);
            squares[k] += SquaresOfChunk(std::min<int>(Member() + k * kMembers, kVectors - 1),
                                         i / (kVectorsEach - kFree));
          }
        }
        const int terms = std::min<int64_t>(width - begin, kStageTerms);
#pragma unroll 1
        for (int chunk = 0; chunk * kChunkTerms < terms; ++chunk) {
          VisitTerm(metric, [&]<typename M>(M) {
            AddChunk<M>(chunk, runs);
#pragma unroll
            for (int k = 0; k < kFree; ++k) squares[k] += SquaresOfChunk(OwnSwept(k), chunk);
          });
        }
        SyncGroup();
      }

#pragma unroll 1
      for (int turn = 0; turn < kGroups; ++turn) {
        if (turn == Group() && (first == 0 || first < width)) {
          AddRuns(runs, squares, first == 0, first + kRunTerms >= width, needs_norms);
        }
        if (kGroups > 1) __syncthreads();
      }
      round += kGroups * kRunTerms;
    } while (round < width);
    __syncthreads();
  }

  __device__ __forceinline__ void AddRuns(const Sums& runs, const T (&squares)[kVectorsEach],
                                          bool first, bool last, bool needs_norms) {
    ForEachSum([&](int i, int j) {
      Total<T>& kept = TotalOf(OwnHeld(i), OwnSwept(j));
      Total<T> total = first ? Total<T>() : kept;
      total.Add(runs[i][j]);
      kept = total;
    });
#pragma unroll
    for (int k = 0; k < kVectorsEach; ++k) {
      const int v = Member() + k * kMembers;
      if (!needs_norms || v >= kVectors) continue;
      squares_[v].Add(squares[k]);
      if (last) squares_[v].sum = InverseNorm<T>(sqrt(squares_[v].value()));
    }
  }

  // Calls `visit(query, row, tried, score)` for this thread's share of the pairs, with the two
  // vectors' numbers in the tile and the score's place. Neighbours take neighbouring columns.
  template <int kUnroll, typename Visitor>
  __device__ __forceinline__ void ForEachPair(const PairwiseTask& task, Metric metric,
                                              const Part& part, const Visitor& visit) {
    const bool needs_norms = TraitsOf(metric).needs_norms;
    const int across = std::min(part.holds_rows ? int{kHeld} : int{kSwept}, int{kThreads});
#pragma unroll 1
    for (int c = threadIdx.x % across; c < part.columns.size(); c += across) {
      const int64_t column = part.columns.begin + c;
      const bool padding = task.RowOf(part.queries.begin, column) < 0;
      const int row = part.first_row() + c;
      const double of_row = needs_norms ? squares_[row].sum : 1;
      T* scores = static_cast<T*>(task.scores);
      __builtin_assume(__isGlobal(scores));
      const int end = (task.pairing == Pairing::kCondensed ? std::min(part.queries.end, column)
                                                           : part.queries.end) -
                      part.queries.begin;
#pragma unroll(kUnroll)
      for (int q = threadIdx.x / across; q < end; q += kThreads / across) {
        const int query = part.first_query() + q;
        FirstTry<T> tried(metric, TotalOf(part.holds_rows ? c : q, part.holds_rows ? q : c).value(),
                          needs_norms ? squares_[query].sum * of_row : 1);
        tried.score = padding ? std::numeric_limits<T>::quiet_NaN() : tried.score;
        tried.in_doubt &= !padding;
        visit(query, row, tried, scores[places_[query] + column]);
      }
    }
  }

  // Writes the first tries, and returns whether any is in doubt.
  __device__ __forceinline__ bool Finish(const PairwiseTask& task, const Part& part) {
    bool doubts = false;
    VisitMetric(task.metric, [&]<typename M>(M) {
      ForEachPair < kHeldEach* kSweptEach<16 ? 1 : 4>(
                        task, M::Traits().metric, part,
                        [&](int, int, FirstTry<T> tried, T& score) {
                          score = tried.score;
                          doubts |= tried.in_doubt;
                        });
    });
    return doubts;
  }

  // Marks the vectors of the pairs in doubt, leaves only extreme ones marked, and scores again.
  __device__ __noinline__ void Settle(const PairwiseTask& task, const Part part) {
    const int64_t width = task.corpus.width;
    const auto vector = [&](int v) {
      return VectorRef{vectors_[v],
                       (v < kSwept) == part.holds_rows ? task.queries.dtype : task.corpus.dtype};
    };
    for (int v = threadIdx.x; v < kVectors; v += kThreads) marks_[v] = false;
    __syncthreads();
    ForEachPair<1>(task, task.metric, part, [&](int query, int row, FirstTry<T> tried, T&) {
      if (tried.in_doubt) marks_[query] = marks_[row] = true;
    });
    __syncthreads();
    bool extremes = false;
    for (int v = threadIdx.x / 32; v < kVectors; v += kThreads / 32) {
      const bool extreme =
          __any_sync(~0U, marks_[v] && HasExtremes<T>(vector(v), width, threadIdx.x % 32, 32));
      __syncwarp();
      if (threadIdx.x % 32 == 0) marks_[v] = extreme;
      extremes |= extreme;
    }
    if (__syncthreads_or(extremes) == 0) return;
    ForEachPair<1>(task, task.metric, part, [&](int query, int row, FirstTry<T> tried, T& score) {
      if (!tried.in_doubt || !(marks_[query] || marks_[row])) return;
      score = ScoreWidely<T>(task.metric, vector(query), vector(row), width);
    });
  }

  static constexpr int kTotalPitch = kSwept + kSwept / 16 + 1;
  static constexpr int kTermPitch = RoundUp(kVectors, 32) + kPacketTerms;

  Packet stage_[kGroups][kByTerm ? kStagePackets * kTermPitch : (kStagePackets + 1) * kVectors];
  Total<T> totals_[kHeld * (kTotalPitch + 1)];
  Total<T> squares_[kVectors];  // after the last run, `sum` is the InverseNorm
  const std::byte* vectors_[kVectors];
  int64_t places_[kVectors];  // of queries
  bool marks_[kVectors];
};

}  // namespace vecreduce::kernels::cuda
