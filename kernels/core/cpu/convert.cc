#include "kernels/core/cpu/convert.h"

#include <algorithm>

#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/core/cpu/convert.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;  // NOLINT(misc-unused-alias-decls): on some targets

// Highway's portable FLOAT16 conversions neither round to nearest nor keep infinities, so only
// targets with instructions for them use it.

void WidenFloat16(const Float16* in, int64_t count, float* out) {
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  const hn::ScalableTag<float> d;
  const hn::Rebind<hwy::float16_t, decltype(d)> halves;
  for (constexpr int64_t kStep = hn::MaxLanes(d); i + kStep <= count; i += kStep) {
    const auto* from = reinterpret_cast<const hwy::float16_t*>(in + i);
    hn::StoreU(hn::PromoteTo(d, hn::LoadU(halves, from)), d, out + i);
  }
#endif
  for (; i < count; ++i) out[i] = static_cast<float>(in[i]);
}

void NarrowFloat16(const float* in, int64_t count, Float16* out) {
  int64_t i = 0;
#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
  const hn::ScalableTag<float> d;
  const hn::Rebind<hwy::float16_t, decltype(d)> halves;
  for (constexpr int64_t kStep = hn::MaxLanes(d); i + kStep <= count; i += kStep) {
    auto* to = reinterpret_cast<hwy::float16_t*>(out + i);
    hn::StoreU(hn::DemoteTo(halves, hn::LoadU(d, in + i)), halves, to);
  }
#endif
  for (; i < count; ++i) out[i] = Float16(in[i]);
}

// The compiler makes a vector loop of this.
void WidenFloat32(const float* in, int64_t count, double* out) {
  for (int64_t i = 0; i < count; ++i) out[i] = in[i];
}

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {

HWY_EXPORT(WidenFloat16);
HWY_EXPORT(NarrowFloat16);
HWY_EXPORT(WidenFloat32);

template <typename T>
void ReadAs(const void* tensor, DType dtype, int64_t first, int64_t count, T* out) {
  VisitDType(dtype, [&]<typename From>(From) {
    const From* in = static_cast<const From*>(tensor) + first;
    if constexpr (std::is_same_v<From, T>) {
      std::copy_n(in, count, out);
    } else if constexpr (std::is_same_v<From, Float16> && std::is_same_v<T, float>) {
      HWY_DYNAMIC_DISPATCH(WidenFloat16)(in, count, out);
    } else if constexpr (std::is_same_v<From, float> && std::is_same_v<T, double>) {
      HWY_DYNAMIC_DISPATCH(WidenFloat32)(in, count, out);
    } else {
      std::transform(in, in + count, out, [](From value) { return Cast<T>(value); });
    }
  });
}

template <typename T>
void WriteAs(const T* values, int64_t count, void* tensor, DType dtype, int64_t first) {
  if (dtype == kDTypeOf<T>) {
    std::copy_n(values, count, static_cast<T*>(tensor) + first);
  } else if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::kFloat16) {
      HWY_DYNAMIC_DISPATCH(NarrowFloat16)(values, count, static_cast<Float16*>(tensor) + first);
    } else {
      std::transform(values, values + count, static_cast<BFloat16*>(tensor) + first,
                     [](float value) { return BFloat16(value); });
    }
  }
}

template void ReadAs(const void*, DType, int64_t, int64_t, float*);
template void ReadAs(const void*, DType, int64_t, int64_t, double*);
template void ReadAs(const void*, DType, int64_t, int64_t, int64_t*);
template void WriteAs(const float*, int64_t, void*, DType, int64_t);
template void WriteAs(const double*, int64_t, void*, DType, int64_t);

}  // namespace vecreduce::kernels::cpu
#endif
