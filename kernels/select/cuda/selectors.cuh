// Teams of threads that stream through words and keep the k lowest. Every thread of a team must
// make every call. A Source has
//
//   Item Load(i)
//   Key(item)             the key of its word. This is the hot path
//   WordAt(i, item)       asked only for the few whose key is good enough
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/select/cuda/lowest_words.cuh"
#include "kernels/select/cuda/words.cuh"

namespace vecreduce::kernels::select {

// Lane i holds the word of rank i.
template <typename Word>
class WarpSelector {
 public:
  static constexpr int kMaxK = 32;

  __device__ explicit WarpSelector(int k) : k_(k) {}

  // With `later_loses`, ties rise with the position.
  template <typename Source>
  __device__ void Stream(const Source& source, int count, bool later_loses) {
    using Key = decltype(source.Key(source.Load(0)));
    for (int base = 0; base < count; base += kPerWarp) {
      const int first = base + Lane();
      const int left = count - first;
      Key keys[kPerThread];
      // Past the end, read the last element again: a branch would make each load wait for the last.
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        keys[i] = source.Key(source.Load(first + min(i * 32, left - 1)));
      }
      const bool strict = later_loses && bound_ != NoWord<Word>();
      const Key worst = static_cast<Key>(KeyOf(bound_)) - (strict ? 1 : 0);
      unsigned pending = 0;
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (i * 32 < left && keys[i] <= worst) pending |= 1U << i;
      }

      // Each thread offers its best first, which tightens the bound on the rest.
      while (__any_sync(kAllLanes, pending != 0) != 0) {
        int best = -1;
        Key best_key = ~Key{0};
#pragma unroll
        for (int i = kPerThread - 1; i >= 0; --i) {
          if ((pending >> i & 1) != 0 && keys[i] <= best_key) {
            best = i;
            best_key = keys[i];
          }
        }
        const int at = first + best * 32;
        Offer(best >= 0 ? source.WordAt(at, source.Load(at)) : NoWord<Word>());
#pragma unroll
        for (int i = 0; i < kPerThread; ++i) {
          if (i == best || keys[i] > static_cast<Key>(KeyOf(bound_))) pending &= ~(1U << i);
        }
      }
    }
  }

  // Calls `write(rank, word)` for each rank below `ranks`, on some thread.
  __device__ void Finish(int64_t ranks, const auto& write) {
    for (int64_t rank = Lane(); rank < ranks; rank += 32) {
      write(rank, rank < k_ ? mine_ : NoWord<Word>());
    }
  }

 private:
  static constexpr int kMostInserted = 12;  // beyond this, sorting all 32 is cheaper

  __device__ void Offer(Word word) {
    unsigned better = __ballot_sync(kAllLanes, word < bound_);
    if (better == 0) return;
    if (__popc(better) > kMostInserted) {
      Merge(word);
    } else {
      for (; better != 0; better &= better - 1) Insert(FromLane(word, __ffs(better) - 1));
    }
    bound_ = FromLane(mine_, k_ - 1);
  }

  static __device__ Word Exchange(Word word, int flip, int bit) {
    return Keep(word, FromLane(word, Lane() ^ flip), bit);
  }

  __device__ void Insert(Word word) {
    const Word before = FromLane(mine_, max(Lane() - 1, 0));
    if (word < mine_) mine_ = Lane() > 0 && word < before ? before : word;
  }

  __device__ void Merge(Word word) {
#pragma unroll
    for (int size = 2; size <= 32; size *= 2) {
      word = Exchange(word, size - 1, size / 2);
#pragma unroll
      for (int stride = size / 4; stride > 0; stride /= 2) word = Exchange(word, stride, stride);
    }
    // The lower of each word and its mirror image are the best 32, in bitonic order.
    word = FromLane(word, 31 - Lane());
    if (word < mine_) mine_ = word;
#pragma unroll
    for (int stride = 16; stride > 0; stride /= 2) mine_ = Exchange(mine_, stride, stride);
  }

  int k_;
  Word mine_ = NoWord<Word>();
  Word bound_ = NoWord<Word>();  // words from this one on can no longer be among the best
};

// Collects words in shared memory, and keeps a few more than k of them whenever that is full. Their
// keys are of T.
template <typename T, typename Word>
class BlockSelector {
 public:
  // The block has a power of two of threads. `shared` has `capacity` words and then `spare_bytes`.
  // The capacity is a multiple of kPerThread, and more than `k` unless that is all there will be.
  __device__ BlockSelector(int k, int capacity, int spare_bytes, void* shared)
      : k_(k),
        capacity_(capacity),
        words_(static_cast<Word*>(shared)),
        spare_{reinterpret_cast<int*>(words_ + capacity), spare_bytes} {}

  template <typename Source>
  __device__ void Stream(const Source& source, int count) {
    constexpr Word kNoBound = NoWord<Word>() - 1;
#pragma unroll 1
    for (bound_ = GuessBound(source, count);; bound_ = kNoBound) {
      Collect(source, count);
      if (count_ >= k_ || bound_ == kNoBound) return;
    }
  }

  // Calls `write(rank, word)` for each rank below `ranks`, on some thread. Unless `sorted`, the
  // best k come in any order.
  __device__ void Finish(int64_t ranks, bool sorted, const auto& write) {
    if (sorted) {
      RankLowest<T>(words_, count_, k_, spare_, write);
    } else {
      if (count_ > k_) Shrink(count_, k_);
      ForEachInBlock(count_, [&](int i) { write(i, words_[i]); });
    }
    for (int64_t rank = min(count_, k_) + threadIdx.x; rank < ranks; rank += blockDim.x) {
      write(rank, NoWord<Word>());
    }
  }

 private:
  // Of the words. It passes the capacity when there is no room.
  static __device__ int& Counter() {
    __shared__ int counter;
    return counter;
  }

  __device__ static void Restart() {
    __syncthreads();  // somebody may still be reading
    if (threadIdx.x == 0) Counter() = 0;
    __syncthreads();
  }

  // A bound that k words nearly always meet, and not many more, from an even sample of them.
  template <typename Source>
  __device__ Word GuessBound(const Source& source, int count) {
    const int threads = static_cast<int>(blockDim.x);
    if (count < 4 * max(k_, 2 * threads)) return NoWord<Word>() - 1;
    const int apart = max(count / min(capacity_, kPerThread * threads), 7) + 1;
    Restart();
#pragma unroll 4
    for (int at = static_cast<int>(threadIdx.x) * apart; at < count; at += threads * apart) {
      Offer(source.WordAt(at, source.Load(at)));
    }
    __syncthreads();
    const float expected = __fdividef(static_cast<float>(k_), static_cast<float>(apart));
    const int rank = static_cast<int>(expected + 3.5F * sqrtf(expected)) + 3;
    if (Counter() < 2 * rank) return NoWord<Word>() - 1;
    return CutLowest(words_, Counter(), rank, rank + rank / 8, spare_).bound;
  }

  template <typename Source>
  __device__ void Collect(const Source& source, int count) {
    const int step = static_cast<int>(blockDim.x) * kPerThread;
    int first = static_cast<int>(threadIdx.x / 32) * kPerWarp + Lane();
    decltype(source.Load(0)) items[kPerThread] = {};
    const auto load = [&](int from) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (i * 32 < count - from) items[i] = source.Load(from + i * 32);
      }
    };
    load(first);
    Restart();
    for (int base = 0; base < count; base += step, first += step) {
      unsigned pending = 0;
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        if (source.Key(items[i]) <= KeyOf(bound_)) pending |= 1U << i;
      }
      pending &= (1U << min(max(count - first + 31, 0) / 32, kPerThread)) - 1;
      load(first + step);  // which fly while the rest goes on
      while (true) {
        for (; pending != 0; pending &= pending - 1) {
          const int at = first + 32 * (__ffs(static_cast<int>(pending)) - 1);
          if (!Offer(source.WordAt(at, source.Load(at)))) break;
        }
        if (__syncthreads_or(pending != 0) == 0) break;
        Shrink(capacity_, k_ + (capacity_ - k_) / 8);
      }
    }
    count_ = Counter();
  }

  // False if there is no room.
  __device__ bool Offer(Word word) {
    if (word > bound_) return true;
    const int place = atomicAdd(&Counter(), 1);
    if (place < capacity_) words_[place] = word;
    return place < capacity_;
  }

  // Keeps from k to `most` of `count` words.
  __device__ void Shrink(int count, int most) {
    const Cut<Word> cut = CutLowest(words_, count, k_, most, spare_);
    DropAbove(words_, count, cut.bound, Counter());
    count_ = cut.count;
    bound_ = std::min(bound_, cut.bound);
  }

  const int k_;
  const int capacity_;
  Word* const words_;
  const Spare spare_;
  int count_ = 0;
  Word bound_ = NoWord<Word>() - 1;  // words after this one are not wanted
};

}  // namespace vecreduce::kernels::select
