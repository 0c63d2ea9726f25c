#include "kernels/score/row_stats.h"

#include <algorithm>

#include "kernels/core/cpu/context.h"
#include "kernels/score/cpu/scorer.h"

namespace vecreduce::kernels {
namespace {

template <typename T>
void MeasureRows(const ComputeRowStats& args, Interval turn) {
  const Rows matrix{static_cast<const std::byte*>(args.matrix), args.dtype, 0, args.width};
  cpu::Panel<T> panel(args.width, /*reused=*/false);
  for (int64_t begin = turn.begin; begin < turn.end; begin += cpu::kPanelVectors) {
    const int64_t end = std::min(begin + cpu::kPanelVectors, turn.end);
    panel.Clear();
    for (int64_t i = begin; i < end; ++i) panel.Add(matrix, args.Row(i));
    panel.Measure();
    for (int i = 0; i < panel.count(); ++i) args.stats[args.Row(begin + i)] = {panel.norm(i)};
  }
}

}  // namespace

void Launch(const ComputeRowStats& args, cpu::Context& context) {
  const int64_t rows = cpu::RowsPerTurn(1, args.width);
  const auto measure = args.dtype == DType::kFloat64 ? MeasureRows<double> : MeasureRows<float>;
  context.Start(CeilDiv(args.count, rows), [&](int64_t turn, int) {
    measure(args, Interval{0, args.count}.Part(turn, rows));
  });
}

}  // namespace vecreduce::kernels
