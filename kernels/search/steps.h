// The steps around Pairwise and Select that make a search of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/atomics.h"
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

// Turns the scores of rows that do not match into NaN, and counts the others.
struct SiftTask {
  Queries queries;
  bool less_is_closer;
  Scores scores;  // [queries, columns.count]
  Numbers columns;
  bool all_allowed = false;          // if so, only the count of `columns` matters
  const uint32_t* filled = nullptr;  // optional, [queries]: how much of each line holds scores
  int64_t* matched = nullptr;        // optional, [queries]: grows by the matches

  VR_HOST_DEVICE Spread spread() const { return {queries.count(), columns.count}; }
  int64_t items() const { return spread().items(); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    auto [line, begin, end] = spread()[item];
    if (filled != nullptr && filled[line] < end) end = filled[line];
    if (begin >= end) return;
    const Query query = queries[line];
    uint32_t matches = 0;
    for (int64_t i = begin; i < end; i += Spread::kLanes) {
      const int64_t at = line * columns.count + i;
      if (Reaches(less_is_closer, scores[at], query.search.threshold) &&
          (all_allowed || query.Allows(columns[i]))) {
        ++matches;
      } else {
        scores.Set(at, kNoScore);
      }
    }
    if (matched != nullptr && matches > 0) AtomicAddTogether(matched[line], matches);
  }
};

// Writes the results of each query from its line of a ranking.
struct DeliverTask {
  Queries queries;
  int64_t longest;  // a query with more results is left alone
  Ranking ranking;
  const int64_t* rows = nullptr;     // if set, the ranking's indices are places in this
  const int64_t* matched = nullptr;  // as in SiftTask

  VR_HOST_DEVICE Spread spread() const {
    return {queries.count(), longest, /*piece=*/4 * Spread::kLanes};
  }
  int64_t items() const { return spread().items(); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const auto [line, begin, end] = spread()[item];
    const Query query = queries[line];
    if (query.k() > longest) return;
    if (begin == 0 && matched != nullptr) query.SetMatches(matched[line]);
    const bool padded = matched == nullptr || query.search.matches == nullptr;
    const int64_t count = padded || matched[line] > query.k() ? query.k() : matched[line];
    for (int64_t i = begin; i < end && i < count; i += Spread::kLanes) {
      const int64_t at = line * ranking.stride + i;
      const int64_t index = i < ranking.k ? ranking.indices[at] : -1;
      query.search.scores.Set(query.first_result() + i, index < 0 ? kNoScore : ranking.scores[at]);
      query.search.indices[query.first_result() + i] = index < 0 || !rows ? index : rows[index];
    }
  }
};

// Turns the running sums of some queries' matches, from those before them on, into their offsets.
struct OffsetsTask {
  struct Tally {
    int64_t total;
    int64_t with_more;  // how many queries have more than `kept`
    int64_t most;       // the most matches that a query has
  };

  const int64_t* sums;
  int64_t queries;
  int64_t kept;
  int64_t* offsets;
  Tally* tally;  // zeroed

  int64_t items() const { return queries + 1; }

  VR_HOST_DEVICE void Do(int64_t i) const {
    offsets[i] = sums[i] - sums[0];
    if (i == queries) tally->total = offsets[i];
    if (i == 0) return;
    if (sums[i] - sums[i - 1] > kept) AtomicAddTogether(tally->with_more, 1);
    AtomicRaise(tally->most, sums[i] - sums[i - 1]);
  }
};

// Lists the queries that have more than `fewest` results and at most `most`.
struct ChooseQueriesTask {
  Queries queries;
  int64_t fewest;
  int64_t most;
  int64_t* chosen;
  int64_t* count;  // zeroed

  int64_t items() const { return queries.count(); }

  VR_HOST_DEVICE void Do(int64_t i) const {
    const int64_t results = queries[i].k();
    if (results > fewest && results <= most)
      chosen[AtomicAddTogether(*count, 1)] = queries.numbers[i];
  }
};

}  // namespace vecreduce::kernels
