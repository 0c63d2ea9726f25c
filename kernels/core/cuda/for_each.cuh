#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/cuda/context.h"
#include "kernels/core/for_each.h"
#include "kernels/core/work_list.h"

namespace vecreduce::kernels {
namespace cuda {

inline constexpr int kItemThreads = 256;

// A lone task comes as `only`, which saves uploading a list.
template <typename Task>
__global__ void __launch_bounds__(kItemThreads) DoItems(WorkList<Task> work, Task only) {
  for (int64_t item = int64_t{blockIdx.x} * kItemThreads + threadIdx.x; item < work.items;
       item += int64_t{gridDim.x} * kItemThreads) {
    Task task = only;
    int64_t number = item;
    if (work.tasks != nullptr) {
      const auto found = work[item];
      task = found.task;
      number = found.number;
    }
    task.Do(number);
  }
}

}  // namespace cuda

template <typename Task>
void Launch(const ForEach<Task>& args, cuda::Context& context) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  if (args.tasks.empty()) return;
  WorkList<Task> work;
  if (args.tasks.size() == 1) {
    work.items = args.tasks.front().items();
  } else {
    work = {context.runner, args.tasks, [](const Task& task) { return task.items(); }};
  }
  const int64_t blocks = std::min(CeilDiv(work.items, cuda::kItemThreads), kMaxBlocks);
  context.Start(cuda::DoItems<Task>, static_cast<unsigned>(blocks), cuda::kItemThreads, 0, work,
                args.tasks.front());
}

}  // namespace vecreduce::kernels
