// Entries as unsigned integers, and networks that sort them.
//
// A Word has an entry's key in its upper half and the tie in its lower. It is uint64_t if both fit
// in 32 bits, and otherwise __uint128_t.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/select/select_parts.h"

namespace vecreduce::kernels::select {

inline constexpr unsigned kAllLanes = 0xffff'ffffU;
inline constexpr int kPerThread = 8;  // words in registers, and loads in flight
inline constexpr int kPerWarp = 32 * kPerThread;

template <typename Word>
inline constexpr int kHalfBits = 4 * sizeof(Word);
template <typename Word>
using Half = std::conditional_t<sizeof(Word) == 8, uint32_t, uint64_t>;

template <typename Word>
__device__ constexpr Word NoWord() {
  return ~Word{0};
}

template <typename Word>
__device__ Word WordOf(const Entry& entry) {
  return Word{entry.key} << kHalfBits<Word> | static_cast<Half<Word>>(entry.tie);
}

template <typename Word>
__device__ Half<Word> KeyOf(Word word) {
  return static_cast<Half<Word>>(word >> kHalfBits<Word>);
}

template <typename Word>
__device__ Entry EntryOf(Word word) {
  return word == NoWord<Word>() ? Entry::None() : Entry{KeyOf(word), static_cast<Half<Word>>(word)};
}

__device__ inline int Lane() { return static_cast<int>(threadIdx.x % 32); }

template <typename Word>
__device__ Word FromLane(Word word, int lane) {
  return Word{__shfl_sync(kAllLanes, KeyOf(word), lane)} << kHalfBits<Word> |
         __shfl_sync(kAllLanes, static_cast<Half<Word>>(word), lane);
}

// Of two lanes that compare words, the one with `bit` clear keeps the lower.
template <typename Word>
__device__ Word Keep(Word own, Word other, int bit) {
  return (other < own) == ((Lane() & bit) == 0) ? other : own;
}

// The sum of `value` over the threads before this one. The whole block calls it, and passes a
// barrier before calling it again.
template <typename Count>
__device__ Count SumBefore(Count value) {
  __shared__ Count of_warps[32];
  Count sum = value;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const Count earlier = __shfl_up_sync(kAllLanes, sum, step);
    if (Lane() >= step) sum += earlier;
  }
  if (Lane() == 31) of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  Count earlier = Lane() < static_cast<int>(threadIdx.x / 32) ? of_warps[Lane()] : 0;
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2) earlier += __shfl_xor_sync(kAllLanes, earlier, bit);
  return earlier + sum - value;
}

// Words in shared memory, placed so that a warp meets no bank conflict whether its threads take
// neighbouring words or kPerThread each. It has room for a multiple of kPerThread.
template <typename Word>
struct SharedWords {
  Word* words;

  __device__ Word& operator[](int i) const { return words[i ^ (i >> 4 & (kPerThread - 1))]; }
};

// A thread's words, as part of a team of neighbouring lanes. The network is bitonic, with all its
// comparisons pointing one way, so that NoWord at the end never moves. The whole warp takes part.
template <typename Word>
struct HeldWords {
  Word at[kPerThread];

  // Afterwards the team's first lane has the lowest, in order, and so on.
  __device__ void Sort(int lanes) {
    Compare<1, 3, 1, 7, 2, 1>();
#pragma unroll 1
    for (int size = 2; size <= lanes; size *= 2) {
#pragma unroll
      for (int low = 0; low < kPerThread / 2; ++low) {
        const int high = kPerThread - 1 - low;
        const Word mirror_of_high = FromLane(at[low], Lane() ^ (size - 1));
        at[low] = Keep(at[low], FromLane(at[high], Lane() ^ (size - 1)), size / 2);
        at[high] = Keep(at[high], mirror_of_high, size / 2);
      }
      SortBitonic(size / 2);
    }
  }

  // The same for words that are in bitonic order.
  __device__ void SortBitonic(int lanes) {
#pragma unroll 1
    for (int bit = lanes / 2; bit > 0; bit /= 2) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) at[i] = Keep(at[i], FromLane(at[i], Lane() ^ bit), bit);
    }
    Compare<4, 2, 1>();
  }

 private:
  // For each flip in turn, orders the words whose numbers differ by it.
  template <int kFlip, int... kLater>
  __device__ void Compare() {
    static_assert(kPerThread == 8);
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (i > (i ^ kFlip)) continue;
      const Word a = at[i];
      const Word b = at[i ^ kFlip];
      at[i] = b < a ? b : a;
      at[i ^ kFlip] = b < a ? a : b;
    }
    if constexpr (sizeof...(kLater) > 0) Compare<kLater...>();
  }
};

// The same network for a whole block. The words must be visible to it before, and are afterwards.
template <typename Word>
__device__ void SortInBlock(SharedWords<Word> words, int count) {
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
#pragma unroll 1
  for (int size = kPerWarp; size == kPerWarp || size < 2 * count; size *= 2) {
    for (int stride = size / 2; stride >= kPerWarp; stride /= 2) {
      const int flip = stride == size / 2 ? size - 1 : stride;
      for (int pair = thread;; pair += threads) {
        const int low = 2 * pair - (pair & (stride - 1));
        if (low >= count) break;
        if ((low ^ flip) >= count) continue;
        const Word a = words[low];
        const Word b = words[low ^ flip];
        if (b < a) {
          words[low] = b;
          words[low ^ flip] = a;
        }
      }
      __syncthreads();
    }
    for (int first = thread * kPerThread; (first & -kPerWarp) < count;
         first += threads * kPerThread) {
      HeldWords<Word> held;
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        held.at[i] = first + i < count ? words[first + i] : NoWord<Word>();
      }
      if (size == kPerWarp) {
        held.Sort(min(1 << CeilLog2((count + kPerThread - 1) / kPerThread), 32));
      } else {
        held.SortBitonic(32);
      }
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (first + i < count) words[first + i] = held.at[i];
      }
    }
    __syncthreads();
  }
}

}  // namespace vecreduce::kernels::select
