#include <algorithm>
#include <cstdint>

#include "kernels/cluster/cluster.h"
#include "kernels/core/cuda/context.h"
#include "kernels/core/for_each.h"
#include "kernels/core/work_list.h"
#include "kernels/features/score_features.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;

template <typename Task>
__global__ void __launch_bounds__(kThreads) DoItems(WorkList<Task> work) {
  for (int64_t item = int64_t{blockIdx.x} * kThreads + threadIdx.x; item < work.items;
       item += int64_t{gridDim.x} * kThreads) {
    const auto found = work[item];
    const Task task = found.task;
    task.Do(found.number);
  }
}

}  // namespace

template <typename Task>
void Launch(const ForEach<Task>& args, cuda::Context& context) {
  const WorkList<Task> work(context.runner, args.tasks,
                            [](const Task& task) { return task.items(); });
  const auto blocks = static_cast<unsigned>(std::min(CeilDiv(work.items, kThreads), kMaxBlocks));
  context.Start(DoItems<Task>, blocks, kThreads, 0, work);
}

template void Launch(const ForEach<WriteTermsTask>&, cuda::Context&);
template void Launch(const ForEach<ListGroupsTask>&, cuda::Context&);
template void Launch(const ForEach<CountRowsTask>&, cuda::Context&);
template void Launch(const ForEach<MeasureElementsTask>&, cuda::Context&);
template void Launch(const ForEach<FillUnusedColumnsTask>&, cuda::Context&);
template void Launch(const ForEach<AddBlockErrorsTask>&, cuda::Context&);

}  // namespace vecreduce::kernels
