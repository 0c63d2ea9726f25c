// A task for for_each.h: repeats a row-major tensor along its axes of size 1, as NumPy broadcasts.
#pragma once

#include <array>
#include <cstdint>

#include "base/portable.h"
#include "kernels/core/for_each.h"

namespace vecreduce::kernels {

struct BroadcastTask {
  const void* from;
  void* to;
  int element_bytes;  // 4 or 8
  int64_t elements;   // of `to`
  int rank;
  std::array<int64_t, 8> from_shape = {};
  std::array<int64_t, 8> to_shape = {};

  int64_t items() const { return elements; }

  VR_HOST_DEVICE void Do(int64_t item) const {
    int64_t source = 0;
    int64_t stride = 1;
    int64_t rest = item;
    for (int axis = 7; axis >= 0; --axis) {  // constant bounds keep the shapes in registers
      if (axis >= rank) continue;
      const int64_t above = axis > 0 ? rest / to_shape[axis] : 0;
      if (from_shape[axis] > 1) source += (rest - above * to_shape[axis]) * stride;
      stride *= from_shape[axis];
      rest = above;
    }
    if (element_bytes == 4) {
      static_cast<uint32_t*>(to)[item] = static_cast<const uint32_t*>(from)[source];
    } else {
      static_cast<uint64_t*>(to)[item] = static_cast<const uint64_t*>(from)[source];
    }
  }
};

}  // namespace vecreduce::kernels
