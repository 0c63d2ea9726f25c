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
constexpr int kMergedRuns = 8;  // in one launch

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
  void* buffers[2];  // of words, each [vectors, capacity]

  VR_HOST_DEVICE int64_t tiles_per_vector() const { return capacity / kTileEntries; }
  template <typename Word>
  __device__ Word* Buffer(int which, int64_t vector) const {
    return static_cast<Word*>(buffers[which]) + vector * capacity;
  }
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

// Calls `visit` with a few of the part's entries at a time, or with none in their place.
template <typename T, typename Visit>
__device__ void ForEachEntry(const CutTask task, const Part& part, const Visit& visit) {
  const T* input = static_cast<const T*>(task.input);
  for (int64_t first = part.begin; first < part.end; first += kBlockThreads * kLoadsInFlight) {
    Entry entries[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t at = first + i * kBlockThreads + threadIdx.x;
      const int64_t read = min(at, part.end - 1);
      entries[i] = task.EntryOf(__ldg(input + read), read, part);
      if (at >= part.end) entries[i] = Entry::None();
    }
    visit(entries);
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
  ForEachEntry<T>(task, part, [&](const Entry(&entries)[kLoadsInFlight]) {
#pragma unroll
    for (const Entry& entry : entries) {
      const Entry masked = Masked(entry, known);
      if (entry.is_none() || masked.key != prefix.key || masked.tie != prefix.tie) continue;
      atomicAdd(&histogram[digit.Of(entry)], 1);
    }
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

template <typename T, typename Word>
__global__ void __launch_bounds__(kBlockThreads) Gather(WorkList<RadixTask> work) {
  const auto found = work[blockIdx.x];
  const RadixTask& task = found.task;
  const Part part = task.PartOf(found.number);
  if (!part.exists()) return;
  Search& search = task.searches[part.vector];
  const Entry known = search.known;
  const Entry prefix = search.prefix;
  const auto capacity = static_cast<Count>(task.capacity);
  Word* buffer = task.Buffer<Word>(0, part.vector);
  __shared__ Count first;
  const auto wanted = [&](const Entry& entry) {
    return !entry.is_none() && !(prefix < Masked(entry, known));
  };
  ForEachEntry<T>(task, part, [&](const Entry(&entries)[kLoadsInFlight]) {
    int count = 0;
#pragma unroll
    for (const Entry& entry : entries) count += wanted(entry) ? 1 : 0;
    const int before = SumBefore(count);
    if (threadIdx.x == kBlockThreads - 1 && before + count > 0)
      first = atomicAdd(&search.gathered, before + count);
    __syncthreads();
    Count place = count > 0 ? first + before : 0;
#pragma unroll
    for (const Entry& entry : entries) {
      if (wanted(entry) && place < capacity) buffer[place++] = WordOf<Word>(entry);
    }
  });
}

// A block's share of a vector's gathered entries.
struct Tile {
  const RadixTask& task;
  int64_t vector;
  int64_t begin;
  int64_t count;  // in the whole buffer

  __device__ int64_t end() const { return min(begin + kTileEntries, count); }
};

__device__ Tile TileOf(const WorkList<RadixTask>& work, int64_t item) {
  const auto found = work[item];
  const RadixTask& task = found.task;
  const int64_t vector = found.number / task.tiles_per_vector();
  return {task, vector, found.number % task.tiles_per_vector() * kTileEntries,
          min(static_cast<int64_t>(task.searches[vector].gathered), task.capacity)};
}

template <typename Word>
__global__ void __launch_bounds__(kBlockThreads) SortTiles(WorkList<RadixTask> work) {
  __shared__ Word shared[kTileEntries];
  const SharedWords<Word> words{shared};
  const Tile tile = TileOf(work, blockIdx.x);
  if (tile.begin >= tile.count) return;
  Word* own = tile.task.Buffer<Word>(0, tile.vector) + tile.begin;
  const int count = static_cast<int>(tile.end() - tile.begin);
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kBlockThreads) words[i] = own[i];
  __syncthreads();
  SortInBlock(words, count);
  for (int i = static_cast<int>(threadIdx.x); i < count; i += kBlockThreads) own[i] = words[i];
}

// Where the word at `at` goes once its sorted run and the neighbouring ones are merged. It searches
// them all side by side. Of equal words, that of the earlier run comes first.
template <typename Word>
__device__ int64_t MergedPlace(const Word* words, int64_t count, int64_t run, int64_t at) {
  const int64_t first = at & ~(kMergedRuns * run - 1);
  const int64_t own = at & ~(run - 1);
  const Word* starts[kMergedRuns - 1];
  uint32_t sizes[kMergedRuns - 1];
  Word limits[kMergedRuns - 1];  // lower words come before it
  uint32_t before[kMergedRuns - 1] = {};
#pragma unroll
  for (int i = 0; i < kMergedRuns - 1; ++i) {
    const bool earlier = first + i * run < own;
    const int64_t begin = first + (earlier ? i : i + 1) * run;
    starts[i] = words + begin - 1;
    sizes[i] = std::clamp<int64_t>(count - begin, 0, run);
    limits[i] = words[at] + (earlier ? 1 : 0);
  }
  for (auto step = static_cast<uint32_t>(run); step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < kMergedRuns - 1; ++i) {
      const uint32_t tried = before[i] + step;
      const Word other = *(tried <= sizes[i] ? starts[i] + tried : words);
      before[i] = tried <= sizes[i] && other < limits[i] ? tried : before[i];
    }
  }
  int64_t place = first + at - own;
#pragma unroll
  for (int i = 0; i < kMergedRuns - 1; ++i) place += before[i];
  return place;
}

// A thread for each word. The `last` launch writes the results, and pads them.
template <typename T, typename Word>
__global__ void __launch_bounds__(kBlockThreads)
    MergeRuns(WorkList<RadixTask> work, int64_t run, int from, bool last) {
  constexpr int kBlocksPerTile = kTileEntries / kBlockThreads;
  const Tile tile = TileOf(work, blockIdx.x / kBlocksPerTile);
  const RadixTask& task = tile.task;
  const int64_t at = tile.begin + blockIdx.x % kBlocksPerTile * kBlockThreads + threadIdx.x;
  const Word* words = task.Buffer<Word>(from, tile.vector);
  if (at < tile.count) {
    const int64_t place = MergedPlace(words, tile.count, run, at);
    if (!last) task.Buffer<Word>(1 - from, tile.vector)[place] = words[at];
    if (last && place < task.k) task.Write<T>(tile.vector, place, EntryOf(words[at]));
  }
  for (int64_t rank = tile.count + at; last && rank < task.k; rank += task.capacity) {
    task.Write<T>(tile.vector, rank, Entry::None());
  }
}

// From the highest down. The last digit of a word may overlap the one before it.
void AppendDigits(bool of_tie, int bits, std::vector<Digit>& digits) {
  for (; bits > 0; bits -= kDigitBits) digits.push_back({of_tie, std::max(bits - kDigitBits, 0)});
}

template <typename T, typename Word>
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
  context.Start(Gather<T, Word>, part_blocks, kBlockThreads, 0, parts);
  context.Start(SortTiles<Word>, tile_blocks, kBlockThreads, 0, tiles);
  int from = 0;
  for (int64_t run = kTileEntries; run < capacity || run == kTileEntries;
       run *= kMergedRuns, from = 1 - from) {
    context.Start(MergeRuns<T, Word>, tile_blocks * (kTileEntries / kBlockThreads), kBlockThreads,
                  0, tiles, run, from, run * kMergedRuns >= capacity);
  }
}

}  // namespace

template <typename T, typename Word>
void SelectByRadix(std::span<const CutTask> tasks, cuda::Context& context) {
  constexpr int64_t kShortestPart = 4 << 10;
  int64_t vectors = 0;
  for (const CutTask& task : tasks) vectors += task.vectors;
  auto* searches = context.runner.ZeroedScratch<Search>(vectors);

  std::vector<RadixTask> radix_tasks;
  for (CutTask task : tasks) {
    task.CutInto(std::max(kShortestPart, task.elements / (3 * context.multiprocessors)));
    const int64_t capacity =
        RoundUp(std::min(task.longest, task.kept + task.kept / 4), kTileEntries);
    auto* buffers = context.runner.Scratch<Word>(2 * task.vectors * capacity);
    radix_tasks.push_back({task, capacity, searches, {buffers, buffers + task.vectors * capacity}});
    searches += task.vectors;
  }
  Run<T, Word>(radix_tasks, context);
}

template void SelectByRadix<float, uint64_t>(std::span<const CutTask>, cuda::Context&);
template void SelectByRadix<float, __uint128_t>(std::span<const CutTask>, cuda::Context&);
template void SelectByRadix<double, __uint128_t>(std::span<const CutTask>, cuda::Context&);
template void SelectByRadix<int64_t, __uint128_t>(std::span<const CutTask>, cuda::Context&);

}  // namespace vecreduce::kernels::select
