// From the cells of a scan to the results.
//
// A query's cells are dealt into groups, and the best column of a group is its seed. The k-th best
// exact score of some seeds is a bar that the k best rows all reach. Rows whose bounds reach it are
// the survivors, which get exact scores too. A query with more survivors than there is room for is
// declined: it gets no results here.
//
// A GPU can also do without cells, for a few columns or candidates. All of them then survive.
#pragma once

#include <algorithm>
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
  int64_t unbounded;  // those of them that have no bounds
  int64_t survivors;  // the rows that were scored, at least for the other queries
};

struct Resolve {
  // A query has room for at least this many times `survivors`.
  static constexpr int64_t kSpare = 4;
  // The shared memory that every card allows a block.
  static constexpr int64_t kLeastBlockBytes = 64 << 10;

  Metric metric;
  Rows corpus;
  Queries queries;
  DType query_dtype;
  int64_t k;          // no query has more results
  int64_t survivors;  // how many a query is expected to have
  bool in_blocks;     // whether a GPU does every step in one launch, by blocks or teams

  // A finished scan, and the row behind each of its columns.
  const QueryTerms* terms;
  Cells cells;
  Numbers columns;
  bool listed;  // without cells: whether each query has that many candidates instead
  // Optional, without cells: how many of the columns there really are. If that is more than
  // `columns` has, the launch does nothing.
  const int64_t* column_count;

  int64_t* declined;  // gets the numbers of those queries, from place tally->declined on
  PruneTally* tally;

  // Whether a block with so much shared memory has room for its words, its list and the query.
  static bool FitsBlock(int64_t k, int64_t width, DType corpus, int64_t block_bytes) {
    const int64_t score_bytes = SizeOf(ScoreDTypeFor(corpus));
    return (k + k / 8) * 2 * score_bytes + 6 * k + width * (score_bytes + 1) + (8 << 10) <=
           block_bytes;
  }

  // Whether several queries share a warp, instead of having a block each. That saves much for each
  // query, and costs a little more for each term.
  static bool InTeams(int64_t queries, int64_t k, int64_t survivors, int64_t width) {
    return queries >= 4096 && k <= 32 && survivors * (width + 32) <= 8000;
  }

  // About this much scratch goes into each query.
  static int64_t BytesPerQuery(int64_t k, int64_t survivors, bool in_blocks) {
    return in_blocks ? 0 : (survivors * (kSpare + 1) + 2 * k + 16) * 20;
  }

  // The most survivors that `threads` of a GPU take on for a query. They may score for about 0.1
  // ms, or for as long as another reading of the sketch would take, unless that is much of a large
  // corpus.
  int Budget(int threads) const {
    const int64_t terms = int64_t{std::min(threads, 128)} << 14;
    const int64_t quick =
        std::max(terms / std::max<int64_t>(corpus.width, 64), columns.count / 128);
    const int64_t small_part = std::max<int64_t>(columns.count / 8, 2048);
    const int64_t budget = std::max(survivors * kSpare, std::min(quick, small_part));
    return static_cast<int>(std::min<int64_t>(budget, 1 << 30));
  }

  VR_HOST_DEVICE float BarFor(int64_t line, double score) const {
    return Bar(TraitsOf(metric).dot_form, terms[line], score);
  }
  VR_HOST_DEVICE bool HasBounds(int64_t line) const { return terms[line].scale != 0; }
  VR_HOST_DEVICE void Decline(int64_t line) const {
    declined[AtomicAdd(tally->declined, 1)] = queries.numbers[line];
    if (!HasBounds(line)) AtomicAdd(tally->unbounded, 1);
  }

  struct Seed {
    float bound;
    int slot;
  };

  // Calls `visit` with each cell of a group and its slot. They are every `groups`-th of the line.
  // Loading several before looking at any hides the wait for them.
  template <typename Visitor>
  VR_HOST_DEVICE static void VisitGroup(const Cell* line, int count, int group, int groups,
                                        const Visitor& visit) {
    int slot = group;
    const auto take = [&]<int kAtOnce>() {
      for (; slot + (kAtOnce - 1) * groups < count; slot += kAtOnce * groups) {
        Cell loaded[kAtOnce];
        for (int i = 0; i < kAtOnce; ++i) loaded[i] = line[slot + i * groups];
        for (int i = 0; i < kAtOnce; ++i) visit(loaded[i], slot + i * groups);
        if (kAtOnce < 8) return void(slot += kAtOnce * groups);
      }
    };
    take.template operator()<8>();
    take.template operator()<4>();
    take.template operator()<2>();
    take.template operator()<1>();
  }

  VR_HOST_DEVICE static Seed SeedOf(const Cell* line, int count, int group, int groups) {
    Seed best = {kNoBound, group};
    VisitGroup(line, count, group, groups, [&](Cell cell, int slot) {
      best.slot = cell.first > best.bound ? slot : best.slot;
      best.bound = cell.first > best.bound ? cell.first : best.bound;
    });
    return best;
  }

  // Returns a seed's column, which is no survivor from then on.
  VR_HOST_DEVICE static uint32_t Take(Cell* line, const Cells& cells, Seed seed) {
    line[seed.slot].first = Taken(seed.bound);
    return BestColumn(cells, seed.slot, seed.bound);
  }
};

void Launch(const Resolve& args, cpu::Context& context);
void Launch(const Resolve& args, cuda::Context& context);

}  // namespace vecreduce::kernels
