// The ways of adding to the searches' lists of matches. order_matches.h makes results of those.
#pragma once

#include <cstdint>

#include "kernels/core/atomics.h"
#include "kernels/core/context.h"
#include "kernels/search/lines.h"
#include "kernels/search/queries.h"
#include "kernels/search/sketch.h"

namespace vecreduce::kernels {

// Adds the matches among some exact scores.
struct CollectTask {
  Queries queries;
  bool less_is_closer;
  Scores scores;  // [queries, columns.count]
  Numbers columns;
  const int64_t* rows;  // optional: the row behind each score, instead of each column's

  VR_HOST_DEVICE Spread spread() const { return {queries.count(), columns.count}; }
  int64_t items() const { return spread().items(); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    if (scores.dtype == DType::kFloat32) return Collect(item, static_cast<float*>(scores.data));
    Collect(item, static_cast<double*>(scores.data));
  }

 private:
  template <typename T>
  VR_HOST_DEVICE void Collect(int64_t item, const T* all) const {
    const Spread::Share share = spread()[item];
    const int64_t first = share.line * columns.count + share.begin;
    const int64_t left = share.end - share.begin;
    const Query query = queries[share.line];
    const double threshold = query.threshold();
    // Loading all before looking at any hides the wait for them.
    T loaded[Spread::kEach];
    for (int i = 0; i < Spread::kEach; ++i)
      loaded[i] = i * Spread::kLanes < left ? all[first + i * Spread::kLanes] : T{kNoScore};
    uint32_t chosen = 0;
    for (int i = 0; i < Spread::kEach; ++i)
      chosen |= (Reaches(less_is_closer, loaded[i], threshold) ? 1U : 0U) << i;
    const auto offset_of = [](uint32_t bits) { return CeilLog2(bits & -bits) * Spread::kLanes; };
    const auto row_at = [&](int64_t offset) {
      return rows != nullptr ? rows[first + offset] : columns[share.begin + offset];
    };
    if (query.search.allowed != nullptr || query.search.skips_self) {
      for (uint32_t bits = chosen; bits != 0; bits &= bits - 1) {
        if (!query.Allows(row_at(offset_of(bits)))) chosen ^= bits & -bits;
      }
    }
    if (chosen == 0) return;
    const int64_t line = query.line();
    const MatchList matches = query.search.matches;
    for (int64_t place = matches.Reserve(line, PopCount(chosen)); chosen != 0; chosen &= chosen - 1)
      matches.Put(place++, line, row_at(offset_of(chosen)), all[first + offset_of(chosen)]);
  }
};

// Clears the marks of columns that a query's bitmap leaves out, and counts the others.
struct CountMarksTask {
  Queries queries;
  Marks marks;
  bool all_allowed;  // whether the scan's columns leave out what the bitmaps do
  int64_t* count;    // starts at zero

  VR_HOST_DEVICE Spread spread() const { return {1, queries.count() * marks.per_query()}; }
  int64_t items() const { return spread().items(); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const Spread::Share share = spread()[item];
    for (int64_t at = share.begin; !all_allowed && at < share.end; at += Spread::kLanes) {
      if (marks.data[at] == 0) continue;
      const uint64_t* allowed = queries[at / marks.per_query()].search.allowed;
      if (allowed != nullptr) marks.data[at] &= allowed[at % marks.per_query()];
    }
    uint32_t marked = 0;
    for (int i = 0; i < Spread::kEach; ++i) {
      const int64_t at = share.begin + i * Spread::kLanes;
      marked += PopCount(at < share.end ? marks.data[at] : 0);
    }
    if (marked > 0) AtomicAddTogether(*count, marked);
  }
};

// Gives exact scores to the marked columns, and adds those that match. The work has `parts` of
// about the same size, and this does one of them.
struct ScoreMarked {
  Metric metric;
  Rows corpus;
  Queries queries;
  DType query_dtype;
  Numbers columns;
  Marks marks;  // fewer than 2^31 words in all
  int64_t marked;
  int64_t part = 0;
  int64_t parts = 1;

  // Its share of so many items.
  Interval PartOf(int64_t items) const {
    return {items * part / parts, items * (part + 1) / parts};
  }
};

void Launch(const ScoreMarked& args, cpu::Context& context);
void Launch(const ScoreMarked& args, cuda::Context& context);

}  // namespace vecreduce::kernels
