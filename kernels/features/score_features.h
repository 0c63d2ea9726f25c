// Weighs the samples that comparison features get wrong.
//
// Samples are first laid out column by column, as unsigned keys. A feature then reads a few
// contiguous runs, and never stores its verdicts: each block of samples leaves one partial sum.
// Blocks are counted from the first sample, so a feature's bits depend on no other feature, nor on
// how a plan slices the work.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/core/for_each.h"
#include "kernels/core/rank.h"
#include "kernels/core/wide.h"

namespace vecreduce::kernels {

// A slice starts at a multiple of this many samples.
inline constexpr int64_t kSampleSliceMultiple = 512;

// One side of each feature: [features, width] column numbers, all in range.
struct FeatureSide {
  const int64_t* columns;
  int64_t width;
};

// Adds one slice of the samples to the features' errors, in at most three launches.
struct ScoreFeatures {
  const void* samples;  // [rows, columns], with 1 row or more; aligned to its elements
  DType dtype;
  int64_t rows;
  int64_t columns;
  const double* labels;  // [rows], or null for all positive
  // [rows], or null for ones. int64_t if `errors_dtype` is kInt64, and otherwise double.
  const void* weights;

  int64_t features;
  FeatureSide high;
  FeatureSide low;

  CompensatedSum<double>* running;  // [features]: float errors so far; zeros at first
  void* errors;                     // [features]; zeros at first. Integers wrap
  DType errors_dtype;               // kFloat32, kFloat64 or kInt64

  double weight_scale = 1;  // multiplies float weights

  VR_HOST_DEVICE bool ShouldFire(int64_t row) const {
    return labels == nullptr || labels[std::min(row, rows - 1)] > 0;
  }

  // 0 past the last row.
  template <typename Weight>
  VR_HOST_DEVICE Weight WeightOf(int64_t row) const {
    if (row >= rows) return 0;
    const Weight weight = weights != nullptr ? static_cast<const Weight*>(weights)[row] : 1;
    if constexpr (std::is_integral_v<Weight>) {
      return weight;
    } else {
      return weight * weight_scale;
    }
  }
};

void Launch(const ScoreFeatures& args, cpu::Context& context);
void Launch(const ScoreFeatures& args, cuda::Context& context);

constexpr int SampleKeyBytes(DType dtype) { return SizeOf(dtype) == 2 ? 4 : SizeOf(dtype); }

// What a slice needs at most, on either backend.
constexpr int64_t ScoreFeaturesScratchBytes(DType dtype, int64_t rows, int64_t columns,
                                            int64_t features) {
  constexpr int64_t kShortestBlock = 64;
  return CeilDiv(rows, kShortestBlock) *
         (kShortestBlock * columns * SampleKeyBytes(dtype) + features * int64_t{sizeof(double)});
}

// Keys are ordered like the samples, and NaN is 0. Taking 1 from a float's key on the low side
// makes NaN the greatest there, so on either side it keeps the feature from firing.
template <typename T>
VR_HOST_DEVICE auto SampleKey(T sample) {
  if constexpr (kIsHalf<T>) {
    return RankKey(static_cast<float>(sample), /*smallest=*/true);
  } else if constexpr (sizeof(T) == 1) {
    return static_cast<uint8_t>(sample + (std::is_signed_v<T> ? 128 : 0));
  } else {
    return RankKey(sample, /*smallest=*/true);
  }
}

// The rest are tasks for for_each.h.

// Fills each unused place of a feature's side with one of its columns, which changes no minimum or
// maximum. A side with none stays -1.
struct FillUnusedColumnsTask {
  FeatureSide side;
  int64_t features;
  int64_t* filled;

  int64_t items() const { return features; }

  VR_HOST_DEVICE void Do(int64_t feature) const {
    const int64_t* own = side.columns + feature * side.width;
    int64_t used = -1;
    for (int64_t i = 0; i < side.width; ++i) used = std::max(used, own[i]);
    for (int64_t i = 0; i < side.width; ++i)
      filled[feature * side.width + i] = own[i] < 0 ? used : own[i];
  }
};

// The last step on either backend: adds the blocks' sums in order.
template <typename Weight>
struct AddBlockErrorsTask {
  ScoreFeatures of;
  const Weight* partials;  // [blocks, features]
  int64_t blocks;

  int64_t items() const { return of.features; }

  VR_HOST_DEVICE void Do(int64_t feature) const {
    CompensatedSum<double> real = of.running[feature];
    uint64_t integer = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 16  // for loads in flight
#endif
    for (int64_t block = 0; block < blocks; ++block) {
      const Weight term = partials[block * of.features + feature];
      if constexpr (std::is_integral_v<Weight>) {
        integer += term;
      } else {
        real.Add(term);
      }
    }
    of.running[feature] = real;
    if (std::is_integral_v<Weight>) {
      static_cast<uint64_t*>(of.errors)[feature] += integer;
    } else if (of.errors_dtype == DType::kFloat64) {
      static_cast<double*>(of.errors)[feature] = real.value();
    } else {
      static_cast<float*>(of.errors)[feature] = static_cast<float>(real.value());
    }
  }
};

// What every path ends with. `score(partials)` launches what writes the errors on each block of
// samples: [blocks, features], typed like the weights.
template <typename Context, typename Score>
void AddErrors(const ScoreFeatures& args, int64_t blocks, Context& context, const Score& score) {
  const auto add = [&]<typename Weight>(Weight) {
    auto* partials = context.runner.template Scratch<Weight>(blocks * args.features);
    score(partials);
    const AddBlockErrorsTask<Weight> task = {args, partials, blocks};
    Launch(ForEach<AddBlockErrorsTask<Weight>>{{&task, 1}}, context);
  };
  args.errors_dtype == DType::kInt64 ? add(uint64_t{}) : add(double{});
}

}  // namespace vecreduce::kernels
