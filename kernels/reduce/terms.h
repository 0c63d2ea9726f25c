// Tasks for kernels/core/for_each.h.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/reduce/run.h"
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
    Write<int64_t>(item);
  }

  template <typename T>
  VR_HOST_DEVICE void Write(int64_t item) const {
    const int64_t items_per_vector = CeilDiv(length(), kRowsPerItem);
    const int64_t column = item % from.inner;
    const int64_t segment = item / from.inner / items_per_vector;
    const int64_t begin = item / from.inner % items_per_vector * kRowsPerItem;
    const int64_t end = std::min(begin + kRowsPerItem, length());
    using Weights = SegmentedTask::Weights;
    T* vector = static_cast<T*>(terms) + (segment * from.inner + column) * length();
    for (int64_t position = begin; position < end; ++position) {
      const int64_t row = segment * length() + position;
      const int64_t at = row * from.inner + column;
      reduce::Element<T> element{0, static_cast<const T*>(from.input)[at]};
      if (from.weights != nullptr) {
        const int64_t unless_each = from.weights_layout == Weights::kPerRow ? row : position;
        const bool each = from.weights_layout == Weights::kPerElement;
        element.weight = static_cast<const T*>(from.weights)[each ? at : unless_each];
      }
      vector[position] = element.Term(from);
    }
  }
};

}  // namespace vecreduce::kernels
