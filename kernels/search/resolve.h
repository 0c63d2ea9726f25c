// From the cells of a scan to the results.
//
// A query's cells are dealt into groups, and the best column of a group is its seed. The k-th best
// exact score of some seeds is a bar that the k best rows all reach. Rows whose bounds reach it are
// the survivors, which get exact scores too. A query with more survivors than there is room for is
// declined: it gets no results here.
#pragma once

#include <cstdint>

#include "kernels/core/atomics.h"
#include "kernels/core/context.h"
#include "kernels/search/bounds.h"
#include "kernels/search/lines.h"
#include "kernels/search/queries.h"
#include "kernels/search/sketch.h"

namespace vecreduce::kernels {

struct PruneTally {
  int64_t declined;
  int64_t survivors;  // of the other queries
};

struct Resolve {
  // A query has room for at least this many times `survivors`.
  static constexpr int64_t kSpare = 4;

  Metric metric;
  Rows corpus;
  Queries queries;
  DType query_dtype;
  bool thresholds;    // whether any query has one
  int64_t k;          // no query has more results
  int64_t survivors;  // how many a query is expected to have

  // A finished scan, and the row behind each of its columns.
  const QueryTerms* terms;
  Cells cells;
  Numbers columns;

  int64_t* declined;  // gets the numbers of those queries, from place tally->declined on
  PruneTally* tally;

  // Whether a GPU resolves such queries within a block, which takes no scratch.
  static bool FitsBlock(int64_t k, int64_t survivors) { return k <= 256 && survivors <= 2048; }

  // About this much scratch goes into each query.
  static int64_t BytesPerQuery(int64_t k, int64_t survivors, bool on_gpu) {
    return on_gpu && FitsBlock(k, survivors) ? 0 : (survivors * (kSpare + 1) + 2 * k + 16) * 20;
  }

  VR_HOST_DEVICE float BarFor(int64_t line, double score) const {
    return Bar(TraitsOf(metric).dot_form, terms[line], score);
  }
  VR_HOST_DEVICE bool HasBounds(int64_t line) const { return terms[line].step != 0; }
  VR_HOST_DEVICE void Decline(int64_t line) const {
    declined[AtomicAdd(tally->declined, 1)] = queries.numbers[line];
  }

  struct Seed {
    float bound;
    int64_t row;  // -1 if the group has none that can match
  };

  // The group's cells are every `groups`-th of the line.
  VR_HOST_DEVICE Seed SeedOf(const Query& query, int64_t line, int group, int groups) const {
    const Cell* line_cells = cells.Of(line);
    const auto count = static_cast<int>(cells.per_query());
    float best = kNoBound;
    int best_slot = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
    for (int slot = group; slot < count; slot += groups) {
      const float first = line_cells[slot].first;
      best_slot = first > best ? slot : best_slot;
      best = first > best ? first : best;
    }
    if (best < BarFor(line, query.search.threshold)) return {kNoBound, -1};
    const int64_t row = columns[BestColumn(cells, best_slot, best)];
    return query.Allows(row) ? Seed{best, row} : Seed{kNoBound, -1};
  }

  // Calls `visit` with each survivor of the group other than `seed`, until it returns false.
  template <typename Visitor>
  VR_HOST_DEVICE void VisitSurvivors(const Query& query, int64_t line, int group, int groups,
                                     float bar, int64_t seed, const Visitor& visit) const {
    // Loading several cells before looking at any hides the wait for them.
    constexpr int kAtOnce = 8;
    const Cell* line_cells = cells.Of(line);
    const auto count = static_cast<int>(cells.per_query());
    for (int first = group; first < count; first += kAtOnce * groups) {
      uint32_t reaching = 0;
      for (int i = 0; i < kAtOnce; ++i) {
        const int slot = first + i * groups;
        reaching |= slot < count && line_cells[slot].first >= bar ? 1U << i : 0;
      }
      for (int slot = first; reaching != 0; slot += groups, reaching >>= 1) {
        if ((reaching & 1) == 0) continue;
        const Interval some = Hopefuls(cells, slot, line_cells[slot], bar, columns.count);
        for (int64_t column = some.begin; column < some.end; ++column) {
          const int64_t row = columns[column];
          if (row != seed && query.Allows(row) && !visit(row)) return;
        }
      }
    }
  }
};

void Launch(const Resolve& args, cpu::Context& context);
void Launch(const Resolve& args, cuda::Context& context);

}  // namespace vecreduce::kernels
