// Small steps whose items are independent, written once for both backends. Any number of tasks of
// one kind take one launch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/core/work_list.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels {

// Writes the terms of a SegmentedTask's vectors one vector after another, in the order of its
// results. Its dtype is that of the weights and the terms: kFloat32, kFloat64 or kInt64. With
// `offsets` its `inner` is 1; without, its segments are all whole.
struct WriteTermsTask {
  static constexpr int kRowsPerItem = 8;  // so that strided writes still fill memory sectors

  SegmentedTask from;
  void* terms;

  VR_HOST_DEVICE int64_t length() const {
    return from.offsets != nullptr ? from.rows : from.length;
  }

  int64_t items() const {
    if (from.rows == 0) return 0;
    return from.rows / length() * CeilDiv(length(), kRowsPerItem) * from.inner;
  }

  VR_HOST_DEVICE void Do(int64_t item) const {
    if (from.dtype == DType::kFloat32) return Write<float>(item);
    if (from.dtype == DType::kFloat64) return Write<double>(item);
    Write<uint64_t>(item);  // wraps
  }

  template <typename T>
  VR_HOST_DEVICE void Write(int64_t item) const {
    const int64_t items_per_vector = CeilDiv(length(), kRowsPerItem);
    const int64_t column = item % from.inner;
    const int64_t segment = item / from.inner / items_per_vector;
    const int64_t begin = item / from.inner % items_per_vector * kRowsPerItem;
    const int64_t end = std::min(begin + kRowsPerItem, length());
    const bool per_position = from.weights_layout == SegmentedTask::Weights::kPerPosition;
    T* vector = static_cast<T*>(terms) + (segment * from.inner + column) * length();
    for (int64_t position = begin; position < end; ++position) {
      const int64_t at = (segment * length() + position) * from.inner + column;
      T term = static_cast<const T*>(from.input)[at];
      if (from.weights != nullptr)
        term *= static_cast<const T*>(from.weights)[per_position ? position : at];
      vector[position] = term;
    }
  }
};

// Lists the keys of groups that were found, or, with `offsets`, every group from 0 up to `groups`.
struct ListGroupsTask {
  static constexpr int kGroupsPerItem = 8;  // which share one binary search

  int64_t found;
  const int64_t* found_keys;     // [found]; with `offsets`, rising and below `groups`
  const int64_t* found_offsets;  // [found + 1]

  int64_t groups;
  int64_t* keys;     // [groups]
  int64_t* offsets;  // [groups + 1], or null

  int64_t items() const {
    return offsets == nullptr ? groups : CeilDiv(groups + 1, kGroupsPerItem);
  }

  VR_HOST_DEVICE void Do(int64_t item) const {
    if (offsets == nullptr) {
      keys[item] = found_keys[item];
      return;
    }
    const int64_t begin = item * kGroupsPerItem;
    int64_t next = CountWhile(found, [&](int64_t i) { return found_keys[i] < begin; });
    for (int64_t group = begin; group < begin + kGroupsPerItem && group <= groups; ++group) {
      offsets[group] = found_offsets[next];
      if (group < groups) keys[group] = group;
      if (next < found && found_keys[next] == group) ++next;
    }
  }
};

// Writes the `lengths` of a SegmentedTask that has no columns to walk.
struct CountRowsTask {
  SegmentedTask of;

  int64_t items() const { return of.segments; }

  VR_HOST_DEVICE void Do(int64_t segment) const {
    of.lengths[segment] = of.offsets != nullptr
                              ? of.offsets[segment + 1] - of.offsets[segment]
                              : std::min(of.length, of.rows - segment * of.length);
  }
};

template <typename Task>
struct ForEach {
  std::span<const Task> tasks;
};

// Instantiated for the tasks above and those of score_features.h.
template <typename Task>
void Launch(const ForEach<Task>& args, cpu::Context& context);
template <typename Task>
void Launch(const ForEach<Task>& args, cuda::Context& context);

}  // namespace vecreduce::kernels
