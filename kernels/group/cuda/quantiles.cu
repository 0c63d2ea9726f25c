// The elements of all tasks are sorted together: by value, and then stably by cell. That takes the
// same time however unequal the groups are.
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/core/cuda/context.h"
#include "kernels/core/cuda/for_each.cuh"
#include "kernels/core/cuda/sort_pairs.h"
#include "kernels/group/quantiles.h"

namespace vecreduce::kernels {
namespace {

using cuda::Pairs;

// A FLOAT32 key fits a pair, with its cell as the payload. A wider key stays in `keys`, its cell
// stays in `cells`, and the payload is its place there.
struct Elements {
  Pairs pairs;
  uint64_t* keys = nullptr;
  uint32_t* cells = nullptr;
};

struct Step {
  QuantilesTask task;
  int64_t first_element;
  int64_t first_cell;
  Elements elements;
};

struct WriteKeys : Step {
  int64_t items() const { return task.elements(); }

  __device__ void Do(int64_t element) const {
    const int64_t row = element / task.summands.width;
    const int64_t column = element - row * task.summands.width;
    const int64_t cell = first_cell + task.segments.GroupOf(row) * task.summands.width + column;
    const int64_t place = first_element + element;
    uint64_t key = 0;
    VisitNumber(task.summands.number, [&]<typename Number>(Number /*type*/) {
      key = RankKey(task.ValueAt<Number>(row, column), /*smallest=*/true);
    });
    elements.pairs.keys[place] = static_cast<uint32_t>(key);
    elements.pairs.payloads[place] = elements.keys != nullptr ? place : cell;
    if (elements.keys == nullptr) return;
    elements.keys[place] = key;
    elements.cells[place] = cell;
  }
};

// Gives each pair the next word to be sorted by.
struct FetchWords {
  Pairs pairs;
  int64_t count;
  const uint32_t* words;
  int64_t stride;

  int64_t items() const { return count; }
  __device__ void Do(int64_t i) const { pairs.keys[i] = words[pairs.payloads[i] * stride]; }
};

struct WriteAnswers : Step {
  int64_t items() const { return task.cells() * task.answers_per_cell(); }

  __device__ void Do(int64_t item) const {
    const int64_t cell = item / task.answers_per_cell();
    const int64_t group = cell / task.summands.width;
    const int64_t size = task.segments.Begin(group + 1) - task.segments.Begin(group);
    const uint32_t* sorted =
        elements.pairs.payloads + first_element + task.FirstOf(group, cell % task.summands.width);
    VisitNumber(task.summands.number, [&]<typename Number>(Number /*type*/) {
      const auto key_at = [&](int64_t i) -> RankKeyOf<Number> {
        return sizeof(Number) == 4 ? sorted[i] : elements.keys[sorted[i]];
      };
      const bool has_nan = !std::is_integral_v<Number> && size > 0 && key_at(0) == 0;
      const int64_t nans =
          CountWhile(has_nan ? size : 0, [&](int64_t i) { return key_at(i) == 0; });
      task.Answer<Number>(cell, item % task.answers_per_cell(), size, nans, key_at);
    });
  }
};

template <typename Task>
void Run(const std::vector<Step>& steps, const Elements& elements, cuda::Context& context) {
  std::vector<Task> tasks;
  tasks.reserve(steps.size());
  for (const Step& step : steps)
    tasks.push_back({{step.task, step.first_element, step.first_cell, elements}});
  Launch(ForEach<Task>{tasks}, context);
}

void SortTogether(const std::vector<Step>& steps, int64_t count, int64_t cells, bool wide,
                  cuda::Context& context) {
  const auto words = [&] { return context.runner.Scratch<uint32_t>(count); };
  Elements elements = {{words(), words()}};
  if (wide) elements = {elements.pairs, context.runner.Scratch<uint64_t>(count), words()};
  Pairs& pairs = elements.pairs;
  Pairs spare = {words(), words()};
  const auto sort = [&](int bits) {
    if (count > 0 && bits > 0) cuda::SortPairs(pairs, spare, count, bits, context);
  };
  const auto fetch = [&](const uint32_t* from, int64_t stride) {
    const FetchWords task = {pairs, count, from, stride};
    Launch(ForEach<FetchWords>{{&task, 1}}, context);
  };
  Run<WriteKeys>(steps, elements, context);
  sort(32);
  if (wide) {
    fetch(reinterpret_cast<const uint32_t*>(elements.keys) + 1, 2);
    sort(32);
    fetch(elements.cells, 1);
  } else {
    std::swap(pairs.keys, pairs.payloads);
  }
  sort(CeilLog2(cells));
  Run<WriteAnswers>(steps, elements, context);
}

}  // namespace

void Launch(const Quantiles& args, cuda::Context& context) {
  for (const bool wide : {false, true}) {
    std::vector<Step> steps;
    int64_t elements = 0;
    int64_t cells = 0;
    for (const QuantilesTask& task : args.tasks) {
      if (wide != (task.summands.number != DType::kFloat32)) continue;
      if (std::max(elements + task.elements(), cells + task.cells()) > kMaxQuantileElements) {
        SortTogether(std::exchange(steps, {}), std::exchange(elements, 0), std::exchange(cells, 0),
                     wide, context);
      }
      steps.push_back({task, elements, cells});
      elements += task.elements();
      cells += task.cells();
    }
    if (!steps.empty()) SortTogether(steps, elements, cells, wide, context);
  }
}

}  // namespace vecreduce::kernels
