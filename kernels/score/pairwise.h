// Scores pairs of vectors. The number of launches does not grow with the number of tasks.
//
// On each backend a pair's score depends on the two vectors' values and the metric alone. It has
// the same bits under every pairing and window, with the two vectors swapped, with or without
// `stats`, and whichever dtype holds the values. Other kernels get those bits from ListScorer in
// cuda/list_score.cuh and from Scorer in cpu/scorer.h.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "kernels/core/context.h"
#include "kernels/score/metric.h"
#include "kernels/score/row_stats.h"
#include "kernels/score/vector.h"

namespace vecreduce::kernels {

// FLOAT64 for the dtypes whose values FLOAT32 cannot hold.
constexpr DType ScoreDTypeFor(DType corpus) {
  return corpus != DType::kFloat32 && SizeOf(corpus) >= 4 ? DType::kFloat64 : DType::kFloat32;
}

// A row-major matrix of VectorRefs.
struct Rows {
  const std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t count = 0;
  int64_t width = 0;                // may be 0
  const RowStats* stats = nullptr;  // optional

  VR_HOST_DEVICE const std::byte* row(int64_t i) const { return data + i * width * SizeOf(dtype); }
  VR_HOST_DEVICE VectorRef operator[](int64_t i) const { return {row(i), dtype}; }
  const RowStats* StatsOf(int64_t i) const { return stats ? stats + i : nullptr; }
};

// From `begin` up to but not including `end`.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  VR_HOST_DEVICE constexpr int64_t size() const { return end - begin; }
  // What the two share. Its size may be negative.
  VR_HOST_DEVICE Interval operator&(Interval other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // One of the parts that cutting it after every `length` makes.
  VR_HOST_DEVICE Interval Part(int64_t part, int64_t length) const {
    return {begin + part * length, std::min(begin + (part + 1) * length, end)};
  }
};

// What column j of query i means.
enum class Pairing : uint8_t {
  kAll,        // row j
  kCondensed,  // row j if j > i; the scores lie in the order of SciPy's pdist
  kRowByRow,   // row i; there is one column
  kListed,     // entry j of query i's list
};

// Row numbers in device memory, in any order. An entry that is no row of the corpus, such as a
// negative one, is padding and scores NaN.
struct RowLists {
  const void* entries = nullptr;
  DType dtype = DType::kInt64;  // or kInt32
  int64_t stride = 0;           // from one query's list to the next, or 0 if they share one
  // Optional, one for each list: the entries from its count on are not read, and their scores are
  // not written. A count may exceed the columns.
  const uint32_t* counts = nullptr;
};

struct PairwiseTask {
  Metric metric = Metric::kCosine;
  Pairing pairing = Pairing::kAll;
  Rows queries;
  Rows corpus;  // as wide as `queries`
  int64_t columns = 0;
  RowLists lists;  // for kListed

  // Optional, for queries that lie apart: query i is at query_vectors[i]. Of `queries`, only the
  // dtype then counts.
  const std::byte* const* query_vectors = nullptr;

  // The part to compute now, which may be empty. Long work runs as several windows.
  Interval query_window;
  Interval column_window;

  void* scores = nullptr;           // [queries, columns]
  bool scores_hold_window = false;  // if so, [query_window.size(), column_window.size()]

  VR_HOST_DEVICE bool SharesRows() const {
    return pairing != Pairing::kRowByRow && (pairing != Pairing::kListed || lists.stride == 0);
  }

  VR_HOST_DEVICE VectorRef Query(int64_t query) const {
    return query_vectors ? VectorRef{query_vectors[query], queries.dtype} : queries[query];
  }

  // The columns of the window that get a score. Its size may be negative.
  VR_HOST_DEVICE Interval ColumnsOf(int64_t query) const {
    Interval own = column_window;
    if (pairing == Pairing::kCondensed) own.begin = std::max(own.begin, query + 1);
    if (lists.counts) own.end = std::min<int64_t>(own.end, lists.counts[lists.stride ? query : 0]);
    return own;
  }

  // -1 for padding.
  VR_HOST_DEVICE int64_t RowOf(int64_t query, int64_t column) const {
    if (pairing != Pairing::kListed) return pairing == Pairing::kRowByRow ? query : column;
    const int64_t at = query * lists.stride + column;
    const int64_t row = lists.dtype == DType::kInt32
                            ? static_cast<const int32_t*>(lists.entries)[at]
                            : static_cast<const int64_t*>(lists.entries)[at];
    return row >= 0 && row < corpus.count ? row : -1;
  }

  // A query's score for column j is scores[PlaceOf(query) + j].
  VR_HOST_DEVICE int64_t PlaceOf(int64_t query) const {
    if (scores_hold_window) {
      return (query - query_window.begin) * column_window.size() - column_window.begin;
    }
    return query * columns - (pairing == Pairing::kCondensed ? (query + 1) * (query + 2) / 2 : 0);
  }
};

// Whether a GPU scores so many `queries` by `columns` on tensor cores. Sums of these bytes fit 31
// bits, and smaller tiles would be mostly padding.
constexpr bool SuitsTensorCores(Metric metric, DType query_dtype, DType corpus_dtype, int64_t width,
                                int64_t queries, int64_t columns) {
  const Metric terms = TraitsOf(metric).adds_as;
  return query_dtype == corpus_dtype && SizeOf(corpus_dtype) == 1 &&
         (terms == Metric::kDot || terms == Metric::kSquaredEuclidean) && width > 0 &&
         width <= 32'768 && queries >= 16 && columns >= 48 && queries * columns >= 1 << 18;
}

struct Pairwise {
  DType score_dtype;  // kFloat32 or kFloat64
  std::span<const PairwiseTask> tasks;
};

void Launch(const Pairwise& args, cpu::Context& context);
void Launch(const Pairwise& args, cuda::Context& context);

}  // namespace vecreduce::kernels
