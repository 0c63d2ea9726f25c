// Brings rows with equal keys together, for ReduceByKey. Launches do not grow with the tasks.
#pragma once

#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/core/rank.h"

namespace vecreduce::kernels {

struct Keys {
  const void* data = nullptr;
  DType dtype = DType::kInt64;  // or kInt32
  int64_t rows = 0;

  VR_HOST_DEVICE int64_t At(int64_t row) const {
    if (dtype == DType::kInt32) return static_cast<const int32_t*>(data)[row];
    return static_cast<const int64_t*>(data)[row];
  }
};

// Calls `visit` with a pointer to the keys in their own type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Visitor>
VR_HOST_DEVICE decltype(auto) VisitKeys(const Keys& keys, Visitor&& visit) {
  if (keys.dtype == DType::kInt32) return visit(static_cast<const int32_t*>(keys.data));
  return visit(static_cast<const int64_t*>(keys.data));
}

// Every field starts at 0 and only grows, so summaries merge by taking the greater of each.
struct KeySummary {
  uint64_t low_key;
  uint64_t high_key;
  uint64_t falls;  // 1 if some key is less than the one before it

  static VR_HOST_DEVICE KeySummary Of(int64_t low, int64_t high, bool falls) {
    return {RankKey(low, /*smallest=*/false), RankKey(high, /*smallest=*/true), falls ? 1U : 0U};
  }

  // Of one key or more.
  int64_t low() const { return ScoreOfKey<int64_t>(low_key, /*smallest=*/false); }
  int64_t high() const { return ScoreOfKey<int64_t>(high_key, /*smallest=*/true); }
};

// One launch.
struct SummarizeKeys {
  std::span<const Keys> tasks;
  KeySummary* summaries;  // one for each task
};

void Launch(const SummarizeKeys& args, cpu::Context& context);
void Launch(const SummarizeKeys& args, cuda::Context& context);

// Rows are numbered in 32 bits while they are sorted.
inline constexpr int64_t kMaxSortedRows = int64_t{1} << 31;

// What a task needs at most, on either backend.
inline constexpr int64_t kGroupScratchBytesPerRow = 56;

struct GroupTask {
  Keys keys;
  // Sort the rows by key, stably. Otherwise each run of equal neighbours is a group.
  bool sort = false;
  // With `sort`: the least and the greatest key. Only the bits that tell them apart are sorted.
  int64_t low = 0;
  int64_t high = 0;
  // Optional: one value for each row. Some dtypes can ride through the sort in place of the rows'
  // numbers, which saves gathering them afterwards.
  const void* values = nullptr;
  DType value_dtype = DType::kFloat32;

  uint64_t span() const { return static_cast<uint64_t>(high) - static_cast<uint64_t>(low); }
  int64_t max_groups() const {
    const bool few_keys = sort && span() < static_cast<uint64_t>(keys.rows);
    return few_keys ? static_cast<int64_t>(span()) + 1 : keys.rows;
  }
};

// Where a task's results will be, in scratch.
struct Groups {
  int64_t* keys = nullptr;     // [groups]
  int64_t* offsets = nullptr;  // [groups + 1], into the sorted rows
  // With `sort`, one of these: the values in sorted order, or the row behind each sorted row.
  const void* values = nullptr;
  const int64_t* order = nullptr;
  DType value_dtype = DType::kFloat32;  // the task's, or a wider one
};

struct GroupRows {
  std::span<const GroupTask> tasks;
  std::span<Groups> groups;  // one for each task, set before Launch returns
  int64_t* counts;           // the number of groups in each task
};

void Launch(const GroupRows& args, cpu::Context& context);
void Launch(const GroupRows& args, cuda::Context& context);

}  // namespace vecreduce::kernels
