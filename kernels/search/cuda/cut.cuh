// Finds where to cut a block's words so that a wanted number of the lowest remain.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/select/cuda/words.cuh"

namespace vecreduce::kernels::cuda {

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

// Every thread of the block calls each method, and gets the same result.
class Cutter {
 public:
  using Exchange = uint32_t[2][32];

  // `exchange` is in shared memory.
  __device__ explicit Cutter(Exchange& exchange) : exchange_(exchange) {}

  // A word that from `least` to `most` of the words are at most. They are distinct, visible to the
  // block, and at least `least`. With `tight`, its upper half is hardly above one of theirs.
  template <typename Word>
  __device__ __forceinline__ Word Cut(const Word* words, int count, int least, int most,
                                      bool tight) {
    if (count <= 16) {
      const Word own = words[min(select::Lane(), count - 1)];
      const unsigned last = __ballot_sync(~0U, RankAmong(words, count, own) == least - 1);
      return select::FromLane(own, __ffs(static_cast<int>(last)) - 1);
    }
    // The leading 32 bits nearly always suffice.
    constexpr int kRest = 8 * sizeof(Word) - 32;
    const auto top = [](Word word) { return static_cast<uint32_t>(word >> kRest); };
    uint32_t low = Over<Least>(words, count, top);
    uint32_t high = ~Over<Least>(words, count, [&](Word word) { return ~top(word); });
    int below = count;
#pragma unroll 1
    while (below > most && low < high) {
      const uint32_t middle = low + (high - low) / 2;
      const int found = Over<Sum>(words, count, [&](Word word) { return top(word) <= middle; });
      low = found < least ? middle + 1 : low;
      high = found < least ? high : middle;
      below = found < least ? below : found;
    }
    if (tight && below < count) {
      high = ~Over<Least>(words, count,
                          [&](Word word) { return top(word) <= high ? ~top(word) : ~0U; });
    }
    Word cut = ~(Word{~high} << kRest);
#pragma unroll 1
    for (Word bit = Word{1} << (kRest - 1); below > most; bit /= 2) {
      const int found = Over<Sum>(words, count, [&](Word word) { return word <= cut - bit; });
      cut = found < least ? cut : cut - bit;
      below = found < least ? below : found;
    }
    return cut;
  }

 private:
  struct Least {
    static constexpr uint32_t kNone = ~0U;
    __device__ static uint32_t Of(uint32_t a, uint32_t b) { return min(a, b); }
  };
  struct Sum {
    static constexpr uint32_t kNone = 0;
    __device__ static uint32_t Of(uint32_t a, uint32_t b) { return a + b; }
  };

  template <typename Fold, typename Word, typename Function>
  __device__ __forceinline__ uint32_t Over(const Word* words, int count, const Function& value_of) {
    uint32_t value = Fold::kNone;
#pragma unroll 1
    for (int i = static_cast<int>(threadIdx.x); i < count; i += static_cast<int>(blockDim.x)) {
      value = Fold::Of(value, value_of(words[i]));
    }
    value = OverWarp<Fold>(value);
    if (blockDim.x == 32) return value;
    // Two sets of places in turn need only one barrier.
    uint32_t* places = exchange_[turn_ ^= 1];
    if (select::Lane() == 0) places[threadIdx.x / 32] = value;
    __syncthreads();
    return OverWarp<Fold>(32 * select::Lane() < blockDim.x ? places[select::Lane()] : Fold::kNone);
  }

  template <typename Fold>
  __device__ __forceinline__ static uint32_t OverWarp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
    return std::is_same_v<Fold, Sum> ? __reduce_add_sync(~0U, value)
                                     : __reduce_min_sync(~0U, value);
#else
    for (int bit = 1; bit < 32; bit *= 2) value = Fold::Of(value, __shfl_xor_sync(~0U, value, bit));
    return value;
#endif
  }

  Exchange& exchange_;
  int turn_ = 0;
};

}  // namespace vecreduce::kernels::cuda
