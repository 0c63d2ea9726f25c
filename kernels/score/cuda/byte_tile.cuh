// How one block scores a tile of pairs whose vectors are both INT8 or both UINT8, on tensor cores.
//
// In the order of pair_score.cuh, no sum of such terms is ever rounded: a run stays below 2^24. So
// sums of integers, in any order, give the same bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "kernels/core/cuda/tensor_cores.cuh"
#include "kernels/score/pairwise.h"
#include "kernels/score/second_try.h"

namespace vecreduce::kernels::cuda {

// It has the interface of Tile, and likewise lives in shared memory. It holds the queries.
class ByteTile {
 public:
  static constexpr int kThreads = 256;
  static constexpr int kHeld = 16 * kThreads / 32;
  static constexpr int kSwept = 128;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr bool kMayHoldRows = false;

  __device__ __forceinline__ void Score(const PairwiseTask& task, Interval queries,
                                        Interval columns, bool /*holds_rows*/) {
    // Tensor cores get unsigned bytes less 128.
    const uint32_t flip = task.corpus.dtype == DType::kUint8 ? 0x8080'8080U : 0;
    const auto width = static_cast<int>(task.corpus.width);
    const bool has_queries = warp() * 16 < queries.size();
    Reader readers[kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      readers[i].vector = VectorOf(task, queries, columns, OwnVector(i));
      readers[i].Load(OwnByte(), width);
    }
    int products[kSwept / 2] = {};
#pragma unroll 1
    for (int begin = 0; begin < width; begin += kStageBytes) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        stage_[PlaceOf<kPackets>(OwnVector(i), static_cast<int>(threadIdx.x % kPackets))] =
            readers[i].Take(width - begin - OwnByte(), flip);
        readers[i].Load(begin + kStageBytes + OwnByte(), width);
      }
      __syncthreads();
      if (has_queries) WarpProducts::Add(stage_ + kSwept * kPackets, stage_, products);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) Measure(task, readers[i], OwnVector(i), flip != 0 ? 128 : 0);
    __syncthreads();
    if (!has_queries) return;
#pragma unroll
    for (int first = 0; first < kSwept; first += kTurnColumns) {
      if (first >= columns.size()) break;
      Turn(products + first / 2);
      VisitMetric(task.metric, [&]<typename M>(M) { Finish<M>(task, queries, columns, first); });
      __syncwarp();
    }
  }

 private:
  static constexpr int kPackets = WarpProducts::kPackets;
  static constexpr int kStageBytes = kPackets * kPacketBytes;
  static constexpr int kVectors = kSwept + kHeld;  // numbered with the rows first
  static constexpr int kEach = kVectors * kPackets / kThreads;
  static constexpr int kTurnColumns = 64;

  // Takes a thread's packet of each stage from one vector, wherever that begins.
  struct Reader {
    const std::byte* vector;
    uint2 loaded[3];
    int sum = 0;
    int squares = 0;

    __device__ int skew() const {
      return static_cast<int>(reinterpret_cast<uintptr_t>(vector) % 8);
    }

    // This only starts the loads.
    __device__ __forceinline__ void Load(int begin, int width) {
      const auto* first = reinterpret_cast<const uint2*>(vector + begin - skew());
      const int bytes = begin < width ? min(width - begin, kPacketBytes) + skew() : 0;
#pragma unroll
      for (int i = 0; i < 3; ++i) loaded[i] = 8 * i < bytes ? __ldg(first + i) : uint2{};
    }

    // Zeros come after the vector's last `left` bytes.
    __device__ __forceinline__ uint4 Take(int left, uint32_t flip) {
      uint32_t words[] = {loaded[0].x, loaded[0].y, loaded[1].x,
                          loaded[1].y, loaded[2].x, loaded[2].y};
#pragma unroll
      for (int i = 0; i < 5; ++i) words[i] = (skew() & 4) != 0 ? words[i + 1] : words[i];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        words[i] = (__funnelshift_r(words[i], words[i + 1], skew() * 8) ^ flip) &
                   __funnelshift_lc(~0U, 0, max(8 * left - 32 * i, 0));
        sum = __dp4a(static_cast<int>(words[i]), 0x0101'0101, sum);
        squares = __dp4a(static_cast<int>(words[i]), static_cast<int>(words[i]), squares);
      }
      return {words[0], words[1], words[2], words[3]};
    }
  };

  __device__ static int warp() { return static_cast<int>(threadIdx.x / 32); }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int OwnByte() {
    return static_cast<int>(threadIdx.x % kPackets) * kPacketBytes;
  }
  __device__ static int OwnVector(int i) {
    return static_cast<int>(threadIdx.x / kPackets) + i * (kThreads / kPackets);
  }

  // Places past either side's end, and padding, read some real vector.
  __device__ static const std::byte* VectorOf(const PairwiseTask& task, Interval queries,
                                              Interval columns, int v) {
    if (v >= kSwept) return task.Query(std::min(queries.begin + v - kSwept, queries.end - 1)).data;
    const int64_t row = task.RowOf(queries.begin, std::min(columns.begin + v, columns.end - 1));
    return task.corpus.row(std::max<int64_t>(row, 0));
  }

  // A pair's sum is a multiple of the product of its bytes, plus a term for each vector.
  __device__ __forceinline__ void Measure(const PairwiseTask& task, const Reader& reader, int v,
                                          int shift) {
    int sum = reader.sum;
    int squares = reader.squares;
#pragma unroll
    for (int bit = 1; bit < kPackets; bit *= 2) {
      sum += __shfl_xor_sync(~0U, sum, bit);
      squares += __shfl_xor_sync(~0U, squares, bit);
    }
    if (threadIdx.x % kPackets != 0) return;
    const MetricTraits traits = TraitsOf(task.metric);
    const int of_shift = shift * sum + shift * shift / 2 * static_cast<int>(task.corpus.width);
    terms_[v] = traits.adds_as == Metric::kDot ? of_shift : squares;
    if (traits.needs_norms) inverse_norms_[v] = InverseNorm<float>(sqrt(squares + 2.0 * of_shift));
  }

  // Lays some of a warp's products out so that its lanes can write neighbouring columns.
  __device__ __forceinline__ void Turn(const int* products) {
#pragma unroll
    for (int i = 0; i < kTurnColumns / 2; i += 2) {
      *reinterpret_cast<int2*>(
          &turned_[warp()][lane() / 4 + i % 4 * 4][i / 4 * 8 + lane() % 4 * 2]) = {products[i],
                                                                                   products[i + 1]};
    }
    __syncwarp();
  }

  template <typename M>
  __device__ __forceinline__ void Finish(const PairwiseTask& task, Interval queries,
                                         Interval columns, int first) const {
    constexpr MetricTraits kTraits = M::Traits();
    constexpr uint32_t kMultiple = kTraits.adds_as == Metric::kDot ? 1U : -2U;
    const int64_t first_query = queries.begin + warp() * 16;
    const int64_t own_place = task.PlaceOf(first_query + lane() % 16);
    const int64_t last = task.pairing == Pairing::kCondensed ? columns.begin - first_query : 16;
    const auto count = static_cast<int>(std::min<int64_t>(queries.end - first_query, 16));
    float* const scores = static_cast<float*>(task.scores) + columns.begin;
#pragma unroll 1
    for (int c = first + lane(); c < first + kTurnColumns; c += 32) {
      const bool exists = c < columns.size();
      const bool padding = exists && task.RowOf(queries.begin, columns.begin + c) < 0;
      const int end = exists ? static_cast<int>(std::clamp<int64_t>(last + c, 0, count)) : 0;
      const uint32_t term = terms_[c];
      const double inverse_norm = inverse_norms_[c];
#pragma unroll 4
      for (int q = 0; q < 16; ++q) {
        const int v = kSwept + warp() * 16 + q;
        const auto sum =
            static_cast<int>(kMultiple * turned_[warp()][q][c - first] + term + terms_[v]);
        const FirstTry<float> tried(kTraits.metric, static_cast<double>(sum),
                                    kTraits.needs_norms ? inverse_norms_[v] * inverse_norm : 1);
        const int64_t place = __shfl_sync(~0U, own_place, q);
        if (q < end)
          scores[place + c] = padding ? std::numeric_limits<float>::quiet_NaN() : tried.score;
      }
    }
  }

  uint4 stage_[kVectors * kPackets];
  int turned_[kThreads / 32][16][kTurnColumns + 8];
  double inverse_norms_[kVectors];
  int terms_[kVectors];
};

}  // namespace vecreduce::kernels::cuda
