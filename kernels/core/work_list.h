// Numbers the items of many tasks in one sequence, so that one launch can serve them all.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/portable.h"
#include "kernels/core/context.h"

namespace vecreduce::kernels {

// How many of 0, 1, ... count - 1 satisfy `holds`, which is true up to some point and then false.
template <typename Predicate>
VR_HOST_DEVICE int64_t CountWhile(int64_t count, const Predicate& holds) {
  int64_t low = 0;
  while (low < count) {
    const int64_t middle = low + (count - low) / 2;
    if (holds(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

// A view of device memory, to pass to a kernel by value.
template <typename Task>
struct WorkList {
  struct Item {
    const Task& task;
    int64_t number;  // within the task
  };

  const Task* tasks = nullptr;
  const int64_t* starts = nullptr;  // each task's first item
  int64_t task_count = 0;
  int64_t items = 0;

  WorkList() = default;

  // `items_of(task)` may be 0.
  template <typename Count>
  WorkList(Runner& runner, std::span<const Task> host_tasks, const Count& items_of)
      : task_count(std::ssize(host_tasks)) {
    std::vector<int64_t> host_starts;
    host_starts.reserve(host_tasks.size());
    for (const Task& task : host_tasks) {
      host_starts.push_back(items);
      items += items_of(task);
    }
    if (host_tasks.empty()) return;
    tasks = runner.Upload(host_tasks);
    starts = runner.Upload(host_starts);
  }

  VR_HOST_DEVICE Item operator[](int64_t item) const {
    const int64_t task =
        CountWhile(task_count - 1, [&](int64_t t) { return starts[t + 1] <= item; });
    return {tasks[task], item - starts[task]};
  }
};

// The same, but a lone task lies in the view itself, which saves an upload before the launch. A
// kernel that takes it as __grid_constant__ need not copy that.
template <typename Task>
struct InlineWorkList {
  WorkList<Task> list;
  Task only;

  // There is at least one task.
  template <typename Count>
  InlineWorkList(Runner& runner, std::span<const Task> tasks, const Count& items_of)
      : list(runner, tasks.first(tasks.size() > 1 ? tasks.size() : 0), items_of),
        only(tasks.front()) {
    if (tasks.size() == 1) list.items = items_of(only);
  }

  VR_HOST_DEVICE int64_t items() const { return list.items; }
  VR_HOST_DEVICE typename WorkList<Task>::Item operator[](int64_t item) const {
    if (list.tasks == nullptr) return {only, item};
    return list[item];
  }
};

}  // namespace vecreduce::kernels
