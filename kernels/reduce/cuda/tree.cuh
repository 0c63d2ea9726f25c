// The one pairwise tree of plan.h, as a thread, a block and a grid each compute their
// part of it.
#pragma once

#include <cstring>
#include <type_traits>

#include "kernels/reduce/cuda/plan.h"

namespace vecreduce::kernels::cuda {

// Rebuilds a state from `word(i, its own word i)`.
template <typename State, typename Word>
__device__ State MapWords(State state, Word word) {
  static_assert(sizeof(State) <= kStateBytes && sizeof(State) % 4 == 0);
  uint32_t words[sizeof(State) / 4];
  memcpy(words, &state, sizeof(State));
#pragma unroll
  for (int i = 0; i < static_cast<int>(sizeof(State) / 4); ++i) words[i] = word(i, words[i]);
  memcpy(&state, words, sizeof(State));
  return state;
}

// In one thread: merges the states of consecutive runs as they come, like a binary counter.
template <typename Op>
class Pairwise {
 public:
  using State = typename Op::State;

  __device__ void Push(const Op& op, State state) {
    int level = 0;
    for (; ((count_ >> level) & 1) != 0; ++level) state = op.Merge(levels_[level], state);
    levels_[level] = state;
    ++count_;
  }

  __device__ State Total(const Op& op) const {
    State total = op.Identity();
    for (int level = 0; (count_ >> level) != 0; ++level) {
      if (((count_ >> level) & 1) != 0) total = op.Merge(levels_[level], total);
    }
    return total;
  }

 private:
  State levels_[kMaxRunsPerThreadLog2 + 1];
  int count_ = 0;
};

// In one block: merges over aligned groups of consecutive threads. Every thread must take part.
class GroupMerger {
 public:
  struct Shared {
    // Two sets, used in turn, so that one barrier a merge is enough.
    alignas(8) unsigned char states[2][kBlockThreads / 32][kStateBytes];
  };

  explicit __device__ GroupMerger(Shared& shared) : shared_(shared) {}

  // The group's first thread gets the total, and so do the others if `op` is commutative.
  // `widest_log2` is the same for the whole block, and no less than any `lanes_log2`.
  template <typename Op, typename State>
  __device__ State Merge(const Op& op, State state, int lanes_log2, int widest_log2) {
    state = Butterfly(op, state, lanes_log2, min(widest_log2, 5));
    if (widest_log2 <= 5) return state;
    auto& states = shared_.states[turn_ ^= 1];
    const int warp = static_cast<int>(threadIdx.x / 32);
    if (threadIdx.x % 32 == 0) *reinterpret_cast<State*>(states[warp]) = state;
    __syncthreads();
    if (lanes_log2 <= 5) return state;
    const int mask = (1 << (lanes_log2 - 5)) - 1;
    state = *reinterpret_cast<const State*>(states[(warp & ~mask) | (threadIdx.x & mask)]);
    return Butterfly(op, state, lanes_log2 - 5, lanes_log2 - 5);
  }

 private:
  template <typename Op, typename State>
  static __device__ State Butterfly(const Op& op, State state, int own_steps, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const State other = MapWords(
          state, [&](int, uint32_t word) { return __shfl_xor_sync(~0U, word, 1 << step); });
      if (step < own_steps) state = op.Merge(state, other);
    }
    return state;
  }

  Shared& shared_;
  int turn_ = 0;
};

// Across blocks: the partials of one long vector. The last of each few to arrive merges them
// and goes up a level. Which thread that is varies, and the tree does not.
class Partials {
 public:
  __device__ Partials(const PlannedTask& task, int64_t first_slot, int64_t column)
      : task_(task), first_(first_slot * task.inner + column) {}

  template <typename State>
  __device__ void Store(int chunk, const State& state) const {
    uint32_t* words = Words<State>(chunk);
    MapWords(state, [&](int i, uint32_t word) { return words[i] = word; });
  }

  // Reads past the L1 cache, which other blocks' writes do not reach.
  template <typename State>
  __device__ State Load(int chunk) const {
    const uint32_t* words = Words<State>(chunk);
    return MapWords(State{}, [&](int i, uint32_t) { return __ldcg(words + i); });
  }

  // With kMergeLater, in place of a memset. Only the counters that a team can reach are used.
  __device__ void ClearCounter(int chunk) const {
    if (((chunk + 1) & (kPartialsPerMerger * kBlockThreads - 1)) == 0) *Arrivals(chunk) = 0;
  }

  // Merges up to kCount partials that lie `span` apart.
  template <int kCount, typename Op>
  __device__ typename Op::State MergeSome(const Op& op, int chunk, int span, int members) const {
    if constexpr (kCount == 1) {
      return members > 0 ? Load<typename Op::State>(chunk) : op.Identity();
    } else {
      constexpr int kHalf = kCount / 2;
      const auto left = MergeSome<kHalf>(op, chunk, span, members);
      return op.Merge(left, MergeSome<kHalf>(op, chunk + kHalf * span, span, members - kHalf));
    }
  }

  // Reports that the total of `span` chunks was stored at `chunk`. One caller gets true, and the
  // vector's total is then partial 0.
  template <typename Op>
  __device__ __noinline__ bool Arrive(const Op op, int chunk, int chunks, int64_t span) const {
    constexpr int kFanIn = sizeof(typename Op::State) == alignof(typename Op::State) ? 32 : 8;
    for (; span < chunks; span *= kFanIn) {
      chunk &= static_cast<int>(-span * kFanIn);
      const int members = static_cast<int>(min(CeilDiv(chunks - chunk, span), int64_t{kFanIn}));
      if (members == 1) continue;
      Fence();
      // A node counts in the last slot under its first member, which no other node uses.
      if (atomicAdd(Arrivals(chunk + static_cast<int>(span) - 1), 1) + 1 != members) return false;
      Fence();
      Store(chunk, MergeSome<kFanIn>(op, chunk, static_cast<int>(span), members));
    }
    return true;
  }

  __device__ void AnnounceTotal() const {
    Fence();
    atomicExch(Arrivals(0), kTotalReady);
  }

  __device__ void AwaitTotal() const { Await(kTotalReady); }

  // In place of all that, for blocks that merge the partials themselves.
  __device__ void CountStored() const {
    Fence();
    atomicAdd(Arrivals(0), 1);
  }

  __device__ void Await(uint32_t count) const {
    while (*static_cast<volatile uint32_t*>(Arrivals(0)) != count) __nanosleep(40);
    Fence();
  }

 private:
  static constexpr uint32_t kTotalReady = ~0U;

  // Release and acquire, which is cheaper than the total order of __threadfence.
  static __device__ void Fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

  __device__ int64_t Slot(int chunk) const { return first_ + chunk * task_.inner; }
  __device__ uint32_t* Arrivals(int chunk) const { return task_.arrivals + Slot(chunk); }

  template <typename State>
  __device__ uint32_t* Words(int chunk) const {
    return reinterpret_cast<uint32_t*>(static_cast<State*>(task_.partials) + Slot(chunk));
  }

  const PlannedTask& task_;
  int64_t first_;
};

}  // namespace vecreduce::kernels::cuda
