#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/cuda/context.h"
#include "kernels/core/for_each.h"
#include "kernels/core/work_list.h"

namespace vecreduce::kernels {
namespace cuda {

inline constexpr int kItemThreads = 256;

template <typename Task>
__global__ void __launch_bounds__(kItemThreads) DoItems(const InlineWorkList<Task> work) {
  for (int64_t item = int64_t{blockIdx.x} * kItemThreads + threadIdx.x; item < work.items();
       item += int64_t{gridDim.x} * kItemThreads) {
    // A copy, so that the compiler knows that no item overwrites it.
    Task task = work.only;
    int64_t number = item;
    if (work.list.tasks != nullptr) {
      const auto found = work.list[item];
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
  const InlineWorkList<Task> work(context.runner, args.tasks,
                                  [](const Task& task) { return task.items(); });
  const int64_t blocks = std::min(CeilDiv(work.items(), cuda::kItemThreads), kMaxBlocks);
  context.Start(cuda::DoItems<Task>, static_cast<unsigned>(blocks), cuda::kItemThreads, 0, work);
}

}  // namespace vecreduce::kernels
