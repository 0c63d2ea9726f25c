// A block scores either a tile of 64 queries by 64 rows through shared memory, or 32 separate
// pairs. Both follow pair_score.cuh, so the choice changes no bit.
#include "kernels/core/cuda/context.h"
#include "kernels/core/work_list.h"
#include "kernels/score/cuda/pair_score.cuh"
#include "kernels/score/pairwise.h"

namespace vecreduce::kernels {
namespace cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTeams = kThreads / kTeamLanes;
constexpr int kTile = 64;
constexpr int kSide = 16;             // threads along each side of a tile
constexpr int kEach = kTile / kSide;  // queries, and rows, of one thread
constexpr int kStageChunks = kThreads / (2 * kTile);
constexpr int kStageTerms = kStageChunks * kChunkTerms;
// With fewer queries or rows than this, most of a tile would be padding.
constexpr int kMinTileSide = 6;

VR_HOST_DEVICE bool IsTiled(const PairwiseTask& task) {
  return (task.pairing == Pairing::kAll || task.pairing == Pairing::kCondensed) &&
         task.query_window.size() >= kMinTileSide && task.column_window.size() >= kMinTileSide;
}

int64_t BlocksOf(const PairwiseTask& task) {
  const int64_t queries = task.query_window.size();
  const int64_t columns = task.column_window.size();
  return IsTiled(task) ? CeilDiv(queries, kTile) * CeilDiv(columns, kTile)
                       : CeilDiv(queries * columns, kTeams);
}

template <typename T>
__device__ void Store(const PairwiseTask& task, int64_t query, int64_t column, T score) {
  if (column < task.ColumnsOf(query).begin) return;
  static_cast<T*>(task.scores)[task.PlaceOf(query) + column] = score;
}

template <typename T>
__device__ void ScoreSeparatePairs(const PairwiseTask& task, int64_t block) {
  // Queries vary fastest, so that neighbouring teams read one row.
  const int64_t pair = block * kTeams + threadIdx.x / kTeamLanes;
  const int64_t query = task.query_window.begin + pair % task.query_window.size();
  const int64_t column = task.column_window.begin + pair / task.query_window.size();
  const bool inside = column < task.column_window.end;
  const int64_t row = inside ? task.RowOf(query, column) : -1;
  const T score = ScoreByTeam<T>(task.metric, row >= 0 ? task.Query(query) : VectorRef{},
                                 row >= 0 ? task.corpus[row] : VectorRef{}, task.corpus.width);
  if (inside && threadIdx.x % kTeamLanes == 0) {
    Store(task, query, column, row >= 0 ? score : std::numeric_limits<T>::quiet_NaN());
  }
}

template <typename T>
struct TileMemory {
  static constexpr int kPerPacket = 16 / sizeof(T);
  static constexpr int kChunkPackets = kChunkTerms / kPerPacket;
  struct alignas(16) Packet {
    T terms[kPerPacket];
  };

  // The tile's queries and then its rows. One packet of padding spreads them over the banks.
  Packet stage[2 * kTile][kStageChunks * kChunkPackets + 1];
  double inverse_norms[2 * kTile];
  bool extreme[2 * kTile];
};

// Adds one staged chunk to the runs of this thread's pairs.
template <typename M, typename T>
__device__ __forceinline__ void AddTileChunk(const TileMemory<T>& memory, int chunk,
                                             T (&runs)[kEach][kEach]) {
  using Memory = TileMemory<T>;
  T sums[kEach][kEach] = {};
#pragma unroll
  for (int p = 0; p < Memory::kChunkPackets; ++p) {
    const int packet = chunk * Memory::kChunkPackets + p;
    typename Memory::Packet queries[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      queries[i] = memory.stage[threadIdx.x / kSide + i * kSide][packet];
    }
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const auto row = memory.stage[kTile + threadIdx.x % kSide + j * kSide][packet];
#pragma unroll
      for (int t = 0; t < Memory::kPerPacket; ++t) {
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          sums[i][j] = M::Add(queries[i].terms[t], row.terms[t], sums[i][j]);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) runs[i / kEach][i % kEach] += sums[i / kEach][i % kEach];
}

// Each thread loads every kStageChunks-th chunk of one of the tile's vectors, `own`. If the metric
// needs norms, it returns that vector's sum of squares.
template <typename T>
__device__ __forceinline__ double SumTile(Metric metric, VectorRef own, int64_t width,
                                          TileMemory<T>& memory, Total<T> (&totals)[kEach][kEach]) {
  using Memory = TileMemory<T>;
  const int own_chunk = threadIdx.x % kStageChunks;
  auto* own_packets = &memory.stage[threadIdx.x / kStageChunks][own_chunk * Memory::kChunkPackets];
  Total<T> squares;
  for (int64_t run = 0; run < width; run += kRunTerms) {
    T runs[kEach][kEach] = {};
    T run_squares = 0;
#pragma unroll 1
    for (int64_t begin = run; begin < run + kRunTerms && begin < width; begin += kStageTerms) {
      T chunk[kChunkTerms];
      LoadChunk(own, begin + own_chunk * kChunkTerms, width, chunk);
      if (TraitsOf(metric).needs_norms) {
        const T sum = SumChunk<metrics::Dot>(chunk, chunk);
#pragma unroll
        for (int i = 0; i < kStageChunks; ++i) {
          run_squares += __shfl_sync(~0U, sum, i, kStageChunks);
        }
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kChunkTerms; ++i) {
        own_packets[i / Memory::kPerPacket].terms[i % Memory::kPerPacket] = chunk[i];
      }
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < kStageChunks; ++i) {
        VisitTerm(metric, [&]<typename M>(M) { AddTileChunk<M>(memory, i, runs); });
      }
    }
    squares.Add(run_squares);
#pragma unroll
    for (int i = 0; i < kEach * kEach; ++i) {
      totals[i / kEach][i % kEach].Add(runs[i / kEach][i % kEach]);
    }
  }
  return squares.value();
}

template <typename T>
__device__ void ScoreTile(const PairwiseTask& task, int64_t block) {
  __shared__ TileMemory<T> memory;
  const int64_t query_tiles = CeilDiv(task.query_window.size(), kTile);
  const int64_t first_query = task.query_window.begin + block % query_tiles * kTile;
  const int64_t first_row = task.column_window.begin + block / query_tiles * kTile;
  if (task.pairing == Pairing::kCondensed && first_row + kTile <= first_query) return;

  const int vector = threadIdx.x / kStageChunks;
  VectorRef own{};
  if (vector < kTile) {
    if (first_query + vector < task.query_window.end) own = task.Query(first_query + vector);
  } else if (first_row + vector - kTile < task.column_window.end) {
    own = task.corpus[first_row + vector - kTile];
  }

  const Metric metric = task.metric;
  const int64_t width = task.corpus.width;
  Total<T> totals[kEach][kEach];
  const double squares = SumTile(metric, own, width, memory, totals);
  if (threadIdx.x % kStageChunks == 0) {
    memory.inverse_norms[vector] = InverseNorm<T>(sqrt(squares));
    memory.extreme[vector] = false;
  }
  __syncthreads();

  const auto query_of = [](int i) { return threadIdx.x / kSide + i / kEach * kSide; };
  const auto row_of = [](int i) { return threadIdx.x % kSide + i % kEach * kSide; };
  unsigned doubts = 0;
#pragma unroll
  for (int i = 0; i < kEach * kEach; ++i) {
    const int query = query_of(i);
    const int row = row_of(i);
    if (first_query + query < task.query_window.end && first_row + row < task.column_window.end) {
      const FirstTry<T> tried(metric, totals[i / kEach][i % kEach].value(),
                              memory.inverse_norms[query] * memory.inverse_norms[kTile + row]);
      Store(task, first_query + query, first_row + row, tried.score);
      doubts |= tried.in_doubt ? 1U << i : 0;
    }
  }

  if (__syncthreads_or(doubts != 0) == 0) return;
  if (own.data != nullptr && HasExtremes<T>(own, width, threadIdx.x % kStageChunks, kStageChunks)) {
    memory.extreme[vector] = true;
  }
  __syncthreads();
  for (; doubts != 0; doubts &= doubts - 1) {
    const int query = query_of(__ffs(doubts) - 1);
    const int row = row_of(__ffs(doubts) - 1);
    if (!memory.extreme[query] && !memory.extreme[kTile + row]) continue;
    Store(task, first_query + query, first_row + row,
          ScoreWidely<T>(metric, task.Query(first_query + query), task.corpus[first_row + row],
                         width));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 2 : 1)
    PairwiseKernel(const WorkList<PairwiseTask> blocks) {
  const auto [task, block] = blocks[blockIdx.x];
  if (IsTiled(task)) {
    ScoreTile<T>(task, block);
  } else {
    ScoreSeparatePairs<T>(task, block);
  }
}

}  // namespace
}  // namespace cuda

void Launch(const Pairwise& args, cuda::Context& context) {
  const WorkList<PairwiseTask> blocks(context.runner, args.tasks, cuda::BlocksOf);
  context.Start(args.score_dtype == DType::kFloat64 ? cuda::PairwiseKernel<double>
                                                    : cuda::PairwiseKernel<float>,
                blocks.items, cuda::kThreads, 0, blocks);
}

}  // namespace vecreduce::kernels
