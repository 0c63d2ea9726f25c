// Scores bytes against bytes of the same dtype on tensor cores. The terms of a run then add up to
// less than 2^24, so pair_score.cuh never rounds their sum, and integers give the same bits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/score/cuda/packets.cuh"

namespace vecreduce::kernels::cuda {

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

// The products of 64 held vectors with 128 swept ones, which come first among the tile's. It lives
// in shared memory, and a block of 128 threads calls it together.
class ByteTile {
 public:
  static constexpr int kHeld = 64;
  static constexpr int kSwept = 128;
  static constexpr int kThreads = 128;

  // Calls `visit(held, swept, product, squares)` for each pair, where `squares` is the sum of both
  // vectors', and `of_vector(vector, squares)`. No byte from `ends[is_held]` on is read, or where
  // that is null, from a vector's own end.
  __device__ __forceinline__ void Multiply(const std::byte* const* vectors,
                                           const std::byte* const (&ends)[2], int width,
                                           bool is_unsigned, const auto& visit,
                                           const auto& of_vector) {
    const int lane = static_cast<int>(threadIdx.x % 32);
    const int first_swept = static_cast<int>(threadIdx.x / 32 * 32);
    int products[4][4][4] = {};
    int2 moments[2] = {};  // of vectors threadIdx.x and the one kThreads on: sum, and squares
#pragma unroll 1
    for (int begin = 0; begin < width; begin += 16 * kPackets) {
      Stage(vectors, ends, begin, width, is_unsigned ? 0x8080'8080U : 0);
      __syncthreads();
#pragma unroll 1
      for (int packet = lane % 4; packet < kPackets; packet += 4) {
        // The order of the terms does not matter, so each lane reads whole packets.
        uint4 swept[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) swept[j] = Staged(first_swept + 8 * j + lane / 4, packet);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint4 low = Staged(kSwept + 16 * i + lane / 4, packet);
          const uint4 high = Staged(kSwept + 16 * i + 8 + lane / 4, packet);
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            MultiplyBytes(products[i][j], {low.x, high.x, low.y, high.y}, swept[j].x, swept[j].y);
            MultiplyBytes(products[i][j], {low.z, high.z, low.w, high.w}, swept[j].z, swept[j].w);
          }
        }
      }
      AddMoments(static_cast<int>(threadIdx.x), moments[0]);
      if (threadIdx.x < kHeld) AddMoments(static_cast<int>(threadIdx.x) + kSwept, moments[1]);
      __syncthreads();
    }

    // Unsigned bytes were multiplied as 128 less than they are.
    const double offset = is_unsigned ? 128 : 0;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int vector = static_cast<int>(threadIdx.x) + side * kSwept;
      if (vector >= kVectors) break;
      const double shift = offset * (moments[side].x + offset * width / 2);
      totals_[vector] = {shift, moments[side].y + 2 * shift};
      of_vector(vector, totals_[vector].y);
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 64; ++n) {
      const int held = n / 16 * 16 + n % 4 / 2 * 8 + lane / 4;
      const int swept = first_swept + n / 4 % 4 * 8 + lane % 4 * 2 + n % 2;
      const double2 a = totals_[kSwept + held];
      const double2 b = totals_[swept];
      const auto product = products[n / 16][n / 4 % 4][n % 4];
      visit(held, swept, product + a.x + b.x, a.y + b.y);
    }
    __syncthreads();
  }

 private:
  static constexpr int kVectors = kSwept + kHeld;
  static constexpr int kPackets = 8;  // of each vector in a stage

  // Placed so that no way of reading them meets a bank twice.
  __device__ __forceinline__ uint4& Staged(int vector, int packet) {
    return stage_[vector * kPackets + (packet ^ (vector % 2 * 4 + vector / 2 % 4))];
  }

  __device__ __forceinline__ void Stage(const std::byte* const* vectors,
                                        const std::byte* const (&ends)[2], int begin, int width,
                                        uint32_t flip) {
    constexpr int kStep = kThreads / kPackets;
    constexpr int kBatch = 4;
    const int packet = static_cast<int>(threadIdx.x % kPackets);
    const int first = begin + 16 * packet;
    const int count = min(width - first, 16);
    uint32_t masks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) masks[i] = __funnelshift_lc(~0U, 0, 8 * max(count - 4 * i, 0));
#pragma unroll 1
    for (int v = static_cast<int>(threadIdx.x / kPackets); v < kVectors; v += kBatch * kStep) {
      const std::byte* end = v < kSwept ? ends[0] : ends[1];
      Packets<1> loaded[kBatch] = {};
#pragma unroll
      for (int i = 0; count > 0 && i < kBatch; ++i) {
        const std::byte* vector = vectors[v + i * kStep];
        loaded[i] = {vector + first, count, end != nullptr ? end : vector + width};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto words = loaded[i].Shifted<1>();
        Staged(v + i * kStep, packet) = {(words[0] ^ flip) & masks[0], (words[1] ^ flip) & masks[1],
                                         (words[2] ^ flip) & masks[2],
                                         (words[3] ^ flip) & masks[3]};
      }
    }
  }

  __device__ __forceinline__ void AddMoments(int vector, int2& moments) {
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
      const uint4 bytes = Staged(vector, packet);
      const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
      for (const uint32_t word : words) {
        moments.x = __dp4a(static_cast<int>(word), 0x0101'0101, moments.x);
        moments.y = __dp4a(static_cast<int>(word), static_cast<int>(word), moments.y);
      }
    }
  }

  union {
    uint4 stage_[kVectors * kPackets];
    double2 totals_[kVectors];  // what a vector's offset adds to a product, and its squares
  };
};

}  // namespace vecreduce::kernels::cuda
