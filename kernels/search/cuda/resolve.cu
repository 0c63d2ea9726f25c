// Resolves a query within one block, whose threads are the groups of resolve.h. Seeds, survivors
// and the ranking all stay in shared memory, if they fit.
#include <algorithm>

#include "kernels/core/cuda/context.h"
#include "kernels/core/rank.h"
#include "kernels/score/cuda/pair_score.cuh"
#include "kernels/search/resolve_in_memory.h"

namespace vecreduce::kernels::cuda {
namespace {

constexpr int kMaxThreads = 512;
// Room for each thread: survivors, and finalists, whose exact scores reach the bar.
constexpr int kSurvivorsPerThread = 16;
constexpr int kFinalistsPerThread = 4;

template <typename T>
constexpr int kBytesPerThread = (kSurvivorsPerThread + kFinalistsPerThread) * sizeof(uint32_t) +
                                kFinalistsPerThread * sizeof(T);

// Asks for a row before it is needed. A team calls this together.
__device__ void Prefetch(const Rows& corpus, uint32_t row) {
  constexpr int kLine = 128;
  const int bytes = static_cast<int>(min(corpus.width * SizeOf(corpus.dtype), int64_t{8192}));
  const std::byte* data = corpus.row(row);
  for (int at = threadIdx.x % kTeamLanes * kLine; at < bytes; at += kTeamLanes * kLine) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data + at));
  }
}

struct Counts {
  uint32_t survivors;
  uint32_t finalists;
  double bar;  // the score that a finalist must reach
};

// Every thread of the block calls each method.
template <typename T>
class Resolver {
 public:
  __device__ Resolver(const Resolve& args, Counts& counts, std::byte* shared)
      : args_(args),
        counts_(counts),
        scores_(reinterpret_cast<T*>(shared)),
        finalists_(reinterpret_cast<uint32_t*>(scores_ + kFinalistsPerThread * threads_)),
        survivors_(finalists_ + kFinalistsPerThread * threads_) {}

  // Returns how many survivors the query had, or -1 if it must be declined.
  __device__ __forceinline__ int Run(int64_t line) {
    if (!args_.HasBounds(line)) return -1;
    const Query query = args_.queries[line];
    const auto k = static_cast<uint32_t>(query.k());
    __syncthreads();  // the last query is done with
    if (thread_ == 0) counts_ = {0, 0, query.search.threshold};

    // The first round scores the seeds, and the second all other survivors.
    int64_t seed = -1;
    uint32_t scored = 0;
#pragma unroll 1
    for (int round = query.search.counts() ? 1 : 0; round < 2; ++round) {
      if (round == 0) {
        seed = ListSeeds(query, line, k);
      } else {
        __syncthreads();
        ListSurvivors(query, line, seed);
      }
      __syncthreads();
      const uint32_t listed = counts_.survivors;
      if (listed > kSurvivorsPerThread * threads_) return -1;
      Score(query, scored, listed);
      scored = listed;
      __syncthreads();
      if (round == 0 && thread_ < counts_.finalists && RankOf(thread_) == k - 1) {
        counts_.bar = scores_[thread_];
      }
    }

    const uint32_t finalists = counts_.finalists;
    if (thread_ == 0) query.SetMatches(finalists);
    if (query.search.counts() && finalists > k) return static_cast<int>(scored);
    if (finalists > kFinalistsPerThread * threads_) return -1;
    Deliver(query, finalists, k);
    return static_cast<int>(scored);
  }

 private:
  // Takes a few more than k of the best seeds, and whole rounds of the teams. Returns this thread's
  // seed if it is among them.
  __device__ __forceinline__ int64_t ListSeeds(const Query& query, int64_t line, uint32_t k) {
    const Resolve::Seed seed = args_.SeedOf(query, line, thread_, threads_);
    auto* bounds = reinterpret_cast<float*>(scores_);
    bounds[thread_] = seed.bound;
    __syncthreads();
    uint32_t better = 0;
    for (uint32_t i = 0; i < threads_ / 4; ++i) {
      const float4 four = reinterpret_cast<const float4*>(bounds)[i];
      better += (four.x > seed.bound) + (four.y > seed.bound) + (four.z > seed.bound) +
                (four.w > seed.bound);
    }
    const uint32_t teams = threads_ / kTeamLanes;
    if (seed.row < 0 || better >= ((k + k / 4 + teams) & ~(teams - 1))) return -1;
    survivors_[atomicAdd(&counts_.survivors, 1)] = seed.row;
    return seed.row;
  }

  __device__ __forceinline__ void ListSurvivors(const Query& query, int64_t line, int64_t seed) {
    const float bar = args_.BarFor(line, counts_.bar);
    args_.VisitSurvivors(query, line, thread_, threads_, bar, seed, [&](int64_t row) {
      const uint32_t place = atomicAdd(&counts_.survivors, 1);
      if (place < kSurvivorsPerThread * threads_) survivors_[place] = row;
      return place < kSurvivorsPerThread * threads_;
    });
  }

  // Adds those of the survivors from `begin` to `end` that reach the bar to the finalists.
  __device__ __forceinline__ void Score(const Query& query, uint32_t begin, uint32_t end) {
    const Rows& corpus = args_.corpus;
    const uint32_t teams = threads_ / kTeamLanes;
    const uint32_t team_in_warp = thread_ % 32 / kTeamLanes;
    uint32_t i = begin + thread_ / kTeamLanes;
    if (i < end) Prefetch(corpus, survivors_[i]);
    for (; i - team_in_warp < end; i += teams) {
      if (i + teams < end) Prefetch(corpus, survivors_[i + teams]);
      const VectorRef row = i < end ? corpus[survivors_[i]] : VectorRef{nullptr, corpus.dtype};
      const T score = ScoreByTeam<T>(args_.metric, query.vector(), row, corpus.width);
      if (i >= end || thread_ % kTeamLanes != 0 || !Reaches(less_is_closer_, score, counts_.bar)) {
        continue;
      }
      const uint32_t place = atomicAdd(&counts_.finalists, 1);
      if (place >= kFinalistsPerThread * threads_) continue;
      scores_[place] = score;
      finalists_[place] = survivors_[i];
    }
  }

  __device__ __forceinline__ uint32_t RankOf(uint32_t finalist) const {
    const T score = scores_[finalist];
    const uint32_t row = finalists_[finalist];
    const uint32_t count = counts_.finalists;
    uint32_t rank = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < count; ++i) {
      const T other = scores_[i];
      rank += other == score ? finalists_[i] < row : (other < score) == less_is_closer_;
    }
    return rank;
  }

  __device__ __forceinline__ void Deliver(const Query& query, uint32_t finalists,
                                          uint32_t k) const {
    T* scores = static_cast<T*>(query.search.scores.data) + query.first_result();
    int64_t* indices = query.search.indices + query.first_result();
    for (uint32_t i = thread_; i < max(finalists, k); i += threads_) {
      const uint32_t rank = i < finalists ? RankOf(i) : i;
      if (rank >= k) continue;
      scores[rank] = i < finalists ? scores_[i] : PaddingScore<T>();
      indices[rank] = i < finalists ? int64_t{finalists_[i]} : -1;
    }
  }

  const Resolve& args_;
  Counts& counts_;
  const uint32_t thread_ = threadIdx.x;
  const uint32_t threads_ = blockDim.x;
  const bool less_is_closer_ = TraitsOf(args_.metric).less_is_closer;
  T* const scores_;  // of the finalists
  uint32_t* const finalists_;
  uint32_t* const survivors_;
};

template <typename T>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 4 ? 2 : 1)
    ResolveKernel(const __grid_constant__ Resolve args) {
  extern __shared__ float4 shared[];
  __shared__ Counts counts;
  Resolver<T> resolver(args, counts, reinterpret_cast<std::byte*>(shared));
  int64_t survivors = 0;
  for (int64_t line = blockIdx.x; line < args.queries.count(); line += gridDim.x) {
    const int found = resolver.Run(line);
    if (found < 0 && threadIdx.x == 0) args.Decline(line);
    survivors += max(found, 0);
  }
  if (threadIdx.x == 0) AtomicAdd(args.tally->survivors, survivors);
}

}  // namespace
}  // namespace vecreduce::kernels::cuda

namespace vecreduce::kernels {

void Launch(const Resolve& args, cuda::Context& context) {
  if (!Resolve::FitsBlock(args.k, args.survivors)) return ResolveInMemory(args, context);
  // Seeds take twice k groups. With fewer survivors than k expected, the queries only count.
  const int64_t for_k =
      args.survivors >= args.k ? 2 * args.k : CeilDiv(args.k, cuda::kFinalistsPerThread);
  const int64_t needed =
      std::max(for_k, args.survivors * Resolve::kSpare / cuda::kSurvivorsPerThread);

  // Few queries get more threads than they need.
  const int64_t queries = args.queries.count();
  const int64_t at_once = int64_t{context.multiprocessors} * 2 * cuda::kMaxThreads;
  const int64_t useful = std::max(args.survivors * 4, args.cells.per_query() / 8);
  const int64_t wanted = std::max(needed, std::min(2 * at_once / queries, useful));
  const int threads = 1 << std::clamp(CeilLog2(wanted), CeilLog2(32), CeilLog2(cuda::kMaxThreads));
  const auto blocks = static_cast<unsigned>(std::min(queries, 8 * at_once / threads));
  if (ScoreDTypeFor(args.corpus.dtype) == DType::kFloat32) {
    context.Start(cuda::ResolveKernel<float>, blocks, threads,
                  threads * cuda::kBytesPerThread<float>, args);
  } else {
    context.Start(cuda::ResolveKernel<double>, blocks, threads,
                  threads * cuda::kBytesPerThread<double>, args);
  }
}

}  // namespace vecreduce::kernels
