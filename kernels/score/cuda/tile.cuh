// How one block scores a tile of pairs, in the order of pair_score.cuh.
//
// The block holds a few vectors of one side and sweeps over those of the other. It brings a stretch
// of all the tile's vectors into shared memory at a time, as a stage.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/core/cuda/roles.cuh"
#include "kernels/score/cuda/pair_score.cuh"
#include "kernels/score/cuda/tile_stage.cuh"
#include "kernels/score/pairwise.h"

namespace vecreduce::kernels::cuda {

// A thread scores kHeldEach by kSweptEach pairs, and a stage is kStageTerms elements of each
// vector: whole chunks, and a part of a run. With kGroups, that many warps each have all the
// pairs and take the runs in turn, which keeps the card busy with few, long vectors. With
// kStagers, that many more threads fill one stage while the others only multiply the last. No score
// depends on these numbers.
//
// A tile lives in shared memory, and every thread of the block calls each method.
template <typename T, int kHeldThreads, int kSweptThreads, int kHeldEach, int kSweptEach,
          int kStageTerms, int kResident, int kGroups = 1, int kStagers = 0>
class Tile {
 public:
  static constexpr int kMembers = kHeldThreads * kSweptThreads;  // of a group
  static constexpr int kThreads = kGroups * kMembers + kStagers;
  static constexpr int kHeld = kHeldThreads * kHeldEach;
  static constexpr int kSwept = kSweptThreads * kSweptEach;
  static constexpr int kBlocksPerMultiprocessor = kResident;
  static constexpr bool kMayHoldRows = true;
  static constexpr bool kSplitsVectors = kGroups > 1;
  static constexpr bool kOverlaps = kStagers > 0;

  // The queries share their rows, and are the held side unless `holds_rows`. Neither is empty.
  __device__ __forceinline__ void Score(const PairwiseTask& task, Interval queries,
                                        Interval columns, bool holds_rows) {
    const Part part{queries, columns, holds_rows};
    const bool aligned = FindVectors(task, part);
    if constexpr (!kOverlaps) {
      Sum(task, part, aligned);
    } else if (threadIdx.x < kMembers) {
      // With the 168 registers that a thread starts with, half the FMAs would wait for a bank.
      TakeRegisters<200>();
      MultiplyStages(task);
      LeaveRegisters<168>();
    } else {
      LeaveRegisters<104>();
      FillStages(task, part, aligned);
      TakeRegisters<168>();
    }
    __syncthreads();
    if (__syncthreads_or(Finish(task, part)) == 0) return;
    // A kernel that moves registers between its warps may call no function.
    kOverlaps ? Settle(task, part) : SettleApart(task, part);
  }

 private:
  static constexpr int kVectors = kSwept + kHeld;  // numbered with the swept ones first
  static constexpr int kVectorsEach = CeilDiv(kVectors, kMembers);
  static constexpr int kPacketTerms = 16 / sizeof(T);
  // A tile that is bound by arithmetic stages term by term, which lets the compiler keep an FMA's
  // operands in different register banks. One that is bound by memory stages vector by vector, in
  // fewer instructions.
  static constexpr bool kByTerm = kHeldThreads > 1;
  static_assert(kRunTerms % kStageTerms == 0);
  static_assert(kGroups == 1 || kMembers == 32);
  static_assert(!kOverlaps || (kGroups == 1 && kHeld == kSwept));

  struct Part {
    Interval queries;
    Interval columns;
    bool holds_rows;

    // The numbers of the first query and the first row among the tile's vectors.
    __device__ int first_query() const { return holds_rows ? 0 : kSwept; }
    __device__ int first_row() const { return holds_rows ? kSwept : 0; }
  };

  using Stage = TileStage<T, kVectors, kStageTerms, kByTerm>;
  using Sums = T[kHeldEach][kSweptEach];

  static __device__ __forceinline__ int Group() { return kGroups > 1 ? threadIdx.x / kMembers : 0; }
  static __device__ __forceinline__ unsigned Member() {
    return kGroups > 1 ? threadIdx.x % kMembers : threadIdx.x;
  }
  static __device__ __forceinline__ void SyncGroup() {
    kGroups > 1 ? __syncwarp() : __syncthreads();
  }

  // A thread's i-th held vector lies this far from its first, and so does its j-th swept one.
  static __device__ constexpr int HeldApart(int i) {
    return kByTerm ? i / kPacketTerms * kHeldThreads * kPacketTerms + i % kPacketTerms : i;
  }
  static __device__ constexpr int SweptApart(int j) {
    return kByTerm ? j / kPacketTerms * kSweptThreads * kPacketTerms + j % kPacketTerms
                   : j * kMembers;
  }

  // Pairs of lanes share the swept vectors, which halves the time of reading them.
  static __device__ __forceinline__ int OwnHeld(int i) {
    const int own = Member() % 2 + Member() / (2 * kSweptThreads) * 2;
    return (kByTerm ? own * kPacketTerms : 0) + HeldApart(i);
  }
  static __device__ __forceinline__ int OwnSwept(int j) {
    return (kByTerm ? Member() / 2 % kSweptThreads * kPacketTerms : Member()) + SweptApart(j);
  }

  // Totals are laid out so that a warp's accesses spread over the banks. The place of a thread's
  // pair is that of its first plus that of how far it lies from there.
  static __device__ constexpr unsigned PlaceOfTotal(unsigned held, unsigned swept) {
    return held * kTotalPitch + swept + (kByTerm ? held / 4 * 2 + swept / 16 : 0);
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

  template <typename Function>
  static __device__ __forceinline__ void ForEachSum(const Function& function) {
#pragma unroll
    for (int i = 0; i < kHeldEach * kSweptEach; ++i) function(i / kSweptEach, i % kSweptEach);
  }

  // Adds one staged chunk to the runs of this thread's pairs.
  template <typename M>
  __device__ __forceinline__ void AddChunk(Stage& stage, int chunk, Sums& runs) {
    constexpr int kTogether = kByTerm ? kPacketTerms : 1;
    Sums sums = {};
#pragma unroll
    for (int term = 0; term < kChunkTerms; ++term) {
      const int p = chunk * Stage::kChunkPackets + term / kPacketTerms;
      const int t = term % kPacketTerms;
      T held[kHeldEach];
      T swept[kSweptEach];
#pragma unroll
      for (int i = 0; i < kHeldEach; ++i)
        held[i] = stage.Term(kSwept + OwnHeld(i - i % kTogether), i % kTogether, p, t);
#pragma unroll
      for (int j = 0; j < kSweptEach; ++j)
        swept[j] = stage.Term(OwnSwept(j - j % kTogether), j % kTogether, p, t);
      // To and fro, so that each FMA shares an operand with the last and reads only two registers.
      ForEachSum([&](int i, int step) {
        const int j = i % 2 == 0 ? step : kSweptEach - 1 - step;
        sums[i][j] = M::Add(held[i], swept[j], sums[i][j]);
      });
    }
    ForEachSum([&](int i, int j) { runs[i][j] += sums[i][j]; });
  }

  __device__ __forceinline__ void Sum(const PairwiseTask& task, const Part& part, bool aligned) {
    const Metric metric = task.metric;
    const bool needs_norms = TraitsOf(metric).needs_norms;
    const int64_t width = task.corpus.width;
    const DType held_dtype = part.holds_rows ? task.corpus.dtype : task.queries.dtype;
    const DType swept_dtype = part.holds_rows ? task.queries.dtype : task.corpus.dtype;
    // These vectors' squares come nearly free, since the thread reads their terms anyway.
    constexpr int kFree = kByTerm ? 0 : kSweptEach;
    Stage& stage = stages_[Group()];
    int64_t round = 0;
    do {
      const int64_t first = round + Group() * kRunTerms;
      Sums runs = {};
      T squares[kVectorsEach] = {};
#pragma unroll 1
      for (int64_t begin = first; begin < width && begin < first + kRunTerms;
           begin += kStageTerms) {
        stage.template Fill<kSwept, kMembers>(vectors_, 0, swept_dtype, begin, width, aligned);
        stage.template Fill<kHeld, kMembers>(vectors_, kSwept, held_dtype, begin, width, aligned);
        SyncGroup();
        if (needs_norms && (Member() & ~31) + kFree * kMembers < kVectors) {
#pragma unroll
          for (int i = 0; i < (kVectorsEach - kFree) * (kStageTerms / kChunkTerms); ++i) {
            const int k = kFree + i % (kVectorsEach - kFree);
            squares[k] += stage.SquaresOfChunk(std::min<int>(Member() + k * kMembers, kVectors - 1),
                                               i / (kVectorsEach - kFree));
          }
        }
        const int terms = std::min<int64_t>(width - begin, kStageTerms);
#pragma unroll 1
        for (int chunk = 0; chunk * kChunkTerms < terms; ++chunk) {
          VisitTerm(metric, [&]<typename M>(M) {
            AddChunk<M>(stage, chunk, runs);
#pragma unroll
            for (int k = 0; k < kFree; ++k) squares[k] += stage.SquaresOfChunk(OwnSwept(k), chunk);
          });
        }
        SyncGroup();
      }

#pragma unroll 1
      for (int turn = 0; turn < kGroups; ++turn) {
        if (turn == Group() && (first == 0 || first < width)) {
          AddRuns(runs, first == 0);
          if (needs_norms) AddSquares(squares, Member(), kMembers, first + kRunTerms >= width);
        }
        if (kGroups > 1) __syncthreads();
      }
      round += kGroups * kRunTerms;
    } while (round < width);
  }

  // The stagers' side of two stages in turn. Half of them take the swept vectors.
  __device__ __forceinline__ void FillStages(const PairwiseTask& task, const Part& part,
                                             bool aligned) {
    constexpr int kEach = kVectors / kStagers;
    constexpr int kChunks = kStageTerms / kChunkTerms;
    const int stager = threadIdx.x - kMembers;
    const bool swept = stager < kStagers / 2;
    const DType dtype = swept == part.holds_rows ? task.queries.dtype : task.corpus.dtype;
    const bool needs_norms = TraitsOf(task.metric).needs_norms;
    const int64_t width = task.corpus.width;
    T squares[kEach] = {};
    int stage = 0;
#pragma unroll 1
    for (int64_t begin = 0; begin < width; begin += kStageTerms, stage ^= 1) {
      if (begin >= 2 * kStageTerms) AwaitBarrier<kThreads>(kUsed + stage);
      stages_[stage].template Fill<kSwept, kStagers / 2, true>(vectors_, swept ? 0 : kSwept, dtype,
                                                               begin, width, aligned);
      ArriveAtBarrier<kThreads>(kFilled + stage);
      if (!needs_norms) continue;
      AwaitBarrier<kStagers>(kStaged);
#pragma unroll
      for (int i = 0; i < kEach * kChunks; ++i)
        squares[i % kEach] +=
            stages_[stage].SquaresOfChunk(stager + i % kEach * kStagers, i / kEach);
      const bool last = begin + kStageTerms >= width;
      if (last || (begin + kStageTerms) % kRunTerms == 0)
        AddSquares(squares, stager, kStagers, last);
    }
  }

  // The other threads' side.
  __device__ __forceinline__ void MultiplyStages(const PairwiseTask& task) {
    const int64_t width = task.corpus.width;
    VisitTerm(task.metric, [&]<typename M>(M) {
#pragma unroll 1
      for (int64_t first = 0; first < width; first += kRunTerms) {
        Sums runs = {};
        const int left = std::min<int64_t>(width - first, 2 * kRunTerms);
#pragma unroll 1
        for (int term = 0; term < left && term < kRunTerms; term += kChunkTerms) {
          const int stage = term / kStageTerms % 2;
          if (term % kStageTerms == 0) AwaitBarrier<kThreads>(kFilled + stage);
          AddChunk<M>(stages_[stage], term % kStageTerms / kChunkTerms, runs);
          const int next = term + kChunkTerms;
          if (next % kStageTerms == 0 && next + kStageTerms < left)
            ArriveAtBarrier<kThreads>(kUsed + stage);
        }
        AddRuns(runs, first == 0);
      }
    });
  }

  // Named barriers. The first two are one for each stage.
  static constexpr int kFilled = 1;
  static constexpr int kUsed = 3;
  static constexpr int kStaged = 5;

  __device__ __forceinline__ void AddRuns(const Sums& runs, bool first) {
    Total<T>* own = totals_ + PlaceOfTotal(OwnHeld(0), OwnSwept(0));
    ForEachSum([&](int i, int j) {
      Total<T>& kept = own[PlaceOfTotal(HeldApart(i), SweptApart(j))];
      Total<T> total = first ? Total<T>() : kept;
      total.Add(runs[i][j]);
      kept = total;
    });
  }

  // Takes a run's squares of every `apart`-th vector from `first` on.
  template <int kCount>
  __device__ __forceinline__ void AddSquares(T (&squares)[kCount], int first, int apart,
                                             bool last) {
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      const int v = first + k * apart;
      if (v >= kVectors) continue;
      squares_[v].Add(squares[k]);
      squares[k] = 0;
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
        FirstTry<T> tried(
            metric, totals_[part.holds_rows ? PlaceOfTotal(c, q) : PlaceOfTotal(q, c)].value(),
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

  __device__ __noinline__ void SettleApart(const PairwiseTask& task, const Part part) {
    Settle(task, part);
  }

  // Marks the vectors of the pairs in doubt, leaves only extreme ones marked, and scores again.
  __device__ __forceinline__ void Settle(const PairwiseTask& task, const Part& part) {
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
      score = ScoreWidely<T, kOverlaps>(task.metric, vector(query), vector(row), width);
    });
  }

  static constexpr int kTotalPitch = kSwept + kSwept / 16 + 1;

  Stage stages_[kOverlaps ? 2 : kGroups];
  Total<T> totals_[kHeld * (kTotalPitch + 1)];
  Total<T> squares_[kVectors];  // after the last run, `sum` is the InverseNorm
  const std::byte* vectors_[kVectors];
  int64_t places_[kVectors];  // of queries
  bool marks_[kVectors];
};

}  // namespace vecreduce::kernels::cuda
