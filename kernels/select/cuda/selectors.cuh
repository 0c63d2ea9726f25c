// Teams of threads that keep the k lowest entries they are offered. Every thread of a team must
// make every call.
#pragma once

#include <cstdint>

#include "kernels/select/select_parts.h"

namespace vecreduce::kernels::select {

inline constexpr int kBlockThreads = 256;
// What a block sorts in shared memory.
inline constexpr int kTileEntries = 2048;

// A bitonic network whose comparisons all point one way, so that those past `count` can be left
// out. The entries must be visible to the block before, and are afterwards.
__device__ inline void SortInBlock(Entry* entries, int count) {
  for (int size = 2; size < 2 * count; size *= 2) {
    for (int stride = size / 2; stride > 0; stride /= 2) {
      const int flip = stride == size / 2 ? size - 1 : stride;
      for (int pair = static_cast<int>(threadIdx.x);; pair += kBlockThreads) {
        const int low = 2 * pair - (pair & (stride - 1));
        if (low >= count) break;
        const int high = low ^ flip;
        if (high >= count) continue;
        const Entry a = entries[low];
        const Entry b = entries[high];
        if (b < a) {
          entries[low] = b;
          entries[high] = a;
        }
      }
      __syncthreads();
    }
  }
}

// Lane i holds the entry of rank i. Keys fit in `Key`, which saves a shuffle for floats.
template <typename Key>
class WarpSelector {
 public:
  static constexpr int kThreads = 32;
  static constexpr int kMaxK = 32;

  __device__ explicit WarpSelector(int k) : k_(k) {}

  static __device__ int Member() { return static_cast<int>(threadIdx.x) % kThreads; }
  static __device__ bool Any(bool value) { return __any_sync(kAll, value) != 0; }

  // Entries from this one on can no longer be among the best.
  __device__ const Entry& bound() const { return bound_; }

  __device__ void Offer(Entry entry) {
    entry.key = static_cast<Key>(entry.key);
    unsigned better = __ballot_sync(kAll, entry < bound_);
    if (better == 0) return;
    if (__popc(better) > kMostInserted) {
      Merge(entry);
    } else {
      for (; better != 0; better &= better - 1) Insert(From(entry, __ffs(better) - 1));
    }
    bound_ = From(mine_, k_ - 1);
  }

  // Calls `write(rank, entry)` for each rank below `ranks`, on some thread.
  template <typename Write>
  __device__ void Finish(int64_t ranks, const Write& write) {
    for (int64_t rank = Member(); rank < ranks; rank += kThreads) {
      write(rank, rank < k_ && !mine_.is_none() ? mine_ : Entry::None());
    }
  }

 private:
  static constexpr unsigned kAll = 0xffff'ffffU;
  static constexpr int kMostInserted = 12;  // beyond this, sorting all 32 is cheaper

  static __device__ Entry From(const Entry& entry, int lane) {
    return {__shfl_sync(kAll, static_cast<Key>(entry.key), lane),
            __shfl_sync(kAll, entry.tie, lane)};
  }

  // Of two lanes that differ by `flip`, the one with `bit` clear gets the lower entry.
  static __device__ Entry Exchange(const Entry& entry, int flip, int bit) {
    const Entry other = From(entry, Member() ^ flip);
    return (other < entry) == ((Member() & bit) == 0) ? other : entry;
  }

  __device__ void Insert(const Entry& entry) {
    const Entry before = From(mine_, max(Member() - 1, 0));
    if (entry < mine_) mine_ = Member() > 0 && entry < before ? before : entry;
  }

  __device__ void Merge(Entry entry) {
#pragma unroll
    for (int size = 2; size <= kThreads; size *= 2) {
      entry = Exchange(entry, size - 1, size / 2);
#pragma unroll
      for (int stride = size / 4; stride > 0; stride /= 2) entry = Exchange(entry, stride, stride);
    }
    // The lower of each entry and its mirror image are the best 32, in bitonic order.
    entry = From(entry, kThreads - 1 - Member());
    if (entry < mine_) mine_ = entry;
#pragma unroll
    for (int stride = kThreads / 2; stride > 0; stride /= 2) {
      mine_ = Exchange(mine_, stride, stride);
    }
  }

  int k_;
  Entry mine_ = {static_cast<Key>(Entry::None().key), Entry::None().tie};
  Entry bound_ = mine_;
};

// Collects entries in shared memory, and sorts them down to k whenever there are twice as many.
class BlockSelector {
 public:
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kMaxK = kTileEntries / 2;

  __device__ explicit BlockSelector(int k) : k_(k) {
    __syncthreads();  // an earlier selector may still be reading
    if (threadIdx.x == 0) Memory().count = 0;
    __syncthreads();
  }

  static __device__ int Member() { return static_cast<int>(threadIdx.x); }
  static __device__ bool Any(bool value) { return __syncthreads_or(value) != 0; }

  __device__ const Entry& bound() const { return bound_; }

  __device__ void Offer(const Entry& entry) {
    const bool better = entry < bound_;
    if (better) Memory().entries[atomicAdd(&Memory().count, 1)] = entry;
    count_ += __syncthreads_count(better);
    if (count_ < 2 * k_ && count_ <= kTileEntries - kThreads) return;
    SortInBlock(Memory().entries, count_);
    count_ = k_;
    bound_ = Memory().entries[k_ - 1];
    if (threadIdx.x == 0) Memory().count = k_;
    __syncthreads();
  }

  template <typename Write>
  __device__ void Finish(int64_t ranks, const Write& write) {
    SortInBlock(Memory().entries, count_);
    for (int64_t rank = Member(); rank < ranks; rank += kThreads) {
      write(rank, rank < min(count_, k_) ? Memory().entries[rank] : Entry::None());
    }
  }

 private:
  struct Shared {
    Entry entries[kTileEntries];
    int count;
  };

  static __device__ Shared& Memory() {
    __shared__ Shared shared;
    return shared;
  }

  int k_;
  int count_ = 0;
  Entry bound_ = Entry::None();
};

}  // namespace vecreduce::kernels::select
