// A block of samples is 512 bytes of each column: one wide load for a warp. Warps take the blocks
// in order, so the few that are in use stay in L2 while every feature reads them.
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/core/cuda/context.h"
#include "kernels/core/cuda/for_each.cuh"
#include "kernels/features/cuda/verdicts.cuh"
#include "kernels/features/score_features.h"

namespace vecreduce::kernels {
namespace {

using cuda::Verdicts;

constexpr unsigned kAllLanes = 0xffff'ffffU;
constexpr int kLanes = 32;
constexpr int kLayOutThreads = 256;
constexpr int kScoreWarps = 4;
constexpr int kScoreThreads = kScoreWarps * kLanes;
constexpr int kFeaturesPerWarp = 16;

// The keys of some samples in one column. Samples past the last repeat it, and weigh nothing.
struct Layout {
  uint4* keys;  // [blocks, columns, lanes]
  int lanes;    // 32, or an even number that covers all the rows

  __device__ uint4* At(int64_t block, int64_t columns, int lane) const {
    return keys + block * columns * lanes + lane;
  }
};

// A thread writes two lanes' keys, a whole memory sector. Neighbouring threads take neighbouring
// columns, so that they read together.
template <typename T>
__global__ void __launch_bounds__(kLayOutThreads)
    LayOut(ScoreFeatures args, Layout layout, int64_t threads) {
  using Key = decltype(SampleKey(T{}));
  constexpr int kKeys = 2 * sizeof(uint4) / sizeof(Key);
  const int64_t thread = int64_t{blockIdx.x} * kLayOutThreads + threadIdx.x;
  if (thread >= threads) return;
  const int64_t lane_pair = thread / args.columns;
  const int64_t column = thread - lane_pair * args.columns;

  const int64_t first = min(lane_pair * kKeys, args.rows - 1);
  const int after_first = static_cast<int>(min(args.rows - 1 - first, int64_t{kKeys}));
  const T* sample = static_cast<const T*>(args.samples) + first * args.columns + column;
  Key keys[kKeys];
#pragma unroll
  for (int i = 0; i < kKeys; ++i) {
    keys[i] = SampleKey(*sample);
    if (i < after_first) sample += args.columns;
  }
  uint4 words[2];
  std::memcpy(words, keys, sizeof(words));
  const int lane = static_cast<int>(2 * lane_pair % kLanes);
  uint4* to = layout.At(2 * lane_pair / kLanes, args.columns, lane) + column * layout.lanes;
  to[0] = words[0];
  to[1] = words[1];
}

// Calls `add` with the keys of each column of a feature's side.
template <typename Add>
__device__ void ForEachColumn(const FeatureSide& side, int64_t feature, const uint4* keys,
                              int lanes, const Add& add) {
  const int64_t* column = side.columns + feature * side.width;
#pragma unroll 4
  for (int64_t i = 0; i < side.width; ++i) add(__ldg(keys + __ldg(column + i) * lanes));
}

// Gives each lane the weights of its samples in `block`, and returns a bit for each that should
// fire. They pass through shared memory because a lane's own reads would not coalesce.
template <typename Weight, int kSamples>
__device__ unsigned ReadWeights(const ScoreFeatures& args, int64_t block, int lane,
                                Weight (&weights)[kSamples]) {
  __shared__ Weight all_weights[kLanes][kSamples + 1];
  __shared__ unsigned should_fire[kSamples];
  for (int i = static_cast<int>(threadIdx.x); i < kLanes * kSamples; i += kScoreThreads) {
    const int64_t row = block * kLanes * kSamples + i;
    all_weights[i / kSamples][i % kSamples] = args.WeightOf<Weight>(row);
    const unsigned bits = __ballot_sync(kAllLanes, args.ShouldFire(row));
    if (lane == 0) should_fire[i / kLanes] = bits;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSamples; ++i) weights[i] = all_weights[lane][i];
  return should_fire[lane * kSamples / kLanes] >> (lane * kSamples % kLanes);
}

VR_HOST_DEVICE int64_t TeamsPerBlock(const ScoreFeatures& args) {
  return CeilDiv(args.features, kScoreWarps * kFeaturesPerWarp);
}

// A team of warps takes one block of samples, and each warp a few features.
template <typename Key, typename Weight>
__global__ void __launch_bounds__(kScoreThreads)
    Score(ScoreFeatures args, Layout layout, Weight* partials) {
  constexpr int kSamples = Verdicts<Key>::kSamples;
  const int lane = static_cast<int>(threadIdx.x) % kLanes;
  const int64_t block = blockIdx.x / TeamsPerBlock(args);
  const int64_t warp = blockIdx.x % TeamsPerBlock(args) * kScoreWarps + threadIdx.x / kLanes;
  Weight weights[kSamples];
  const unsigned should_fire = ReadWeights(args, block, lane, weights);

  const uint4* keys = layout.At(block, args.columns, min(lane, layout.lanes - 1));
  const int64_t first = warp * kFeaturesPerWarp;
  const int64_t end = min(first + kFeaturesPerWarp, args.features);
  for (int64_t feature = first; feature < end; ++feature) {
    Verdicts<Key> verdicts(IsFloat(args.dtype));
    ForEachColumn(args.high, feature, keys, layout.lanes, [&](uint4 k) { verdicts.AddHigh(k); });
    ForEachColumn(args.low, feature, keys, layout.lanes, [&](uint4 k) { verdicts.AddLow(k); });
    Weight error = 0;
#pragma unroll
    for (int i = 0; i < kSamples; ++i) {
      if (verdicts.Fires(i) != ((should_fire >> i & 1) != 0)) error += weights[i];
    }
#pragma unroll
    for (int flip = kLanes / 2; flip > 0; flip /= 2)
      error += __shfl_xor_sync(kAllLanes, error, flip);
    if (lane == 0) partials[block * args.features + feature] = error;
  }
}

template <typename T>
void Run(const ScoreFeatures& args, cuda::Context& context) {
  using Key = decltype(SampleKey(T{}));
  const int64_t all_lanes = CeilDiv(args.rows, Verdicts<Key>::kSamples);
  const int64_t blocks = CeilDiv(all_lanes, kLanes);
  const int lanes = static_cast<int>(std::min<int64_t>(RoundUp(all_lanes, 2), kLanes));
  const Layout layout = {context.runner.Scratch<uint4>(blocks * args.columns * lanes), lanes};
  const int64_t threads = blocks * args.columns * lanes / 2;
  context.Start(LayOut<T>, static_cast<unsigned>(CeilDiv(threads, kLayOutThreads)), kLayOutThreads,
                0, args, layout, threads);
  AddErrors(args, blocks, context, [&]<typename Weight>(Weight* partials) {
    context.Start(Score<Key, Weight>, blocks * TeamsPerBlock(args), kScoreThreads, 0, args, layout,
                  partials);
  });
}

}  // namespace

template void Launch(const ForEach<FillUnusedColumnsTask>&, cuda::Context&);

void Launch(const ScoreFeatures& args, cuda::Context& context) {
  if (cuda::ScoreOnChip(args, context)) return;
  VisitDType(args.dtype, [&](auto sample) { Run<decltype(sample)>(args, context); });
}

}  // namespace vecreduce::kernels
