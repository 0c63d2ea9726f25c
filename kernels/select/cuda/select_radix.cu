// Top-k for a huge k. Histograms of one digit after another narrow down where the k-th entry
// lies, until those up to there fit a buffer a little larger than k. They are then gathered, in
// any order, and merge sorted. Launches for digits that turn out not to be needed return at once.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "kernels/core/work_list.h"
#include "kernels/select/cuda/select_radix.h"
#include "kernels/select/cuda/words.cuh"

namespace vecreduce::kernels::select {
namespace {

using Count = unsigned long long;  // NOLINT(google-runtime-int): what atomicAdd takes

constexpr int kBlockThreads = 256;
constexpr int kTileEntries = 2048;  // which a block sorts in shared memory
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
constexpr int kBinsPerThread = kBins / kBlockThreads;
constexpr int kLoadsInFlight = 8;

// What is known of a vector's k-th entry. All zeros means nothing.
struct Search {
  Entry known;   // a mask of its bits
  Entry prefix;  // their values
  Count before;  // entries that rank before all with this prefix
  Count gathered;
  unsigned parts_counted;
  bool done;
  Count histogram[kBins];
};

struct RadixTask : CutTask {
  int64_t capacity;  // of each vector's buffer, in whole tiles
  Search* searches;
  Entry* buffers[2];  // each [vectors, capacity]

  VR_HOST_DEVICE int64_t tiles_per_vector() const { return capacity / kTileEntries; }
};

struct Digit {
  bool of_tie;
  int shift;

  __device__ int Of(const Entry& entry) const {
    return static_cast<int>((of_tie ? entry.tie : entry.key) >> shift) & (kBins - 1);
  }
  __device__ void Set(Entry& entry, int value) const {
    (of_tie ? entry.tie : entry.key) |= static_cast<uint64_t>(value) << shift;
  }
};

__device__ Entry Masked(const Entry& entry, const Entry& mask) {
  return {entry.key & mask.key, entry.tie & mask.tie};
}

template <typename T, typename Visit>
__device__ void ForEachEntry(const CutTask task, const Part& part, const Visit& visit) {
  const T* input = static_cast<const T*>(task.input);
  for (int64_t first = part.begin + threadIdx.x; first < part.end;
       first += kBlockThreads * kLoadsInFlight) {
    T scores[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      scores[i] = __ldg(input + min(first + i * kBlockThreads, part.end - 1));
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t at = first + i * kBlockThreads;
      if (at >= part.end) break;
      const Entry entry = task.EntryOf(scores[i], at, part);
      if (!entry.is_none()) visit(entry);
    }
  }
}

// Finds the bin of the k-th entry, and leaves the histogram zero. Called by a whole block.
__device__ void ChooseBin(const RadixTask& task, Search& search, Digit digit) {
  Count before = search.before;
  Count counts[kBinsPerThread];
  Count sum = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    counts[i] = atomicExch(&search.histogram[threadIdx.x * kBinsPerThread + i], 0);
    sum += counts[i];
  }
  before += SumBefore(sum);

  const auto k = static_cast<Count>(task.kept);
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (before < k && before + counts[i] >= k) {
      digit.Set(search.known, kBins - 1);
      digit.Set(search.prefix, static_cast<int>(threadIdx.x) * kBinsPerThread + i);
      search.before = before;
      search.done = before + counts[i] <= static_cast<Count>(task.capacity);
    }
    before += counts[i];
  }
  if (threadIdx.x == kBlockThreads - 1 && before < k) search.done = true;  // too few: take all
}

// A block for each part. The last of a vector's blocks to finish chooses the bin.
template <typename T>
__global__ void __launch_bounds__(kBlockThreads) CountDigit(WorkList<RadixTask> work, Digit digit) {
  __shared__ unsigned histogram[kBins];
  const auto found = work[blockIdx.x];
  const RadixTask& task = found.task;
  const Part part = task.PartOf(found.number);
  if (!part.exists() || part.vector_end - part.vector_begin <= task.capacity) return;
  Search& search = task.searches[part.vector];
  if (search.done) return;

  for (unsigned bin = threadIdx.x; bin < kBins; bin += kBlockThreads) histogram[bin] = 0;
  __syncthreads();
  const Entry known = search.known;
  const Entry prefix = search.prefix;
  ForEachEntry<T>(task, part, [&](const Entry& entry) {
    const Entry masked = Masked(entry, known);
    if (masked.key == prefix.key && masked.tie == prefix.tie)
      atomicAdd(&histogram[digit.Of(entry)], 1);
  });
  __syncthreads();
  for (unsigned bin = threadIdx.x; bin < kBins; bin += kBlockThreads) {
    if (histogram[bin] != 0) atomicAdd(&search.histogram[bin], histogram[bin]);
  }

  __threadfence();
  __syncthreads();
  const auto others = static_cast<unsigned>(task.PartsIn(part) - 1);
  const bool last = threadIdx.x == 0 && atomicInc(&search.parts_counted, others) == others;
  if (__syncthreads_or(last) == 0) return;
  __threadfence();
  ChooseBin(task, search, digit);
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads) Gather(WorkList<RadixTask> work) {
  const auto found = work[blockIdx.x];
  const RadixTask& task = found.task;
  const Part part = task.PartOf(found.number);
  if (!part.exists()) return;
  Search& search = task.searches[part.vector];
  const Entry known = search.known;
  const Entry prefix = search.prefix;
  const auto capacity = static_cast<Count>(task.capacity);
  Entry* buffer = task.buffers[0] + part.vector * task.capacity;
  ForEachEntry<T>(task, part, [&](const Entry& entry) {
    if (prefix < Masked(entry, known)) return;
    const Count place = atomicAdd(&search.gathered, 1);
    if (place < capacity) buffer[place] = entry;
  });
}

// A block's share of a vector's gathered entries.
struct Tile {
  const RadixTask& task;
  int64_t vector;
  int64_t begin;
  int64_t count;  // in the whole buffer

  __device__ int64_t end() const { return min(begin + kTileEntries, count); }
  __device__ Entry* buffer(int which) const { return task.buffers[which] + vector * task.capacity; }
};

__device__ Tile TileOfBlock(const WorkList<RadixTask>& work) {
  const auto found = work[blockIdx.x];
  const RadixTask& task = found.task;
  const int64_t vector = found.number / task.tiles_per_vector();
  return {task, vector, found.number % task.tiles_per_vector() * kTileEntries,
          min(static_cast<int64_t>(task.searches[vector].gathered), task.capacity)};
}

__global__ void __launch_bounds__(kBlockThreads) SortTiles(WorkList<RadixTask> work) {
  __shared__ __uint128_t shared[kTileEntries];
  const SharedWords<__uint128_t> words{shared};
  const Tile tile = TileOfBlock(work);
  if (tile.begin >= tile.count) return;
  Entry* own = tile.buffer(0) + tile.begin;
  const int count = static_cast<int>(tile.end() - tile.begin);
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kBlockThreads)
    words[i] = WordOf<__uint128_t>(own[i]);
  __syncthreads();
  SortInBlock(words, count);
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kBlockThreads)
    own[i] = EntryOf(words[i]);
}

// Merges neighbouring sorted runs: an entry's place is its own, plus its rank in the other run.
__global__ void __launch_bounds__(1024) MergeRuns(WorkList<RadixTask> work, int64_t run, int from) {
  const Tile tile = TileOfBlock(work);
  const Entry* entries = tile.buffer(from);
  const bool left = (tile.begin & run) == 0;
  const int64_t other_begin = (tile.begin & ~(run - 1)) ^ run;
  const int64_t other_count = max(min(run, tile.count - other_begin), int64_t{0});
  for (int64_t at = tile.begin + threadIdx.x; at < tile.end(); at += blockDim.x) {
    const Entry entry = entries[at];
    const int64_t ahead = CountWhile(other_count, [&](int64_t i) {
      const Entry other = entries[other_begin + i];
      return left ? other < entry : !(entry < other);
    });
    tile.buffer(1 - from)[(at & ~run) + ahead] = entry;
  }
}

template <typename T>
__global__ void __launch_bounds__(kBlockThreads) WriteResults(WorkList<RadixTask> work, int from) {
  const Tile tile = TileOfBlock(work);
  const RadixTask& task = tile.task;
  // The last tile also pads whatever lies beyond the buffer.
  const int64_t tile_end = tile.begin + kTileEntries;
  const int64_t end = tile_end == task.capacity ? task.k : min(tile_end, task.k);
  for (int64_t rank = tile.begin + threadIdx.x; rank < end; rank += kBlockThreads) {
    task.Write<T>(tile.vector, rank, rank < tile.count ? tile.buffer(from)[rank] : Entry::None());
  }
}

// From the highest down. The last digit of a word may overlap the one before it.
void AppendDigits(bool of_tie, int bits, std::vector<Digit>& digits) {
  for (; bits > 0; bits -= kDigitBits) digits.push_back({of_tie, std::max(bits - kDigitBits, 0)});
}

template <typename T>
void Run(const std::vector<RadixTask>& tasks, cuda::Context& context) {
  int tie_bits = 0;
  int64_t capacity = 0;
  for (const RadixTask& task : tasks) {
    capacity = std::max(capacity, task.capacity);
    if (task.longest <= task.capacity) continue;
    const int64_t limit = task.ids != nullptr ? task.id_limit : task.index_base + task.longest;
    tie_bits = std::max<int>(tie_bits, std::bit_width(2 * static_cast<uint64_t>(limit) - 1));
  }
  std::vector<Digit> digits;
  if (tie_bits > 0) AppendDigits(/*of_tie=*/false, 8 * sizeof(T), digits);
  AppendDigits(/*of_tie=*/true, tie_bits, digits);

  const WorkList<RadixTask> parts(context.runner, tasks,
                                  [](const RadixTask& task) { return task.items(); });
  const WorkList<RadixTask> tiles(context.runner, tasks, [](const RadixTask& task) {
    return task.vectors * task.tiles_per_vector();
  });
  const auto part_blocks = static_cast<unsigned>(parts.items);
  const auto tile_blocks = static_cast<unsigned>(tiles.items);
  for (const Digit& digit : digits) {
    context.Start(CountDigit<T>, part_blocks, kBlockThreads, 0, parts, digit);
  }
  context.Start(Gather<T>, part_blocks, kBlockThreads, 0, parts);
  context.Start(SortTiles, tile_blocks, kBlockThreads, 0, tiles);
  int from = 0;
  for (int64_t run = kTileEntries; run < capacity; run *= 2, from = 1 - from) {
    context.Start(MergeRuns, tile_blocks, 1024, 0, tiles, run, from);
  }
  context.Start(WriteResults<T>, tile_blocks, kBlockThreads, 0, tiles, from);
}

}  // namespace

template <typename T>
void SelectByRadix(std::span<const CutTask> tasks, cuda::Context& context) {
  constexpr int64_t kShortestPart = 16 << 10;
  int64_t vectors = 0;
  for (const CutTask& task : tasks) vectors += task.vectors;
  auto* searches = context.runner.ZeroedScratch<Search>(vectors);

  std::vector<RadixTask> radix_tasks;
  for (CutTask task : tasks) {
    task.CutInto(std::max(kShortestPart, task.elements / (16 * context.multiprocessors)));
    const int64_t capacity =
        RoundUp(std::min(task.longest, task.kept + task.kept / 4), kTileEntries);
    auto* buffers = context.runner.Scratch<Entry>(2 * task.vectors * capacity);
    radix_tasks.push_back({task, capacity, searches, {buffers, buffers + task.vectors * capacity}});
    searches += task.vectors;
  }
  Run<T>(radix_tasks, context);
}

template void SelectByRadix<float>(std::span<const CutTask>, cuda::Context&);
template void SelectByRadix<double>(std::span<const CutTask>, cuda::Context&);
template void SelectByRadix<int64_t>(std::span<const CutTask>, cuda::Context&);

}  // namespace vecreduce::kernels::select
