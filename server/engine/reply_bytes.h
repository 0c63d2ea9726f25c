#pragma once

#include <algorithm>
#include <cstdint>

#include "base/dtype.h"

namespace vecreduce::ops {

// What one element counts against the limit on a reply. Lists hold floats in at least 4 bytes and
// integers in 8.
constexpr int64_t ReplyBytesPerElement(DType dtype, bool raw) {
  return raw ? SizeOf(dtype) : std::max(SizeOf(dtype), IsFloat(dtype) ? 4 : 8);
}

}  // namespace vecreduce::ops
