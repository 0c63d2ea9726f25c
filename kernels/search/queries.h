// What a search is asked. Kernels see the queries of many calls as one list, and the host describes
// only the calls, so that its work does not grow with the queries.
#pragma once

#include <cstdint>
#include <limits>

#include "base/portable.h"
#include "kernels/core/work_list.h"
#include "kernels/score/metric.h"
#include "kernels/score/pairwise.h"
#include "kernels/search/lines.h"
#include "kernels/search/match_list.h"

namespace vecreduce::kernels {

inline constexpr double kNoScore = std::numeric_limits<double>::quiet_NaN();

// Whether `score` is at least as close as `bar`, which may be kNoScore. A NaN score never is.
VR_HOST_DEVICE bool Reaches(bool less_is_closer, double score, double bar) {
  return score == score && !(less_is_closer ? score > bar : score < bar);
}

// One call's queries. A row matches if it is allowed and its score reaches the threshold.
struct Search {
  Rows queries;
  int64_t first = 0;  // how many queries the searches before this one have

  double threshold = kNoScore;
  Scores thresholds;  // optional: one for each query instead
  int64_t threshold_stride = 0;
  const uint64_t* allowed = nullptr;  // optional: a bit for each row
  bool skips_self = false;            // whether query i may not match row i
  // Optional: query i looks only at the rows listed from candidates[i * candidate_stride] on.
  // Entries that are no row do not count.
  const int64_t* candidates = nullptr;
  int64_t candidate_stride = 0;

  // Kernels that rank write k results for each query: the closest rows first, ties by ascending
  // row, padded with NaN and -1. Rows that miss the threshold may be among them.
  int64_t k = 0;
  Scores scores;
  int64_t* indices = nullptr;
  // Kernels that collect add to this instead.
  MatchList matches;
  // Results, matches and thresholds begin with this query.
  int64_t first_line = 0;
};

struct Query {
  const Search& search;
  int64_t index;

  VR_HOST_DEVICE VectorRef vector() const { return search.queries[index]; }
  VR_HOST_DEVICE int64_t line() const { return index - search.first_line; }
  VR_HOST_DEVICE int64_t first_result() const { return line() * search.k; }
  VR_HOST_DEVICE double threshold() const {
    return search.thresholds.data ? search.thresholds[line() * search.threshold_stride]
                                  : search.threshold;
  }
  VR_HOST_DEVICE bool Allows(int64_t row) const {
    if (search.skips_self && row == index) return false;
    return search.allowed == nullptr || (search.allowed[row / 64] >> (row % 64) & 1) != 0;
  }
};

// All the numbers in an interval, or the entries of a list at those places.
struct Numbers {
  int64_t first = 0;
  int64_t count = 0;
  const int64_t* list = nullptr;

  VR_HOST_DEVICE int64_t operator[](int64_t i) const { return list ? list[first + i] : first + i; }
  Numbers Part(int64_t begin, int64_t size) const { return {first + begin, size, list}; }
};

// Some of the queries of several searches, which are numbered in one sequence.
struct Queries {
  const Search* searches = nullptr;
  int64_t search_count = 0;
  Numbers numbers;

  VR_HOST_DEVICE int64_t count() const { return numbers.count; }
  VR_HOST_DEVICE Query operator[](int64_t i) const {
    const int64_t number = numbers[i];
    const Search& search = searches[CountWhile(
        search_count - 1, [&](int64_t s) { return searches[s + 1].first <= number; })];
    return {search, number - search.first};
  }
  Queries Part(int64_t begin, int64_t size) const {
    return {searches, search_count, numbers.Part(begin, size)};
  }
};

}  // namespace vecreduce::kernels
