// From the cells of a scan to the results.
//
// A query's cells are dealt into groups, and the best column of a group is its seed. The k-th best
// exact score of some seeds is a bar that the k best rows all reach. Rows whose bounds reach it are
// the survivors, which get exact scores too. A query with more survivors than there is room for is
// declined: it gets no results here.
//
// A GPU can also do without cells, for a few columns or candidates. All of them then survive.
#pragma once

#include <array>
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
  // What a GPU's block can take. Without cells, the last two hold, which suit every card.
  static constexpr int64_t kMostListedOnChip = 4096;
  static constexpr int64_t kMostBlockK = 8192;
  static constexpr int64_t kMostBlockWidth = 8192;
  static constexpr int64_t kMostDirectK = 512;
  static constexpr int64_t kMostDirectWidth = 4096;

  Metric metric;
  Rows corpus;
  Queries queries;
  DType query_dtype;
  bool thresholds;    // whether any query has one
  int64_t k;          // no query has more results
  int64_t survivors;  // how many a query is expected to have
  bool in_blocks;     // whether a GPU gives each query to one block, which does every step

  // A finished scan, and the row behind each of its columns.
  const QueryTerms* terms;
  Cells cells;
  Numbers columns;
  bool listed;  // without cells: whether each query has that many candidates instead

  int64_t* declined;  // gets the numbers of those queries, from place tally->declined on
  PruneTally* tally;

  // About this much scratch goes into each query.
  static int64_t BytesPerQuery(int64_t k, int64_t survivors, bool in_blocks) {
    if (!in_blocks) return (survivors * (kSpare + 1) + 2 * k + 16) * 20;
    return survivors * kSpare > kMostListedOnChip ? survivors * kSpare * 4 : 0;
  }

  VR_HOST_DEVICE float BarFor(int64_t line, double score) const {
    return Bar(TraitsOf(metric).dot_form, terms[line], score);
  }
  VR_HOST_DEVICE bool HasBounds(int64_t line) const { return terms[line].step != 0; }
  VR_HOST_DEVICE void Decline(int64_t line) const {
    declined[AtomicAdd(tally->declined, 1)] = queries.numbers[line];
  }

  // Loading several cells before looking at any, and without a branch, hides the wait for them.
  static constexpr int kAtOnce = 8;
  using Bounds = std::array<float, kAtOnce>;

  VR_HOST_DEVICE static Bounds Load(const Cell* line_cells, int first, int step, int count) {
    Bounds bounds;
    if (count <= step) {  // a short line, of which each group has one cell
      for (float& bound : bounds) bound = kNoBound;
      bounds[0] = line_cells[first].first;
      return bounds;
    }
    for (int i = 0; i < kAtOnce; ++i) {
      const int slot = first + i * step;
      bounds[i] = line_cells[slot < count ? slot : first].first;
    }
    for (int i = 1; i < kAtOnce; ++i) bounds[i] = first + i * step < count ? bounds[i] : kNoBound;
    return bounds;
  }

  struct Seed {
    float bound;
    int slot;
  };

  // The group's cells are every `groups`-th of the line.
  VR_HOST_DEVICE Seed SeedOf(int64_t line, int group, int groups) const {
    const Cell* line_cells = cells.Of(line);
    const auto count = static_cast<int>(cells.per_query());
    float best = kNoBound;
    int best_slot = 0;
    for (int first = group; first < count; first += kAtOnce * groups) {
      const Bounds bounds = Load(line_cells, first, groups, count);
      for (int i = 0; i < kAtOnce; ++i) {
        best_slot = bounds[i] > best ? first + i * groups : best_slot;
        best = bounds[i] > best ? bounds[i] : best;
      }
    }
    return {best, best_slot};
  }

  // Returns a seed's row, or -1 if the query may not match it. It is no survivor from then on.
  VR_HOST_DEVICE int64_t Take(const Query& query, int64_t line, Seed seed) const {
    cells.Of(line)[seed.slot].first = Taken(seed.bound);
    const int64_t row = columns[BestColumn(cells, seed.slot, seed.bound)];
    return query.Allows(row) ? row : -1;
  }

  // Calls `visit` with each survivor of the group, until it returns false.
  template <typename Visitor>
  VR_HOST_DEVICE void VisitSurvivors(const Query& query, int64_t line, int group, int groups,
                                     float bar, const Visitor& visit) const {
    const Cell* line_cells = cells.Of(line);
    const auto count = static_cast<int>(cells.per_query());
    for (int first = group; first < count; first += kAtOnce * groups) {
      const Bounds bounds = Load(line_cells, first, groups, count);
      uint32_t reaching = 0;
      for (int i = 0; i < kAtOnce; ++i) reaching |= bounds[i] >= bar ? 1U << i : 0;
      for (; reaching != 0; reaching &= reaching - 1) {
        const int slot = first + CeilLog2(reaching & (0 - reaching)) * groups;
        const Cell cell = line_cells[slot];
        const int64_t taken = IsTaken(cell.first) ? BestColumn(cells, slot, cell.first) : -1;
        const Interval some = Hopefuls(cells, slot, cell, bar, columns.count);
        for (int64_t column = some.begin; column < some.end; ++column) {
          if (column == taken) continue;
          const int64_t row = columns[column];
          if (query.Allows(row) && !visit(row)) return;
        }
      }
    }
  }
};

void Launch(const Resolve& args, cpu::Context& context);
void Launch(const Resolve& args, cuda::Context& context);

}  // namespace vecreduce::kernels
