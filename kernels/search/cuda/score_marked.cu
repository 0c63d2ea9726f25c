// A warp goes through some words of marks, and scores 32 of their columns at a time.
#include <algorithm>
#include <cstdint>

#include "kernels/core/cuda/context.h"
#include "kernels/score/cuda/list_score.cuh"
#include "kernels/search/matches.h"

namespace vecreduce::kernels::cuda {
namespace {

constexpr int kWarps = 4;  // of a block. They never meet

constexpr int64_t kBandBytes = 4 << 20;  // of rows
constexpr int64_t kWarpPairs = 128;

// The words are numbered band by band, and within a band query by query. Warps that run together
// thus read the same rows, from a cache.
struct Walk {
  ListShape shape;
  uint32_t band_words;  // of a query
  uint32_t begin;
  uint32_t end;
  uint32_t warp_words;
};

// The place of the n-th set bit, counted from 0.
__device__ __forceinline__ int NthBit(uint64_t word, int n) {
  auto bits = static_cast<uint32_t>(word);
  int place = 0;
  if (n >= __popc(bits)) {
    n -= __popc(bits);
    bits = static_cast<uint32_t>(word >> 32);
    place = 32;
  }
#pragma unroll
  for (int half = 16; half > 0; half /= 2) {
    const int lower = __popc(bits & ((1U << half) - 1));
    if (n < lower) continue;
    n -= lower;
    bits >>= half;
    place += half;
  }
  return place;
}

// Hands out the marked pairs of some words. The whole warp calls each method.
class MarkReader {
 public:
  struct Pair {
    int query;
    int column;  // or -1
  };

  __device__ MarkReader(const ScoreMarked& args, const Walk& walk, uint32_t begin, uint32_t end)
      : args_(args), walk_(walk), next_(begin), end_(end) {}

  // One for each lane, until they run out.
  __device__ __forceinline__ Pair Take() {
    Pair pair = {0, -1};
#pragma unroll 1
    for (int held = 0; held < 32 && next_ < end_;) {
      // Reading the words again is cheaper than keeping them while the pairs are scored.
      const Place place = PlaceOf(next_ + lane());
      const bool exists = next_ + lane() < end_ && place.word < args_.marks.per_query();
      const uint64_t word = exists ? args_.marks.Of(place.query)[place.word] : 0;
      int through = __popcll(word);
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const int earlier = __shfl_up_sync(~0U, through, step);
        through += lane() >= step ? earlier : 0;
      }
      const int left = __shfl_sync(~0U, through, 31) - used_;
      const int taken = min(left, 32 - held);
      if (taken > 0) {
        const int wanted = used_ + min(max(lane() - held, 0), taken - 1);
        int owner = 0;
#pragma unroll
        for (int step = 16; step > 0; step /= 2)
          owner += __shfl_sync(~0U, through, owner + step - 1) <= wanted ? step : 0;
        const int before = __shfl_sync(~0U, through - __popcll(word), owner);
        const Pair found = {__shfl_sync(~0U, place.query, owner),
                            __shfl_sync(~0U, place.word, owner) * 64 +
                                NthBit(__shfl_sync(~0U, word, owner), wanted - before)};
        if (lane() >= held && lane() < held + taken) pair = found;
      }
      held += taken;
      used_ = taken == left ? 0 : used_ + taken;
      next_ += taken == left ? 32 : 0;
    }
    return pair;
  }

 private:
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  struct Place {
    int query;
    int word;  // in its line. The last band may go past the end
  };

  __device__ __forceinline__ Place PlaceOf(uint32_t number) const {
    const uint32_t piece = number / walk_.band_words;
    const auto queries = static_cast<uint32_t>(args_.queries.count());
    const uint32_t band = piece / queries;
    return {static_cast<int>(piece - band * queries),
            static_cast<int>(number - (piece - band) * walk_.band_words)};
  }

  const ScoreMarked& args_;
  const Walk& walk_;
  uint32_t next_;
  const uint32_t end_;
  int used_ = 0;  // of the marks in the 32 words from `next_` on
};

template <typename T>
__global__ void __launch_bounds__(32 * kWarps, (sizeof(T) == 4 ? 32 : 16) / kWarps)
    ScoreMarkedKernel(const __grid_constant__ ScoreMarked args, const __grid_constant__ Walk walk) {
  using Scorer = ListScorer<T, /*kOneQuery=*/false>;
  extern __shared__ uint4 shared[];
  std::byte* const memory =
      reinterpret_cast<std::byte*>(shared) + threadIdx.x / 32 * Scorer::Bytes(walk.shape);
  const uint32_t begin = walk.begin + (blockIdx.x * kWarps + threadIdx.x / 32) * walk.warp_words;
  MarkReader reader(args, walk, begin, min(begin + walk.warp_words, walk.end));
#pragma unroll 1
  while (true) {
    const MarkReader::Pair pair = reader.Take();
    if (__all_sync(~0U, pair.column < 0)) return;
    const Query query = args.queries[pair.query];
    int row = pair.column < 0 ? -1 : static_cast<int>(args.columns[pair.column]);
    if (row >= 0 && !query.Allows(row)) row = -1;
    const T score =
        Scorer(walk.shape, args.corpus, memory).Score({query.vector().data, args.query_dtype}, row);
    if (Reaches(walk.shape.traits.less_is_closer, score, query.threshold())) {
      const MatchList& matches = query.search.matches;
      matches.Put(matches.ReserveOne(query.line()), query.line(), row, score);
    }
    __syncwarp();
  }
}

template <typename T>
void StartScoring(const ScoreMarked& args, Context& context) {
  const int64_t line_words = args.marks.per_query();
  const ListShape shape(args.metric, args.corpus);
  const int64_t bands = std::clamp<int64_t>(
      CeilDiv(args.columns.count * shape.row_bytes, kBandBytes), 1, CeilDiv(line_words, 16));
  const int64_t band_words = CeilDiv(line_words, args.queries.count() > 1 ? bands : 1);
  const Interval words =
      args.PartOf(CeilDiv(line_words, band_words) * band_words * args.queries.count());
  // Enough warps to fill the card, and each with a few batches at most.
  const int64_t warps =
      std::max<int64_t>(context.multiprocessors * 32, args.marked / args.parts / kWarpPairs);
  const int64_t warp_words = std::max<int64_t>(CeilDiv(words.size(), warps), 1);
  const Walk walk = {shape, static_cast<uint32_t>(band_words), static_cast<uint32_t>(words.begin),
                     static_cast<uint32_t>(words.end), static_cast<uint32_t>(warp_words)};
  context.Start(ScoreMarkedKernel<T>, CeilDiv(words.size(), kWarps * warp_words), 32 * kWarps,
                kWarps * ListScorer<T, false>::Bytes(shape), args, walk);
}

}  // namespace
}  // namespace vecreduce::kernels::cuda

namespace vecreduce::kernels {

void Launch(const ScoreMarked& args, cuda::Context& context) {
  const bool narrow = ScoreDTypeFor(args.corpus.dtype) == DType::kFloat32;
  narrow ? cuda::StartScoring<float>(args, context) : cuda::StartScoring<double>(args, context);
}

}  // namespace vecreduce::kernels
