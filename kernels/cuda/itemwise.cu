#include <algorithm>
#include <cstdint>

#include "kernels/cuda/context.h"
#include "kernels/itemwise.h"
#include "kernels/score_features.h"
#include "kernels/work_list.h"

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
void Launch(const Itemwise<Task>& args, cuda::Context& context) {
  const WorkList<Task> work(context.runner, args.tasks,
                            [](const Task& task) { return task.items(); });
  const auto blocks = static_cast<unsigned>(std::min(CeilDiv(work.items, kThreads), kMaxBlocks));
  context.Start(DoItems<Task>, blocks, kThreads, 0, work);
}

template void Launch(const Itemwise<WriteTermsTask>&, cuda::Context&);
template void Launch(const Itemwise<ListGroupsTask>&, cuda::Context&);
template void Launch(const Itemwise<CountRowsTask>&, cuda::Context&);
template void Launch(const Itemwise<FillUnusedColumnsTask>&, cuda::Context&);
template void Launch(const Itemwise<AddBlockErrorsTask>&, cuda::Context&);

}  // namespace vecreduce::kernels
