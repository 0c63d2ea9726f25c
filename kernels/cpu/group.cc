// A stable radix sort from the lowest digit. Each pass counts the digits of each tile of rows,
// turns the counts into places, and scatters. Keys that lie close together need one pass, which
// moves no keys and whose counts are the groups.
#include "kernels/group.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

#include "kernels/cpu/context.h"
#include "kernels/cpu/key_runs.h"
#include "kernels/work_list.h"

namespace vecreduce::kernels {
namespace {

// A scatter keeps a cache line open for each bucket of each array that it writes.
constexpr int kMaxOnlyDigitBits = 15;
constexpr int kMaxDigitBits = 12;
constexpr int64_t kShortestTile = 64 << 10;
constexpr int64_t kTilesPerThread = 2;

struct Columns {
  void* keys = nullptr;
  void* payloads = nullptr;
};

// One task's sort, as it stands before a pass.
struct Sort {
  size_t task_number;
  Keys keys;
  int64_t low;
  const void* payloads;  // null: the rows' numbers
  int payload_bytes;

  int passes;  // still to come
  int shift = 0;
  int digit_bits;
  int64_t tiles;
  uint32_t* places;  // [tiles, buckets]
  Columns to;
  Columns spare;

  int64_t buckets() const { return int64_t{1} << digit_bits; }
  int64_t TileBegin(int64_t tile) const { return keys.rows * tile / tiles; }

  auto Digit() const {
    return [low = static_cast<uint64_t>(low), shift = shift, mask = buckets() - 1](int64_t key) {
      return ((static_cast<uint64_t>(key) - low) >> shift) & mask;
    };
  }

  void Advance() {
    keys.data = to.keys;
    payloads = to.payloads;
    std::swap(to, spare);
    shift += digit_bits;
    --passes;
  }
};

bool Carries(const GroupTask& task) { return task.value_bytes >= 4; }

Sort PlanSort(const GroupTask& task, size_t task_number, cpu::Context& context) {
  const int64_t rows = task.keys.rows;
  const int bits = std::max<int>(std::bit_width(task.span()), 1);
  // More buckets than rows would cost more than another pass.
  const int affordable = std::max<int>(std::bit_width(static_cast<uint64_t>(rows)) - 1, 4);
  const int passes = bits <= std::min(affordable, kMaxOnlyDigitBits)
                         ? 1
                         : static_cast<int>(CeilDiv(bits, std::min(affordable, kMaxDigitBits)));
  Sort sort = {
      .task_number = task_number,
      .keys = task.keys,
      .low = task.low,
      .payloads = Carries(task) ? task.values : nullptr,
      .payload_bytes = Carries(task) ? task.value_bytes : 8,
      .passes = passes,
      .digit_bits = static_cast<int>(CeilDiv(bits, passes)),
      .tiles = std::min(CeilDiv(rows, kShortestTile), kTilesPerThread * context.pool.threads())};
  Runner& runner = context.runner;
  sort.places = runner.Scratch<uint32_t>(sort.tiles * sort.buckets());
  sort.to.payloads = runner.ScratchBytes(rows * sort.payload_bytes);
  if (passes > 1) {
    const int64_t key_bytes = rows * SizeOf(task.keys.dtype);
    sort.to.keys = runner.ScratchBytes(key_bytes);
    sort.spare = {runner.ScratchBytes(key_bytes), runner.ScratchBytes(rows * sort.payload_bytes)};
  }
  return sort;
}

void CountDigits(const Sort& sort, int64_t tile) {
  uint32_t* counts = sort.places + tile * sort.buckets();
  std::fill_n(counts, sort.buckets(), 0);
  VisitKeys(sort.keys, [&, digit = sort.Digit()](const auto* keys) {
    const int64_t end = sort.TileBegin(tile + 1);
    for (int64_t row = sort.TileBegin(tile); row < end; ++row) ++counts[digit(keys[row])];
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

template <typename Payload, typename Key>
void Scatter(const Sort& sort, int64_t tile, const Key* keys) {
  // The hardware's prefetcher cannot follow this many streams.
  constexpr int kLineBytes = 64;
  uint32_t* places = sort.places + tile * sort.buckets();
  const auto* payloads = static_cast<const Payload*>(sort.payloads);
  auto* to_payloads = static_cast<Payload*>(sort.to.payloads);
  auto* to_keys = static_cast<Key*>(sort.to.keys);
  const auto digit = sort.Digit();
  const int64_t end = sort.TileBegin(tile + 1);
  for (int64_t row = sort.TileBegin(tile); row < end; ++row) {
    const Key key = keys[row];
    const size_t place = places[digit(key)]++;
    to_payloads[place] = payloads != nullptr ? payloads[row] : static_cast<Payload>(row);
    __builtin_prefetch(to_payloads + place + kLineBytes / sizeof(Payload), 1);
    if (to_keys == nullptr) continue;
    to_keys[place] = key;
    __builtin_prefetch(to_keys + place + kLineBytes / sizeof(Key), 1);
  }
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
  context.Start(tiles.items, [&](int64_t tile, int /*worker*/) {
    const auto found = tiles[tile];
    VisitKeys(found.task.keys, [&](const auto* keys) {
      if (found.task.payload_bytes == 4) return Scatter<uint32_t>(found.task, found.number, keys);
      Scatter<int64_t>(found.task, found.number, keys);
    });
  });
}

// After the only pass, the last tile's places are where the buckets end. Returns the count.
int64_t ListBuckets(const Sort& sort, const Groups& groups) {
  const uint32_t* ends = sort.places + (sort.tiles - 1) * sort.buckets();
  int64_t count = 0;
  groups.offsets[0] = 0;
  for (int64_t bucket = 0; bucket < sort.buckets(); ++bucket) {
    if (ends[bucket] == groups.offsets[count]) continue;
    groups.keys[count] = sort.low + bucket;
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
      args.groups[i].values = sort.payloads;
    } else {
      args.groups[i].order = static_cast<const int64_t*>(sort.payloads);
    }
    if (sort.keys.data == nullptr) {
      args.counts[i] = ListBuckets(sort, args.groups[i]);
    } else {
      runs.push_back({sort.keys, args.groups[i], args.counts + i});
    }
  }
  cpu::FindRuns(runs, context);
}

}  // namespace vecreduce::kernels
