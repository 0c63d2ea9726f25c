#include "kernels/score/cpu/pairwise_loops.h"

#include <algorithm>
#include <type_traits>

#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/score/cpu/pairwise_loops.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {
namespace hn = hwy::HWY_NAMESPACE;

// The order. A lane adds up a chain of terms, then the chains, and a tree adds up the lanes: at
// most 24 + 3 + 4 roundings, which keeps a FLOAT32 sum within 2e-6 of its terms' magnitudes.
constexpr int kChainTerms = 24;
constexpr int kChains = 4;

// A register, as metric.h computes with it. A metric's Add belongs to no instruction set, so it
// could not call functions that must be inlined; SumTile flattens these instead.
template <typename V>
struct Lanes {
  V all;
};

template <typename V>
Lanes<V> operator+(const Lanes<V>& a, const Lanes<V>& b) {
  return {hn::Add(a.all, b.all)};
}
template <typename V>
Lanes<V> operator-(const Lanes<V>& a, const Lanes<V>& b) {
  return {hn::Sub(a.all, b.all)};
}
template <typename V>
Lanes<V> Abs(const Lanes<V>& a) {
  return {hn::Abs(a.all)};
}
template <typename V>
Lanes<V> MulAdd(const Lanes<V>& a, const Lanes<V>& b, const Lanes<V>& sum) {
  return {hn::MulAdd(a.all, b.all, sum.all)};
}

// Stands for a metric where rows are multiplied by themselves.
struct Squares : metrics::Dot {};

// As many queries as leave a tile's sums and operands in registers.
template <typename M>
constexpr int TileQueries() {
  if (std::is_same_v<M, Squares> || HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128) return 1;
  if (HWY_TARGET == HWY_AVX2) return std::is_same_v<M, metrics::Dot> ? 3 : 2;
  return 6;
}

#if HWY_TARGET != HWY_SCALAR
template <typename D, typename V>
HWY_INLINE void StoreSumOfBlocks(D d, V blocks, hn::TFromD<D>* out) {
  if constexpr (hn::MaxLanes(D()) * sizeof(*out) == 16) {
    hn::StoreU(blocks, d, out);
  } else {
    const hn::Half<D> half;
    StoreSumOfBlocks(half, hn::Add(hn::LowerHalf(half, blocks), hn::UpperHalf(half, blocks)), out);
  }
}

template <typename D, typename V>
HWY_INLINE V AddInterleaved(D d, V a, V b) {
  return hn::Add(hn::InterleaveLower(d, a, b), hn::InterleaveUpper(d, a, b));
}
#endif

// Adds up the lanes of each of a tile's rows, transposing as it goes.
template <typename D, typename V>
HWY_INLINE void StoreSums([[maybe_unused]] D d, const V (&rows)[kTileRows], hn::TFromD<D>* out) {
#if HWY_TARGET == HWY_SCALAR
  for (int r = 0; r < kTileRows; ++r) out[r] = hn::GetLane(rows[r]);
#else
  const V first = AddInterleaved(d, rows[0], rows[1]);
  const V second = AddInterleaved(d, rows[2], rows[3]);
  if constexpr (sizeof(*out) == sizeof(double)) {
    StoreSumOfBlocks(d, first, out);
    StoreSumOfBlocks(d, second, out + 2);
  } else {
    const hn::Repartition<double, D> pairs;
    const auto a = hn::BitCast(pairs, first);
    const auto b = hn::BitCast(pairs, second);
    const V low = hn::BitCast(d, hn::InterleaveLower(pairs, a, b));
    StoreSumOfBlocks(d, hn::Add(low, hn::BitCast(d, hn::InterleaveUpper(pairs, a, b))), out);
  }
#endif
}

template <typename M, typename V>
HWY_INLINE V AddTerm(V query, V row, V sum) {
  return M::Add(Lanes<V>{std::is_same_v<M, Squares> ? row : query}, Lanes<V>{row}, Lanes<V>{sum})
      .all;
}

template <typename M, int kQueries, typename T, typename V>
HWY_INLINE void SumChain(const T* const* queries, const T* const* rows, int64_t begin, int64_t end,
                         V (&sums)[kQueries][kTileRows]) {
  const hn::ScalableTag<T> d;
#pragma GCC unroll 24
  for (int i = 0; i < kQueries * kTileRows; ++i) sums[i / kTileRows][i % kTileRows] = hn::Zero(d);
  for (int64_t i = begin; i < end; i += hn::MaxLanes(d)) {
    V query[kQueries];
#pragma GCC unroll 6
    for (int q = 0; q < kQueries; ++q) query[q] = hn::LoadU(d, queries[q] + i);
#pragma GCC unroll 4
    for (int r = 0; r < kTileRows; ++r) {
      const V row = hn::LoadU(d, rows[r] + i);
#pragma GCC unroll 6
      for (int q = 0; q < kQueries; ++q) sums[q][r] = AddTerm<M>(query[q], row, sums[q][r]);
    }
  }
}

template <typename M, int kQueries, typename T>
HWY_NOINLINE HWY_FLATTEN void SumTile(const T* const* queries, const T* const* rows, int length,
                                      T* out, int64_t stride) {
  const hn::ScalableTag<T> d;
  using V = hn::Vec<decltype(d)>;
  constexpr int kChainLength = kChainTerms * hn::MaxLanes(d);
  // In memory, since the chain's sums take the registers.
  HWY_ALIGN T earlier[kQueries * kTileRows][hn::MaxLanes(d)];
  V sums[kQueries][kTileRows];
  for (int begin = 0;; begin += kChainLength) {
    SumChain<M>(queries, rows, begin, std::min(begin + kChainLength, length), sums);
    if (begin > 0) {
#pragma GCC unroll 24
      for (int i = 0; i < kQueries * kTileRows; ++i) {
        V& sum = sums[i / kTileRows][i % kTileRows];
        sum = hn::Add(sum, hn::Load(d, earlier[i]));
      }
    }
    if (begin + kChainLength >= length) break;
#pragma GCC unroll 24
    for (int i = 0; i < kQueries * kTileRows; ++i) {
      hn::Store(sums[i / kTileRows][i % kTileRows], d, earlier[i]);
    }
    asm volatile("" : : "r"(earlier) : "memory");  // or the compiler spills inside the chain
  }
#pragma GCC unroll 6
  for (int q = 0; q < kQueries; ++q) StoreSums(d, sums[q], out + q * stride);
}

// A tile's rows stay in the first cache while the queries stream past from the second. Each step
// prefetches its share of the next rows, so that reading memory overlaps the arithmetic.
template <typename M, typename T>
void Sum(Slices<T> queries, Slices<T> rows, int length, T* sums) {
  constexpr int kMost = TileQueries<M>();
  constexpr int kFewer = std::min(kMost, 2);
  // With a single step, the processor's own prefetching does better.
  const int bytes =
      rows.upcoming && queries.count > kMost ? length * static_cast<int>(sizeof(T)) : 0;
  const int share = bytes / queries.count + 1;
  for (int r = 0; r < rows.count; r += kTileRows) {
    const T* const* tile = rows.vectors + r;
    for (int q = 0, fetched = 0; q < queries.count;) {
      const int left = queries.count - q;
      const int step = left >= kMost ? kMost : std::min(left, kFewer);
      for (; fetched < std::min((q + step) * share, bytes); fetched += kCacheLineBytes) {
#pragma GCC unroll 4
        for (int i = 0; i < kTileRows; ++i) {
          __builtin_prefetch(reinterpret_cast<const char*>(tile[i]) + rows.upcoming + fetched);
        }
      }
      T* out = sums + q * rows.count + r;
      if (step == kMost) {
        SumTile<M, kMost>(queries.vectors + q, tile, length, out, rows.count);
      } else if (step == kFewer) {
        SumTile<M, kFewer>(queries.vectors + q, tile, length, out, rows.count);
      } else {
        SumTile<M, 1>(queries.vectors + q, tile, length, out, rows.count);
      }
      q += step;
    }
  }
}

template <typename T>
typename PairwiseLoops<T>::Sum TermsOf(Metric metric) {
  typename PairwiseLoops<T>::Sum sum = nullptr;
  VisitTerm(metric, [&]<typename M>(M) { sum = Sum<M, T>; });
  return sum;
}

template <typename T, int kLanes = hn::MaxLanes(hn::ScalableTag<T>())>
constexpr PairwiseLoops<T> kLoops = {
    kLanes, std::min<int>(kChains * kChainTerms * kLanes, kMaxSliceBytes / sizeof(T)), TermsOf<T>,
    Sum<Squares, T>};

constexpr AllPairwiseLoops kAllLoops = {kLoops<float>, kLoops<double>};
const AllPairwiseLoops* LoopsOfTarget() { return &kAllLoops; }

}  // namespace
}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {

HWY_EXPORT(LoopsOfTarget);
const AllPairwiseLoops& ChoosePairwiseLoops() { return *HWY_DYNAMIC_DISPATCH(LoopsOfTarget)(); }

}  // namespace vecreduce::kernels::cpu
#endif
