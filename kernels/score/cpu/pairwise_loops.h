// The inner loops of Similarity, compiled for each instruction set.
//
// A pair's terms are summed along the two vectors, in the same order wherever the pair stands in a
// tile and whichever of the two is the query. That is why one query and a thousand get the same
// bits, which a matrix product that sums across queries could not give.
#pragma once

#include <cstdint>
#include <tuple>

#include "kernels/score/metric.h"

namespace vecreduce::kernels::cpu {

inline constexpr int kTileRows = 4;
inline constexpr int kMaxSliceBytes = 3072;
inline constexpr int kCacheLineBytes = 64;

// The same stretch of several vectors.
template <typename T>
struct Slices {
  const T* const* vectors;
  int count;  // of a corpus, a multiple of kTileRows
  // In bytes from any of these, memory that will be wanted kTileRows vectors later; or 0.
  int64_t upcoming;
};

template <typename T>
struct PairwiseLoops {
  // Each writes the sum for query q and row r to sums[q * rows.count + r].
  using Sum = void (*)(Slices<T> queries, Slices<T> rows, int length, T* sums);

  int lanes;       // `length` is a multiple of this,
  int max_length;  // and at most this, which bounds the rounding error
  Sum (*terms_of)(Metric);
  Sum squares;  // of the rows alone, as if for one query
};

using AllPairwiseLoops = std::tuple<PairwiseLoops<float>, PairwiseLoops<double>>;
const AllPairwiseLoops& ChoosePairwiseLoops();  // for this processor

}  // namespace vecreduce::kernels::cpu
