// Element types.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "base/portable.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace vecreduce {

// Numbered as in tensor.proto and on disk.
enum class DType : uint8_t {
  kFloat32 = 1,
  kFloat64 = 2,
  kFloat16 = 3,
  kBFloat16 = 4,
  kInt32 = 5,
  kInt64 = 6,
  kUint8 = 7,
  kInt8 = 8,
};

struct DTypeTraits {
  DType dtype;
  const char* name;  // as messages spell it
  int bytes;
  bool is_float;
};

inline constexpr DTypeTraits kDTypeTraits[] = {
    {DType::kFloat32, "FLOAT32", 4, true}, {DType::kFloat64, "FLOAT64", 8, true},
    {DType::kFloat16, "FLOAT16", 2, true}, {DType::kBFloat16, "BFLOAT16", 2, true},
    {DType::kInt32, "INT32", 4, false},    {DType::kInt64, "INT64", 8, false},
    {DType::kUint8, "UINT8", 1, false},    {DType::kInt8, "INT8", 1, false},
};

// One column of the table as four bits for each dtype, which a kernel reads with a shift.
template <auto kColumn>
inline constexpr uint64_t kPackedTrait = [] {
  uint64_t packed = 0;
  for (const DTypeTraits& row : kDTypeTraits) {
    packed |= static_cast<uint64_t>(row.*kColumn) << (4 * static_cast<int>(row.dtype));
  }
  return packed;
}();

VR_HOST_DEVICE constexpr int SizeOf(DType dtype) {
  return static_cast<int>(kPackedTrait<&DTypeTraits::bytes> >> (4 * static_cast<int>(dtype)) & 15);
}

VR_HOST_DEVICE constexpr bool IsFloat(DType dtype) {
  return (kPackedTrait<&DTypeTraits::is_float> >> (4 * static_cast<int>(dtype)) & 1) != 0;
}

constexpr const char* NameOf(DType dtype) {
  for (const DTypeTraits& row : kDTypeTraits) {
    if (row.dtype == dtype) return row.name;
  }
  return "UNSPECIFIED";
}

// IEEE binary16. Conversion from float rounds to nearest, ties to even.
struct Float16 {
  uint16_t bits;

  Float16() = default;

  VR_HOST_DEVICE explicit Float16(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const auto raw = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = raw & 0x7fff'ffffU;
    uint32_t half = 0;
    if (magnitude >= 0x4780'0000U) {  // 65536 and beyond
      half = magnitude > 0x7f80'0000U ? 0x7e00U : 0x7c00U;
    } else if (magnitude < 0x3880'0000U) {  // subnormal: adding 0.5 rounds at the right bit
      half = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f00'0000U;
    } else {
      half = (magnitude - 0x3800'0000U + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
    }
    bits = static_cast<uint16_t>(half | ((raw >> 16) & 0x8000U));
#endif
  }

  VR_HOST_DEVICE explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t sign = (bits & 0x8000U) << 16;
    const uint32_t shifted = (bits & 0x7fffU) << 13;
    if (shifted >= 0x0f80'0000U) return std::bit_cast<float>(sign | shifted | 0x7f80'0000U);
    return std::bit_cast<float>(sign | shifted) * 0x1p112F;
#endif
  }
};

// The top half of a float. Conversion from float rounds to nearest, ties to even.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;

  VR_HOST_DEVICE explicit BFloat16(float value) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(value));
#else
    const auto raw = std::bit_cast<uint32_t>(value);
    const bool nan = (raw & 0x7fff'ffffU) > 0x7f80'0000U;
    bits = static_cast<uint16_t>(nan ? 0x7fc0U : (raw + 0x7fffU + ((raw >> 16) & 1U)) >> 16);
#endif
  }

  VR_HOST_DEVICE explicit operator float() const {
    return std::bit_cast<float>(uint32_t{bits} << 16);
  }
};

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// static_cast that also takes the 16-bit floats, by way of float. It checks no range.
template <typename To, typename From>
VR_HOST_DEVICE To Cast(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (kIsHalf<To> || kIsHalf<From>) {
    return static_cast<To>(static_cast<float>(value));
  } else {
    return static_cast<To>(value);
  }
}

// Calls `visit` with a value of the C++ type behind `dtype`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Visitor>
VR_HOST_DEVICE constexpr decltype(auto) VisitDType(DType dtype, Visitor&& visit) {
  switch (dtype) {
    case DType::kFloat64:
      return visit(double{});
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kBFloat16:
      return visit(BFloat16{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kInt64:
      return visit(int64_t{});
    case DType::kUint8:
      return visit(uint8_t{});
    case DType::kInt8:
      return visit(int8_t{});
    case DType::kFloat32:
      break;
  }
  return visit(float{});
}

}  // namespace vecreduce
