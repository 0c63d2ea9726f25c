// How a block takes 128 queries and a tile of rows through shared memory, and turns their products
// into cells. Rows are copied one by one, so a list of them is read as fast as a range.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/search/bounds.h"
#include "kernels/search/cuda/tensor_cores.cuh"

namespace vecreduce::kernels::cuda {

inline constexpr int kBlockQueries = 128;
inline constexpr int kLaneColumns = kTileRows / 4;
inline constexpr int kStageAlignment = 1024;

template <int kPackets>
struct alignas(kStageAlignment) Stage {
  uint4 rows[kTileRows * kPackets];
  uint4 queries[kBlockQueries * kPackets];
  // These come with the last step of a tile.
  RowTerms terms[kTileRows];
  ScanTerms query_terms[kBlockQueries];
};

// The column that a line of a stage holds, such that a lane's products are of neighbouring columns.
__device__ inline int ColumnOfLine(int line) {
  return line % 8 / 2 * kLaneColumns + line / 8 * 2 + line % 2;
}

__device__ __forceinline__ void CopyPacket(uint32_t to, const void* from, bool zeros = false) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(zeros ? 0 : 16)
               : "memory");
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(to)) =
      zeros ? uint4{} : *static_cast<const uint4*>(from);
#endif
}

// The same value, by way of a shuffle. The compiler then keeps it in a register, where it would
// otherwise work it out again for each copy, which takes longer than the copies do.
template <typename T>
__device__ __forceinline__ T Kept(T value) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  return std::bit_cast<T>(
      __shfl_sync(~0U, std::bit_cast<Bits>(value), static_cast<int>(threadIdx.x % 32)));
}

// A block's place in its work. Blocks that run together share the larger side, which is thus read
// from memory once.
class Cursor {
 public:
  __device__ Cursor(int tiles, int query_blocks, int steps)
      : steps(steps), tiles_(tiles), query_blocks_(query_blocks) {
    MoveTo(blockIdx.x);
  }

  __device__ bool done() const { return pair_ >= tiles_ * query_blocks_; }
  __device__ void NextPair() { MoveTo(pair_ + gridDim.x); }
  __device__ void Advance() {
    if (++step == steps) NextPair();
  }

  int steps;
  int step = 0;
  int tile = 0;
  int first_query = 0;

 private:
  __device__ void MoveTo(uint32_t pair) {
    const uint32_t fewer = min(tiles_, query_blocks_);
    const uint32_t slow = pair / fewer;
    const uint32_t fast = pair - slow * fewer;
    pair_ = pair;
    step = 0;
    tile = static_cast<int>(tiles_ < query_blocks_ ? fast : slow);
    first_query = static_cast<int>(tiles_ < query_blocks_ ? slow : fast) * kBlockQueries;
  }

  uint32_t tiles_;
  uint32_t query_blocks_;
  uint32_t pair_ = 0;
};

// Copies a block's work into stages, as one of kLoaders threads. The last row stands in for those
// past the end, and queries past the end keep what the stage held. Both are ignored.
template <int kPackets, int kLoaders>
class Loader {
 public:
  __device__ Loader(const ScanSketch& args, Cursor start) : args_(args), at_(start) {}

  __device__ bool done() const { return at_.done(); }

  __device__ __forceinline__ void Fill(Stage<kPackets>& stage) {
    if (at_.step == 0) FindRows();
    const auto pitch = static_cast<uint32_t>(args_.sketch.pitch);
    const uint32_t offset = (at_.step * kPackets + thread() % kPackets) * kPacketBytes;
    const bool past_end = offset >= pitch;
    const uint32_t to =
        Kept(SharedAddress(&stage.rows[PlaceOf<kPackets>(line(), thread() % kPackets)]));
    const int8_t* rows = Kept(args_.sketch.bytes + offset);
    const int8_t* queries =
        Kept(args_.queries.bytes + uint64_t{pitch} * (at_.first_query + line()) +
             (past_end ? 0 : offset));
    if (!past_end) {
#pragma unroll
      for (int i = 0; i < kRowPackets; ++i) {
        CopyPacket(to + i * kLoaders * kPacketBytes, rows + uint64_t{rows_[i]} * pitch);
      }
    }
    // Past the end of a query come zeros, so that it does not matter what the rows have there.
    const int queries_left = static_cast<int>(args_.query_count) - at_.first_query;
#pragma unroll
    for (int i = 0; i < kBlockQueries / kLinesAtOnce; ++i) {
      if (line() + i * kLinesAtOnce >= queries_left) break;
      CopyPacket(to + sizeof(stage.rows) + i * kLoaders * kPacketBytes,
                 queries + uint64_t{pitch} * (i * kLinesAtOnce), past_end);
    }
    if (at_.step == at_.steps - 1) FillTerms(stage, queries_left);
    at_.Advance();
  }

 private:
  static constexpr int kLinesAtOnce = kLoaders / kPackets;
  static constexpr int kRowPackets = kTileRows / kLinesAtOnce;
  static constexpr int kRowTerms = kTileRows / kLoaders;

  __device__ static int thread() { return static_cast<int>(threadIdx.x % kLoaders); }
  __device__ static int line() { return thread() / kPackets; }

  // `rows` are for every `apart`-th line from `first_line` on. Eight lines on lie two columns on.
  template <int kCount>
  __device__ __forceinline__ void Find(uint32_t (&rows)[kCount], int first_line, int apart) const {
    const auto first = static_cast<uint32_t>(args_.columns.first);
    const uint32_t last = first + static_cast<uint32_t>(args_.columns.count) - 1;
    const uint32_t column = first + at_.tile * kTileRows + ColumnOfLine(first_line);
#pragma unroll
    for (int i = 0; i < kCount; ++i) rows[i] = min(column + i * apart / 4, last);
    if (args_.columns.list == nullptr) return;
#pragma unroll
    for (uint32_t& row : rows) row = static_cast<uint32_t>(args_.columns.list[row]);
  }

  __device__ __forceinline__ void FindRows() {
    Find(rows_, line(), kLinesAtOnce);
    Find(term_rows_, thread(), kLoaders);
  }

  __device__ __forceinline__ void FillTerms(Stage<kPackets>& stage, int queries_left) const {
    const uint32_t to = SharedAddress(&stage.terms[thread()]);
#pragma unroll
    for (int i = 0; i < kRowTerms; ++i) {
      CopyPacket(to + i * kLoaders * kPacketBytes, args_.sketch.terms + term_rows_[i]);
    }
    if (thread() < min(queries_left, kBlockQueries)) {
      CopyPacket(to + sizeof(stage.terms), args_.queries.terms + at_.first_query + thread());
    }
  }

  const ScanSketch& args_;
  Cursor at_;
  uint32_t rows_[kRowPackets];
  uint32_t term_rows_[kRowTerms];
};

// What a lane needs of one of its two queries in one tile.
struct LaneQuery {
  float slack = 0;
  float weight = 0;
  uint64_t counted = ~uint64_t{0};  // a bit for each of the lane's columns
  Cell* cells = nullptr;            // the tile's; null if there is no such query

  __device__ LaneQuery(const ScanSketch& args, const ScanTerms& terms, int query, int tile) {
    if (query >= args.query_count) return;
    slack = terms.slack;
    weight = terms.weight;
    const int quarter = static_cast<int>(threadIdx.x % 4);
    if (terms.allowed != nullptr) counted = terms.allowed[(args.first_tile + tile) * 4 + quarter];
    const int64_t left = args.columns.count - int64_t{tile} * kTileRows - quarter * kLaneColumns;
    if (left < kLaneColumns) counted &= left > 0 ? (uint64_t{1} << left) - 1 : 0;
    const int shift = CeilLog2(kTileRows) - CeilLog2(args.cells.columns);
    cells = args.cells.data + ((query * args.cells.tiles + args.first_tile + tile) << shift);
  }
};

// Turns a lane's products into cells. The four lanes that share a query write side by side.
template <bool kMasked>
__device__ __forceinline__ void WriteCells(const int (&products)[kLaneProducts],
                                           const RowTerms* terms, const LaneQuery (&queries)[2],
                                           int cell_columns) {
  const int quarter = static_cast<int>(threadIdx.x % 4);
  const auto placed = [&](float bound) {
    return __uint_as_float(__float_as_uint(bound) | quarter * kLaneColumns);
  };
  Cell cells[2] = {{kNoBound, kNoBound}, {kNoBound, kNoBound}};
  int slot = quarter;
#pragma unroll
  for (int column = 0; column < kLaneColumns; ++column) {
    const RowTerms row = terms[column / 2 * 8 + 2 * quarter + column % 2];
#pragma unroll
    for (int q = 0; q < 2; ++q) {
      const int product = products[column / 2 * 4 + 2 * q + column % 2];
      float bound = Bound(product, row, queries[q].slack, queries[q].weight, column);
      if (kMasked && (queries[q].counted >> column & 1) == 0) bound = kNoBound;
      Offer(bound, cells[q].first, cells[q].second);
    }
    const int next = column + 1;
    if (next % Cells::kMinColumns == 0 && next < kLaneColumns && (next & (cell_columns - 1)) == 0) {
#pragma unroll
      for (int q = 0; q < 2; ++q) {
        if (queries[q].cells) queries[q].cells[slot] = {placed(cells[q].first), cells[q].second};
        cells[q] = {kNoBound, kNoBound};
      }
      slot += 4;
    }
  }
  // A cell that is wider than a lane's columns joins those of two or four lanes.
  const int lanes = max(cell_columns / kLaneColumns, 1);
#pragma unroll
  for (int q = 0; q < 2; ++q) {
    Cell cell = {placed(cells[q].first), cells[q].second};
    for (int step = 1; step < lanes; step *= 2) {
      const float first = __shfl_xor_sync(~0U, cell.first, step);
      cell.second = fmaxf(cell.second, __shfl_xor_sync(~0U, cell.second, step));
      Offer(first, cell.first, cell.second);
    }
    if (queries[q].cells && (quarter & (lanes - 1)) == 0) {
      queries[q].cells[slot >> CeilLog2(lanes)] = cell;
    }
  }
}

// For a warp whose 16 queries begin at `line` of the stage, which is the last of its tile.
template <int kPackets>
__device__ __forceinline__ void FinishTile(const ScanSketch& args, const Cursor& at,
                                           const Stage<kPackets>& stage, int line,
                                           const int (&products)[kLaneProducts]) {
  const int first_query = at.first_query;
  if (first_query + line >= args.query_count) return;
  line += static_cast<int>(threadIdx.x % 32 / 4);
  const LaneQuery queries[2] = {
      {args, stage.query_terms[line], first_query + line, at.tile},
      {args, stage.query_terms[line + 8], first_query + line + 8, at.tile}};
  if (__all_sync(~0U, (queries[0].counted & queries[1].counted) == ~uint64_t{0})) {
    WriteCells<false>(products, stage.terms, queries, args.cells.columns);
  } else {
    WriteCells<true>(products, stage.terms, queries, args.cells.columns);
  }
}

}  // namespace vecreduce::kernels::cuda
