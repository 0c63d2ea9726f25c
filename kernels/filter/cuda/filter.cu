#include "kernels/filter/filter.h"

#include <algorithm>

#include "kernels/core/cuda/context.h"
#include "kernels/core/cuda/for_each.cuh"
#include "kernels/filter/steps.h"

namespace vecreduce::kernels {
namespace {

// A warp takes a tile of rows for some of the tasks, and the warps of a block share their tile if
// there are tasks enough. Neighbouring lanes read neighbouring rows.
constexpr int kTileWords = 32;
constexpr int kWarps = 8;

// Lane i gets bit i of every lane. It does the work of 32 ballots in five exchanges.
__device__ uint32_t Transposed(uint32_t bits, int lane) {
  uint32_t low = 0xffffU;
#pragma unroll
  for (int step = 16; step > 0; step >>= 1, low ^= low << step) {
    const uint32_t other = __shfl_xor_sync(~0U, bits, step);
    bits = (lane & step) != 0 ? (bits & ~low) | (other & ~low) >> step
                              : (bits & low) | (other & low) << step;
  }
  return bits;
}

__global__ void __launch_bounds__(32 * kWarps, 4)
    Filter(const FilterTask* tasks, int task_count, int tasks_per_warp, int warps_per_tile) {
  const int64_t warp = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const int64_t first_word = warp / warps_per_tile * kTileWords;
  const int64_t first_row = first_word * 32 + lane;
  const int begin = static_cast<int>(warp % warps_per_tile) * tasks_per_warp;
  const int end = min(begin + tasks_per_warp, task_count);
  const FilterTask* last = nullptr;
  uint32_t live = 0;
  for (int i = begin; i < end; ++i) {
    const FilterTask task = tasks[i];
    if (first_word >= task.bitmap_words) continue;
    if (last == nullptr || !task.HasLiveRowsOf(*last)) live = task.Live<32>(first_row);
    last = tasks + i;
    const uint32_t word = Transposed(task.Matching<32>(first_row, live), lane);
    if (first_word + lane < task.bitmap_words) task.bitmap[first_word + lane] = word;
  }
}

}  // namespace

void Launch(const FilterRows& args, cuda::Context& context) {
  int64_t words = 0;
  for (const FilterTask& task : args.tasks) words = std::max(words, task.bitmap_words);
  if (words == 0) return;
  const auto count = static_cast<int>(args.tasks.size());
  const int warps_per_tile = std::min(count, 2 * kWarps);
  const int64_t warps = CeilDiv(words, kTileWords) * warps_per_tile;
  context.Start(Filter, static_cast<unsigned>(CeilDiv(warps, kWarps)), 32 * kWarps, 0,
                context.runner.Upload(args.tasks), count,
                static_cast<int>(CeilDiv(count, warps_per_tile)), warps_per_tile);
}

template void Launch(const ForEach<GatherTask>&, cuda::Context&);
template void Launch(const ForEach<ClaimGroupsTask>&, cuda::Context&);
template void Launch(const ForEach<DropFollowersTask>&, cuda::Context&);

}  // namespace vecreduce::kernels
