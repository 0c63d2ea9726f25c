// Conversion between element types, with the API's rule on what fits.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/dtype.h"
#include "base/portable.h"

namespace vecreduce::kernels {

// Truncates, and sets the last bit if anything was lost. Rounding the result to 16 bits is then the
// same as rounding `value` once.
VR_HOST_DEVICE float RoundToOdd(double value) {
  const auto nearest = static_cast<float>(value);
  if (nearest == value || std::isnan(value)) return nearest;
  const bool rounded_outwards = std::abs(nearest) > std::abs(value);
  return std::bit_cast<float>((std::bit_cast<uint32_t>(nearest) - (rounded_outwards ? 1U : 0U)) |
                              1U);
}

// Rounds to nearest. False if an integer cannot hold `value`, or if a finite one became infinite.
template <typename To, typename From>
VR_HOST_DEVICE bool Convert(From value, To& out) {
  if constexpr (std::is_same_v<To, From>) {
    out = value;
    return true;
  } else if constexpr (kIsHalf<From>) {
    return Convert(static_cast<float>(value), out);
  } else if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) {
    out = static_cast<To>(value);
    return static_cast<int64_t>(out) == static_cast<int64_t>(value);
  } else if constexpr (std::is_integral_v<To>) {
    // Both bounds are zero or powers of two, and so exact.
    constexpr auto kLowest = static_cast<From>(std::numeric_limits<To>::min());
    constexpr auto kBeyond = static_cast<From>(uint64_t{1} << std::numeric_limits<To>::digits);
    out = value >= kLowest && value < kBeyond ? static_cast<To>(value) : To{0};
    return static_cast<From>(out) == value;
  } else if constexpr (std::is_same_v<To, double> ||
                       (std::is_same_v<To, float> && std::is_integral_v<From>)) {
    out = static_cast<To>(value);
    return true;
  } else {
    if constexpr (kIsHalf<To> && !std::is_same_v<From, float>) {
      out = To(RoundToOdd(static_cast<double>(value)));
    } else {
      out = static_cast<To>(value);
    }
    return !std::isinf(Cast<double>(out)) || std::isinf(static_cast<double>(value));
  }
}

// Whether Convert can ever return false.
constexpr bool ConversionMayFail(DType from, DType to) {
  if (from == to || to == DType::kFloat64) return false;
  if (to == DType::kFloat32) return from == DType::kFloat64;
  return to != DType::kInt64 || IsFloat(from);
}

}  // namespace vecreduce::kernels
