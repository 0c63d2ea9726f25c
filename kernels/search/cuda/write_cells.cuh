// How a warp turns its products with a tile of rows into cells or marks. With narrow rows this
// takes longer than the products do, so it is laid out for few instructions and no branch between
// two columns.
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

// The terms of a lane's columns, which it takes in order.
class LaneTerms {
 public:
  __device__ __forceinline__ explicit LaneTerms(const RowTerms* terms)
      : terms_(SharedAddress(terms + 2 * (threadIdx.x % 4))) {
#pragma unroll
    for (int column = 0; column < kAhead; ++column) Fetch(column);
  }

  __device__ __forceinline__ const RowTerms& operator[](int column) const {
    return rows_[column % kAhead];
  }
  __device__ __forceinline__ void DoneWith(int column) {
    if (column + kAhead < kLaneColumns) Fetch(column + kAhead);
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

  const uint32_t terms_;
  RowTerms rows_[kAhead];
};

// Writes a lane's word of marks for each of its queries that has a place `to`.
__device__ __forceinline__ void WriteMarks(const int (&products)[kLaneProducts],
                                           const RowTerms* terms, const ScanTerms (&queries)[2],
                                           uint64_t* const (&to)[2]) {
  LaneTerms rows(terms);
  uint32_t signs[2][2] = {};
#pragma unroll
  for (int column = 0; column < kLaneColumns; ++column) {
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const float above = Bound(products[column / 2 * 4 + 2 * q + column % 2], rows[column],
                                queries[q].slack, queries[q].weight, queries[q].bar);
      signs[q][column / 32] = __funnelshift_l(__float_as_uint(above), signs[q][column / 32], 1);
    }
    rows.DoneWith(column);
  }
#pragma unroll
  for (int q = 0; q < 2; ++q) {
    if (to[q] != nullptr) *to[q] = ~__brevll(uint64_t{signs[q][0]} << 32 | signs[q][1]);
  }
}

// Turns a lane's products into cells of kColumns.
template <bool kMasked, int kColumns>
class Bounder {
 public:
  // `counted` has a bit for each of the lane's columns.
  __device__ __forceinline__ Bounder(const RowTerms* terms, const ScanTerms (&queries)[2],
                                     const uint64_t (&counted)[2])
      : rows_(terms), queries_(queries), counted_(counted) {}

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
      rows_.DoneWith(kFirst);
      rows_.DoneWith(kFirst + 1);
    }
  }

 private:
  __device__ __forceinline__ float BoundOf(int product, int q, int column) const {
    float bound = Bound(product, rows_[column], queries_[q].slack, queries_[q].weight);
    // WithPlace, in one instruction.
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+f"(bound) : "r"(unplaced_), "r"(column));
    return kMasked && (counted_[q] >> column & 1) == 0 ? kNoBound : bound;
  }

  LaneTerms rows_;
  const ScanTerms (&queries_)[2];
  const uint64_t (&counted_)[2];
  const uint32_t unplaced_ = Kept(~kPlaceBits);
};

// For a warp whose 16 queries begin at `line` of the stage, which is the last of its tile. It
// spoils the products.
template <int kPackets>
__device__ __forceinline__ void FinishTile(const ScanSketch& args, const Cursor& at,
                                           const Stage<kPackets>& stage, int line,
                                           int (&products)[kLaneProducts]) {
  const int lines = static_cast<int>(args.query_count) - at.first_query();
  if (line >= lines) return;
  line += static_cast<int>(threadIdx.x % 32 / 4);
  const auto tile = static_cast<uint32_t>(args.first_tile + at.tile());
  const ScanTerms queries[2] = {stage.query_terms[line], stage.query_terms[line + 8]};
  if (args.marks.data != nullptr) {
    uint64_t* const word =
        args.marks.Of(at.first_query() + line) + (tile * Marks::kTileWords + threadIdx.x % 4);
    return WriteMarks(products, stage.terms, queries,
                      {line < lines ? word : nullptr,
                       line + 8 < lines ? word + 8 * args.marks.per_query() : nullptr});
  }
  const int per_tile = args.cells.per_tile();
  uint64_t counted[2];
  Cell* to[2];
#pragma unroll
  for (int q = 0; q < 2; ++q, line += 8) {
    const bool masked = line < lines && queries[q].allowed != nullptr;
    counted[q] = masked ? __ldg(queries[q].allowed + tile * 4 + threadIdx.x % 4) : ~uint64_t{0};
    const uint64_t tiles_before =
        uint64_t{static_cast<uint32_t>(args.cells.tiles)} * (at.first_query() + line) + tile;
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
