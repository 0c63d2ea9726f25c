// Finds and ranks the lowest of a block's words, by histograms over the range that they span.
//
// The words are distinct, lie in shared memory in any order, and are visible to the block. The
// whole block calls each function, with a power of two of threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/select/cuda/words.cuh"

namespace vecreduce::kernels::select {

// A thread's share of a histogram is at least one int4.
inline constexpr int kBinsPerThread = 4;

// Shared memory for the functions below, which nobody else uses meanwhile. They need kBinsPerThread
// for each thread, and rank faster with up to `Wanted`.
struct Spare {
  // Ranking looks at no more words than this.
  static constexpr __host__ __device__ int MostRanked(int k) { return k + k / 4 + 32; }
  static constexpr int Least(int threads) { return 4 * kBinsPerThread * threads; }
  static constexpr int Wanted(int k, int threads) {
    return static_cast<int>(RoundUp(2 * MostRanked(k), 16) + RoundUp(4 * k, Least(threads)));
  }

  int* bins;
  int bytes;
};

// How many of the words are lower than `own`.
template <typename Word>
__device__ __forceinline__ int RankAmong(const Word* words, int count, Word own) {
  int rank = 0;
#pragma unroll 4
  for (int i = 0; i < count; ++i) {
    if constexpr (sizeof(Word) == 8) {
      // Takes the borrow of a subtraction, in half the instructions of a comparison.
      asm("{ .reg .u64 rest; sub.cc.u64 rest, %1, %2; subc.s32 %0, %0, 0; }"
          : "+r"(rank)
          : "l"(words[i]), "l"(own));
    } else {
      rank -= words[i] < own ? 1 : 0;
    }
  }
  return -rank;
}

// Calls `visit` with this thread's share of the numbers below `count`.
__device__ __forceinline__ void ForEachInBlock(int count, const auto& visit) {
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x))
    visit(i);
}

// The leading 32 bits of some words.
struct Tops {
  uint32_t lows[4];  // the lowest in each of four shares of the words
  uint32_t high;

  template <typename Word>
  static constexpr int kRest = 8 * sizeof(Word) - 32;

  // Of the words that are at most `bound`. It also zeroes `bin_count` bins.
  template <typename Word>
  __device__ __forceinline__ static Tops Of(const Word* words, int count, Word bound, int* bins,
                                            int bin_count) {
    __shared__ Tops found;
    uint32_t low = ~0U;
    uint32_t high = 0;
    ForEachInBlock(count, [&](int i) {
      if (words[i] > bound) return;
      low = min(low, static_cast<uint32_t>(words[i] >> kRest<Word>));
      high = max(high, static_cast<uint32_t>(words[i] >> kRest<Word>));
    });
    ForEachInBlock(bin_count / 4, [&](int i) { reinterpret_cast<int4*>(bins)[i] = {}; });
    if (threadIdx.x == 0) found = {{~0U, ~0U, ~0U, ~0U}, 0};
#pragma unroll
    for (int bit = 4; bit < 32; bit *= 2) {
      low = min(low, __shfl_xor_sync(kAllLanes, low, bit));
      high = max(high, __shfl_xor_sync(kAllLanes, high, bit));
    }
    __syncthreads();
    if (Lane() < 4) {
      atomicMin(&found.lows[Lane()], low);
      atomicMax(&found.high, high);
    }
    __syncthreads();
    return found;
  }

  __device__ uint32_t low() const { return min(min(lows[0], lows[1]), min(lows[2], lows[3])); }
  // A few outliers do not move this one.
  __device__ uint32_t nearly_low() const {
    return min(max(max(lows[0], lows[1]), max(lows[2], lows[3])), high);
  }
};

template <typename Word>
struct Cut {
  Word bound;
  int count;  // of the words that are at most `bound`
};

// A bound that from `least` to `most` of the words meet, of which there are at least `least`. Its
// leading 32 bits are at most those of the highest word.
template <typename Word>
__device__ __forceinline__ Cut<Word> CutLowest(const Word* words, int count, int least, int most,
                                               Spare spare) {
  // The bin that holds the last of the `least`: its number, and the words before it and up to its
  // end.
  __shared__ int3 found;
  constexpr int kRest = Tops::kRest<Word>;
  const int thread = static_cast<int>(threadIdx.x);
  const int bin_count = static_cast<int>(blockDim.x) * kBinsPerThread;
  const Tops tops = Tops::Of(words, count, NoWord<Word>(), spare.bins, bin_count);
  const Word highest = std::min(~(Word{~tops.high} << kRest), NoWord<Word>() - 1);
  Word low = Word{tops.low()} << kRest;  // that word is at most `span` above this
  Word span = highest - low;
  int shift = kRest + 32 - __clz(static_cast<int>(tops.high - tops.low()));
  int before = 0;
  int through = count;
#pragma unroll 1
  while (through > most && shift > 0) {
    shift = max(shift - (__ffs(bin_count) - 1), 0);
    ForEachInBlock(count, [&](int i) {
      const Word above = words[i] - low;
      if (above <= span) atomicAdd(spare.bins + static_cast<int>(above >> shift), 1);
    });
    __syncthreads();
    const int4 own = reinterpret_cast<const int4*>(spare.bins)[thread];
    reinterpret_cast<int4*>(spare.bins)[thread] = {};
    const int counts[] = {own.x, own.y, own.z, own.w};
    before += SumBefore(own.x + own.y + own.z + own.w);
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      if (before < least && before + counts[i] >= least)
        found = {thread * kBinsPerThread + i, before, before + counts[i]};
      before += counts[i];
    }
    __syncthreads();
    low += static_cast<Word>(found.x) << shift;
    span = std::min((Word{1} << shift) - 1, highest - low);
    before = found.y;
    through = found.z;
  }
  __syncthreads();
  return {low + span, through};
}

// Moves the words that are at most `bound` to the front. `counter` is in shared memory, and is left
// at their number.
template <typename Word>
__device__ __forceinline__ void DropAbove(Word* words, int count, Word bound, int& counter) {
  constexpr int kAtOnce = 4;
  const int threads = static_cast<int>(blockDim.x);
  if (threadIdx.x == 0) counter = 0;
  // A word moves only to a place that has been read.
#pragma unroll 1
  for (int base = 0; base < count; base += kAtOnce * threads) {
    const int first = base + static_cast<int>(threadIdx.x);
    Word held[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      held[i] = first + i * threads < count ? words[first + i * threads] : NoWord<Word>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (held[i] <= bound) words[atomicAdd(&counter, 1)] = held[i];
    }
  }
  __syncthreads();
}

// Maps words with keys of T to bins, in order. The best scores of many mostly thin out towards the
// very best, so the bins are narrower at the other end.
template <typename T, typename Word>
class Binner {
 public:
  __device__ Binner(const Tops& tops, int bins)
      : bins_(bins),
        low_(ValueOf(Word{tops.nearly_low()} << Tops::kRest<Word>)),
        scale_(1 / static_cast<float>(ValueOf(Word{tops.high} << Tops::kRest<Word>) - low_)) {}

  // Every step keeps the order, and a NaN becomes 0.
  __device__ int operator()(Word word) const {
    const float x = __saturatef(static_cast<float>(ValueOf(word) - low_) * scale_);
    return static_cast<int>(x * fmaf(x, x, 0.5F) * (0.666F * static_cast<float>(bins_)));
  }

 private:
  using Real = std::conditional_t<sizeof(T) == 4, float, double>;

  // Rises with the word.
  __device__ static Real ValueOf(Word word) {
    return static_cast<Real>(ScoreOfKey<T>(static_cast<RankKeyOf<T>>(KeyOf(word)), true));
  }

  const int bins_;
  const Real low_;
  const float scale_;
};

// Deals the `cut` words into bins, and ranks each by counting within its own. False if `spare` is
// too small, or if a bin is so crowded that a sorting network is faster.
template <typename T, typename Word>
__device__ __forceinline__ bool RankByBins(const Word* words, int count, Cut<Word> cut, int k,
                                           Spare spare, const auto& write) {
  constexpr int kMostInBin = 64;
  const int threads = static_cast<int>(blockDim.x);
  const int each = (min((spare.bytes - 2 * cut.count) / 4, cut.count + kBinsPerThread * threads) >>
                    (__ffs(threads) - 1)) /
                   kBinsPerThread;
  if (each <= 0 || count > UINT16_MAX || sizeof(T) < sizeof(Half<Word>)) return false;
  const int bin_count = each * kBinsPerThread * threads;
  int* const bins = spare.bins;
  auto* const dealt = reinterpret_cast<uint16_t*>(bins + bin_count);
  const Binner<T, Word> bin_of(Tops::Of(words, count, cut.bound, bins, bin_count), bin_count);
  ForEachInBlock(count, [&](int i) {
    if (words[i] <= cut.bound) atomicAdd(bins + bin_of(words[i]), 1);
  });
  __syncthreads();

  // Each bin gets its start, and dealing moves that to its end.
  int4* const own = reinterpret_cast<int4*>(bins) + threadIdx.x * each;
  int start = 0;
  int fullest = 0;
#pragma unroll 1
  for (int i = 0; i < each; ++i) {
    start += own[i].x + own[i].y + own[i].z + own[i].w;
    fullest = max(max(max(own[i].x, own[i].y), max(own[i].z, own[i].w)), fullest);
  }
  start = SumBefore(start);
#pragma unroll 1
  for (int i = 0; i < each; ++i) {
    const int4 sizes = own[i];
    own[i] = {start, start + sizes.x, start + sizes.x + sizes.y,
              start + sizes.x + sizes.y + sizes.z};
    start += sizes.x + sizes.y + sizes.z + sizes.w;
  }
  if (__syncthreads_or(fullest > kMostInBin) != 0) return false;
  ForEachInBlock(count, [&](int i) {
    if (words[i] <= cut.bound) dealt[atomicAdd(bins + bin_of(words[i]), 1)] = i;
  });
  __syncthreads();

  ForEachInBlock(min(cut.count, k + kMostInBin), [&](int place) {
    const Word word = words[dealt[place]];
    const int bin = bin_of(word);
    int rank = bin > 0 ? bins[bin - 1] : 0;
#pragma unroll 2
    for (int other = rank, end = bins[bin]; other < end; ++other)
      rank += words[dealt[other]] < word ? 1 : 0;
    if (rank < k) write(rank, word);
  });
  return true;
}

// Calls `write(rank, word)` for the `k` lowest words, or for all if they are fewer, on some thread.
// Their keys are of T. It may spoil them, and their memory has room for a multiple of kPerThread.
template <typename T, typename Word>
__device__ __forceinline__ void RankLowest(Word* words, int count, int k, Spare spare,
                                           const auto& write) {
  constexpr int kMostCounted = 64;
  if (count <= kMostCounted) {
    ForEachInBlock(count, [&](int i) {
      const int rank = RankAmong(words, count, words[i]);
      if (rank < k) write(rank, words[i]);
    });
    return;
  }
  Cut<Word> cut = {NoWord<Word>() - 1, count};
  if (count > Spare::MostRanked(k)) cut = CutLowest(words, count, k, Spare::MostRanked(k), spare);
  if (RankByBins<T>(words, count, cut, k, spare, write)) return;

  __shared__ int counter;
  DropAbove(words, count, cut.bound, counter);
  // The network sees the words in another order, which differs only within eights.
  const SharedWords<Word> sorted = {words};
  const int padded = (cut.count + kPerThread - 1) & -kPerThread;
  ForEachInBlock(padded - cut.count, [&](int i) { words[cut.count + i] = NoWord<Word>(); });
  __syncthreads();
  SortInBlock(sorted, padded);
  ForEachInBlock(min(cut.count, k), [&](int rank) { write(rank, sorted[rank]); });
}

}  // namespace vecreduce::kernels::select
