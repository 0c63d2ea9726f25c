#include "kernels/score/row_stats.h"

#include <algorithm>

#include "kernels/core/cpu/context.h"
#include "kernels/score/cpu/scorer.h"

namespace vecreduce::kernels {
namespace {

template <typename T>
void MeasureRows(const ComputeRowStats& args, Interval turn) {
  const Rows matrix{static_cast<const std::byte*>(args.matrix), args.dtype, 0, args.width};
  const auto row_of = [&](int64_t i) { return args.rows ? args.rows[i] : args.first_row + i; };
  cpu::Panel<T> panel(args.width, /*reused=*/false);
  for (int64_t begin = turn.begin; begin < turn.end; begin += cpu::kPanelVectors) {
    const int64_t end = std::min(begin + cpu::kPanelVectors, turn.end);
    panel.Clear();
    for (int64_t i = begin; i < end; ++i) panel.Add(matrix, row_of(i));
    panel.Measure();
    for (int i = 0; i < panel.count(); ++i) args.stats[row_of(begin + i)] = {panel.norm(i)};
  }
}

}  // namespace

void Launch(const ComputeRowStats& args, cpu::Context& context) {
  const int64_t rows = cpu::RowsPerTurn(1, args.width);
  const auto measure = args.dtype == DType::kFloat64 ? MeasureRows<double> : MeasureRows<float>;
  context.Start(CeilDiv(args.count, rows), [&](int64_t turn, int) {
    measure(args, {turn * rows, std::min((turn + 1) * rows, args.count)});
  });
}

}  // namespace vecreduce::kernels
