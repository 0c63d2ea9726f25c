// Products of bytes on tensor cores, in two forms with one layout. Lines of bytes lie in shared
// memory, and each warp multiplies its own 16 queries by a tile of 256 rows. Lane l then holds, for
// each j below 32, the products of queries l / 4 and l / 4 + 8 with lines 8 j + 2 (l % 4) and the
// next, at 4 j to 4 j + 3.
#pragma once

#include <cstdint>

namespace vecreduce::kernels::cuda {

inline constexpr int kPacketBytes = 16;
inline constexpr int kProductRows = 256;
inline constexpr int kLaneProducts = kProductRows / 2;

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Adds the products of 16 lines with 8, over 32 bytes, as mma.m16n8k32 lays them out.
__device__ __forceinline__ void MultiplyBytes(int* d, uint4 a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      "{%8, %9}, {%0, %1, %2, %3};"
#else
  asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%4}, {%8}, {%0, %1};"
      "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2, %3}, {%5}, {%8}, {%2, %3};"
      "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%6}, {%9}, {%0, %1};"
      "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2, %3}, {%7}, {%9}, {%2, %3};"
#endif
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Where a packet of a line lies among lines of kPackets. The same packet of eight neighbouring
// lines falls into eight different groups of banks, in the way that wgmma expects.
template <int kPackets>
__device__ int PlaceOf(int line, int packet) {
  return line * kPackets + (packet ^ (line * kPackets / 8 % kPackets));
}

// mma.sync, on every card.
struct WarpProducts {
  static constexpr int kPackets = 4;

  // Fewer products are those of fewer rows.
  template <int kCount>
  __device__ __forceinline__ static void Add(const uint4* queries, const uint4* rows,
                                             int (&products)[kCount]) {
    const int lane = static_cast<int>(threadIdx.x % 32);
#pragma unroll
    for (int packet = 0; packet < kPackets; packet += 2) {
      const int query = static_cast<int>(threadIdx.x / 32 * 16) + lane % 16;
      const uint4 a = LoadMatrices(queries + PlaceOf<kPackets>(query, packet + lane / 16));
#pragma unroll
      for (int first = 0; first < 2 * kCount; first += 16) {
        const int line = first + lane / 16 * 8 + lane % 8;
        const uint4 b = LoadMatrices(rows + PlaceOf<kPackets>(line, packet + lane / 8 % 2));
        MultiplyBytes(&products[first / 2], a, b.x, b.y);
        MultiplyBytes(&products[first / 2 + 4], a, b.z, b.w);
      }
    }
  }

 private:
  __device__ __forceinline__ static uint4 LoadMatrices(const uint4* packet) {
    uint4 registers;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(registers.x), "=r"(registers.y), "=r"(registers.z), "=r"(registers.w)
                 : "r"(SharedAddress(packet))
                 : "memory");
    return registers;
  }
};

// wgmma, which only sm_90a code may call. It runs while the warps go on, until Await.
struct WarpgroupProducts {
  static constexpr int kPackets = 8;

  // Adds the products of a warpgroup's 64 queries, or with kFresh, starts from them. It leaves out
  // what lies beyond the first `bytes` of a line, which are a multiple of 32.
  template <bool kFresh>
  __device__ __forceinline__ static void Start(const uint4* queries, const uint4* rows, int bytes,
                                               int (&products)[kLaneProducts]) {
    const uint64_t a = Describe(queries);
    const uint64_t b = Describe(rows);
    // Lets the tensor cores see what was copied.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    // A branch between two instructions of a group would make the second wait for the first.
    if (bytes > 96) return StartGroup<kFresh, 8>(a, b, products);
    if (bytes > 64) return StartGroup<kFresh, 6>(a, b, products);
    if (bytes > 32) return StartGroup<kFresh, 4>(a, b, products);
    StartGroup<kFresh, 2>(a, b, products);
  }

  // Returns when no more than the last kLeft calls of Start are unfinished.
  template <int kLeft>
  __device__ __forceinline__ static void Await(int (&products)[kLaneProducts]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLeft) : "memory");
    Pin(products);
  }

 private:
  template <bool kFresh, int kUsedPackets>
  __device__ __forceinline__ static void StartGroup(uint64_t a, uint64_t b,
                                                    int (&products)[kLaneProducts]) {
    Pin(products);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int packet = 0; packet < kUsedPackets; packet += 2) {
      Multiply(products, a + packet, b + packet, packet > 0 || !kFresh);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // Lines of 128 bytes, from a multiple of 1,024 bytes on. Adding 1 moves a packet along them.
  __device__ static uint64_t Describe(const uint4* lines) {
    constexpr uint64_t kUnusedLeadingOffset = uint64_t{1} << 16;
    constexpr uint64_t kEightLinesApart = uint64_t{1024 / 16} << 32;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    return (SharedAddress(lines) & 0x3'ffffU) / 16 | kUnusedLeadingOffset | kEightLinesApart |
           kSwizzle128;
  }

  // Keeps the compiler from moving uses of `products` across this point.
  __device__ __forceinline__ static void Pin(int (&products)[kLaneProducts]) {
#pragma unroll
    for (int i = 0; i < kLaneProducts; ++i) asm volatile("" : "+r"(products[i])::"memory");
  }

  __device__ __forceinline__ static void Multiply(int (&d)[kLaneProducts], uint64_t a, uint64_t b,
                                                  int accumulate) {
    // clang-format off
#define VR_4(i) "+r"(d[i]), "+r"(d[(i) + 1]), "+r"(d[(i) + 2]), "+r"(d[(i) + 3])
#define VR_16(i) VR_4(i), VR_4((i) + 4), VR_4((i) + 8), VR_4((i) + 12)
#define VR_64(i) VR_16(i), VR_16((i) + 16), VR_16((i) + 32), VR_16((i) + 48)
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %130, 0;"
        "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15,"
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31,"
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47,"
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63,"
        "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79,"
        "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95,"
        "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111,"
        "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
        "}, %128, %129, p; }"
        : VR_64(0), VR_64(64)
        : "l"(a), "l"(b), "r"(accumulate));
#undef VR_64
#undef VR_16
#undef VR_4
    // clang-format on
  }
};

}  // namespace vecreduce::kernels::cuda
