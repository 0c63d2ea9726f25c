#include "kernels/cpu/feature_verdicts.h"

#include <cstdint>
#include <cstring>

#include "kernels/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/feature_verdicts.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <typename Key>
void FindVerdictsOf(const ScoreFeatures& args, const Key* keys, int64_t first, int count,
                    uint64_t* fires) {
  const hn::CappedTag<Key, kStripSamples> d;
  const auto bias = hn::Set(d, IsFloat(args.dtype) ? 1 : 0);
  const int64_t high_width = args.high.width;
  const int64_t low_width = args.low.width;
  const int64_t* high = args.high.columns + first * high_width;
  const int64_t* low = args.low.columns + first * low_width;
  for (int feature = 0; feature < count; ++feature, high += high_width, low += low_width) {
    uint64_t all_bits = 0;
    for (size_t sample = 0; sample < kStripSamples; sample += hn::Lanes(d)) {
      auto least = hn::Load(d, keys + high[0] * kStripSamples + sample);
      for (int64_t i = 1; i < high_width; ++i) {
        least = hn::Min(least, hn::Load(d, keys + high[i] * kStripSamples + sample));
      }
      auto greatest = hn::Zero(d);
      for (int64_t i = 0; i < low_width; ++i) {
        const auto column = hn::Load(d, keys + low[i] * kStripSamples + sample);
        greatest = hn::Max(greatest, hn::Sub(column, bias));
      }
      uint8_t bytes[sizeof(uint64_t)] = {};
      hn::StoreMaskBits(d, hn::And(hn::Gt(least, greatest), hn::Gt(hn::Sub(least, greatest), bias)),
                        bytes);
      uint64_t bits = 0;
      std::memcpy(&bits, bytes, sizeof(bits));
      all_bits |= bits << sample;
    }
    fires[feature] = all_bits;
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
