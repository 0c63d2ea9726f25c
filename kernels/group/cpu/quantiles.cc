// A thread takes one column of the groups that begin in a tile, copies each, and selects.
#include "kernels/group/quantiles.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/core/cpu/context.h"
#include "kernels/core/work_list.h"

namespace vecreduce::kernels {
namespace {

constexpr int64_t kTilePlaces = 8192;
constexpr int64_t kMostSelections = 4;  // more take longer than a sort

struct Selection {
  const QuantilesTask* task;
  void* keys;  // one for each element
};

template <typename Number>
void AnswerCell(const QuantilesTask& task, int64_t group, int64_t column, void* scratch) {
  auto* const keys = static_cast<RankKeyOf<Number>*>(scratch) + task.FirstOf(group, column);
  const int64_t begin = task.segments.Begin(group);
  const int64_t size = task.segments.Begin(group + 1) - begin;
  for (int64_t i = 0; i < size; ++i) {
    keys[i] = RankKey(task.ValueAt<Number>(begin + i, column), /*smallest=*/true);
  }
  const int64_t nans = std::is_integral_v<Number> ? 0 : std::count(keys, keys + size, 0);
  const bool sorts = task.answers_per_cell() > kMostSelections;
  if (sorts) std::sort(keys, keys + size);
  for (int64_t answer = 0; answer < task.answers_per_cell(); ++answer) {
    bool selected = false;
    task.Answer<Number>(group * task.summands.width + column, answer, size, nans, [&](int64_t i) {
      if (sorts) return keys[i];
      if (selected) return *std::min_element(keys + i, keys + size);
      selected = true;
      std::nth_element(keys, keys + i, keys + size);
      return keys[i];
    });
  }
}

}  // namespace

void Launch(const Quantiles& args, cpu::Context& context) {
  std::vector<Selection> selections;
  for (const QuantilesTask& task : args.tasks) {
    selections.push_back(
        {&task, context.runner.ScratchBytes(task.elements() * SizeOf(task.summands.number))});
  }
  const WorkList<Selection> work(context.runner, selections, [](const Selection& selection) {
    return CeilDiv(selection.task->segments.places(), kTilePlaces) * selection.task->summands.width;
  });
  if (work.items == 0) return;
  context.Start(work.items, [&](int64_t item, int /*worker*/) {
    const auto found = work[item];
    const QuantilesTask task = *found.task.task;
    const int64_t tile = found.number / task.summands.width;
    const int64_t end = task.segments.GroupsBefore((tile + 1) * kTilePlaces);
    VisitNumber(task.summands.number, [&]<typename Number>(Number /*type*/) {
      for (int64_t group = task.segments.GroupsBefore(tile * kTilePlaces); group < end; ++group) {
        AnswerCell<Number>(task, group, found.number % task.summands.width, found.task.keys);
      }
    });
  });
}

}  // namespace vecreduce::kernels
