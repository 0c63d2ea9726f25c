// How scores read their vectors: in place, whatever the dtype.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/dtype.h"
#include "kernels/core/convert.h"

namespace vecreduce::kernels {

// Aligned to its elements only. It is FLOAT64 only if the scores are.
struct VectorRef {
  const std::byte* data;
  DType dtype;
};

// An integer that T cannot hold becomes NaN and not a neighbour, which puts its pairs in doubt.
template <typename T, typename Element>
VR_HOST_DEVICE T ExactOrNan(Element element) {
  const T value = Cast<T>(element);
  if constexpr (std::is_integral_v<Element> && sizeof(Element) >= sizeof(T)) {
    Element back = 0;
    if (!Convert(value, back) || back != element) return std::numeric_limits<T>::quiet_NaN();
  }
  return value;
}

template <typename T>
VR_HOST_DEVICE T ElementOf(VectorRef vector, int64_t i) {
  return VisitDType(vector.dtype, [&]<typename Element>(Element) {
    return ExactOrNan<T>(reinterpret_cast<const Element*>(vector.data)[i]);
  });
}

}  // namespace vecreduce::kernels
