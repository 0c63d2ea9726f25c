// One radix sort serves all tasks. A row's sort key is its task's number above its own key's
// distance from the task's least. That nearly always fits a word of 32 bits; if not, it is sorted a
// word at a time, from the lowest.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

#include "kernels/core/cuda/context.h"
#include "kernels/core/cuda/sort_pairs.h"
#include "kernels/core/work_list.h"
#include "kernels/group/cuda/key_runs.h"
#include "kernels/group/group.h"

namespace vecreduce::kernels {
namespace {

using cuda::Pairs;
using cuda::RunsTask;

constexpr int kThreads = 256;
constexpr int kWordBits = 32;
// Each task is padded to whole quads of rows, which keeps its sorted values aligned. The padding
// has the task's greatest key, so it stays at the end.
constexpr int kQuad = kTensorAlignment / sizeof(uint32_t);

struct SortTask {
  Keys keys;
  int64_t low;
  int64_t high;
  const void* values;  // the payload; if null, it is the row's number among all tasks' rows
  DType value_dtype;
  int64_t* order;        // unless `values`
  int64_t* sorted_keys;  // if the last word sorted does not hold all of the key

  __device__ int64_t KeyAt(int64_t row) const {
    const int64_t last = keys.rows - 1;
    const int64_t key =
        VisitKeys(keys, [&](auto* data) -> int64_t { return __ldg(data + min(row, last)); });
    return row > last ? high : key;
  }

  // As FLOAT32 or INT32.
  __device__ uint32_t ValueAt(int64_t row) const {
    return VisitDType(value_dtype, [&]<typename Stored>(Stored /*type*/) {
      using Word = std::conditional_t<std::is_integral_v<Stored>, int32_t, float>;
      return std::bit_cast<uint32_t>(Cast<Word>(static_cast<const Stored*>(values)[row]));
    });
  }
};

// An item for each quad.
struct KeyWords {
  WorkList<SortTask> quads;
  int key_bits;

  __device__ uint32_t Word(const SortTask& task, int64_t key, int shift) const {
    const uint64_t distance = static_cast<uint64_t>(key) - static_cast<uint64_t>(task.low);
    const auto number = static_cast<__uint128_t>(&task - quads.tasks);
    return static_cast<uint32_t>((number << key_bits | distance) >> shift);
  }
};

__device__ int64_t ThreadNumber() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

// A thread for each quad.
__global__ void __launch_bounds__(kThreads) PackFirstWord(KeyWords rows, Pairs pairs) {
  const int64_t quad = ThreadNumber();
  if (quad >= rows.quads.items) return;
  const auto found = rows.quads[quad];
  const SortTask& task = found.task;
  uint32_t payloads[kQuad];
  int64_t keys[kQuad];
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    const int64_t row = found.number * kQuad + i;
    payloads[i] = task.values != nullptr ? task.ValueAt(min(row, task.keys.rows - 1))
                                         : static_cast<uint32_t>(quad * kQuad + i);
    keys[i] = task.KeyAt(row);
  }
  const auto word = [&](int i) { return rows.Word(task, keys[i], 0); };
  reinterpret_cast<uint4*>(pairs.keys)[quad] = {word(0), word(1), word(2), word(3)};
  reinterpret_cast<uint4*>(pairs.payloads)[quad] = {payloads[0], payloads[1], payloads[2],
                                                    payloads[3]};
}

// A thread for each row, here and below.
__global__ void __launch_bounds__(kThreads) PackLaterWord(KeyWords rows, Pairs pairs, int shift) {
  const int64_t place = ThreadNumber();
  if (place >= rows.quads.items * kQuad) return;
  const uint32_t row = pairs.payloads[place];
  const auto found = rows.quads[row / kQuad];
  const int64_t key = found.task.KeyAt(found.number * kQuad + row % kQuad);
  pairs.keys[place] = rows.Word(found.task, key, shift);
}

__global__ void __launch_bounds__(kThreads) WriteOrder(KeyWords rows, const uint32_t* payloads) {
  const int64_t place = ThreadNumber();
  if (place >= rows.quads.items * kQuad) return;
  const auto found = rows.quads[place / kQuad];
  const SortTask& task = found.task;
  const int64_t own_place = found.number * kQuad + place % kQuad;
  if (task.order == nullptr || own_place >= task.keys.rows) return;
  const int64_t row = payloads[place] - (place - own_place);
  task.order[own_place] = row;
  if (task.sorted_keys != nullptr) task.sorted_keys[own_place] = task.KeyAt(row);
}

unsigned BlocksFor(int64_t threads) { return CeilDiv(threads, kThreads); }

Pairs SortRows(const KeyWords& rows, int bits, cuda::Context& context) {
  const int64_t count = rows.quads.items * kQuad;
  const auto words = [&] { return context.runner.Scratch<uint32_t>(count); };
  Pairs pairs = {words(), words()};
  Pairs spare = {words(), words()};
  context.Start(PackFirstWord, BlocksFor(rows.quads.items), kThreads, 0, rows, pairs);
  for (int shift = 0; shift < bits; shift += kWordBits) {
    if (shift > 0) context.Start(PackLaterWord, BlocksFor(count), kThreads, 0, rows, pairs, shift);
    cuda::SortPairs(pairs, spare, count, std::min(bits - shift, kWordBits), context);
  }
  return pairs;
}

// Sorts the tasks numbered in `chosen`, and points their groups and runs at the results.
void SortTogether(const GroupRows& args, const std::vector<size_t>& chosen,
                  std::vector<RunsTask>& runs, cuda::Context& context) {
  int key_bits = 0;
  for (size_t i : chosen) key_bits = std::max<int>(key_bits, std::bit_width(args.tasks[i].span()));
  const int bits = key_bits + static_cast<int>(std::bit_width(chosen.size() - 1));
  const bool one_word = bits <= kWordBits;

  std::vector<SortTask> tasks;
  for (size_t i : chosen) {
    const GroupTask& task = args.tasks[i];
    const bool carries = one_word && task.values != nullptr && SizeOf(task.value_dtype) <= 4;
    const auto column = [&] { return context.runner.Scratch<int64_t>(task.keys.rows); };
    tasks.push_back({task.keys, task.low, task.high, carries ? task.values : nullptr,
                     task.value_dtype, carries ? nullptr : column(),
                     one_word ? nullptr : column()});
  }
  const auto quads_of = [](const SortTask& task) { return CeilDiv(task.keys.rows, kQuad); };
  const KeyWords rows = {WorkList<SortTask>(context.runner, tasks, quads_of), key_bits};
  Pairs sorted = SortRows(rows, bits, context);
  if (std::ranges::any_of(tasks, [](const SortTask& task) { return task.order != nullptr; })) {
    context.Start(WriteOrder, BlocksFor(rows.quads.items * kQuad), kThreads, 0, rows,
                  sorted.payloads);
  }

  for (size_t t = 0; t < tasks.size(); ++t) {
    const SortTask& task = tasks[t];
    args.groups[chosen[t]].order = task.order;
    args.groups[chosen[t]].values = task.values != nullptr ? sorted.payloads : nullptr;
    args.groups[chosen[t]].value_dtype =
        IsFloat(task.value_dtype) ? DType::kFloat32 : DType::kInt32;
    RunsTask& run = runs[chosen[t]];
    run.keys = {task.sorted_keys, DType::kInt64, task.keys.rows};
    if (one_word) {
      run.keys = {sorted.keys, DType::kInt32, task.keys.rows};
      run.base = task.low;
      run.mask = (int64_t{1} << key_bits) - 1;
    }
    sorted.keys += quads_of(task) * kQuad;
    sorted.payloads += quads_of(task) * kQuad;
  }
}

}  // namespace

void Launch(const GroupRows& args, cuda::Context& context) {
  std::vector<RunsTask> runs;
  std::vector<size_t> chosen;
  int64_t chosen_rows = 0;
  for (size_t i = 0; i < args.tasks.size(); ++i) {
    const GroupTask& task = args.tasks[i];
    Groups& groups = args.groups[i];
    groups = {context.runner.Scratch<int64_t>(task.max_groups()),
              context.runner.Scratch<int64_t>(task.max_groups() + 1)};
    runs.push_back({.keys = task.keys, .run_keys = groups.keys, .run_offsets = groups.offsets});
    if (!task.sort) continue;
    if (chosen_rows + task.keys.rows > kMaxSortedRows) {
      SortTogether(args, chosen, runs, context);
      chosen.clear();
      chosen_rows = 0;
    }
    chosen.push_back(i);
    chosen_rows += RoundUp(task.keys.rows, kQuad);
  }
  if (!chosen.empty()) SortTogether(args, chosen, runs, context);
  cuda::FindRuns(runs, args.counts, context);
}

}  // namespace vecreduce::kernels
