// Resolves queries with any k on either backend, by listing their survivors for Pairwise and
// Select.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/for_each.h"
#include "kernels/score/pairwise.h"
#include "kernels/search/resolve.h"
#include "kernels/search/steps.h"
#include "kernels/select/select.h"

namespace vecreduce::kernels {

// A line starts with the seeds of all its groups.
struct SurvivorLists {
  Resolve args;
  int groups;
  int64_t room;
  int64_t* rows;     // [queries, room]
  uint32_t* filled;  // [queries]

  VR_HOST_DEVICE int cell_count() const { return static_cast<int>(args.cells.per_query()); }
};

struct ListSeedsTask : SurvivorLists {
  int64_t items() const { return args.queries.count() * groups; }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const int64_t line = item / groups;
    const auto group = static_cast<int>(item - line * groups);
    const Query query = args.queries[line];
    const Resolve::Seed seed = Resolve::SeedOf(args.cells.Of(line), cell_count(), group, groups);
    const bool may_match =
        args.HasBounds(line) && seed.bound >= args.BarFor(line, query.threshold());
    const int64_t row =
        may_match ? args.columns[Resolve::Take(args.cells.Of(line), args.cells, seed)] : -1;
    const bool scored = row >= 0 && query.Allows(row);
    rows[line * room + group] = scored ? row : -1;
    if (scored) AtomicCountTogether(args.tally->survivors);
    if (group == 0) filled[line] = groups;
  }
};

// Leaves `filled` above `room` if that was too little.
struct ListSurvivorsTask : SurvivorLists {
  Ranking seeds;

  int64_t items() const { return args.queries.count() * groups; }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const int64_t line = item / groups;
    const auto group = static_cast<int>(item - line * groups);
    if (!args.HasBounds(line)) return;
    const Query query = args.queries[line];
    double score = query.threshold();
    if (query.search.k <= seeds.k) {
      const double last = seeds.scores[line * seeds.stride + query.search.k - 1];
      if (Reaches(TraitsOf(args.metric).less_is_closer, last, score)) score = last;
    }
    int64_t* list = rows + line * room;
    const float bar = args.BarFor(line, score);
    // Counting first leaves one update of `filled` for each group.
    uint32_t count = 0;
    const auto visit = [&](const auto& each) {
      Resolve::VisitGroup(
          args.cells.Of(line), cell_count(), group, groups, [&](Cell cell, int slot) {
            if ((cell.first < bar && cell.second < bar) || count > room) return;
            const int64_t taken =
                cell.first < bar ? int64_t{BestColumn(args.cells, slot, cell.first)} : -1;
            const Interval some = Hopefuls(args.cells, slot, cell, bar, args.columns.count);
            for (int64_t column = some.begin; column < some.end; ++column) {
              if (column != taken && query.Allows(args.columns[column])) each(args.columns[column]);
            }
          });
    };
    visit([&](int64_t /*row*/) { ++count; });
    if (count == 0) return;
    uint32_t place = AtomicAddTogether(filled[line], count);
    if (place + count > room) return;
    visit([&](int64_t row) { list[place++] = row; });
  }
};

// Empties the lines of the queries that it declines.
struct DeclineTask : SurvivorLists {
  int64_t items() const { return args.queries.count(); }

  VR_HOST_DEVICE void Do(int64_t line) const {
    if (args.HasBounds(line) && filled[line] <= room) {
      AtomicAdd(args.tally->survivors, filled[line] - groups);
    } else {
      args.Decline(line);
      filled[line] = 0;
    }
  }
};

template <typename Context>
void ResolveInMemory(const Resolve& args, Context& context) {
  Runner& runner = context.runner;
  const auto launch = [&]<typename Task>(const Task& task) {
    Launch(ForEach<Task>{{&task, 1}}, context);
  };
  const int64_t lines = args.queries.count();
  const int64_t k = std::min(args.k, args.columns.count);
  const DType dtype = ScoreDTypeFor(args.corpus.dtype);
  const bool less_is_closer = TraitsOf(args.metric).less_is_closer;
  const int64_t groups = std::min(std::max(2 * k + 8, args.survivors / 2), args.cells.per_query());
  const int64_t room = groups + std::min(args.survivors * Resolve::kSpare, args.columns.count);

  const SurvivorLists lists = {args, static_cast<int>(groups), room,
                               runner.Scratch<int64_t>(lines * room),
                               runner.Scratch<uint32_t>(lines)};
  const Scores scores = {runner.ScratchBytes(lines * room * SizeOf(dtype)), dtype};
  const Ranking best = Ranking::In(runner, dtype, lines, k, k);
  const auto** vectors = runner.Scratch<const std::byte*>(lines);

  const auto score = [&](Interval columns) {
    const PairwiseTask task = {
        .metric = args.metric,
        .pairing = Pairing::kListed,
        .queries = {.dtype = args.query_dtype, .count = lines, .width = args.corpus.width},
        .corpus = args.corpus,
        .columns = room,
        .lists = {.entries = lists.rows, .stride = room, .counts = lists.filled},
        .query_vectors = vectors,
        .query_window = {0, lines},
        .column_window = columns,
        .scores = scores.data};
    Launch(Pairwise{dtype, {&task, 1}}, context);
  };
  const auto rank = [&] {
    SelectTask task = best.Of(scores, lines, room, less_is_closer);
    task.counts = lists.filled;
    task.ids = lists.rows;
    task.id_limit = std::max(args.corpus.count, args.columns.count);
    Launch(Select{dtype, {&task, 1}}, context);
  };

  launch(PointAtQueriesTask{args.queries, vectors});
  launch(ListSeedsTask{lists});
  score({0, groups});
  rank();
  launch(ListSurvivorsTask{lists, best});
  launch(DeclineTask{lists});
  score({groups, room});
  rank();
  launch(DeliverTask{args.queries, args.k, best});
}

}  // namespace vecreduce::kernels
