// Written with Highway, since baseline x86-64 cannot compare vectors of 64-bit integers.
#include "kernels/group/cpu/key_summary.h"

#include <algorithm>

#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/group/cpu/key_summary.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {
namespace hn = hwy::HWY_NAMESPACE;

constexpr int kStreams = 4;  // one core reads several from memory faster than one

template <typename Key>
KeySummary Summarize(const Key* keys, int64_t rows) {
  const hn::ScalableTag<Key> d;
  constexpr int64_t kStep = hn::MaxLanes(d);
  const int64_t share = (rows - 1) / (kStreams * kStep) * kStep;
  auto lows = hn::Set(d, keys[0]);
  auto highs = lows;
  auto fallen = hn::FirstN(d, 0);
  for (int64_t i = 0; i < share; i += kStep) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams; ++stream) {
      const Key* before = keys + stream * share + i;
      const auto next = hn::LoadU(d, before + 1);
      lows = hn::Min(lows, next);
      highs = hn::Max(highs, next);
      fallen = hn::Or(fallen, hn::Lt(next, hn::LoadU(d, before)));
    }
  }
  Key low = hn::GetLane(hn::MinOfLanes(d, lows));
  Key high = hn::GetLane(hn::MaxOfLanes(d, highs));
  bool falls = !hn::AllFalse(d, fallen);
  for (int64_t row = 1 + kStreams * share; row < rows; ++row) {
    low = std::min(low, keys[row]);
    high = std::max(high, keys[row]);
    falls |= keys[row] < keys[row - 1];
  }
  return KeySummary::Of(low, high, falls);
}

}  // namespace

KeySummary SummarizeRange(const Keys& keys, int64_t begin, int64_t end) {
  if (keys.dtype == DType::kInt32) {
    return Summarize(static_cast<const int32_t*>(keys.data) + begin, end - begin);
  }
  return Summarize(static_cast<const int64_t*>(keys.data) + begin, end - begin);
}

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {

HWY_EXPORT(SummarizeRange);

KeySummary SummarizeRows(const Keys& keys, int64_t begin, int64_t end) {
  return HWY_DYNAMIC_DISPATCH(SummarizeRange)(keys, begin, end);
}

}  // namespace vecreduce::kernels::cpu
#endif
