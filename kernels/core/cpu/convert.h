// Converts runs of elements between a tensor's dtype and the type that a kernel computes in.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "base/dtype.h"

namespace vecreduce::kernels::cpu {

template <typename T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kFloat32
                                  : std::is_same_v<T, double> ? DType::kFloat64
                                                              : DType::kInt64;

// Reads `count` elements of `tensor`, from element `first` on. T is float, double or int64_t.
template <typename T>
void ReadAs(const void* tensor, DType dtype, int64_t first, int64_t count, T* out);

// Writes `count` elements of `tensor`, whose dtype is T's own or, for float, a 16-bit float.
template <typename T>
void WriteAs(const T* values, int64_t count, void* tensor, DType dtype, int64_t first);

// Which operand's payload a NaN carries is not ours to fix, so results hold just one.
template <typename T>
T WithOneNan(T value) {
  if constexpr (std::is_integral_v<T>) return value;
  return std::isnan(value) ? std::numeric_limits<T>::quiet_NaN() : value;
}

}  // namespace vecreduce::kernels::cpu
