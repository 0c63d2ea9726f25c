// A thread takes a block of samples, one strip of 64 at a time: small enough that its columns stay
// in cache while every feature reads them. A feature's verdicts on a strip are one word, and the
// weight of its wrong ones is looked up byte by byte.
#include "kernels/features/score_features.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "kernels/core/cpu/context.h"
#include "kernels/core/cpu/for_each.h"
#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/features/cpu/score_features.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {
namespace hn = hwy::HWY_NAMESPACE;

constexpr int64_t kBlockSamples = kSampleSliceMultiple;
constexpr int kStripSamples = 64;  // as many as a word has bits
constexpr int kSide = 16;          // of the squares in which samples are transposed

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
HWY_NOINLINE void LayOutStrip(const ScoreFeatures& args, int64_t first, void* strip) {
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
      const Weight weight = args.WeightOf<Weight>(row);
      if (args.ShouldFire(row)) should_fire_ |= uint64_t{1} << sample;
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

// `strip` is [columns, kStripSamples]. Bit i says whether the feature fires on sample i. It takes
// two vectors at a time, to halve the reading of column numbers.
template <typename Key>
HWY_INLINE uint64_t Verdicts(FeatureSide high, FeatureSide low, int64_t feature, const Key* strip,
                             Key float_bias) {
  const hn::CappedTag<Key, kStripSamples / 2> d;
  const size_t lanes = hn::Lanes(d);
  const auto bias = hn::Set(d, float_bias);
  uint64_t bits = 0;
  for (size_t sample = 0; sample < kStripSamples; sample += 2 * lanes) {
    hn::Vec<decltype(d)> least[] = {hn::Not(hn::Zero(d)), hn::Not(hn::Zero(d))};
    hn::Vec<decltype(d)> greatest[] = {hn::Zero(d), hn::Zero(d)};
    for (int64_t i = feature * high.width; i < (feature + 1) * high.width; ++i) {
      const Key* keys = strip + high.columns[i] * kStripSamples + sample;
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v) least[v] = hn::Min(least[v], hn::Load(d, keys + v * lanes));
    }
    for (int64_t i = feature * low.width; i < (feature + 1) * low.width; ++i) {
      const Key* keys = strip + low.columns[i] * kStripSamples + sample;
#pragma GCC unroll 2
      for (int v = 0; v < 2; ++v)
        greatest[v] = hn::Max(greatest[v], hn::Sub(hn::Load(d, keys + v * lanes), bias));
    }
#pragma GCC unroll 2
    for (int v = 0; v < 2; ++v) {
      const auto fires =
          hn::And(hn::Gt(least[v], greatest[v]), hn::Gt(hn::Sub(least[v], greatest[v]), bias));
      uint64_t own = 0;
      hn::StoreMaskBits(d, fires, reinterpret_cast<uint8_t*>(&own));
      bits |= own << (sample + v * lanes);
    }
  }
  return bits;
}

template <typename Key, typename Weight>
void AddStrip(const ScoreFeatures args, int64_t row, const void* strip, Weight* errors) {
  const StripWeights<Weight> weights(args, row);
  const Key bias = sizeof(Key) > 1 && IsFloat(args.dtype) ? 1 : 0;
  for (int64_t f = 0; f < args.features; ++f) {
    errors[f] +=
        weights.ErrorOf(Verdicts(args.high, args.low, f, static_cast<const Key*>(strip), bias));
  }
}

// `errors` is typed like the weights.
void ScoreBlock(const ScoreFeatures& args, int64_t block, void* strip, void* errors) {
  std::memset(errors, 0, args.features * sizeof(double));
  const int64_t end = std::min((block + 1) * kBlockSamples, args.rows);
  for (int64_t row = block * kBlockSamples; row < end; row += kStripSamples) {
    VisitDType(args.dtype, [&]<typename T>(T) {
      using Key = decltype(SampleKey(T{}));
      LayOutStrip<T>(args, row, strip);
      if (args.errors_dtype == DType::kInt64)
        return AddStrip<Key>(args, row, strip, static_cast<uint64_t*>(errors));
      AddStrip<Key>(args, row, strip, static_cast<double*>(errors));
    });
  }
}

}  // namespace
}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels {
namespace cpu {

HWY_EXPORT(ScoreBlock);

void AddSlice(const ScoreFeatures& args, Context& context) {
  const int64_t blocks = CeilDiv(args.rows, kSampleSliceMultiple);
  const int64_t strip_bytes =
      args.columns * HWY_STATIC_DISPATCH(kStripSamples) * SampleKeyBytes(args.dtype);
  const bool by_block = blocks <= context.pool.threads();
  std::byte* strips =
      context.runner.ScratchBytes(strip_bytes * (by_block ? blocks : context.pool.threads()));
  AddErrors(args, blocks, context, [&](auto* partials) {
    context.Start(blocks, [&](int64_t block, int worker) {
      HWY_DYNAMIC_DISPATCH(ScoreBlock)(args, block,
                                       strips + (by_block ? block : worker) * strip_bytes,
                                       partials + block * args.features);
    });
  });
}

}  // namespace cpu

void Launch(const ScoreFeatures& args, cpu::Context& context) { cpu::AddSlice(args, context); }

template void Launch(const ForEach<FillUnusedColumnsTask>&, cpu::Context&);

}  // namespace vecreduce::kernels
#endif
