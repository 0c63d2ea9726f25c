// Finds where a vector's least or greatest term first occurs. A NaN is both.
// Highway includes this once for each instruction set, hence the guard that toggles.
#if defined(VR_SEGMENTED_EXTREMES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef VR_SEGMENTED_EXTREMES_INL_H
#undef VR_SEGMENTED_EXTREMES_INL_H
#else
#define VR_SEGMENTED_EXTREMES_INL_H
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/reduce/cpu/leaves_inl.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {

inline constexpr int kGroupTerms = 64;  // a search for an extreme reads one such group twice

// For each position in a leaf, how far it is from the end.
template <typename T>
inline constexpr auto kCountdown = [] {
  std::array<T, kLeafTerms> countdown{};
  for (int i = 0; i < kLeafTerms; ++i) countdown[i] = kLeafTerms - i;
  return countdown;
}();

// The first of `count` terms that equals `value`. It looks at them all, since a branch that depends
// on the data would stall the reading of the next vector.
template <int kUsed, typename T>
HWY_INLINE T Find(const T* terms, int count, T value) {
  if (HWY_UNLIKELY(count == 0)) return -1;
  if (HWY_UNLIKELY(IsNan(value))) return std::find_if(terms, terms + count, IsNan<T>) - terms;
  const hn::CappedTag<T, kUsed> d;
  auto first = hn::Zero(d);
#pragma GCC unroll 4
  for (int i = 0; i < (kUsed < kLanes ? kUsed : count); i += hn::MaxLanes(d)) {
    const auto equal = hn::Eq(hn::LoadU(d, terms + i), hn::Set(d, value));
    first = hn::Max(first, hn::And(hn::VecFromMask(d, equal), hn::LoadU(d, &kCountdown<T>[i])));
  }
  return kLeafTerms - hn::GetLane(hn::MaxOfLanes(d, first));
}

// The last group of a vector may overlap the one before it.
HWY_INLINE int StartOfGroup(int group, int length) {
  return std::min(group * kGroupTerms, length - kGroupTerms);
}

// Lane by lane, the extreme of some groups of a vector's terms and the first group that has it.
template <Op kOp, typename T>
class Leaders {
 public:
  HWY_INLINE Leaders()
      : values_(hn::Set(D(), IdentityOf<T>(kOp))), groups_(hn::Zero(D())), sum_(hn::Zero(D())) {}

  // Groups must come in ascending order, here and through Append.
  HWY_INLINE void Read(const T* terms, int group) {
    V extreme = hn::LoadU(D(), terms);
    V total = extreme;
#pragma GCC unroll 16
    for (int i = hn::MaxLanes(D()); i < kGroupTerms; i += hn::MaxLanes(D())) {
      const V x = hn::LoadU(D(), terms + i);
      extreme = Extreme<kOp>(extreme, x);
      total = hn::Add(total, x);
    }
    Take(extreme, hn::Set(D(), static_cast<T>(group)), total);
  }

  HWY_INLINE void Append(const Leaders& later) { Take(later.values_, later.groups_, later.sum_); }

  // Once every group of the vector has been read.
  HWY_INLINE int Position(const T* terms, int length) const {
    const D d;
    if (HWY_UNLIKELY(!hn::AllFalse(d, hn::IsNaN(sum_)))) {
      const T* nan = std::find_if(terms, terms + length, IsNan<T>);
      if (nan != terms + length) return static_cast<int>(nan - terms);
    }
    const V best = kOp == Op::kMin ? hn::MinOfLanes(d, values_) : hn::MaxOfLanes(d, values_);
    const auto leading = hn::Eq(values_, best);
    // Highway's portable code gives a finite `best` even if every term is the worst infinity.
    if (HWY_UNLIKELY(hn::AllFalse(d, leading))) return 0;
    const V having = hn::IfThenElse(leading, groups_, hn::Set(d, T{kPieceTerms}));
    const int start =
        StartOfGroup(static_cast<int>(hn::GetLane(hn::MinOfLanes(d, having))), length);
    return start + FindInGroup(terms + start, best);
  }

 private:
  using D = hn::CappedTag<T, kLanes>;
  using V = hn::Vec<D>;

  // The first term of a group that equals `value`, from a word with one bit for each.
  static HWY_INLINE int FindInGroup(const T* terms, V value) {
    static_assert(kGroupTerms <= 64 && kLanes <= 16);
    uint64_t matches = 0;
#pragma GCC unroll 16
    for (int i = 0; i < kGroupTerms; i += hn::MaxLanes(D())) {
      uint8_t bits[8] = {};
      hn::StoreMaskBits(D(), hn::Eq(hn::LoadU(D(), terms + i), value), bits);
      matches |= (bits[0] | uint64_t{bits[1]} << 8) << i;
    }
    return std::countr_zero(matches);
  }

  HWY_INLINE void Take(V values, V groups, V sum) {
    const auto better = kOp == Op::kMin ? hn::Lt(values, values_) : hn::Gt(values, values_);
    groups_ = hn::IfThenElse(better, groups, groups_);
    values_ = Extreme<kOp>(values_, values);
    sum_ = hn::Add(sum_, sum);
  }

  V values_;
  V groups_;
  V sum_;  // NaN if any term is, which is cheaper than asking each
};

// The position of the first extreme in each of kCount vectors, which are read in step. Each has
// `length` terms, from a group to a piece, and starts `stride` after the one before.
template <Op kOp, int kCount, typename T>
HWY_INLINE std::array<int, kCount> LocateEach(const T* terms, int64_t stride, int length) {
  Leaders<kOp, T> leaders[kCount];
  for (int group = 0; group * kGroupTerms < length; ++group) {
    const T* start = terms + StartOfGroup(group, length);
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) leaders[i].Read(start + i * stride, group);
  }
  std::array<int, kCount> positions{};
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) positions[i] = leaders[i].Position(terms + i * stride, length);
  return positions;
}

// The same for one vector.
template <Op kOp, typename T>
HWY_INLINE int Locate(const T* terms, int length) {
  const int share = length < kStreamedTerms ? 0 : length / kGroupTerms / kStreams<T>;
  Leaders<kOp, T> leaders[kStreams<T>];
  for (int turn = 0; turn < share; ++turn) {
#pragma GCC unroll 4
    for (int stream = 0; stream < kStreams<T>; ++stream) {
      const int group = stream * share + turn;
      leaders[stream].Read(terms + group * kGroupTerms, group);
    }
  }
#pragma GCC unroll 4
  for (int stream = 1; stream < kStreams<T>; ++stream) leaders[0].Append(leaders[stream]);
  for (int group = kStreams<T> * share; group * kGroupTerms < length; ++group) {
    leaders[0].Read(terms + StartOfGroup(group, length), group);
  }
  return leaders[0].Position(terms, length);
}

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
