// A stable radix sort from the lowest digit. Each pass counts the digits of each tile of rows,
// turns the counts into places, and scatters. Keys that lie close together need one pass, which
// moves no keys and whose counts are the groups. Otherwise keys move as their distance from the
// least, which often fits 32 bits.
#include "kernels/group/group.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include "kernels/core/cpu/context.h"
#include "kernels/core/work_list.h"
#include "kernels/group/cpu/group_scatter.h"
#include "kernels/group/cpu/key_runs.h"

namespace vecreduce::kernels {
namespace {

// A scatter keeps a cache line open for each bucket of each array that it writes.
constexpr int kMaxOnlyDigitBits = 15;
constexpr int kMaxDigitBits = 12;
constexpr int64_t kShortestTile = 64 << 10;
constexpr int64_t kTilesPerThread = 2;
// The least for which a scatter goes through buffers. The last also keeps them to about 4 bytes a
// row, within kGroupScratchBytesPerRow.
constexpr int64_t kBufferedRows = 1 << 23;
constexpr int64_t kBufferedBuckets = 128;
constexpr int64_t kBufferedRowsPerBucket = 64;  // for each thread

struct Columns {
  void* keys = nullptr;
  void* payloads = nullptr;
};

// One task's sort, as it stands before a pass.
struct Sort {
  size_t task_number;
  cpu::Scatter scatter;
  int passes;  // still to come
  int64_t tiles;
  uint32_t* places;    // [tiles, buckets]
  std::byte* buffers;  // one for each thread, or null
  Columns spare;

  int64_t buckets() const { return scatter.digit.buckets(); }
  int64_t TileBegin(int64_t tile) const { return scatter.keys.rows * tile / tiles; }

  void Advance() {
    const Columns written = {scatter.to_keys, scatter.to_payloads};
    scatter.keys = {written.keys, scatter.to_key_dtype, scatter.keys.rows};
    scatter.payloads = written.payloads;
    scatter.to_keys = spare.keys;
    scatter.to_payloads = spare.payloads;
    spare = written;
    scatter.digit.low = 0;  // it has been taken off the keys
    scatter.digit.shift += scatter.digit.bits;
    --passes;
  }
};

bool Carries(const GroupTask& task) {
  return task.values != nullptr && SizeOf(task.value_dtype) >= 4;
}

std::byte* BuffersIfWorthwhile(const cpu::Scatter& scatter, cpu::Context& context) {
  const int64_t threads = context.pool.threads();
  const int64_t buckets = scatter.digit.buckets();
  const int64_t least_rows = std::max(kBufferedRows, threads * buckets * kBufferedRowsPerBucket);
  if (buckets < kBufferedBuckets || scatter.keys.rows < least_rows) return nullptr;
  return context.runner.ScratchBytes(threads * cpu::ScatterBufferBytes(scatter.digit));
}

Sort PlanSort(const GroupTask& task, size_t task_number, cpu::Context& context) {
  const int64_t rows = task.keys.rows;
  const int bits = std::max<int>(std::bit_width(task.span()), 1);
  // More buckets than rows would cost more than another pass.
  const int affordable = std::max<int>(std::bit_width(static_cast<uint64_t>(rows)) - 1, 4);
  const int passes = bits <= std::min(affordable, kMaxOnlyDigitBits)
                         ? 1
                         : static_cast<int>(CeilDiv(bits, std::min(affordable, kMaxDigitBits)));
  const bool narrow = task.span() <= uint64_t{std::numeric_limits<int32_t>::max()};
  Sort sort = {
      .task_number = task_number,
      .scatter = {.keys = task.keys,
                  .digit = {task.low, 0, static_cast<int>(CeilDiv(bits, passes))},
                  .payloads = Carries(task) ? task.values : nullptr,
                  .payload_bytes = Carries(task) ? SizeOf(task.value_dtype) : 8,
                  .to_key_dtype = narrow ? DType::kInt32 : DType::kInt64},
      .passes = passes,
      .tiles = std::min(CeilDiv(rows, kShortestTile), kTilesPerThread * context.pool.threads())};
  Runner& runner = context.runner;
  sort.places = runner.Scratch<uint32_t>(sort.tiles * sort.buckets());
  sort.buffers = BuffersIfWorthwhile(sort.scatter, context);
  const int64_t payload_bytes = rows * sort.scatter.payload_bytes;
  sort.scatter.to_payloads = runner.ScratchBytes(payload_bytes);
  if (passes > 1) {
    const int64_t key_bytes = rows * SizeOf(sort.scatter.to_key_dtype);
    sort.scatter.to_keys = runner.ScratchBytes(key_bytes);
    sort.spare = {runner.ScratchBytes(key_bytes), runner.ScratchBytes(payload_bytes)};
  }
  return sort;
}

void CountDigits(const Sort& sort, int64_t tile) {
  uint32_t* counts = sort.places + tile * sort.buckets();
  std::fill_n(counts, sort.buckets(), 0);
  VisitKeys(sort.scatter.keys, [&](const auto* keys) {
    const cpu::Digit digit = sort.scatter.digit;
    // One core reads two streams from memory faster than one.
    const int64_t rows = sort.TileBegin(tile + 1) - sort.TileBegin(tile);
    const auto* early = keys + sort.TileBegin(tile);
    const auto* late = early + rows / 2;
    for (int64_t i = 0; i < rows / 2; ++i) {
      const size_t buckets[] = {digit.Of(early[i]), digit.Of(late[i])};
      ++counts[buckets[0]];
      ++counts[buckets[1]];
    }
    if (rows % 2 != 0) ++counts[digit.Of(early[rows - 1])];
  });
}

void PlaceDigits(const Sort& sort) {
  uint32_t place = 0;
  for (int64_t bucket = 0; bucket < sort.buckets(); ++bucket) {
    for (int64_t tile = 0; tile < sort.tiles; ++tile) {
      place += std::exchange(sort.places[tile * sort.buckets() + bucket], place);
    }
  }
}

void ScatterTile(const Sort& sort, int64_t tile, int worker) {
  std::byte* buffer =
      sort.buffers ? sort.buffers + worker * cpu::ScatterBufferBytes(sort.scatter.digit) : nullptr;
  cpu::ScatterRows(sort.scatter, sort.TileBegin(tile), sort.TileBegin(tile + 1),
                   sort.places + tile * sort.buckets(), buffer);
}

void RunPass(std::span<const Sort> sorts, cpu::Context& context) {
  const WorkList<Sort> tiles(context.runner, sorts,
                             [](const Sort& sort) { return sort.passes > 0 ? sort.tiles : 0; });
  context.Start(tiles.items, [&](int64_t tile, int /*worker*/) {
    CountDigits(tiles[tile].task, tiles[tile].number);
  });
  for (const Sort& sort : sorts) {
    if (sort.passes > 0) PlaceDigits(sort);
  }
  context.Start(tiles.items, [&](int64_t tile, int worker) {
    ScatterTile(tiles[tile].task, tiles[tile].number, worker);
  });
}

// After the only pass, the last tile's places are where the buckets end. Returns the count.
int64_t ListBuckets(const Sort& sort, int64_t low, const Groups& groups) {
  const uint32_t* ends = sort.places + (sort.tiles - 1) * sort.buckets();
  int64_t count = 0;
  groups.offsets[0] = 0;
  for (int64_t bucket = 0; bucket < sort.buckets(); ++bucket) {
    if (ends[bucket] == groups.offsets[count]) continue;
    groups.keys[count] = low + bucket;
    groups.offsets[++count] = ends[bucket];
  }
  return count;
}

}  // namespace

void Launch(const GroupRows& args, cpu::Context& context) {
  std::vector<Sort> sorts;
  std::vector<cpu::RunsTask> runs;
  for (size_t i = 0; i < args.tasks.size(); ++i) {
    const GroupTask& task = args.tasks[i];
    args.groups[i] = {context.runner.Scratch<int64_t>(task.max_groups()),
                      context.runner.Scratch<int64_t>(task.max_groups() + 1)};
    if (task.sort) {
      sorts.push_back(PlanSort(task, i, context));
    } else {
      runs.push_back({task.keys, args.groups[i], args.counts + i});
    }
  }

  const auto unfinished = [](const Sort& sort) { return sort.passes > 0; };
  while (std::ranges::any_of(sorts, unfinished)) {
    RunPass(sorts, context);
    for (Sort& sort : sorts) {
      if (unfinished(sort)) sort.Advance();
    }
  }

  for (const Sort& sort : sorts) {
    const size_t i = sort.task_number;
    if (Carries(args.tasks[i])) {
      args.groups[i].values = sort.scatter.payloads;
      args.groups[i].value_dtype = args.tasks[i].value_dtype;
    } else {
      args.groups[i].order = static_cast<const int64_t*>(sort.scatter.payloads);
    }
    if (sort.scatter.keys.data == nullptr) {
      args.counts[i] = ListBuckets(sort, args.tasks[i].low, args.groups[i]);
    } else {
      runs.push_back({sort.scatter.keys, args.groups[i], args.counts + i, args.tasks[i].low});
    }
  }
  cpu::FindRuns(runs, context);
}

}  // namespace vecreduce::kernels
