#include "kernels/score/pairwise.h"

#include <algorithm>
#include <limits>

#include "kernels/core/cpu/context.h"
#include "kernels/core/work_list.h"
#include "kernels/score/cpu/scorer.h"

namespace vecreduce::kernels {
namespace {

using cpu::kPanelVectors;

// A task's window, cut into the parts that threads take in turn.
struct Grid {
  explicit Grid(const PairwiseTask& task)
      : together(task.SharesRows() ? std::clamp<int64_t>(task.query_window.size(), 1, kPanelVectors)
                                   : 1),
        columns(cpu::RowsPerTurn(together, task.corpus.width)),
        queries(together * CeilDiv(columns, task.column_window.size() + cpu::kTileRows)),
        across(CeilDiv(task.column_window.size(), columns)) {}

  int64_t together;  // queries that are scored at once
  int64_t columns;   // of a turn
  int64_t queries;   // of a turn: several groups if there are few columns
  int64_t across;    // turns
};

// `queries` share their rows, and fit a panel.
template <typename T>
void ScoreGroup(const PairwiseTask& task, Interval queries, Interval columns,
                cpu::Scorer<T>& scorer) {
  columns = columns & task.ColumnsOf(queries.begin);
  if (columns.size() <= 0) return;
  scorer.queries().Clear();
  for (int64_t i = queries.begin; i < queries.end; ++i) {
    scorer.queries().Add(task.Query(i), task.query_vectors ? nullptr : task.queries.StatsOf(i));
  }
  scorer.QueriesAdded();
  for (int64_t part = 0; part * kPanelVectors < columns.size(); ++part) {
    const Interval block = columns.Part(part, kPanelVectors);
    scorer.rows().Clear();
    for (int64_t j = block.begin; j < block.end; ++j) {
      const int64_t row = task.RowOf(queries.begin, j);
      if (row >= 0) scorer.rows().Add(task.corpus, row);
    }
    if (scorer.rows().count() > 0) scorer.Score();
    for (int64_t i = queries.begin; i < queries.end; ++i) {
      const Interval own = block & task.ColumnsOf(i);
      if (own.size() <= 0) continue;
      const T* scores = scorer.scores(i - queries.begin) + (own.begin - block.begin);
      T* out = static_cast<T*>(task.scores) + (task.PlaceOf(i) + own.begin);
      if (scorer.rows().count() == block.size()) {
        std::copy_n(scores, own.size(), out);
        continue;
      }
      for (int64_t j = own.begin; j < own.end; ++j) {
        *out++ = task.RowOf(i, j) < 0 ? std::numeric_limits<T>::quiet_NaN() : *scores++;
      }
    }
  }
}

template <typename T>
void ScoreTurn(const PairwiseTask& task, int64_t turn) {
  const Grid grid(task);
  const Interval queries = task.query_window.Part(turn / grid.across, grid.queries);
  const Interval columns = task.column_window.Part(turn % grid.across, grid.columns);
  cpu::Scorer<T> scorer(task.metric, task.corpus.width);
  for (int64_t part = 0; part * grid.together < queries.size(); ++part) {
    ScoreGroup(task, queries.Part(part, grid.together), columns, scorer);
  }
}

}  // namespace

void Launch(const Pairwise& args, cpu::Context& context) {
  const WorkList<PairwiseTask> turns(context.runner, args.tasks, [](const PairwiseTask& task) {
    const Grid grid(task);
    return CeilDiv(task.query_window.size(), grid.queries) * grid.across;
  });
  if (turns.items == 0) return;
  const auto score = args.score_dtype == DType::kFloat64 ? ScoreTurn<double> : ScoreTurn<float>;
  context.Start(turns.items,
                [&](int64_t turn, int) { score(turns[turn].task, turns[turn].number); });
}

}  // namespace vecreduce::kernels
