// The kernels that compare each key with the one before it.
#include <cstdint>
#include <limits>
#include <vector>

#include "kernels/core/work_list.h"
#include "kernels/group/cuda/key_runs.h"

namespace vecreduce::kernels {
namespace {

using cuda::RunsTask;

constexpr unsigned kAllLanes = 0xffff'ffffU;
constexpr int kLanes = 32;
constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;
constexpr int kSteps = 16;  // a warp takes this many times 32 consecutive rows
constexpr int kTileRows = kThreads * kSteps;

__device__ int Lane() { return static_cast<int>(threadIdx.x) % kLanes; }
__device__ int Warp() { return static_cast<int>(threadIdx.x) / kLanes; }

__device__ int64_t RowAt(int64_t tile, int step) {
  return tile * kTileRows + (Warp() * kSteps + step) * kLanes + Lane();
}

// Calls `visit(step, key before, key)` for each of a thread's rows. The first row follows itself,
// and rows past the end repeat the last.
template <typename Visit>
__device__ void ForEachKey(const Keys keys, int64_t tile, const Visit& visit) {
  VisitKeys(keys, [&]<typename Key>(const Key* data) {
    const auto at = [&](int64_t row) { return __ldg(data + min(row, keys.rows - 1)); };
    Key own[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) own[step] = at(RowAt(tile, step));
    Key earlier = at(max(RowAt(tile, 0) - Lane() - 1, int64_t{0}));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // Lane 0 gets the last lane's key of the step before.
      const Key sent = Lane() == kLanes - 1 ? earlier : own[step];
      visit(step, __shfl_sync(kAllLanes, sent, (Lane() + kLanes - 1) % kLanes), own[step]);
      earlier = own[step];
    }
  });
}

__device__ void RaiseTo(uint64_t* shared_by_all, uint64_t value) {
  for (int flip = kLanes / 2; flip > 0; flip /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, flip));
  }
  auto* const word = reinterpret_cast<unsigned long long*>(shared_by_all);  // as atomicMax takes it
  // Looking first spares nearly every warp the atomic. A stale value is only too low.
  if (Lane() == 0 && value > __ldcg(word)) atomicMax(word, value);
}

__global__ void __launch_bounds__(kThreads) Summarize(WorkList<Keys> tiles, KeySummary* summaries) {
  const auto tile = tiles[blockIdx.x];
  int64_t low = std::numeric_limits<int64_t>::max();
  int64_t high = std::numeric_limits<int64_t>::min();
  bool falls = false;
  ForEachKey(tile.task, tile.number, [&](int /*step*/, int64_t before, int64_t key) {
    low = min(low, key);
    high = max(high, key);
    falls |= key < before;
  });
  const KeySummary own = KeySummary::Of(low, high, falls);
  KeySummary& summary = summaries[&tile.task - tiles.tasks];
  RaiseTo(&summary.low_key, own.low_key);
  RaiseTo(&summary.high_key, own.high_key);
  RaiseTo(&summary.falls, own.falls);
}

// A bit for each of the thread's rows that begins a run.
__device__ unsigned Heads(const Keys& keys, int64_t tile) {
  unsigned heads = RowAt(tile, 0) == 0 ? 1 : 0;
  ForEachKey(keys, tile, [&](int step, auto before, auto key) {
    if (key != before) heads |= 1U << step;
  });
  return heads;
}

// The sum of `value` over this thread and those before it. Once in a kernel, or between barriers.
__device__ int64_t SumUpToThread(int64_t value) {
  __shared__ int64_t warp_sums[kWarps];
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int64_t other = __shfl_up_sync(kAllLanes, value, distance);
    if (Lane() >= distance) value += other;
  }
  if (Lane() == kLanes - 1) warp_sums[Warp()] = value;
  __syncthreads();
  for (int warp = 0; warp < Warp(); ++warp) value += warp_sums[warp];
  return value;
}

__global__ void __launch_bounds__(kThreads) CountHeads(WorkList<RunsTask> tiles, int64_t* heads) {
  const auto tile = tiles[blockIdx.x];
  const int64_t sum = SumUpToThread(__popc(Heads(tile.task.keys, tile.number)));
  if (threadIdx.x == kThreads - 1) heads[blockIdx.x] = sum;
}

// A block for each task turns its tiles' counts into the number of each tile's first run.
__global__ void __launch_bounds__(kThreads)
    NumberRuns(WorkList<RunsTask> tiles, int64_t* heads, int64_t* counts) {
  const RunsTask& task = tiles.tasks[blockIdx.x];
  const int64_t count = CeilDiv(task.keys.rows, kTileRows);
  const int64_t share = CeilDiv(count, kThreads);
  int64_t* own = heads + tiles.starts[blockIdx.x] + threadIdx.x * share;
  const int64_t own_count = min(share, count - threadIdx.x * share);
  int64_t sum = 0;
  for (int64_t i = 0; i < own_count; ++i) sum += own[i];
  int64_t run = SumUpToThread(sum) - sum;
  for (int64_t i = 0; i < own_count; ++i) {
    const int64_t in_tile = own[i];
    own[i] = run;
    run += in_tile;
  }
  if (threadIdx.x == kThreads - 1) {
    counts[blockIdx.x] = run;
    task.run_offsets[run] = task.keys.rows;
  }
}

__global__ void __launch_bounds__(kThreads)
    WriteRuns(WorkList<RunsTask> tiles, const int64_t* first_runs) {
  const auto tile = tiles[blockIdx.x];
  const RunsTask task = tile.task;
  const unsigned heads = Heads(task.keys, tile.number);
  const int own = __popc(heads);
  int64_t run = first_runs[blockIdx.x] + __shfl_sync(kAllLanes, SumUpToThread(own) - own, 0);
  for (int step = 0; step < kSteps; ++step) {
    const bool head = (heads >> step & 1) != 0;
    const unsigned lanes = __ballot_sync(kAllLanes, head);
    if (head) {
      const int64_t row = RowAt(tile.number, step);
      const int64_t key =
          VisitKeys(task.keys, [&](auto* data) -> int64_t { return __ldg(data + row); });
      const int64_t number = run + __popc(lanes & ((1U << Lane()) - 1));
      task.run_keys[number] = task.base + (key & task.mask);
      task.run_offsets[number] = row;
    }
    run += __popc(lanes);
  }
}

}  // namespace

void Launch(const SummarizeKeys& args, cuda::Context& context) {
  context.runner.Fill(args.summaries, 0, args.tasks.size() * sizeof(KeySummary));
  const WorkList<Keys> tiles(context.runner, args.tasks,
                             [](const Keys& keys) { return CeilDiv(keys.rows, kTileRows); });
  context.Start(Summarize, static_cast<unsigned>(tiles.items), kThreads, 0, tiles, args.summaries);
}

void cuda::FindRuns(std::span<const RunsTask> tasks, int64_t* counts, Context& context) {
  const WorkList<RunsTask> tiles(context.runner, tasks, [](const RunsTask& task) {
    return CeilDiv(task.keys.rows, kTileRows);
  });
  const auto blocks = static_cast<unsigned>(tiles.items);
  auto* heads = context.runner.Scratch<int64_t>(tiles.items);
  context.Start(CountHeads, blocks, kThreads, 0, tiles, heads);
  context.Start(NumberRuns, static_cast<unsigned>(tasks.size()), kThreads, 0, tiles, heads, counts);
  context.Start(WriteRuns, blocks, kThreads, 0, tiles, heads);
}

}  // namespace vecreduce::kernels
