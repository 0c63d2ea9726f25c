// Hopper's barriers, tensor copies and warpgroup products. Only sm_90a code may include this.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "base/dtype.h"
#include "kernels/search/cuda/filter_scan.cuh"

namespace vecreduce::kernels::cuda {

// An mbarrier in shared memory.
class Barrier {
 public:
  __device__ void Init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and keeps the phase open until copies have brought this many bytes.
  __device__ void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Returns once the phase of this parity is over.
  __device__ void Wait(uint32_t parity) {
    while (!TryWait(parity)) {
    }
  }

  // The same, but a phase that never ends faults the kernel after some seconds.
  __device__ void WaitOrTrap(uint32_t parity) {
    constexpr int64_t kPatienceCycles = int64_t{1} << 35;
    if (TryWait(parity)) return;
    const int64_t start = clock64();
    while (!TryWait(parity)) {
      if (clock64() - start > kPatienceCycles) __trap();
    }
  }

  __device__ uint32_t address() const { return SharedAddress(&word_); }

 private:
  __device__ bool TryWait(uint32_t parity) {
    uint32_t over = 0;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(over)
        : "r"(address()), "r"(parity)
        : "memory");
    return over != 0;
  }

  uint64_t word_;
};

// Makes initialized barriers visible to the copy engine.
__device__ inline void PublishBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Before CUDA 12.8, a copy can name the block's shared memory only as part of its cluster's.
#if CUDA_VERSION >= 12080
#define VR_OWN_SHARED "shared::cta"
#else
#define VR_OWN_SHARED "shared::cluster"
#endif

// Starts copying the box of `map` whose corner is at byte `x` of line `y`.
__device__ inline void CopyBox(void* to, const CUtensorMap& map, int x, int y, Barrier& barrier) {
  asm volatile("cp.async.bulk.tensor.2d." VR_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3}], [%4];" ::"r"(SharedAddress(to)),
               "l"(&map), "r"(x), "r"(y), "r"(barrier.address())
               : "memory");
}

// Describes to wgmma lines of 128 bytes, swizzled as CopyBox leaves them, from a multiple of 1,024
// bytes on. Adding 1 moves 16 bytes along the lines.
__device__ inline uint64_t DescribeLines(const void* lines) {
  constexpr uint64_t kUnusedLeadingOffset = uint64_t{1} << 16;
  constexpr uint64_t kEightLinesApart = uint64_t{1024 / 16} << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (SharedAddress(lines) & 0x3'ffffU) / 16 | kUnusedLeadingOffset | kEightLinesApart |
         kSwizzle128;
}

__device__ inline void BeginProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void CommitProducts() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once all but the last kPending commits are done.
template <int kPending>
__device__ void AwaitProducts() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of `products` across this point.
template <int kCount>
__device__ __forceinline__ void Pin(float (&products)[kCount]) {
#pragma unroll
  for (float& product : products) asm volatile("" : "+f"(product)::"memory");
}

// clang-format off
#define VR_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define VR_NAMES_32 VR_NAMES_8 \
  ", %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23" \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define VR_NAMES_64 VR_NAMES_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define VR_NAMES_128 VR_NAMES_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define VR_VALUES_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define VR_VALUES_8(i) VR_VALUES_4(i), VR_VALUES_4((i) + 4)
#define VR_VALUES_16(i) VR_VALUES_8(i), VR_VALUES_8((i) + 8)
#define VR_VALUES_32(i) VR_VALUES_16(i), VR_VALUES_16((i) + 16)
#define VR_VALUES_64(i) VR_VALUES_32(i), VR_VALUES_32((i) + 32)
#define VR_VALUES_128(i) VR_VALUES_64(i), VR_VALUES_64((i) + 64)
#define VR_WGMMA_OF(types, tail, columns, count, a, b, add)                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #add ", 0;"                               \
               "wgmma.mma_async.sync.aligned.m64n" #columns types                           \
               " {" VR_NAMES_##count "}, %" #a ", %" #b ", p, 1, 1" tail "; }"              \
               : VR_VALUES_##count(0) : "l"(rows), "l"(queries), "r"(accumulate))
#define VR_WGMMA(columns, ...)                                                              \
  if constexpr (kColumns == (columns) && kDType == DType::kFloat16)                         \
    VR_WGMMA_OF("k16.f32.f16.f16", ", 0, 0", columns, __VA_ARGS__);                         \
  if constexpr (kColumns == (columns) && kDType == DType::kBFloat16)                        \
    VR_WGMMA_OF("k16.f32.bf16.bf16", ", 0, 0", columns, __VA_ARGS__);                       \
  if constexpr (kColumns == (columns) && kDType == DType::kFloat32)                         \
    VR_WGMMA_OF("k8.f32.tf32.tf32", "", columns, __VA_ARGS__)
// clang-format on

// Starts multiplying 64 rows by kColumns queries over 32 bytes of each. The products replace `d`
// if `accumulate` is 0.
template <DType kDType, int kColumns>
__device__ __forceinline__ void Multiply(float (&d)[kColumns / 2], uint64_t rows, uint64_t queries,
                                         int accumulate) {
  // After the columns come the registers of `d`, and the numbers of the three operands after them.
  VR_WGMMA(16, 8, 8, 9, 10);
  VR_WGMMA(64, 32, 32, 33, 34);
  VR_WGMMA(128, 64, 64, 65, 66);
  VR_WGMMA(256, 128, 128, 129, 130);
}

}  // namespace vecreduce::kernels::cuda
