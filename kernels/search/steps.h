// The steps around Pairwise and Select that make a search of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/search/lines.h"
#include "kernels/search/queries.h"

namespace vecreduce::kernels {

// Writes PairwiseTask::query_vectors.
struct PointAtQueriesTask {
  Queries queries;
  const std::byte** vectors;

  int64_t items() const { return queries.count(); }
  VR_HOST_DEVICE void Do(int64_t i) const { vectors[i] = queries[i].vector().data; }
};

// Lists every `apart`-th of some numbers.
struct SampleTask {
  Numbers numbers;
  int64_t apart;
  int64_t* sample;

  int64_t items() const { return numbers.count / apart; }
  VR_HOST_DEVICE void Do(int64_t i) const { sample[i] = numbers[i * apart]; }
};

// Turns the scores of rows that are not allowed into NaN.
struct SiftTask {
  Queries queries;
  Scores scores;  // [queries, columns.count]
  Numbers columns;

  VR_HOST_DEVICE Spread spread() const { return {queries.count(), columns.count}; }
  int64_t items() const { return spread().items(); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const auto [line, begin, end] = spread()[item];
    const Query query = queries[line];
    for (int64_t i = begin; i < end; i += Spread::kLanes) {
      if (!query.Allows(columns[i])) scores.Set(line * columns.count + i, kNoScore);
    }
  }
};

// Writes the results of each query from its line of a ranking.
struct DeliverTask {
  Queries queries;
  int64_t k;  // no query has more results
  Ranking ranking;
  const int64_t* rows = nullptr;  // if set, the ranking's indices are places in this

  VR_HOST_DEVICE Spread spread() const {
    return {queries.count(), k, /*piece=*/4 * Spread::kLanes};
  }
  int64_t items() const { return spread().items(); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const auto [line, begin, end] = spread()[item];
    const Query query = queries[line];
    for (int64_t i = begin; i < end && i < query.search.k; i += Spread::kLanes) {
      const int64_t at = line * ranking.stride + i;
      const int64_t index = i < ranking.k ? ranking.indices[at] : -1;
      query.search.scores.Set(query.first_result() + i, index < 0 ? kNoScore : ranking.scores[at]);
      query.search.indices[query.first_result() + i] = index < 0 || !rows ? index : rows[index];
    }
  }
};

}  // namespace vecreduce::kernels
