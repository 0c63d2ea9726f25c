// A thread takes a block of samples, one strip of 64 at a time: small enough that its columns stay
// in cache while every feature reads them. A feature's verdicts on a strip are one word, and the
// weight of its wrong ones is looked up byte by byte.
#include "kernels/features/score_features.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/core/cpu/context.h"
#include "kernels/core/cpu/for_each.h"
#include "kernels/features/cpu/feature_verdicts.h"

namespace vecreduce::kernels {
namespace {

using cpu::kStripSamples;

constexpr int64_t kBlockSamples = kSampleSliceMultiple;
constexpr int kSide = 16;  // of the squares in which samples are transposed

// `flip` is applied to every byte.
void TransposeBytes(const void* from, int64_t from_stride, uint8_t flip, uint8_t* to) {
  using Row = uint8_t __attribute__((vector_size(kSide)));
  Row rows[kSide];
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    std::memcpy(&rows[i], static_cast<const uint8_t*>(from) + i * from_stride, kSide);
  }
  // Four perfect shuffles exchange the four bits of the row with those of the column.
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Row shuffled[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide / 2; ++i) {
      const Row a = rows[i];
      const Row b = rows[i + kSide / 2];
      shuffled[2 * i] =
          __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      shuffled[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13,
                                                    29, 14, 30, 15, 31);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) rows[i] = shuffled[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    const Row keys = rows[i] ^ flip;
    std::memcpy(to + i * kStripSamples, &keys, kSide);
  }
}

// Writes the keys of the strip that begins at row `first`. Samples past the last repeat it.
template <typename T>
void LayOutStrip(const ScoreFeatures& args, int64_t first, void* strip) {
  const int64_t columns = args.columns;
  const T* samples = static_cast<const T*>(args.samples) + first * columns;
  const int64_t rows = args.rows - first;
  auto* keys = static_cast<decltype(SampleKey(T{}))*>(strip);
  for (int64_t row = 0; row < kStripSamples; row += kSide) {
    int64_t column = 0;
    if constexpr (sizeof(T) == 1) {
      for (; row + kSide <= rows && column + kSide <= columns; column += kSide) {
        TransposeBytes(samples + row * columns + column, columns, SampleKey(T{0}),
                       keys + column * kStripSamples + row);
      }
    }
    for (; column < columns; ++column) {
      for (int64_t i = row; i < row + kSide; ++i) {
        keys[column * kStripSamples + i] =
            SampleKey(samples[std::min(i, rows - 1) * columns + column]);
      }
    }
  }
}

// The weight of every subset of each eight samples of a strip.
template <typename Weight>
class StripWeights {
 public:
  StripWeights(const ScoreFeatures& args, int64_t first) {
    for (int sample = 0; sample < kStripSamples; ++sample) {
      const int64_t row = first + sample;
      const Weight weight = row < args.rows ? args.WeightOf<Weight>(row) : 0;
      if (row < args.rows && args.ShouldFire(row)) should_fire_ |= uint64_t{1} << sample;
      Weight* sums = sums_[sample / 8];
      const int bit = 1 << (sample % 8);
      sums[0] = 0;
      for (int subset = 0; subset < bit; ++subset) sums[bit + subset] = sums[subset] + weight;
    }
  }

  Weight ErrorOf(uint64_t fires) const {
    const uint64_t wrong = fires ^ should_fire_;
    const auto of = [&](int byte) { return sums_[byte][wrong >> (8 * byte) & 0xff]; };
    return ((of(0) + of(1)) + (of(2) + of(3))) + ((of(4) + of(5)) + (of(6) + of(7)));
  }

 private:
  uint64_t should_fire_ = 0;
  Weight sums_[kStripSamples / 8][256];
};

template <typename Weight>
void ScoreBlock(const ScoreFeatures& args, int64_t block, void* strip, Weight* errors) {
  constexpr int kFeaturesAtOnce = 128;
  std::fill_n(errors, args.features, 0);
  const int64_t end = std::min((block + 1) * kBlockSamples, args.rows);
  for (int64_t row = block * kBlockSamples; row < end; row += kStripSamples) {
    VisitDType(args.dtype, [&](auto sample) { LayOutStrip<decltype(sample)>(args, row, strip); });
    const StripWeights<Weight> weights(args, row);
    for (int64_t first = 0; first < args.features; first += kFeaturesAtOnce) {
      const int count = static_cast<int>(std::min<int64_t>(kFeaturesAtOnce, args.features - first));
      uint64_t fires[kFeaturesAtOnce];
      cpu::FindVerdicts(args, strip, first, count, fires);
      for (int i = 0; i < count; ++i) errors[first + i] += weights.ErrorOf(fires[i]);
    }
  }
}

template <typename Weight>
void Run(const ScoreFeatures& args, cpu::Context& context) {
  const int64_t blocks = CeilDiv(args.rows, kBlockSamples);
  const int64_t strip_bytes = args.columns * kStripSamples * SampleKeyBytes(args.dtype);
  const bool by_block = blocks <= context.pool.threads();
  std::byte* strips =
      context.runner.ScratchBytes(strip_bytes * (by_block ? blocks : context.pool.threads()));
  auto* partials = context.runner.Scratch<Weight>(blocks * args.features);
  context.Start(blocks, [&](int64_t block, int worker) {
    ScoreBlock(args, block, strips + (by_block ? block : worker) * strip_bytes,
               partials + block * args.features);
  });
  const AddBlockErrorsTask add = {args, partials, blocks};
  Launch(ForEach<AddBlockErrorsTask>{{&add, 1}}, context);
}

}  // namespace

template void Launch(const ForEach<FillUnusedColumnsTask>&, cpu::Context&);
template void Launch(const ForEach<AddBlockErrorsTask>&, cpu::Context&);

void Launch(const ScoreFeatures& args, cpu::Context& context) {
  if (args.errors_dtype == DType::kInt64) return Run<uint64_t>(args, context);
  Run<double>(args, context);
}

}  // namespace vecreduce::kernels
