// A block keeps a strip of 16 samples in shared memory, 16 bytes for each column, while its threads
// take the features in turn. The samples are read from device memory once, as they lie.
#include <algorithm>
#include <cstdint>

#include "kernels/core/cuda/for_each.cuh"
#include "kernels/features/cuda/verdicts.cuh"

namespace vecreduce::kernels::cuda {
namespace {

// Summation order.
constexpr int kStripSamples = Verdicts<uint8_t>::kSamples;
constexpr int kBlockSamples = 4 * kStripSamples;
constexpr int kWords = kStripSamples / 4;
// Narrower samples leave most threads without a column to load, and stay in L1 on the other path.
constexpr int64_t kFewestColumns = 1024;

// Scheduling.
constexpr int kThreads = 1024;
constexpr int64_t kFeaturesPerBlock = 16 * kThreads;

// A side's column numbers in 16 bits, eight to a pack: [packs, features].
constexpr int kPackColumns = sizeof(uint4) / sizeof(uint16_t);
struct PackedSide {
  uint4* packs;
  int64_t width;
};

// The error on each word of a strip, for each pattern of its four verdicts.
template <typename Weight>
using ErrorTable = Weight[kWords][16];

__device__ void PackSide(const FeatureSide& side, int64_t features, int64_t feature, uint4* packs) {
  for (int64_t first = 0; first < side.width; first += kPackColumns, packs += features) {
    std::array<uint16_t, kPackColumns> columns;
#pragma unroll
    for (int i = 0; i < kPackColumns; ++i) {
      columns[i] = side.columns[feature * side.width + min(first + i, side.width - 1)];
    }
    packs[feature] = std::bit_cast<uint4>(columns);
  }
}

__global__ void Pack(ScoreFeatures args, PackedSide high, PackedSide low) {
  const int64_t feature = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (feature >= args.features) return;
  PackSide(args.high, args.features, feature, high.packs);
  PackSide(args.low, args.features, feature, low.packs);
}

// Samples past the last repeat it.
__device__ void LoadStrip(const ScoreFeatures& args, int64_t first_row, uint4* strip) {
  const int columns = static_cast<int>(args.columns);
  const int last = static_cast<int>(min(args.rows - first_row, int64_t{kStripSamples})) - 1;
  const auto* samples = static_cast<const uint8_t*>(args.samples) + first_row * columns;
  const unsigned flip = args.dtype == DType::kInt8 ? 0x8080'8080U : 0;  // as SampleKey does
#pragma unroll 2
  for (int column = static_cast<int>(threadIdx.x); column < columns; column += kThreads) {
    std::array<uint8_t, kStripSamples> bytes;
#pragma unroll
    for (int i = 0; i < kStripSamples; ++i)
      bytes[i] = __ldg(samples + (min(i, last) * columns + column));
    const auto words = std::bit_cast<uint4>(bytes);
    strip[column] = {words.x ^ flip, words.y ^ flip, words.z ^ flip, words.w ^ flip};
  }
}

template <typename Weight>
__device__ void FillTable(const ScoreFeatures& args, int64_t first_row, ErrorTable<Weight>& table) {
  const unsigned word = threadIdx.x / 16;
  const unsigned fires = threadIdx.x % 16;
  if (word >= kWords) return;
  Weight error = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t row = first_row + 4 * word + i;
    const auto weight = args.WeightOf<Weight>(row);
    error += args.ShouldFire(row) != ((fires >> i & 1) != 0) ? weight : 0;
  }
  table[word][fires] = error;
}

// Calls `add` with each column of a side, whose first pack is already in `pack`.
template <typename Add>
__device__ void ForEachColumn(const PackedSide& side, uint4 pack, int64_t features, int64_t feature,
                              const uint4* strip, const Add& add) {
  for (int64_t left = side.width;; left -= kPackColumns) {
    const int count = static_cast<int>(min(left, int64_t{kPackColumns}));
    const unsigned pairs[] = {pack.x, pack.y, pack.z, pack.w};
#pragma unroll
    for (int i = 0; i < kPackColumns; ++i) {
      if (i >= count) break;
      add(strip[pairs[i / 2] >> (i % 2 * 16) & 0xffffU]);
    }
    if (left <= kPackColumns) return;
    feature += features;
    pack = __ldg(side.packs + feature);
  }
}

// blockIdx.x is a block of samples, and blockIdx.y a range of features.
template <typename Weight>
__global__ void __launch_bounds__(kThreads)
    Score(ScoreFeatures args, PackedSide high, PackedSide low, Weight* partials) {
  extern __shared__ uint4 strip[];
  __shared__ ErrorTable<Weight> table;
  const int64_t first_row = int64_t{blockIdx.x} * kBlockSamples;
  const int64_t end_row = min(first_row + kBlockSamples, args.rows);
  const int64_t first = blockIdx.y * kFeaturesPerBlock;
  const int64_t end = min(first + kFeaturesPerBlock, args.features);
  Weight* errors = partials + blockIdx.x * args.features;

  for (int64_t row = first_row; row < end_row; row += kStripSamples) {
    FillTable<Weight>(args, row, table);
    LoadStrip(args, row, strip);
    __syncthreads();
    for (int64_t feature = first + threadIdx.x; feature < end; feature += kThreads) {
      const uint4 high_pack = __ldg(high.packs + feature);
      const uint4 low_pack = __ldg(low.packs + feature);
      const Weight earlier = row == first_row ? 0 : errors[feature];
      Verdicts<uint8_t> verdicts(/*floats=*/false);
      ForEachColumn(high, high_pack, args.features, feature, strip,
                    [&](uint4 keys) { verdicts.AddHigh(keys); });
      ForEachColumn(low, low_pack, args.features, feature, strip,
                    [&](uint4 keys) { verdicts.AddLow(keys); });
      const auto of = [&](int word) { return table[word][verdicts.FiresInWord(word)]; };
      errors[feature] = earlier + ((of(0) + of(1)) + (of(2) + of(3)));
    }
    __syncthreads();
  }
}

}  // namespace

bool ScoreOnChip(const ScoreFeatures& args, Context& context) {
  const int64_t room = context.max_shared_bytes - int64_t{sizeof(ErrorTable<double>)};
  const int64_t most_columns = std::min<int64_t>(room / int64_t{sizeof(uint4)}, 1 << 16);
  if (SizeOf(args.dtype) > 1 || args.columns < kFewestColumns || args.columns > most_columns)
    return false;

  constexpr int kPackThreads = 128;
  const auto packed = [&](const FeatureSide& side) {
    const int64_t packs = CeilDiv(side.width, kPackColumns) * args.features;
    return PackedSide{context.runner.Scratch<uint4>(packs), side.width};
  };
  const PackedSide high = packed(args.high);
  const PackedSide low = packed(args.low);
  context.Start(Pack, static_cast<unsigned>(CeilDiv(args.features, kPackThreads)), kPackThreads, 0,
                args, high, low);

  const int64_t blocks = CeilDiv(args.rows, kBlockSamples);
  const dim3 grid(blocks, CeilDiv(args.features, kFeaturesPerBlock));
  AddErrors(args, blocks, context, [&]<typename Weight>(Weight* partials) {
    context.Start(Score<Weight>, grid, kThreads, args.columns * sizeof(uint4), args, high, low,
                  partials);
  });
  return true;
}

}  // namespace vecreduce::kernels::cuda
