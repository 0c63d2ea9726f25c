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
  const uint64_t* allowed = nullptr;  // optional: a bit for each row
  bool skips_self = false;            // whether query i may not match row i
  // Optional: query i looks only at the rows listed from candidates[i * candidate_stride] on.
  // Entries that are no row do not count.
  const int64_t* candidates = nullptr;
  int64_t candidate_stride = 0;

  // [queries, k]: the closest matches first, ties by ascending row, padded with NaN and -1.
  int64_t k = 0;
  Scores scores;
  int64_t* indices = nullptr;
  // Optional, [queries + 1]: query i instead has offsets[i + 1] - offsets[i] results, unpadded.
  const int64_t* offsets = nullptr;
  // Optional, [queries]: how many rows match, up to `max_matches`. The results past that many are
  // then unspecified, and so are all those of a query with more than k.
  int64_t* matches = nullptr;
  int64_t max_matches = 0;

  // Whether matches beyond the k best must be found too.
  VR_HOST_DEVICE bool counts() const { return matches != nullptr && max_matches > k; }
};

struct Query {
  const Search& search;
  int64_t index;

  VR_HOST_DEVICE VectorRef vector() const { return search.queries[index]; }
  VR_HOST_DEVICE int64_t k() const {
    return search.offsets ? search.offsets[index + 1] - search.offsets[index] : search.k;
  }
  VR_HOST_DEVICE int64_t first_result() const {
    return search.offsets ? search.offsets[index] : index * search.k;
  }
  VR_HOST_DEVICE bool Allows(int64_t row) const {
    if (search.skips_self && row == index) return false;
    return search.allowed == nullptr || (search.allowed[row / 64] >> (row % 64) & 1) != 0;
  }
  VR_HOST_DEVICE void SetMatches(int64_t count) const {
    if (search.matches == nullptr) return;
    search.matches[index] = count < search.max_matches ? count : search.max_matches;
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
