// How a block takes 128 queries and a tile of rows through shared memory. Rows are copied one by
// one, so a list of them is read as fast as a range.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "kernels/core/cuda/tensor_cores.cuh"
#include "kernels/search/bounds.h"

namespace vecreduce::kernels::cuda {

static_assert(kTileRows == kProductRows);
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

// A tile takes `all` stages. With two digits, the first `crossed` bring whole vectors, and the
// others their high digits again.
struct Steps {
  int crossed;
  int all;
};

// A block's place in its work. Blocks that run together share the larger side, which is thus read
// from memory once.
class Cursor {
 public:
  __device__ Cursor(int tiles, int query_blocks, Steps steps)
      : steps(steps),
        tiles_are_fewer_(tiles < query_blocks),
        fewer_(min(tiles, query_blocks)),
        more_(max(tiles, query_blocks)),
        slow_(static_cast<int>(blockIdx.x) / fewer_),
        fast_(static_cast<int>(blockIdx.x) % fewer_),
        slow_stride_(static_cast<int>(gridDim.x) / fewer_),
        fast_stride_(static_cast<int>(gridDim.x) % fewer_) {}

  __device__ bool done() const { return slow_ >= more_; }
  __device__ int tile() const { return tiles_are_fewer_ ? fast_ : slow_; }
  __device__ int first_query() const { return (tiles_are_fewer_ ? slow_ : fast_) * kBlockQueries; }

  __device__ void NextPair() {
    step = 0;
    fast_ += fast_stride_;
    slow_ += slow_stride_ + (fast_ >= fewer_ ? 1 : 0);
    fast_ -= fast_ >= fewer_ ? fewer_ : 0;
  }
  __device__ void Advance() {
    if (++step == steps.all) NextPair();
  }

  Steps steps;
  int step = 0;

 private:
  bool tiles_are_fewer_;
  int fewer_;
  int more_;
  int slow_;
  int fast_;
  int slow_stride_;
  int fast_stride_;
};

// The terms of a column past the end, which reaches no bar.
__device__ const RowTerms kNoRow = {.slack = -kBoundless};

// Copies a block's work into stages, as one of kLoaders threads. The last row's bytes stand in for
// those past the end, and queries past the end keep what the stage held.
template <int kPackets, int kLoaders>
class Loader {
 public:
  __device__ Loader(const ScanSketch& args, Cursor start) : args_(args), at_(start) {}

  __device__ bool done() const { return at_.done(); }

  __device__ __forceinline__ void Fill(Stage<kPackets>& stage) {
    if (at_.step == 0) FindRows();
    const auto pitch = static_cast<uint32_t>(args_.sketch.pitch);
    const bool crossed = at_.step < at_.steps.crossed;
    const uint32_t length = crossed ? pitch : args_.sketch.digit_pitch();
    const int step = crossed ? at_.step : at_.step - at_.steps.crossed;
    const uint32_t offset = (step * kPackets + thread() % kPackets) * kPacketBytes;
    const bool past_end = offset >= length;
    const uint32_t to =
        Kept(SharedAddress(&stage.rows[PlaceOf<kPackets>(line(), thread() % kPackets)]));
    const int8_t* rows = Kept(args_.sketch.bytes + offset);
    const int8_t* queries =
        Kept(args_.queries.bytes + uint64_t{pitch} * (at_.first_query() + line()) +
             (past_end ? 0 : pitch - length + offset));
    if (!past_end) {
#pragma unroll
      for (int i = 0; i < kRowPackets; ++i) {
        CopyPacket(to + i * kLoaders * kPacketBytes, rows + uint64_t{rows_[i]} * pitch);
      }
    }
    // Past the end of a query come zeros, so that it does not matter what the rows have there.
    const int queries_left = static_cast<int>(args_.query_count) - at_.first_query();
#pragma unroll
    for (int i = 0; i < kBlockQueries / kLinesAtOnce; ++i) {
      if (line() + i * kLinesAtOnce >= queries_left) break;
      CopyPacket(to + sizeof(stage.rows) + i * kLoaders * kPacketBytes,
                 queries + uint64_t{pitch} * (i * kLinesAtOnce), past_end);
    }
    if (at_.step == at_.steps.all - 1) FillTerms(stage, queries_left);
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
    const uint32_t column = first + at_.tile() * kTileRows + ColumnOfLine(first_line);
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
      const int column = at_.tile() * kTileRows + ColumnOfLine(thread() + i * kLoaders);
      CopyPacket(to + i * kLoaders * kPacketBytes,
                 column < args_.columns.count ? args_.sketch.terms + term_rows_[i] : &kNoRow);
    }
    if (thread() < min(queries_left, kBlockQueries)) {
      CopyPacket(to + sizeof(stage.terms), args_.queries.terms + at_.first_query() + thread());
    }
  }

  const ScanSketch& args_;
  Cursor at_;
  uint32_t rows_[kRowPackets];
  uint32_t term_rows_[kRowTerms];
};

}  // namespace vecreduce::kernels::cuda
