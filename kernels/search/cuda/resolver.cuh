// Answers a query within one block. It lists rows, scores them a batch at a time, and keeps the
// best in shared memory as words that sort in the order of the results.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/core/rank.h"
#include "kernels/score/cuda/list_score.cuh"
#include "kernels/search/resolve.h"
#include "kernels/select/cuda/keep_lowest.cuh"

namespace vecreduce::kernels::cuda {

__device__ __forceinline__ uint32_t LeastOfWarp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0U, value);
#else
  for (int bit = 1; bit < 32; bit *= 2) value = min(value, __shfl_xor_sync(~0U, value, bit));
  return value;
#endif
}

// A block's memory. Shared memory holds the words, then the sums, and then any list.
struct BlockMemory {
  ListShape shape;
  int capacity;    // of words: a multiple of 8, with room for a batch more than are ever kept
  uint32_t room;   // of the list
  int table_bits;  // of a hash table of candidates
  // For each block in turn, where shared memory is too small. Otherwise the table takes the sums'
  // place.
  uint32_t* lists = nullptr;
  uint32_t* tables = nullptr;
};

// Every thread of the block calls each method.
template <typename T>
class Resolver {
 public:
  using Word = std::conditional_t<sizeof(T) == 4, uint64_t, __uint128_t>;
  using Key = RankKeyOf<T>;

  struct Counts {
    int words;
    uint32_t listed;
    uint32_t matches;
    std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long> worst;  // NOLINT: atomicMax's
  };

  __device__ Resolver(const Resolve& args, const BlockMemory& memory, Counts& counts, void* shared)
      : args_(args),
        memory_(memory),
        counts_(counts),
        words_{static_cast<Word*>(shared)},
        sums_(reinterpret_cast<T*>(words_.words + memory.capacity)),
        list_(memory.lists != nullptr ? memory.lists + size_t{blockIdx.x} * memory.room
                                      : reinterpret_cast<uint32_t*>(sums_ + memory.shape.sums)) {}

  // Returns how many rows it scored, or -1 if the query must be declined.
  __device__ __forceinline__ int Run(int64_t line) {
    const bool bounded = args_.cells.data != nullptr;
    if (bounded && !args_.HasBounds(line)) return -1;
    const Query query = args_.queries[line];
    const int k = static_cast<int>(std::min(query.k(), args_.columns.count));
    const VectorRef vector = query.vector();
    for (int chunk = thread_; chunk < memory_.shape.chunks; chunk += threads_) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(vector.data +
                                                    chunk * kChunkTerms * SizeOf(vector.dtype)));
    }
    __syncthreads();  // the last query is done with
    if (thread_ == 0) counts_ = {};
    count_ = 0;
    worst_ = ~Key{0};

    // Any first round scores the seeds, and the second all other rows.
    uint32_t scored = 0;
#pragma unroll 1
    for (int round = bounded && !query.search.counts() ? 0 : 1; round < 2; ++round) {
      __syncthreads();
      if (round == 0) {
        ListSeeds(query, line, k);
      } else if (bounded) {
        ListSurvivors(query, line);
      } else {
        ListColumns(query);
      }
      __syncthreads();
      const uint32_t listed = counts_.listed;
      if (listed > memory_.room) return -1;
#pragma unroll 1
      while (scored < listed) {
        const int count = static_cast<int>(std::min<uint32_t>(listed - scored, batch()));
        Score(query, list_ + scored, count);
        scored += count;
        const bool wanted = scored < listed ? count_ + batch() > memory_.capacity : round == 0;
        if (wanted && count_ >= k) Tighten(k);
      }
    }
    if (thread_ == 0) query.SetMatches(counts_.matches);
    if (!query.search.counts() || counts_.matches <= k) Deliver(query, k);
    return static_cast<int>(scored);
  }

 private:
  static constexpr int kHalfBits = select::kHalfBits<Word>;
  // Up to this many words, counting those before each beats histograms, and a sorting network.
  static constexpr int kFewToKeep = 64;
  static constexpr int kFewToSort = 128;

  __device__ int batch() const { return memory_.shape.batch; }
  __device__ bool less_is_closer() const { return TraitsOf(args_.metric).less_is_closer; }

  __device__ __forceinline__ void Add(Key key, uint32_t number) {
    words_[atomicAdd(&counts_.words, 1)] = Word{key} << kHalfBits | number;
  }

  // False once the list has overflowed.
  __device__ __forceinline__ bool List(int64_t row) {
    const uint32_t place = atomicAdd(&counts_.listed, 1);
    if (place < memory_.room) list_[place] = static_cast<uint32_t>(row);
    return place < memory_.room;
  }

  // Sorts no more words than there are threads, and keeps the first `most`.
  __device__ __forceinline__ void SortFew(int most) {
    const Word own = thread_ < count_ ? words_[thread_] : 0;
    int rank = 0;
    if ((thread_ & ~31) < count_) {
#pragma unroll 4
      for (int i = 0; i < count_; ++i) rank += words_[i] < own ? 1 : 0;
    }
    __syncthreads();
    if (thread_ < count_) words_[rank] = own;
    count_ = min(count_, most);
    if (thread_ == 0) counts_.words = count_;
    __syncthreads();
  }

  // Keeps from `least` to `most` of the lowest words, or all if they are fewer.
  __device__ __forceinline__ void Keep(int least, int most, int key_bits) {
    if (count_ <= most) return;
    if (count_ <= min(threads_, kFewToKeep)) return SortFew(least);
    count_ = select::KeepLowest(words_, count_, least, most, kHalfBits + key_bits,
                                reinterpret_cast<int*>(sums_), counts_.words)
                 .count;
  }

  // Lists the best columns of a few more than k of the best cells.
  __device__ __forceinline__ void ListSeeds(const Query& query, int64_t line, int k) {
    const float bar = args_.BarFor(line, query.search.threshold);
    const int groups = min((2 * k + threads_ - 1) & -threads_, memory_.capacity);
    const int least = max(k + k / 4 + 1, min(memory_.shape.at_once, 2 * k + 2));
    if (groups == 32) return ListSeedsOfWarp(query, line, bar, least);
    for (int group = thread_; group < groups; group += threads_) {
      const Resolve::Seed seed = args_.SeedOf(line, group, groups);
      if (seed.bound >= bar) Add(RankKey(seed.bound, false), seed.slot);
    }
    __syncthreads();
    count_ = counts_.words;
    Keep(least, least + least / 8, 32);
    for (int i = thread_; i < count_; i += threads_) {
      const Word word = words_[i];
      const auto bound = ScoreOfKey<float>(static_cast<uint32_t>(select::KeyOf(word)), false);
      const int64_t row = args_.Take(query, line, {bound, static_cast<int>(word)});
      if (row >= 0) List(row);
    }
    __syncthreads();
    if (thread_ == 0) counts_.words = 0;
    count_ = 0;
  }

  // The same for a block of one warp, which takes the best of its lanes again and again.
  __device__ __forceinline__ void ListSeedsOfWarp(const Query& query, int64_t line, float bar,
                                                  int count) {
    const Resolve::Seed seed = args_.SeedOf(line, thread_, 32);
    // The lane replaces the place that marks a bound, so that no two are equal.
    uint32_t key = seed.bound >= bar ? (RankKey(seed.bound, false) & ~0xffU) | thread_ : ~0U;
    for (int i = 0; i < count; ++i) key = key == LeastOfWarp(key) ? ~0U : key;
    const int64_t row = seed.bound >= bar && key == ~0U ? args_.Take(query, line, seed) : -1;
    if (row >= 0) List(row);
  }

  __device__ __forceinline__ void ListSurvivors(const Query& query, int64_t line) {
    const double score =
        worst_ == ~Key{0} ? query.search.threshold : ScoreOfKey<T>(worst_, less_is_closer());
    args_.VisitSurvivors(query, line, thread_, threads_, args_.BarFor(line, score),
                         [&](int64_t row) { return List(row); });
  }

  // Lists each row that the query may match, once.
  __device__ __forceinline__ void ListColumns(const Query& query) {
    const Search& search = query.search;
    const int bits = memory_.table_bits;
    uint32_t* table = memory_.tables != nullptr ? memory_.tables + (size_t{blockIdx.x} << bits)
                                                : reinterpret_cast<uint32_t*>(sums_);
    Numbers rows = args_.columns;
    if (args_.listed) {
      rows.list = search.candidates + query.index * search.candidate_stride;
      for (int i = thread_; i < 1 << bits; i += threads_) table[i] = ~0U;
      __syncthreads();
    }
    const auto is_new = [&](uint32_t row) {
      for (uint32_t slot = row * 0x9e37'79b9U >> (32 - bits);; slot = (slot + 1) % (1U << bits)) {
        const uint32_t taken = atomicCAS(table + slot, ~0U, row);
        if (taken == ~0U || taken == row) return taken != row;
      }
    };
    for (int i = thread_; i < rows.count; i += threads_) {
      const int64_t row = rows[i];
      if (row >= 0 && query.Allows(row) && (!args_.listed || is_new(row))) List(row);
    }
  }

  // Adds those of `rows` that may be among the best to the words.
  __device__ __forceinline__ void Score(const Query& query, const uint32_t* rows, int count) {
    const T score =
        ScoreList(memory_.shape, args_.metric, query.vector(), args_.corpus, rows, count, sums_);
    if (thread_ < count && Reaches(less_is_closer(), score, query.search.threshold)) {
      atomicAdd(&counts_.matches, 1);
      const Key key = RankKey(score, less_is_closer());
      if (key <= worst_) Add(key, rows[thread_]);
    }
    __syncthreads();
    count_ = counts_.words;
  }

  // Keeps hardly more than k words, of which there are that many, and notes the worst.
  __device__ __forceinline__ void Tighten(int k) {
    if (thread_ == 0) counts_.worst = 0;
    Keep(k, k + k / 32, 8 * sizeof(T));
    __syncthreads();
    Key worst = 0;
    for (int i = thread_; i < count_; i += threads_) worst = max(worst, select::KeyOf(words_[i]));
    if (thread_ < count_) atomicMax(&counts_.worst, worst);
    __syncthreads();
    worst_ = counts_.worst;
    __syncthreads();
  }

  __device__ __forceinline__ void Deliver(const Query& query, int k) {
    const int few = min(threads_, kFewToSort);
    if (count_ > few) Keep(k, max(few, select::MostToSort(k)), 8 * sizeof(T));
    if (count_ > few) {
      select::SortInBlock(words_, count_);
    } else if (count_ > 1) {
      SortFew(k);
    }
    T* scores = static_cast<T*>(query.search.scores.data) + query.first_result();
    int64_t* indices = query.search.indices + query.first_result();
    for (int64_t rank = thread_, ranks = query.k(); rank < ranks; rank += threads_) {
      const Word word = rank < count_ ? words_[static_cast<int>(rank)] : 0;
      scores[rank] =
          rank < count_ ? ScoreOfKey<T>(select::KeyOf(word), less_is_closer()) : PaddingScore<T>();
      indices[rank] = rank < count_ ? int64_t{static_cast<uint32_t>(word)} : -1;
    }
  }

  const Resolve& args_;
  const BlockMemory& memory_;
  Counts& counts_;
  const int thread_ = static_cast<int>(threadIdx.x);
  const int threads_ = static_cast<int>(blockDim.x);
  const select::SharedWords<Word> words_;
  T* const sums_;
  uint32_t* const list_;
  int count_ = 0;  // of the words
  Key worst_ = 0;  // k rows are known to have this key or a lower one
};

}  // namespace vecreduce::kernels::cuda
