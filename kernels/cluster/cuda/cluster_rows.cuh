// How one block reads and merges rows of a Forest.
#pragma once

#include <array>
#include <cstdint>
#include <cub/block/block_reduce.cuh>
#include <limits>

#include "kernels/cluster/cluster.h"

namespace vecreduce::kernels::cuda {

// The team of kernels/cluster/cluster_chain.h. Every thread of the block calls each method.
template <typename T, int kThreads>
class RowTeam {
 public:
  using Merge = typename Forest<T>::Merge;

  __device__ explicit RowTeam(const Forest<T>& forest) : forest_(forest) {}

  template <typename Function>
  __device__ __forceinline__ void Alone(Function function) {
    __syncthreads();
    if (threadIdx.x == 0) function();
    __syncthreads();
  }

  // Blocks may read different rows at once: what one writes is in the older cluster's row, and
  // what another fetches is in the younger's.
  __device__ __forceinline__ void Read(int32_t slot, int32_t time) {
    const int32_t last_read = forest_.readings[slot].time;
    Prefetch(slot, last_read);
    Candidate best = {Forest<T>::kFar, std::numeric_limits<int32_t>::max()};
#pragma unroll 2
    for (int first = threadIdx.x * kWide; first < forest_.stride; first += kThreads * kWide) {
      const auto born = *reinterpret_cast<const Packet<int32_t>*>(forest_.born + first);
      const Packet<T> distances = Distances(slot, last_read, first, born);
#pragma unroll
      for (int i = 0; i < kWide; ++i) {
        if (born[i] > last_read) forest_.row(slot)[first + i] = distances[i];
        if (born[i] != Forest<T>::kGone) best = best.Or({distances[i], slot ^ (first + i)});
      }
    }
    SetReading(slot, time, best, [] {});
  }

  __device__ __forceinline__ void Join(const Merge& merge, int32_t time) {
    const int32_t kept_read = forest_.readings[merge.kept].time;
    const int32_t gone_read = forest_.readings[merge.gone].time;
    // Neither is a neighbour of the merged cluster.
    Alone([&] { forest_.born[merge.kept] = forest_.born[merge.gone] = Forest<T>::kGone; });
    Candidate best = {Forest<T>::kFar, std::numeric_limits<int32_t>::max()};
    for (int first = threadIdx.x * kWide; first < forest_.stride; first += kThreads * kWide) {
      const auto born = *reinterpret_cast<const Packet<int32_t>*>(forest_.born + first);
      Packet<T> kept = Distances(merge.kept, kept_read, first, born);
      const Packet<T> gone = Distances(merge.gone, gone_read, first, born);
      Packet<T> sizes{};
      if (forest_.linkage == Linkage::kWard || forest_.linkage == Linkage::kWardOfSquares) {
        sizes = Stream(forest_.sizes + first);
      }
#pragma unroll
      for (int i = 0; i < kWide; ++i) {
        if (born[i] == Forest<T>::kGone) continue;
        kept[i] = Linked(forest_.linkage, merge, kept[i], gone[i], sizes[i]);
        best = best.Or({kept[i], merge.kept ^ (first + i)});
      }
      *reinterpret_cast<Packet<T>*>(forest_.row(merge.kept) + first) = kept;
    }
    SetReading(merge.kept, time + 1, best, [&] {
      forest_.merges[time] = merge;
      forest_.Record(time, merge);
    });
  }

 private:
  static constexpr int kWide = 4;

  template <typename Element>
  struct alignas(16) Packet : std::array<Element, kWide> {};

  // Ties go to the least XOR of the two slots. Both clusters see the same order, and equal rows
  // pair off all at once instead of queueing for the first.
  struct Candidate {
    T distance;
    int32_t key;

    __device__ __forceinline__ Candidate Or(Candidate other) const {
      return other.distance < distance || (other.distance == distance && other.key < key) ? other
                                                                                          : *this;
    }
  };

  // Passes by the first cache, which is left to `born`.
  static __device__ __forceinline__ Packet<T> Stream(const T* from) {
    std::array<uint4, sizeof(Packet<T>) / sizeof(uint4)> words;
    for (int i = 0; i < words.size(); ++i)
      words[i] = __ldcg(reinterpret_cast<const uint4*>(from) + i);
    return {std::bit_cast<std::array<T, kWide>>(words)};
  }

  // From `slot` to the clusters from `first` on. Those to clusters that are gone mean nothing.
  __device__ __forceinline__ Packet<T> Distances(int32_t slot, int32_t last_read, int first,
                                                 const Packet<int32_t>& born) const {
    Packet<T> distances = Stream(forest_.row(slot) + first);
    if (Youngest(born) <= last_read) return distances;
#pragma unroll
    for (int i = 0; i < kWide; ++i) {
      if (born[i] > last_read) distances[i] = __ldcg(forest_.row(first + i) + slot);
    }
    return distances;
  }

  // A block that works alone has nothing else to hide the latency of memory behind.
  __device__ __forceinline__ void Prefetch(int32_t slot, int32_t last_read) const {
    if (gridDim.x > 1) return;
    const auto prefetch = [](const T* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); };
    for (int first = threadIdx.x * kWide; first < forest_.stride; first += kThreads * kWide) {
      prefetch(forest_.row(slot) + first);
      const auto born = *reinterpret_cast<const Packet<int32_t>*>(forest_.born + first);
      if (Youngest(born) <= last_read) continue;
#pragma unroll
      for (int i = 0; i < kWide; ++i) {
        if (born[i] > last_read) prefetch(forest_.row(first + i) + slot);
      }
    }
  }

  static __device__ __forceinline__ int32_t Youngest(const Packet<int32_t>& born) {
    return max(max(born[0], born[1]), max(born[2], born[3]));
  }

  // One thread also runs `finish`.
  template <typename Function>
  __device__ __forceinline__ void SetReading(int32_t slot, int32_t time, Candidate best,
                                             Function finish) {
    best = cub::BlockReduce<Candidate, kThreads>().Reduce(
        best, [](Candidate a, Candidate b) { return a.Or(b); });
    if (threadIdx.x == 0) {
      forest_.readings[slot] = {time, slot ^ best.key, best.distance};
      finish();
    }
    __syncthreads();
  }

  const Forest<T>& forest_;
};

}  // namespace vecreduce::kernels::cuda
