// How a warp turns its products with a tile of rows into cells. With narrow rows this takes longer
// than the products do, so it is laid out for few instructions and no branch between two columns.
#pragma once

#include <cstdint>

#include "kernels/search/bounds.h"
#include "kernels/search/cuda/scan_tile.cuh"

namespace vecreduce::kernels::cuda {

__device__ __forceinline__ Cell Joined(Cell a, Cell b) {
  return {fmaxf(a.first, b.first), fmaxf(fminf(a.first, b.first), fmaxf(a.second, b.second))};
}

// The cells of a lane's columns for each of its two queries, in the registers that held its
// products. Their places count from the lane's first column.
struct LaneCells {
  int (&words)[kLaneProducts];

  __device__ __forceinline__ Cell At(int query, int column) const {
    return {__int_as_float(words[2 * (column + query)]),
            __int_as_float(words[2 * (column + query) + 1])};
  }
  __device__ __forceinline__ void Set(int query, int column, Cell cell) const {
    words[2 * (column + query)] = __float_as_int(cell.first);
    words[2 * (column + query) + 1] = __float_as_int(cell.second);
  }
  // Makes one cell of the two that begin at `column` and have `columns` each.
  __device__ __forceinline__ void Join(int column, int columns) const {
#pragma unroll
    for (int q = 0; q < 2; ++q) Set(q, column, Joined(At(q, column), At(q, column + columns)));
  }
  __device__ __forceinline__ Cell Placed(int query, int column) const {
    const Cell cell = At(query, column);
    return {__uint_as_float(__float_as_uint(cell.first) | threadIdx.x % 4 * kLaneColumns),
            cell.second};
  }
};

// Joins cells of kColumns until they have `columns`, which is at most kMost, and writes those of
// the queries that have a place `to`. The four lanes that share a query write side by side.
template <int kColumns, int kMost>
__device__ __forceinline__ void WriteCells(LaneCells cells, int columns, Cell* const (&to)[2]) {
  const int quarter = static_cast<int>(threadIdx.x % 4);
  if constexpr (kColumns == kLaneColumns) {
    const int lanes = columns / kLaneColumns;
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      Cell cell = cells.Placed(q, 0);
#pragma unroll
      for (int step = 1; step < 4; step *= 2) {
        if (step >= lanes) break;
        cell = Joined(cell, {__shfl_xor_sync(~0U, cell.first, step),
                             __shfl_xor_sync(~0U, cell.second, step)});
      }
      if (to[q] && (quarter & (lanes - 1)) == 0) to[q][quarter >> lanes / 2] = cell;
    }
  } else if (kColumns == kMost || columns == kColumns) {
#pragma unroll
    for (int column = 0; column < kLaneColumns; column += 2 * kColumns) {
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        const Cell a = cells.Placed(q, column);
        const Cell b = cells.Placed(q, column + kColumns);
        if (to[q] == nullptr) continue;
        reinterpret_cast<float4*>(to[q])[column / kColumns * 2 + quarter] = {a.first, a.second,
                                                                             b.first, b.second};
      }
    }
  } else if constexpr (kColumns < kMost) {
#pragma unroll
    for (int column = 0; column < kLaneColumns; column += 2 * kColumns)
      cells.Join(column, kColumns);
    WriteCells<2 * kColumns, kMost>(cells, columns, to);
  }
}

// Turns a lane's products into cells of kColumns.
template <bool kMasked, int kColumns>
class Bounder {
 public:
  // `counted` has a bit for each of the lane's columns.
  __device__ __forceinline__ Bounder(const RowTerms* terms, const ScanTerms (&queries)[2],
                                     const uint64_t (&counted)[2])
      : terms_(SharedAddress(terms + 2 * (threadIdx.x % 4))), queries_(queries), counted_(counted) {
#pragma unroll
    for (int column = 0; column < kAhead; ++column) Fetch(column);
  }

  // Joining as soon as possible mixes comparisons with arithmetic, which have a pipe each.
  template <int kFirst = 0, int kCount = kLaneColumns>
  __device__ __forceinline__ void Run(LaneCells cells) {
    if constexpr (kCount > 2) {
      Run<kFirst, kCount / 2>(cells);
      Run<kFirst + kCount / 2, kCount / 2>(cells);
      if (kCount <= kColumns) cells.Join(kFirst, kCount / 2);
    } else {
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        const float a = BoundOf(cells.words[2 * (kFirst + q)], q, kFirst);
        const float b = BoundOf(cells.words[2 * (kFirst + q) + 1], q, kFirst + 1);
        cells.Set(q, kFirst, {fmaxf(a, b), fminf(a, b)});
      }
      if constexpr (kFirst + kAhead < kLaneColumns) {
        Fetch(kFirst + kAhead);
        Fetch(kFirst + kAhead + 1);
      }
    }
  }

 private:
  // Shared memory is slow while the tensor cores read it, so terms are fetched this far ahead.
  static constexpr int kAhead = 8;

  __device__ __forceinline__ void Fetch(int column) {
    RowTerms& row = rows_[column % kAhead];
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(row.step), "=f"(row.slack), "=f"(row.bias), "=r"(row.sum)
                 : "r"(terms_ + (column / 2 * 8 + column % 2) * uint32_t{sizeof(RowTerms)}));
  }

  __device__ __forceinline__ float BoundOf(int product, int q, int column) const {
    float bound = Bound(product, rows_[column % kAhead], queries_[q].slack, queries_[q].weight);
    // Marked, in one instruction.
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+f"(bound) : "r"(unmarked_), "r"(column));
    return kMasked && (counted_[q] >> column & 1) == 0 ? kNoBound : bound;
  }

  const uint32_t terms_;
  const ScanTerms (&queries_)[2];
  const uint64_t (&counted_)[2];
  const uint32_t unmarked_ = Kept(~kPlaceBits);
  RowTerms rows_[kAhead];
};

// For a warp whose 16 queries begin at `line` of the stage, which is the last of its tile. It
// spoils the products.
template <int kPackets>
__device__ __forceinline__ void FinishTile(const ScanSketch& args, const Cursor& at,
                                           const Stage<kPackets>& stage, int line,
                                           int (&products)[kLaneProducts]) {
  const int lines = static_cast<int>(args.query_count) - at.first_query;
  if (line >= lines) return;
  line += static_cast<int>(threadIdx.x % 32 / 4);
  const auto tile = static_cast<uint32_t>(args.first_tile + at.tile);
  const int per_tile = args.cells.per_tile();
  ScanTerms queries[2];
  uint64_t counted[2];
  Cell* to[2];
#pragma unroll
  for (int q = 0; q < 2; ++q, line += 8) {
    queries[q] = stage.query_terms[line];
    const bool masked = line < lines && queries[q].allowed != nullptr;
    counted[q] = masked ? __ldg(queries[q].allowed + tile * 4 + threadIdx.x % 4) : ~uint64_t{0};
    const uint64_t tiles_before =
        uint64_t{static_cast<uint32_t>(args.cells.tiles)} * (at.first_query + line) + tile;
    to[q] = line < lines ? args.cells.data + tiles_before * per_tile : nullptr;
  }
  constexpr int kNarrow = Cells::kMinColumns;
  constexpr int kWide = 16;
  const bool all_count = __all_sync(~0U, (counted[0] & counted[1]) == ~uint64_t{0});
  if (args.cells.columns < kWide) {
    all_count ? Bounder<false, kNarrow>(stage.terms, queries, counted).Run({products})
              : Bounder<true, kNarrow>(stage.terms, queries, counted).Run({products});
    WriteCells<kNarrow, kWide / 2>({products}, args.cells.columns, to);
  } else {
    all_count ? Bounder<false, kWide>(stage.terms, queries, counted).Run({products})
              : Bounder<true, kWide>(stage.terms, queries, counted).Run({products});
    WriteCells<kWide, kTileRows>({products}, args.cells.columns, to);
  }
}

}  // namespace vecreduce::kernels::cuda
