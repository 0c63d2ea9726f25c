#include "kernels/score/pairwise.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/core/cpu/context.h"
#include "kernels/score/cpu/scorer.h"

namespace vecreduce::kernels {
namespace {

using cpu::kPanelVectors;

template <typename T>
constexpr T kNan = std::numeric_limits<T>::quiet_NaN();

// A task's window, cut into the parts that threads take in turn.
struct Grid {
  const PairwiseTask* task;
  int64_t queries_per_turn;
  int64_t columns_per_turn;
  int64_t first_turn;

  int64_t across() const { return CeilDiv(task->column_window.size(), columns_per_turn); }
  int64_t turns() const { return CeilDiv(task->query_window.size(), queries_per_turn) * across(); }
};

Interval PartOf(Interval whole, int64_t part, int64_t size) {
  return {whole.begin + part * size, std::min(whole.begin + (part + 1) * size, whole.end)};
}

bool SharesRows(const PairwiseTask& task) {
  return task.pairing != Pairing::kRowByRow &&
         (task.pairing != Pairing::kListed || task.listed_stride == 0);
}

int64_t RowOf(const PairwiseTask& task, int64_t query, int64_t column) {
  if (task.pairing == Pairing::kRowByRow) return query;
  return task.pairing == Pairing::kListed ? task.listed[query * task.listed_stride + column]
                                          : column;
}

// Writes one query's scores. `scores` leaves out the columns that list no row.
template <typename T>
void WriteScores(const PairwiseTask& task, int64_t query, Interval columns, const T* scores) {
  T* all = static_cast<T*>(task.scores);
  if (task.pairing == Pairing::kListed) {
    for (int64_t j = columns.begin; j < columns.end; ++j) {
      all[query * task.columns + j] = RowOf(task, query, j) < 0 ? kNan<T> : *scores++;
    }
    return;
  }
  const bool condensed = task.pairing == Pairing::kCondensed;
  const int64_t first = condensed ? std::max(columns.begin, query + 1) : columns.begin;
  if (first >= columns.end) return;
  T* out =
      all + (condensed ? CondensedIndex(query, first, task.columns) : query * task.columns + first);
  std::copy(scores + (first - columns.begin), scores + columns.size(), out);
}

// `queries` share their rows, and fit a panel.
template <typename T>
void ScoreGroup(const PairwiseTask& task, Interval queries, Interval columns,
                cpu::Scorer<T>& scorer) {
  if (task.pairing == Pairing::kCondensed) {
    columns.begin = std::max(columns.begin, queries.begin + 1);
  }
  if (columns.size() <= 0) return;
  scorer.queries().Clear();
  for (int64_t i = queries.begin; i < queries.end; ++i) scorer.queries().Add(task.queries, i);
  scorer.QueriesAdded();
  for (int64_t part = 0; part * kPanelVectors < columns.size(); ++part) {
    const Interval block = PartOf(columns, part, kPanelVectors);
    scorer.rows().Clear();
    for (int64_t j = block.begin; j < block.end; ++j) {
      const int64_t row = RowOf(task, queries.begin, j);
      if (row >= 0) scorer.rows().Add(task.corpus, row);
    }
    if (scorer.rows().count() > 0) scorer.Score();
    for (int q = 0; q < queries.size(); ++q) {
      WriteScores(task, queries.begin + q, block, scorer.scores(q));
    }
  }
}

template <typename T>
void ScoreTurn(const Grid& grid, int64_t turn) {
  const PairwiseTask& task = *grid.task;
  const Interval queries = PartOf(task.query_window, turn / grid.across(), grid.queries_per_turn);
  const Interval columns = PartOf(task.column_window, turn % grid.across(), grid.columns_per_turn);
  cpu::Scorer<T> scorer(task.metric, task.queries.width);
  const int64_t together = SharesRows(task) ? kPanelVectors : 1;
  for (int64_t part = 0; part * together < queries.size(); ++part) {
    ScoreGroup(task, PartOf(queries, part, together), columns, scorer);
  }
}

Grid Cut(const PairwiseTask& task, int64_t first_turn) {
  const int64_t together =
      SharesRows(task) ? std::min<int64_t>(kPanelVectors, task.query_window.size()) : 1;
  const int64_t columns = cpu::RowsPerTurn(together, task.queries.width);
  // With few columns, a turn takes several groups of queries.
  const int64_t groups = CeilDiv(columns, task.column_window.size() + cpu::kTileRows);
  return {&task, together * groups, columns, first_turn};
}

}  // namespace

void Launch(const Pairwise& args, cpu::Context& context) {
  std::vector<Grid> grids;
  int64_t turns = 0;
  for (const PairwiseTask& task : args.tasks) {
    if (task.query_window.size() <= 0 || task.column_window.size() <= 0) continue;
    turns += grids.emplace_back(Cut(task, turns)).turns();
  }
  if (turns == 0) return;
  const auto score = args.score_dtype == DType::kFloat64 ? ScoreTurn<double> : ScoreTurn<float>;
  context.Start(turns, [&](int64_t turn, int) {
    const Grid& grid = *(std::ranges::upper_bound(grids, turn, {}, &Grid::first_turn) - 1);
    score(grid, turn - grid.first_turn);
  });
}

}  // namespace vecreduce::kernels
