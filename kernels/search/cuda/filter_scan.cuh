// The tensor-core scan of the filter: what its two implementations share.
#pragma once

#include <cstdint>
#include <limits>

#include "kernels/core/cuda/context.h"
#include "kernels/core/rank.h"
#include "kernels/search/filter_state.h"

namespace vecreduce::kernels::cuda {

// The rows of one tensor-core fragment.
inline constexpr int kFragmentRows = 16;
inline constexpr int kTileFragments = kFilterTileRows / kFragmentRows;

struct FilterScan {
  FilterState state;
  Rows corpus;
  const SearchQuery* queries;
  Metric metric;
  // If not 0, the scan is a sample that fills this many seeds of each query, a power of two.
  // Otherwise it collects candidates.
  int seeds;

  int tiles;
  int first_tile;
  int tile_stride;

  __device__ bool cosine() const { return metric == Metric::kCosine; }
  __device__ int FirstRow(int tile) const {
    return (first_tile + tile * tile_stride) * kFilterTileRows;
  }
};

// With mma.sync, on any card that has tensor cores for the corpus's dtype.
void LaunchPortableScan(const FilterScan& scan, Context& context);
// With TMA and wgmma. Launches nothing and returns false if the card, the build or the alignment
// of the rows rules that out.
bool LaunchHopperScan(const FilterScan& scan, Context& context);

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The norms for which the bounds hold.
__device__ inline bool IsModerate(double norm) { return norm >= 0x1p-30 && norm <= 0x1p30; }

// What a scan makes of a row's norm: negative for a row that can never match, and NaN for one
// that has no bounds and so passes every gate.
__device__ inline float ScanNorm(double norm, DType dtype) {
  // Tensor cores align a FLOAT16 subnormal as if it were 2^-14, which must be small beside the
  // norm.
  const double least = dtype == DType::kFloat16 ? 0x1p-10 : 0;
  if (IsModerate(norm) && norm >= least) return static_cast<float>(norm);
  if (norm == 0) return 0x1p-60F;
  return norm > 0 ? std::numeric_limits<float>::quiet_NaN() : -1;
}

__device__ inline float Evaluate(const NormPolynomial& polynomial, float norm) {
  return fmaf(fmaf(polynomial.c2, norm, polynomial.c1), norm, polynomial.c0);
}

__device__ inline float Bound(const NormPolynomial& side, bool cosine, float product, float norm) {
  const float difference = product - Evaluate(side, norm);
  return cosine ? __fdividef(difference, norm) : difference;
}

// Keys rise with the bound, and 0 stands for none.
__device__ inline uint32_t KeyOfBound(float bound) { return RankKey(bound, /*smallest=*/true); }
__device__ inline float BoundOfKey(uint32_t key) { return ScoreOfKey<float>(key, true); }

// Looks through the products that one warp holds: 16 rows by kColumns, in the layout of mma and
// wgmma. Element 4 g + e of a lane is row lane / 4 + 8 (e / 2), column 8 g + 2 (lane % 4) + e % 2.
//
// Few products pass, so they are tested without a branch. Those that do wait in a queue until a
// whole warp's worth can share one trip to global memory.
template <int kColumns, int kWarps>
class Sieve {
  static constexpr int kGroups = kColumns / 8;

  struct alignas(16) Entry {
    Candidate candidate;
    int column;
  };

 public:
  struct Memory {
    NormPolynomial gates[kColumns];
    Entry queues[kWarps][5 * 32];
    uint32_t full[kWarps][CeilDiv(kColumns, 32)];  // a bit for each column that lost candidates
  };

  // The norms of this lane's two rows. Loading them early hides the wait.
  struct Norms {
    double values[2];
  };

  // The first kWarps warps of the block each make one, and then meet at a barrier.
  __device__ Sieve(const FilterScan& scan, Memory& memory, int first_column)
      : scan_(scan), memory_(memory), first_column_(first_column) {
    for (int i = threadIdx.x; i < kColumns; i += kWarps * 32) {
      memory.gates[i] = scan.state.gates[first_column + i];
    }
    if (lane() < CeilDiv(kColumns, 32)) memory.full[warp()][lane()] = 0;
  }

  __device__ Norms LoadNorms(int tile, int fragment) const {
    Norms norms;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = RowOf(tile, fragment) + 8 * i;
      norms.values[i] = row < scan_.corpus.count ? __ldg(&scan_.corpus.stats[row].norm) : -1;
    }
    return norms;
  }

  __device__ __forceinline__ void Sift(int tile, int fragment, const Norms& loaded,
                                       float (&products)[kColumns / 2]) {
    const float norms[2] = {ScanNorm(loaded.values[0], scan_.corpus.dtype),
                            ScanNorm(loaded.values[1], scan_.corpus.dtype)};
    if (scan_.state.split != 0) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 2) products[i] += products[i + 1];
    }
    const int used_groups = min(kGroups, (UsedColumns() + 7) / 8);
    uint32_t groups = ~0U >> (32 - used_groups);
    if (scan_.seeds == 0) groups &= PassingGroups(products, norms);
    for (; groups != 0; groups &= groups - 1) {
      const int group = __ffs(static_cast<int>(groups)) - 1;
      float four[4];
      Pick<0, kGroups>(products, group, four);
      if (scan_.seeds == 0) {
        Admit(RowOf(tile, fragment), ColumnOf(group), norms, four);
      } else {
        const int seed = (tile * kTileFragments + fragment) & (scan_.seeds - 1);
        Sample(seed, RowOf(tile, fragment), ColumnOf(group), norms, four);
      }
    }
  }

  __device__ void Finish() { Flush(queued_); }

 private:
  static __device__ int lane() { return threadIdx.x % 32; }
  static __device__ int warp() { return threadIdx.x / 32; }
  static __device__ int ColumnOf(int group) { return 8 * group + 2 * (lane() % 4); }

  __device__ int RowOf(int tile, int fragment) const {
    return scan_.FirstRow(tile) + fragment * kFragmentRows + lane() / 4;
  }
  __device__ int QueryOf(int column) const { return (first_column_ + column) >> scan_.state.split; }
  __device__ int UsedColumns() const {
    return (scan_.state.queries << scan_.state.split) - first_column_;
  }

  // A bit for each group of 8 columns in which some product of the warp passes its gate.
  __device__ __forceinline__ uint32_t PassingGroups(const float (&products)[kColumns / 2],
                                                    const float (&norms)[2]) const {
    uint32_t passing[2] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const NormPolynomial left = memory_.gates[ColumnOf(group)];
      const NormPolynomial right = memory_.gates[ColumnOf(group) + 1];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const bool stopped = (products[4 * group + 2 * i] < Evaluate(left, norms[i])) &
                             (products[4 * group + 2 * i + 1] < Evaluate(right, norms[i]));
        passing[i] |= stopped ? 0 : 1U << group;
      }
    }
    uint32_t groups = (norms[0] < 0 ? 0 : passing[0]) | (norms[1] < 0 ? 0 : passing[1]);
#if __CUDA_ARCH__ >= 800
    return __reduce_or_sync(~0U, groups);
#else
    for (int step = 16; step > 0; step /= 2) groups |= __shfl_xor_sync(~0U, groups, step);
    return groups;
#endif
  }

  // Copies a group's products by branching. An index, which the compiler would make of plain
  // assignments, would move them all out of registers.
  template <int kBegin, int kEnd>
  static __device__ __forceinline__ void Pick(const float (&products)[kColumns / 2], int group,
                                              float (&four)[4]) {
    constexpr int kMiddle = (kBegin + kEnd) / 2;
    if constexpr (kEnd - kBegin == 1) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        asm volatile("mov.f32 %0, %1;" : "=f"(four[i]) : "f"(products[4 * kBegin + i]));
      }
    } else if (group < kMiddle) {
      Pick<kBegin, kMiddle>(products, group, four);
    } else {
      Pick<kMiddle, kEnd>(products, group, four);
    }
  }

  // Raises a seed to the best lower bound among the fragment's rows.
  __device__ __forceinline__ void Sample(int seed, int row, int column, const float (&norms)[2],
                                         const float (&four)[4]) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const NormPolynomial low = memory_.gates[column + j];
      const int query = QueryOf(column + j);
      uint32_t key = 0;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (low.open && norms[i] > 0 &&
            (!low.restricted || scan_.queries[query].Allows(row + 8 * i))) {
          key = max(key, KeyOfBound(Bound(low, scan_.cosine(), four[2 * i + j], norms[i])));
        }
      }
#pragma unroll
      for (int step = 4; step < 32; step *= 2) key = max(key, __shfl_xor_sync(~0U, key, step));
      if (lane() < 4 && key != 0) {
        atomicMax(&scan_.state.seeds[query * FilterState::kMaxSeeds + seed], key);
      }
    }
  }

  __device__ __forceinline__ void Admit(int row, int column, const float (&norms)[2],
                                        const float (&four)[4]) {
    const uint32_t full = memory_.full[warp()][column / 32] >> column % 32;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const NormPolynomial gate = memory_.gates[column + j];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float product = four[2 * i + j];
        const bool passes = gate.open && (full >> j & 1) == 0 && !(norms[i] < 0) &&
                            !(product < Evaluate(gate, norms[i]));
        const uint32_t lanes = __ballot_sync(~0U, passes);
        if (passes) {
          memory_.queues[warp()][queued_ + __popc(lanes & ((1U << lane()) - 1))] = {
              {static_cast<uint32_t>(row + 8 * i), product, norms[i]}, column + j};
        }
        queued_ += __popc(lanes);
      }
    }
    while (queued_ >= 32) Flush(32);
  }

  // Moves the last `count` entries, at most 32, to their queries' candidates.
  __device__ __forceinline__ void Flush(int count) {
    __syncwarp();
    queued_ -= count;
    if (lane() < count) {
      const Entry entry = memory_.queues[warp()][queued_ + lane()];
      const int query = QueryOf(entry.column);
      if (!memory_.gates[entry.column].restricted ||
          scan_.queries[query].Allows(entry.candidate.row)) {
        const uint32_t place = atomicAdd(&scan_.state.counts[query], 1);
        if (place < static_cast<uint32_t>(scan_.state.capacity)) {
          scan_.state.candidates[query * scan_.state.capacity + place] = entry.candidate;
        } else {
          atomicOr(&memory_.full[warp()][entry.column / 32], 1U << entry.column % 32);
        }
      }
    }
    __syncwarp();
  }

  const FilterScan& scan_;
  Memory& memory_;
  const int first_column_;
  int queued_ = 0;
};

}  // namespace vecreduce::kernels::cuda
