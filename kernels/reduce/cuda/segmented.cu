// The segmented kernel: each block looks its task up in a table and walks one tile of it.
#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/core/cuda/context.h"
#include "kernels/reduce/cuda/columns.cuh"
#include "kernels/reduce/cuda/rows.cuh"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels {
namespace cuda {
namespace {

using reduce::Operators;
using reduce::Unbounded;

__host__ __device__ bool MergesLater(const PlannedTask& task) {
  return task.long_vectors == LongVectors::kMergeLater;
}

__host__ __device__ bool ScalesLater(const PlannedTask& task) {
  return MergesLater(task) && task.normalized != nullptr;
}

// The task that `block` belongs to.
__device__ const PlannedTask* FindTask(const PlannedTask* tasks, int count, int64_t block,
                                       int64_t PlannedTask::* first = &PlannedTask::first_block) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (tasks[middle].*first <= block ? low : high) = middle;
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

// Four blocks fit the 228 KiB of an H100's multiprocessor, which keeps 1 KiB for each.
static_assert(RoundUp(sizeof(RowShared) + sizeof(PlannedTask), kLineBytes) + kTileBytes +
                  kLineBytes + 16 <=
              (228 / 4 - 1) << 10);

// A lone task comes as `only`, which saves uploading a table. `again` marks the launch that scales
// what was merged later.
template <typename Ops>
__global__ void __launch_bounds__(kBlockThreads, 4)
    SegmentedKernel(const PlannedTask* __restrict__ tasks, int count,
                    const __grid_constant__ PlannedTask only, bool again) {
  extern __shared__ __align__(kLineBytes) uint4 buffer[];
  __shared__ RowShared row_shared;
  __shared__ uint64_t task_words[sizeof(PlannedTask) / 8];

  if (threadIdx.x < sizeof(PlannedTask) / 8) {
    task_words[threadIdx.x] = reinterpret_cast<const uint64_t*>(
        count == 1 ? &only : FindTask(tasks, count, blockIdx.x))[threadIdx.x];
  }
  __syncthreads();
  const auto& task = *reinterpret_cast<const PlannedTask*>(task_words);

  const int64_t block = blockIdx.x - task.first_block;
  Turn turn{block, false};
  if constexpr (kScales<Ops>) {
    if (again && !ScalesLater(task)) return;
    // Backwards, since the last tiles to be read are still in the L2 cache.
    if (again || block >= task.tiles) turn = {(again ? 1 : 2) * task.tiles - 1 - block, true};
  }
  if (task.inner == 1) {
    RowTile<Ops, /*kLean=*/false>(task, row_shared, reinterpret_cast<std::byte*>(buffer))
        .Walk(turn);
    return;
  }
  const ColumnTile<Ops, /*kLean=*/false> tile(task, turn.tile);
  Ops::Visit(task, [&](const auto& op) {
    if constexpr (kScales<Ops>) {
      if (turn.scales) return tile.ScaleLong(op);
    }
    tile.Reduce(op, buffer);
  });
}

// Says again what holds for a lean task. The compiler then drops the code for anything else, and
// reads the rest of the task from constant memory.
__device__ PlannedTask AsLean(PlannedTask task) {
  task.offsets = nullptr;
  task.order = nullptr;
  task.weights = nullptr;
  task.skip_nan = false;
  return task;
}

template <typename Ops>
__global__ void __launch_bounds__(kBlockThreads, 4)
    LeanRowsKernel(const PlannedTask* /*tasks*/, int /*count*/,
                   const __grid_constant__ PlannedTask only, bool again) {
  extern __shared__ __align__(kLineBytes) uint4 buffer[];
  __shared__ RowShared row_shared;
  LetNextStart();
  PlannedTask task = AsLean(only);
  task.inner = 1;
  const bool scales = kScales<Ops> && again;
  RowTile<Ops, /*kLean=*/true>(task, row_shared, reinterpret_cast<std::byte*>(buffer))
      .Walk({scales ? task.tiles - 1 - blockIdx.x : blockIdx.x, scales});
}

// The variance holds a run in registers, and needs more of them than four blocks leave.
template <typename Ops>
constexpr int kColumnBlocks =
    std::is_same_v<Ops, Operators<Unbounded<reduce::Variance, float>>> ? 3 : 4;

template <typename Ops>
__global__ void __launch_bounds__(kBlockThreads, kColumnBlocks<Ops>)
    LeanColumnsKernel(const PlannedTask* /*tasks*/, int /*count*/,
                      const __grid_constant__ PlannedTask only, bool /*again*/) {
  extern __shared__ __align__(kLineBytes) uint4 buffer[];
  LetNextStart();
  PlannedTask task = AsLean(only);
  task.normalized = nullptr;
  const ColumnTile<Ops, /*kLean=*/true> tile(task, blockIdx.x);
  Ops::Visit(task, [&](const auto& op) { tile.Reduce(op, buffer); });
}

// Merges the partials that the walk has left.
template <typename Ops>
__global__ void __launch_bounds__(kBlockThreads)
    MergeKernel(const PlannedTask* __restrict__ tasks, int count,
                const __grid_constant__ PlannedTask only) {
  __shared__ GroupMerger::Shared shared;
  const PlannedTask& task =
      count == 1 ? only : *FindTask(tasks, count, blockIdx.x, &PlannedTask::first_merge_block);
  const int team_log2 = task.team_log2();
  const int64_t thread = (blockIdx.x - task.first_merge_block) * kBlockThreads + threadIdx.x;
  const int64_t team = thread >> team_log2;
  const int member = static_cast<int>(thread - (team << team_log2));
  const int64_t span = team / task.inner;
  const int64_t column = team - span * task.inner;
  const int64_t segment = span / task.teams_per_vector();
  const int first = static_cast<int>(span - segment * task.teams_per_vector()) * task.team_span() +
                    member * kPartialsPerMerger;
  const bool active = segment < task.segments;
  const Piece piece = Piece::Of(task, segment, first);
  const Partials partials = piece.PartialsOf(task, column);
  AwaitPrevious();
  Ops::Visit(task, [&](const auto& op) {
    auto total =
        partials.MergeSome<kPartialsPerMerger>(op, first, 1, active ? task.chunks - first : 0);
    total = GroupMerger(shared).Merge(op, total, team_log2, team_log2);
    if (!active || member != 0) return;
    partials.Store(first, total);
    FinishChunk(op, piece, column, task.team_span());
  });
}

struct Kernels {
  void (*walk)(const PlannedTask*, int, PlannedTask, bool);
  void (*merge)(const PlannedTask*, int, PlannedTask);
};

template <typename Op>
Kernels KernelsOf(const PlannedTask& first) {
  using Ops = Operators<Op>;
  if constexpr (std::is_same_v<typename Op::Acc, float>) {
    if (first.lean && first.inner == 1) return {LeanRowsKernel<Ops>, MergeKernel<Ops>};
    if (first.lean) return {LeanColumnsKernel<Ops>, MergeKernel<Ops>};
  }
  return {SegmentedKernel<Ops>, MergeKernel<Ops>};
}

// A kernel with one operator is a fifth faster than one with all, so the commonest have their own.
template <typename Acc>
Kernels ReductionKernels(const std::vector<PlannedTask>& tasks) {
  if constexpr (kIsFloat<Acc>) {
    using Sum = Unbounded<reduce::Sum, Acc>;
    using Variance = Unbounded<reduce::Variance, Acc>;
    using Extreme = reduce::Extreme<Acc>;
    if (std::ranges::all_of(tasks, Sum::Serves)) return KernelsOf<Sum>(tasks.front());
    if (std::ranges::all_of(tasks, Variance::Serves)) return KernelsOf<Variance>(tasks.front());
    if (std::ranges::all_of(tasks, Extreme::Serves)) return KernelsOf<Extreme>(tasks.front());
  }
  return {SegmentedKernel<reduce::Reductions<Acc>>, MergeKernel<reduce::Reductions<Acc>>};
}

template <typename Acc>
Kernels KernelsFor(const std::vector<PlannedTask>& tasks) {
  const PlannedTask& first = tasks.front();
  const FoldKind kind = TraitsOf(first.fold)->kind;
  if (kind == FoldKind::kReduction) return ReductionKernels<Acc>(tasks);
  if constexpr (kIsFloat<Acc>) {
    if (kind == FoldKind::kNorm) return KernelsOf<reduce::Norm<Acc>>(first);
    if (std::ranges::any_of(tasks, [](const auto& task) { return task.weights != nullptr; })) {
      using Ops = Operators<reduce::WeightedArgExtreme<Acc>>;  // which is right without them too
      return {SegmentedKernel<Ops>, MergeKernel<Ops>};
    }
  }
  return KernelsOf<reduce::ArgExtreme<Acc>>(first);
}

Kernels KernelsFor(DType accumulator, const std::vector<PlannedTask>& tasks) {
  if (accumulator == DType::kFloat32) return KernelsFor<float>(tasks);
  return accumulator == DType::kFloat64 ? KernelsFor<double>(tasks) : KernelsFor<int64_t>(tasks);
}

}  // namespace
}  // namespace cuda

void Launch(const Segmented& args, cuda::Context& context) {
  std::vector<cuda::PlannedTask> tasks;
  tasks.reserve(args.tasks.size());
  int64_t blocks = 0;
  int64_t merge_blocks = 0;
  int64_t slots = 0;
  int shared_bytes = 0;
  bool find_ahead = false;
  for (const SegmentedTask& given : args.tasks) {
    if (given.segments == 0 || given.inner == 0) continue;
    cuda::PlannedTask& task = tasks.emplace_back(cuda::Plan(
        given, args.accumulator, context.multiprocessors, /*alone=*/args.tasks.size() == 1));
    task.first_block = blocks;
    blocks += task.blocks();
    task.first_merge_block = merge_blocks;
    merge_blocks += task.merge_blocks();
    slots += task.slots;
    if (task.offsets != nullptr && task.inner == 1 && task.tiles >= cuda::kTilesForExtraLaunch) {
      task.boundaries = context.runner.Scratch<cuda::Boundary>(task.tiles + 1);
      find_ahead = true;
    }
    shared_bytes = std::max(shared_bytes, task.shared_bytes);
  }
  if (tasks.empty()) return;

  if (slots > 0) {
    std::byte* partials = context.runner.ScratchBytes(slots * kStateBytes);
    const bool counts_at_once = std::ranges::any_of(
        tasks, [](const auto& task) { return task.slots > 0 && !cuda::MergesLater(task); });
    auto* arrivals = counts_at_once ? context.runner.ZeroedScratch<uint32_t>(slots)
                                    : context.runner.Scratch<uint32_t>(slots);
    for (cuda::PlannedTask& task : tasks) {
      task.partials = std::exchange(partials, partials + task.slots * kStateBytes);
      task.arrivals = std::exchange(arrivals, arrivals + task.slots);
    }
  }
  const auto count = static_cast<int>(tasks.size());
  const cuda::PlannedTask* table = count == 1 ? nullptr : context.runner.Upload(tasks);
  if (find_ahead) {
    context.Start(cuda::BoundariesKernel, CeilDiv(blocks * 32, cuda::kBlockThreads),
                  cuda::kBlockThreads, 0, table, count, tasks.front());
  }
  const cuda::Kernels kernels = cuda::KernelsFor(args.accumulator, tasks);
  const auto walk = [&](bool again) {
    context.Start(kernels.walk, blocks, cuda::kBlockThreads, shared_bytes, table, count,
                  tasks.front(), again);
  };
  walk(false);
  context.StartEarly(kernels.merge, merge_blocks, cuda::kBlockThreads, table, count, tasks.front());
  if (std::ranges::any_of(tasks, cuda::ScalesLater)) walk(true);
}

}  // namespace vecreduce::kernels
