// Drops all but the lowest words of a block's shared memory. Histograms of one digit after another
// find a bound that a few more than the wanted ones meet.
#pragma once

#include "kernels/select/cuda/words.cuh"

namespace vecreduce::kernels::select {

inline constexpr int kBinsPerThread = 4;

template <typename Word>
struct Kept {
  int count;
  Word bound;  // they are at most this, and those dropped were greater
};

// Keeps from `least` to `most` of `count` distinct words, which are more than that, in any order.
// They have `bits` bits. The whole block calls this, with a power of two of threads. `bins` and
// `counter` are in shared memory, and the counter is left at the number kept.
template <typename Word>
__device__ __forceinline__ Kept<Word> KeepLowest(SharedWords<Word> words, int count, int least,
                                                 int most, int bits, int* bins, int& counter) {
  // The bin that holds the last of the `least`: its number, and the words before it and up to its
  // end.
  __shared__ int3 found;
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  Word low = 0;  // that word is less than 2^shift above this
  int shift = bits;
  int before = 0;
  int through = count;
  while (through > most && shift > 0) {
    const Word span = NoWord<Word>() >> (2 * kHalfBits<Word> - shift);
    shift = max(shift - CeilLog2(threads * kBinsPerThread), 0);
    reinterpret_cast<int4*>(bins)[thread] = {};
    __syncthreads();
#pragma unroll 4
    for (int i = thread; i < count; i += threads) {
      const Word above = words[i] - low;
      if (above <= span) atomicAdd(bins + static_cast<int>(above >> shift), 1);
    }
    __syncthreads();
    const int4 own = reinterpret_cast<const int4*>(bins)[thread];
    const int counts[] = {own.x, own.y, own.z, own.w};
    before += SumBefore(own.x + own.y + own.z + own.w);
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      if (before < least && before + counts[i] >= least) {
        found = {thread * kBinsPerThread + i, before, before + counts[i]};
        counter = 0;
      }
      before += counts[i];
    }
    __syncthreads();
    low += static_cast<Word>(found.x) << shift;
    before = found.y;
    through = found.z;
  }
  Word bound = low + ((Word{1} << shift) - 1);
  if (bound == NoWord<Word>()) --bound;

  // A word moves only to a place that has been read.
  for (int base = 0; base < count; base += threads * kPerThread / 2) {
    Word held[kPerThread / 2];
#pragma unroll
    for (int i = 0; i < kPerThread / 2; ++i) {
      const int at = base + i * threads + thread;
      held[i] = at < count ? words[at] : NoWord<Word>();
    }
    __syncthreads();
    int kept = 0;
#pragma unroll
    for (int i = 0; i < kPerThread / 2; ++i) kept += held[i] <= bound ? 1 : 0;
    int place = kept > 0 ? atomicAdd(&counter, kept) : 0;
#pragma unroll
    for (int i = 0; i < kPerThread / 2; ++i) {
      if (held[i] <= bound) words[place++] = held[i];
    }
  }
  __syncthreads();
  return {through, bound};
}

// Sorting this many words for the best `k` of them takes less time than dropping more would.
__device__ inline int MostToSort(int k) { return min(1 << CeilLog2(k), k + k / 8 + kPerWarp); }

}  // namespace vecreduce::kernels::select
