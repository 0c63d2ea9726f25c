// The steps of the filter around its scan:
//
//   Prepare  rounds each query for the tensor cores and works out its bounds
//   (scan)   of a sample of the rows, for seeds
//   Gate     takes the k-th best seed as the closeness that a row must be able to reach
//   (scan)   of all rows, for candidates
//   Resolve  raises that bar once more, scores the survivors exactly and sorts them
#include <algorithm>

#include "kernels/score/cuda/pair_score.cuh"
#include "kernels/search/cuda/filter_bounds.cuh"
#include "kernels/search/cuda/filter_scan.cuh"

namespace vecreduce::kernels {
namespace cuda {
namespace {

// Queries are scaled to a norm below 2^14, which FLOAT16 holds.
constexpr int kQueryExponent = 13;

constexpr int kThreads = 512;
constexpr int kKeysPerThread = FilterState::kMaxSeeds / kThreads;
// Up to this k, one key for each thread finds a bar almost as high as all of them would.
constexpr int kSmallK = kThreads / 8;
constexpr int kMaxSurvivors = 4096;
// About k times the rows over the sampled rows become candidates.
constexpr int kRowsPerSampledRow = 64;
constexpr int kWantedCandidates = FilterState::kMaxCandidates / 4;

constexpr NormPolynomial kShut = {kInfinity, 0, 0, false, false};

// Whether the query's results depend on its k closest matches alone.
VR_HOST_DEVICE bool NeedsOnlyBest(const SearchQuery& query) {
  return query.matches == nullptr || !query.count_past_k;
}

__device__ double BlockSum(double value) {
  __shared__ double sums[kThreads / 32];
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(~0U, value, step);
  __syncthreads();
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();
  double total = 0;
  for (const double sum : sums) total += sum;
  return total;
}

// Stores the nearest value that the tensor cores take unchanged, and returns it.
__device__ float StoreRounded(DType dtype, std::byte* column, int i, float value) {
  if (dtype == DType::kFloat16) {
    return Cast<float>(reinterpret_cast<Float16*>(column)[i] = Float16(value));
  }
  if (dtype == DType::kBFloat16) {
    return Cast<float>(reinterpret_cast<BFloat16*>(column)[i] = BFloat16(value));
  }
  const float tf32 = __uint_as_float((__float_as_uint(value) + 0x1000U) & ~0x1fffU);
  return reinterpret_cast<float*>(column)[i] = tf32;
}

// A block for each query, and for each place of padding.
__global__ void __launch_bounds__(kThreads) PrepareKernel(const __grid_constant__ FilterScan scan) {
  const FilterState& state = scan.state;
  const int index = blockIdx.x;
  const int column = index << state.split;
  const bool padding = index >= state.queries;
  const SearchQuery query = padding ? SearchQuery{} : scan.queries[index];
  const VectorRef vector = {query.vector, query.dtype};
  const DType dtype = scan.corpus.dtype;

  double squares = 0;
  for (int i = threadIdx.x; !padding && i < scan.corpus.width; i += kThreads) {
    const double element = ElementOf<float>(vector, i);
    squares += element * element;
  }
  const double norm = sqrt(BlockSum(squares));
  const bool suitable = IsModerate(norm);
  const float scale = suitable ? ldexpf(1, kQueryExponent - ilogb(norm)) : 0;

  std::byte* high = state.operand + column * state.column_bytes;
  double kept_squares = 0;
  double lost_squares = 0;
  for (int i = threadIdx.x; i * SizeOf(dtype) < state.column_bytes; i += kThreads) {
    const float value = suitable && i < scan.corpus.width ? ElementOf<float>(vector, i) * scale : 0;
    float lost = value - StoreRounded(dtype, high, i, value);
    if (state.split != 0) lost -= StoreRounded(dtype, high + state.column_bytes, i, lost);
    const double kept = static_cast<double>(value) - lost;
    kept_squares += kept * kept;
    lost_squares += static_cast<double>(lost) * lost;
  }
  const Rounding rounding = {scale, scale * norm, sqrt(BlockSum(kept_squares)),
                             sqrt(BlockSum(lost_squares))};

  for (int i = threadIdx.x; !padding && i < scan.seeds; i += kThreads) {
    state.seeds[index * FilterState::kMaxSeeds + i] = 0;
  }
  if (threadIdx.x != 0) return;
  const QueryBounds bounds = suitable ? BoundsOf(query, scan.metric, scan.corpus, rounding)
                                      : QueryBounds{kShut, kShut, kInfinity};
  state.gates[column] = bounds.low;
  if (state.split != 0) state.gates[column + 1] = kShut;
  if (padding) return;
  state.bounds[index] = bounds;
  state.counts[index] = 0;
}

// A bound that k of the block's keys reach, which must come from distinct rows. NaN if there are
// not so many, or if the query needs more than its best k.
__device__ float KthBest(uint32_t (&keys)[kKeysPerThread], const SearchQuery& query) {
  if (!NeedsOnlyBest(query)) return BoundOfKey(0);
  const auto k = static_cast<int>(query.k);
  const bool small = k <= kSmallK;
  if (small) {
#pragma unroll
    for (int i = 1; i < kKeysPerThread; ++i) keys[0] = max(keys[0], keys[i]);
  }
  uint32_t found = 0;
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    int count = __syncthreads_count(keys[0] >= (found | bit));
    if (!small) {
#pragma unroll
      for (int i = 1; i < kKeysPerThread; ++i)
        count += __syncthreads_count(keys[i] >= (found | bit));
    }
    if (count >= k) found |= bit;
  }
  return BoundOfKey(found);
}

// A block for each query.
__global__ void __launch_bounds__(kThreads) GateKernel(const __grid_constant__ FilterScan scan) {
  const FilterState& state = scan.state;
  const SearchQuery& query = scan.queries[blockIdx.x];
  const QueryBounds bounds = state.bounds[blockIdx.x];
  uint32_t keys[kKeysPerThread];
#pragma unroll
  for (int i = 0; i < kKeysPerThread; ++i) {
    const int seed = i * kThreads + threadIdx.x;
    keys[i] = seed < scan.seeds ? state.seeds[blockIdx.x * FilterState::kMaxSeeds + seed] : 0;
  }
  const float sure = KthBest(keys, query);
  if (threadIdx.x == 0 && bounds.high.open) {
    NormPolynomial gate = bounds.high;
    (scan.cosine() ? gate.c1 : gate.c0) += fmaxf(bounds.least, BarFor(sure, bounds, scan.metric));
    state.gates[blockIdx.x << state.split] = gate;
  }
}

struct Survivors {
  static constexpr uint64_t kNoMatch = ~uint64_t{0};

  uint64_t entries[kMaxSurvivors];  // a row, and once it is scored, its RankKey above it
  int count;
  int matches;
};

// Keeps the candidates that may be as close as the k-th best is sure to be.
__device__ void Prune(const FilterScan& scan, const SearchQuery& query, const QueryBounds& bounds,
                      int count, Survivors& survivors) {
  const Candidate* candidates = scan.state.candidates + blockIdx.x * scan.state.capacity;
  uint32_t keys[kKeysPerThread] = {};
  for (int first = threadIdx.x; first < count; first += kKeysPerThread * kThreads) {
#pragma unroll
    for (int i = 0; i < kKeysPerThread; ++i) {
      if (first + i * kThreads >= count) break;
      const Candidate candidate = candidates[first + i * kThreads];
      const float low = Bound(bounds.low, scan.cosine(), candidate.product, candidate.norm);
      keys[i] = max(keys[i], KeyOfBound(low));
    }
  }
  const float bar = BarFor(KthBest(keys, query), bounds, scan.metric);
  for (int i = threadIdx.x; i < count; i += kThreads) {
    const Candidate candidate = candidates[i];
    if (Bound(bounds.high, scan.cosine(), candidate.product, candidate.norm) < bar) continue;
    const int place = atomicAdd(&survivors.count, 1);
    if (place >= kMaxSurvivors) break;
    survivors.entries[place] = candidate.row;
    // Scoring reads a row piece by piece, and would wait for memory each time.
    const std::byte* end = scan.corpus.row(candidate.row + 1);
    for (const std::byte* line = scan.corpus.row(candidate.row); line < end; line += 128) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
    }
  }
}

__device__ void Rescore(const FilterScan& scan, const SearchQuery& query, Survivors& survivors) {
  const Metric metric = scan.metric;
  constexpr int kWarpTeams = 32 / kTeamLanes;
  const int count = survivors.count;
  for (int i = threadIdx.x / kTeamLanes; i - i % kWarpTeams < count; i += kThreads / kTeamLanes) {
    const uint64_t row = i < count ? survivors.entries[i] : 0;
    const float score = ScoreByTeam<float>(
        metric, {query.vector, query.dtype},
        {i < count ? scan.corpus.row(row) : nullptr, scan.corpus.dtype}, scan.corpus.width);
    __syncwarp();
    if (i >= count || threadIdx.x % kTeamLanes != 0) continue;
    const bool matches = query.Accepts(metric, score);
    survivors.entries[i] =
        matches ? uint64_t{RankKey(score, TraitsOf(metric).less_is_closer)} << 32 | row
                : Survivors::kNoMatch;
    if (matches) atomicAdd(&survivors.matches, 1);
  }
}

// Bitonic, ascending. It begins and ends with a barrier.
__device__ void Sort(Survivors& survivors) {
  uint64_t* entries = survivors.entries;
  int size = 1;
  while (size < survivors.count) size *= 2;
  for (int i = survivors.count + threadIdx.x; i < size; i += kThreads) {
    entries[i] = Survivors::kNoMatch;
  }
  __syncthreads();
  for (int run = 2; run <= size; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      for (int pair = threadIdx.x; pair < size / 2; pair += kThreads) {
        const int i = 2 * pair - (pair & (gap - 1));
        const uint64_t left = entries[i];
        const uint64_t right = entries[i + gap];
        if ((left > right) == ((i & run) == 0)) {
          entries[i] = right;
          entries[i + gap] = left;
        }
      }
      __syncthreads();
    }
  }
}

// A block for each query.
__global__ void __launch_bounds__(kThreads)
    ResolveKernel(const __grid_constant__ FilterScan scan, FilterOutcome* outcomes) {
  using Kind = FilterOutcome::Kind;
  __shared__ Survivors survivors;
  const SearchQuery query = scan.queries[blockIdx.x];
  const QueryBounds bounds = scan.state.bounds[blockIdx.x];
  const auto candidates = static_cast<int>(scan.state.counts[blockIdx.x]);
  const auto conclude = [&](Kind kind) {
    if (threadIdx.x == 0) outcomes[blockIdx.x] = {kind, candidates, survivors.count};
  };
  if (threadIdx.x == 0) survivors.count = survivors.matches = 0;
  __syncthreads();
  if (!bounds.low.open) return conclude(Kind::kUnsuitable);
  if (candidates > scan.state.capacity) return conclude(Kind::kCrowded);

  Prune(scan, query, bounds, candidates, survivors);
  __syncthreads();
  if (survivors.count > kMaxSurvivors) return conclude(Kind::kCrowded);
  Rescore(scan, query, survivors);
  Sort(survivors);

  for (int i = threadIdx.x; i < query.k; i += kThreads) {
    const bool found = i < survivors.matches;
    const uint64_t entry = found ? survivors.entries[i] : 0;  // key 0 is NaN's
    static_cast<float*>(query.scores)[i] =
        ScoreOfKey<float>(entry >> 32, TraitsOf(scan.metric).less_is_closer);
    query.indices[i] = found ? static_cast<int64_t>(entry & 0xffff'ffffU) : -1;
  }
  if (threadIdx.x == 0 && query.matches != nullptr) *query.matches = survivors.matches;
  conclude(Kind::kAnswered);
}

__global__ void DeclineKernel(FilterOutcome* outcomes) {
  outcomes[threadIdx.x] = {FilterOutcome::Kind::kUnsuitable, 0, 0};
}

// Turing has none for BFLOAT16 or FLOAT32.
bool HasTensorCoresFor(DType dtype) {
  return RunningArchitecture() >= 80 || dtype == DType::kFloat16;
}

void LaunchScan(const Filter& args, const FilterScan& scan, Context& context) {
  if (scan.tiles == 0) return;
  if (args.portable || !LaunchHopperScan(scan, context)) LaunchPortableScan(scan, context);
}

// Makes `scan` a sample: tiles spread evenly over the corpus, so that its order hardly matters.
FilterScan SampleOf(const Filter& args, FilterScan scan, int multiprocessors) {
  int64_t k = 0;
  for (const SearchQuery& query : args.queries) {
    if (NeedsOnlyBest(query)) k = std::max(k, query.k);
  }
  if (k == 0) return scan;
  const int64_t tiles = CeilDiv(args.corpus.count, kFilterTileRows);
  const int64_t wanted = std::max(
      {tiles / kRowsPerSampledRow, tiles * k / kWantedCandidates, CeilDiv(4 * k, kTileFragments)});
  scan.tiles = static_cast<int>(std::min(tiles, RoundUp(wanted, multiprocessors)));
  scan.tile_stride = static_cast<int>(tiles / scan.tiles);
  scan.first_tile = static_cast<int>(tiles - 1 - (scan.tiles - 1) * scan.tile_stride) / 2;
  scan.seeds = k <= kSmallK ? kThreads : FilterState::kMaxSeeds;
  return scan;
}

}  // namespace
}  // namespace cuda

void Launch(const Filter& args, cuda::Context& context) {
  const FilterState state(args);
  const bool last = args.window.end == args.corpus.count;
  if (!cuda::HasTensorCoresFor(args.corpus.dtype)) {
    if (last) context.Start(cuda::DeclineKernel, 1, state.queries, 0, args.outcomes);
    return;
  }

  cuda::FilterScan scan = {state, args.corpus, context.runner.Upload(args.queries), args.metric};
  if (args.window.begin == 0) {
    const cuda::FilterScan sample = cuda::SampleOf(args, scan, context.multiprocessors);
    context.Start(cuda::PrepareKernel, state.columns >> state.split, cuda::kThreads, 0, sample);
    cuda::LaunchScan(args, sample, context);
    context.Start(cuda::GateKernel, state.queries, cuda::kThreads, 0, sample);
  }
  scan.tiles = static_cast<int>(CeilDiv(args.window.size(), kFilterTileRows));
  scan.first_tile = static_cast<int>(args.window.begin / kFilterTileRows);
  scan.tile_stride = 1;
  cuda::LaunchScan(args, scan, context);
  if (last) {
    context.Start(cuda::ResolveKernel, state.queries, cuda::kThreads, 0, scan, args.outcomes);
  }
}

}  // namespace vecreduce::kernels
