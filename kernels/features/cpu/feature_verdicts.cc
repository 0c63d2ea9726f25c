#include "kernels/features/cpu/feature_verdicts.h"

#include <cstdint>

#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/features/cpu/feature_verdicts.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// A bit for each lane.
template <typename D>
HWY_INLINE uint64_t FiringLanes(D d, hn::Vec<D> least, hn::Vec<D> greatest, hn::Vec<D> bias) {
  const auto fires = hn::And(hn::Gt(least, greatest), hn::Gt(hn::Sub(least, greatest), bias));
  uint64_t bits = 0;
  hn::StoreMaskBits(d, fires, reinterpret_cast<uint8_t*>(&bits));
  return bits;
}

// Two vectors at a time, to halve the reading of column numbers.
template <typename Key>
void FindVerdictsOf(const ScoreFeatures& args, const Key* strip, int64_t first, int count,
                    uint64_t* fires) {
  const hn::CappedTag<Key, kStripSamples / 2> d;
  const size_t lanes = hn::Lanes(d);
  const auto bias = hn::Set(d, sizeof(Key) > 1 && IsFloat(args.dtype) ? 1 : 0);
  const int64_t high_width = args.high.width;
  const int64_t low_width = args.low.width;
  const int64_t* high = args.high.columns + first * high_width;
  const int64_t* low = args.low.columns + first * low_width;
  for (int feature = 0; feature < count; ++feature, high += high_width, low += low_width) {
    uint64_t bits = 0;
    for (size_t sample = 0; sample < kStripSamples; sample += 2 * lanes) {
      auto least = hn::Not(hn::Zero(d));
      auto next_least = least;
      for (int64_t i = 0; i < high_width; ++i) {
        const Key* keys = strip + high[i] * kStripSamples + sample;
        least = hn::Min(least, hn::Load(d, keys));
        next_least = hn::Min(next_least, hn::Load(d, keys + lanes));
      }
      auto greatest = hn::Zero(d);
      auto next_greatest = greatest;
      for (int64_t i = 0; i < low_width; ++i) {
        const Key* keys = strip + low[i] * kStripSamples + sample;
        greatest = hn::Max(greatest, hn::Sub(hn::Load(d, keys), bias));
        next_greatest = hn::Max(next_greatest, hn::Sub(hn::Load(d, keys + lanes), bias));
      }
      bits |= FiringLanes(d, least, greatest, bias) << sample;
      bits |= FiringLanes(d, next_least, next_greatest, bias) << (sample + lanes);
    }
    fires[feature] = bits;
  }
}

void FindVerdictsOnTarget(const ScoreFeatures& args, const void* keys, int64_t first, int count,
                          uint64_t* fires) {
  switch (SampleKeyBytes(args.dtype)) {
    case 1:
      return FindVerdictsOf(args, static_cast<const uint8_t*>(keys), first, count, fires);
    case 4:
      return FindVerdictsOf(args, static_cast<const uint32_t*>(keys), first, count, fires);
    default:
      return FindVerdictsOf(args, static_cast<const uint64_t*>(keys), first, count, fires);
  }
}

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {

HWY_EXPORT(FindVerdictsOnTarget);

void FindVerdicts(const ScoreFeatures& args, const void* keys, int64_t first, int count,
                  uint64_t* fires) {
  HWY_DYNAMIC_DISPATCH(FindVerdictsOnTarget)(args, keys, first, count, fires);
}

}  // namespace vecreduce::kernels::cpu
#endif
