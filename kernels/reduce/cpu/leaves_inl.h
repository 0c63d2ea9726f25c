// Folds leaves of vectors in registers, in the order that segmented_loops.h lays down.
// Highway includes this once for each instruction set, hence the guard that toggles.
#if defined(VR_SEGMENTED_LEAVES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef VR_SEGMENTED_LEAVES_INL_H
#undef VR_SEGMENTED_LEAVES_INL_H
#else
#define VR_SEGMENTED_LEAVES_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/reduce/cpu/loops.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// How many places in memory a loop reads in step. The hardware prefetches only so far ahead of
// each, so one core reads four streams about 1.6 times as fast as one (though Zen 4 is a little
// faster on one). They must take turns every cache line or so, and run on for some pages. Prefetch
// instructions only slow them down. Where four leaves' lanes would not fit in eight registers,
// there are two.
template <typename T>
inline constexpr int kStreams = 2 * hn::MaxLanes(hn::CappedTag<T, kLanes>()) >= kLanes ? 4 : 2;

// A vector this long, if it is read alone, is itself cut into streams.
inline constexpr int kStreamedTerms = 4096;

// Keeps `total` unless `x` is strictly beyond it, so that a NaN in `total` stays.
template <Op kOp, typename V>
HWY_INLINE V Extreme(V total, V x) {
#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3
  return kOp == Op::kMin ? hn::Min(x, total) : hn::Max(x, total);
#else
  return hn::IfThenElse(kOp == Op::kMin ? hn::Lt(x, total) : hn::Gt(x, total), x, total);
#endif
}

template <Op kOp, typename D, typename V>
HWY_INLINE V Step(D d, V total, V x) {
  if constexpr (kOp == Op::kSum) {
    return hn::Add(total, x);
  } else if constexpr (kOp == Op::kSumSquares) {
    return hn::MulAdd(x, x, total);
  } else if constexpr (kOp == Op::kProduct) {
    return hn::Mul(total, x);
  } else if constexpr (kOp == Op::kSumAbs || kOp == Op::kMaxAbs) {
    return Step<MergeOf(kOp)>(d, total, hn::Abs(x));
  } else {
    return hn::Or(Extreme<kOp>(total, x), hn::VecFromMask(d, hn::IsNaN(x)));  // all ones is a NaN
  }
}

template <Op kOp, typename D, typename V>
HWY_INLINE hn::TFromD<D> MergeLanes([[maybe_unused]] D d, V lanes) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (hn::MaxLanes(D()) > 1) {
    const hn::Half<D> half;
    return MergeLanes<kOp>(half,
                           Step<kOp>(half, hn::LowerHalf(half, lanes), hn::UpperHalf(half, lanes)));
  }
#endif
  return hn::GetLane(lanes);
}

// The first kLanes elements from kMasks + kLanes - n have all bits set in their first n.
template <typename T>
inline constexpr hwy::MakeSigned<T> kMasks[2 * kLanes] = {-1, -1, -1, -1, -1, -1, -1, -1,
                                                          -1, -1, -1, -1, -1, -1, -1, -1};

// The running totals of one leaf. With kUsed below kLanes, it has at most kUsed terms.
template <Op kOp, int kUsed, typename T>
class Leaf {
 public:
  HWY_INLINE Leaf() {
#pragma GCC unroll 16
    for (auto& lanes : registers_) lanes = Identity();
  }

  HWY_INLINE void Take(const T* terms) {
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) {
      registers_[r] = Step<kOp>(D(), registers_[r], hn::LoadU(D(), terms + r * kStep));
    }
  }

  // Reads kUsed terms, of which only the first `count` matter.
  HWY_INLINE void TakeFirst(const T* terms, int64_t count) {
    const hn::RebindToSigned<D> integers;
#pragma GCC unroll 16
    for (int r = 0; r < kRegisters; ++r) {
      const auto inside =
          hn::BitCast(D(), hn::LoadU(integers, kMasks<T> + kLanes - count + r * kStep));
      auto x = hn::And(inside, hn::LoadU(D(), terms + r * kStep));
      if constexpr (IdentityOf<T>(kOp) != 0) x = hn::Or(x, hn::AndNot(inside, Identity()));
      registers_[r] = Step<kOp>(D(), registers_[r], x);
    }
  }

  HWY_INLINE T Finish() {
#pragma GCC unroll 4
    for (int half = kRegisters / 2; half > 0; half /= 2) {
#pragma GCC unroll 8
      for (int r = 0; r < half; ++r) {
        registers_[r] = Step<MergeOf(kOp)>(D(), registers_[r], registers_[r + half]);
      }
    }
    return MergeLanes<MergeOf(kOp)>(D(), registers_[0]);
  }

 private:
  using D = hn::CappedTag<T, kUsed>;
  static constexpr int kStep = hn::MaxLanes(D());
  static constexpr int kRegisters = kUsed / kStep;

  static HWY_INLINE hn::Vec<D> Identity() { return hn::Set(D(), IdentityOf<T>(kOp)); }

  hn::Vec<D> registers_[kRegisters];
};

// Folds kCount leaves in step. Each has `length` terms, and starts `stride` after the one before.
template <Op kOp, int kUsed, int kCount, typename T>
HWY_INLINE std::array<T, kCount> FoldLeaves(const T* terms, int64_t stride, int64_t length) {
  Leaf<kOp, kUsed, T> leaves[kCount];
  for (; kUsed == kLanes && length >= kLanes; length -= kLanes, terms += kLanes) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) leaves[i].Take(terms + i * stride);
  }
  if (kUsed < kLanes || length > 0) {
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) leaves[i].TakeFirst(terms + i * stride, length);
  }
  std::array<T, kCount> totals{};
#pragma GCC unroll 4
  for (int i = 0; i < kCount; ++i) totals[i] = leaves[i].Finish();
  return totals;
}

template <Op kOp, int kUsed, typename T>
HWY_INLINE T FoldLeaf(const T* terms, int64_t length) {
  return FoldLeaves<kOp, kUsed, 1>(terms, 0, length)[0];
}

// Folds kCount vectors of up to a piece in step, laid out as for FoldLeaves.
template <Op kOp, int kCount, typename T>
HWY_INLINE std::array<double, kCount> FoldVectors(const T* terms, int64_t stride, int length) {
  std::array<double, kCount> totals{};
  totals.fill(IdentityOf<double>(kOp));
  for (int begin = 0; begin < length; begin += kLeafTerms) {
    const auto leaves = FoldLeaves<kOp, kLanes, kCount>(terms + begin, stride,
                                                        std::min(length - begin, kLeafTerms));
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) totals[i] = Merge<double>(kOp, totals[i], leaves[i]);
  }
  return totals;
}

// Folds one vector of up to a piece.
template <Op kOp, typename T>
HWY_INLINE double FoldVector(const T* terms, int length) {
  const int share = length < kStreamedTerms ? 0 : length / kLeafTerms / kStreams<T>;
  std::array<T, kStreams<T>> streamed[kPieceTerms / kLeafTerms / kStreams<T>];
  for (int leaf = 0; leaf < share; ++leaf) {
    streamed[leaf] = FoldLeaves<kOp, kLanes, kStreams<T>>(terms + leaf * kLeafTerms,
                                                          share * kLeafTerms, kLeafTerms);
  }
  auto total = IdentityOf<double>(kOp);
  for (int stream = 0; share > 0 && stream < kStreams<T>; ++stream) {
    for (int leaf = 0; leaf < share; ++leaf) {
      total = Merge<double>(kOp, total, streamed[leaf][stream]);
    }
  }
  for (int begin = kStreams<T> * share * kLeafTerms; begin < length; begin += kLeafTerms) {
    const T leaf = FoldLeaf<kOp, kLanes>(terms + begin, std::min(length - begin, kLeafTerms));
    total = Merge<double>(kOp, total, leaf);
  }
  return total;
}

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
