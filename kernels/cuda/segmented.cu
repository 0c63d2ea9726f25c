// The segmented kernel: each block looks its task up in a table and walks one tile of it.
#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cuda/context.h"
#include "kernels/cuda/segmented_columns.cuh"
#include "kernels/cuda/segmented_rows.cuh"
#include "kernels/segmented.h"

namespace vecreduce::kernels {
namespace cuda {
namespace {

// A family is the folds that share a kernel, which are those of one operation.
template <typename Accumulator>
struct Norms {
  using Acc = Accumulator;
  static constexpr bool kScales = true;
  static __device__ void Visit(const PlannedTask& task, auto visit) { visit(NormFold<Acc>{task}); }
};

template <typename Accumulator>
struct ArgMaxes {
  using Acc = Accumulator;
  static constexpr bool kScales = false;
  static __device__ void Visit(const PlannedTask& task, auto visit) {
    visit(ArgMaxFold<Acc>{task});
  }
};

template <typename Accumulator>
struct Reductions {
  using Acc = Accumulator;
  static constexpr bool kScales = false;
  static __device__ void Visit(const PlannedTask& task, auto visit) {
    const bool plain_mean = task.fold == Fold::kMean && task.weights == nullptr && !task.skip_nan;
    if (task.fold == Fold::kSum || plain_mean) return visit(SumFold<Acc>{task});
    if (task.fold == Fold::kMin || task.fold == Fold::kMax) return visit(ExtremeFold<Acc>{task});
    if (task.fold == Fold::kProduct) return visit(ProductFold<Acc>{task});
    if constexpr (kIsFloat<Acc>) {
      if (task.fold == Fold::kMean) return visit(WeightedMeanFold<Acc>{task});
      if (task.fold == Fold::kVariance) return visit(VarianceFold<Acc>{task});
    }
    visit(CountFold<Acc>{task});
  }
};

// The task that `block` belongs to.
__device__ const PlannedTask* FindTask(const PlannedTask* tasks, int count, int64_t block) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (tasks[middle].first_block <= block ? low : high) = middle;
  }
  return tasks + low;
}

// One warp for each block of the kernel below finds where that block's tile ends.
__global__ void BoundariesKernel(const PlannedTask* __restrict__ tasks, int count,
                                 const __grid_constant__ PlannedTask only) {
  const int64_t block = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / 32;
  const PlannedTask& task = count == 1 ? only : *FindTask(tasks, count, block);
  const int64_t tile = block - task.first_block;
  if (task.boundaries == nullptr || tile >= task.tiles) return;
  const Boundary end = FindBoundary(task, (tile + 1) * task.per_tile);
  if (threadIdx.x % 32 != 0) return;
  task.boundaries[tile + 1] = end;
  if (tile == 0) task.boundaries[0] = {};
}

// A lone task comes as `only`, which saves uploading a table.
template <typename Family>
__global__ void __launch_bounds__(kBlockThreads, 4)
    SegmentedKernel(const PlannedTask* __restrict__ tasks, int count,
                    const __grid_constant__ PlannedTask only) {
  extern __shared__ uint4 buffer[];
  __shared__ RowShared row_shared;
  __shared__ uint64_t task_words[sizeof(PlannedTask) / 8];

  if (threadIdx.x < sizeof(PlannedTask) / 8) {
    task_words[threadIdx.x] = reinterpret_cast<const uint64_t*>(
        count == 1 ? &only : FindTask(tasks, count, blockIdx.x))[threadIdx.x];
  }
  __syncthreads();
  const auto& task = *reinterpret_cast<const PlannedTask*>(task_words);

  const Turn turn = TurnOf(task, blockIdx.x - task.first_block);
  if (task.inner == 1) {
    RowTile<Family>(task, row_shared, reinterpret_cast<std::byte*>(buffer)).Walk(turn);
    return;
  }
  const ColumnTile<Family> tile(task, turn.tile);
  Family::Visit(task, [&](const auto& op) {
    if constexpr (Family::kScales) {
      if (turn.scales) return tile.ScaleLong(op);
    }
    tile.Reduce(op, buffer);
  });
}

using Kernel = void (*)(const PlannedTask*, int, PlannedTask);

template <typename Acc>
Kernel KernelFor(Fold fold) {
  if constexpr (kIsFloat<Acc>) {
    if (fold >= Fold::kNormL2) return SegmentedKernel<Norms<Acc>>;
  }
  return fold >= Fold::kArgMax ? SegmentedKernel<ArgMaxes<Acc>> : SegmentedKernel<Reductions<Acc>>;
}

Kernel KernelFor(DType accumulator, Fold fold) {
  if (accumulator == DType::kFloat32) return KernelFor<float>(fold);
  return accumulator == DType::kFloat64 ? KernelFor<double>(fold) : KernelFor<int64_t>(fold);
}

}  // namespace
}  // namespace cuda

void Launch(const Segmented& args, cuda::Context& context) {
  std::vector<cuda::PlannedTask> tasks;
  tasks.reserve(args.tasks.size());
  int64_t blocks = 0;
  int64_t slots = 0;
  int shared_bytes = 0;
  bool find_ahead = false;
  for (const SegmentedTask& given : args.tasks) {
    if (given.segments == 0 || given.inner == 0) continue;
    cuda::PlannedTask& task = tasks.emplace_back(cuda::Plan(given, args.accumulator));
    task.first_block = blocks;
    blocks += task.blocks();
    slots += task.slots;
    if (task.offsets != nullptr && task.inner == 1 && task.tiles >= cuda::kTilesToFindAhead) {
      task.boundaries = context.runner.Scratch<cuda::Boundary>(task.tiles + 1);
      find_ahead = true;
    }
    shared_bytes = std::max(shared_bytes, task.shared_bytes);
  }
  if (tasks.empty()) return;

  if (slots > 0) {
    std::byte* partials = context.runner.ScratchBytes(slots * cuda::kStateBytes);
    auto* arrivals = context.runner.ZeroedScratch<uint32_t>(slots);
    for (cuda::PlannedTask& task : tasks) {
      task.partials = std::exchange(partials, partials + task.slots * cuda::kStateBytes);
      task.arrivals = std::exchange(arrivals, arrivals + task.slots);
    }
  }
  const auto count = static_cast<int>(tasks.size());
  const cuda::PlannedTask* table = count == 1 ? nullptr : context.runner.Upload(tasks);
  if (find_ahead) {
    context.Start(cuda::BoundariesKernel, CeilDiv(blocks * 32, cuda::kBlockThreads),
                  cuda::kBlockThreads, 0, table, count, tasks.front());
  }
  context.Start(cuda::KernelFor(args.accumulator, tasks.front().fold), blocks, cuda::kBlockThreads,
                shared_bytes, table, count, tasks.front());
}

}  // namespace vecreduce::kernels
