// Seeds and scored rows as words that sort in their order, best first.
#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/core/rank.h"
#include "kernels/search/resolve.h"
#include "kernels/select/cuda/words.cuh"

namespace vecreduce::kernels::cuda {

__device__ inline uint64_t WordOfSeed(Resolve::Seed seed) {
  return uint64_t{RankKey(seed.bound, false)} << 32 | seed.slot;
}

__device__ inline Resolve::Seed SeedOfWord(uint64_t word) {
  return {ScoreOfKey<float>(select::KeyOf(word), false), static_cast<int>(word)};
}

template <typename T>
using ResultWord = std::conditional_t<sizeof(T) == 4, uint64_t, __uint128_t>;

template <typename T>
__device__ ResultWord<T> WordOfResult(T score, int row, bool less_is_closer) {
  return ResultWord<T>{RankKey(score, less_is_closer)} << 8 * sizeof(T) |
         static_cast<uint32_t>(row);
}

// The bar of a query that has k rows whose keys are at most `worst`, or does not yet if that has
// every bit set.
template <typename T>
__device__ float BarOf(const MetricTraits& traits, const QueryTerms& terms, const Query& query,
                       RankKeyOf<T> worst) {
  const double last = ScoreOfKey<T>(worst, traits.less_is_closer);
  const double threshold = query.threshold();
  return Bar(traits.dot_form, terms,
             Reaches(traits.less_is_closer, last, threshold) ? last : threshold);
}

// Where a query's results go.
template <typename T>
class Results {
 public:
  __device__ Results(const Query& query, bool less_is_closer)
      : scores_(static_cast<T*>(query.search.scores.data) + query.first_result()),
        indices_(query.search.indices + query.first_result()),
        less_is_closer_(less_is_closer) {}

  __device__ void Write(int rank, ResultWord<T> word) const {
    scores_[rank] = ScoreOfKey<T>(select::KeyOf(word), less_is_closer_);
    indices_[rank] = static_cast<uint32_t>(word);
  }

  // Every `step`-th rank from `rank` up to `end`.
  __device__ void Pad(int64_t rank, int64_t end, int step) const {
#pragma unroll 1
    for (; rank < end; rank += step) {
      scores_[rank] = PaddingScore<T>();
      indices_[rank] = -1;
    }
  }

 private:
  T* const scores_;
  int64_t* const indices_;
  const bool less_is_closer_;
};

}  // namespace vecreduce::kernels::cuda
