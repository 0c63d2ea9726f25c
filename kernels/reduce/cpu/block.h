// Reads part of a segmented task, in any dtype and layout: in place if it can, and otherwise
// through buffers that fit the cache. It knows no operator.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/reduce/cpu/loops.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels::cpu {

// The most columns of which a buffer holds a leaf. Its rows are then an odd number of cache lines
// apart, so that a column does not crowd a few sets of the cache.
inline constexpr int kBufferedColumns = 7 * kLanes;

// Up to one piece of each of up to kBlockVectors vectors: `width` neighbouring columns of
// consecutive segments, numbered as their results are.
//
// Only a task that FoldsInPlace may have blocks wider than kBufferedColumns, or, with inner == 1,
// a gap or more than a piece in all, and then not in its last kLanes rows. With inner > 1, segments
// share a block only if they are whole rows wide, at most a leaf long, and kPieceTerms in all.
struct Block {
  int64_t first_row;
  int64_t first_column;
  int width;
  int segments;
  const int32_t* bounds;  // [segments + 1], in rows from `first_row`
  int longest;            // no segment has more rows here
  // Of the first row in its vectors, if they are long. The segments are then consecutive pieces of
  // one vector or, with a gap, the same piece of several.
  int64_t position = -1;
  int64_t gap = 0;  // the rows between segments, which `bounds` leaves out

  int rows() const { return bounds[segments]; }
  int vectors() const { return segments * width; }
  int length(int segment) const { return bounds[segment + 1] - bounds[segment]; }
  int64_t PositionOf(int segment) const {
    return position < 0 ? 0 : position + (gap > 0 ? 0 : bounds[segment]);
  }

  // Calls `visit` with the block of one of the vectors.
  void WithVector(int vector, const auto& visit) const {
    const int s = vector / width;
    const int32_t own[] = {0, length(s)};
    visit(Block{first_row + bounds[s] + s * gap, first_column + vector % width, 1, 1, own, own[1],
                PositionOf(s)});
  }

  // Calls `visit(part, earlier_rows)` in order. A lone segment is cut into leaves.
  void ForEachPart(const auto& visit) const {
    if (segments > 1 || rows() <= kLeafTerms) return visit(*this, 0);
    for (int begin = 0; begin < rows(); begin += kLeafTerms) {
      const int32_t own[] = {0, std::min(kLeafTerms, rows() - begin)};
      visit(Block{first_row + begin, first_column, width, 1, own, own[1], PositionOf(0) + begin},
            begin);
    }
  }
};

// The loop that folds the task's terms, or kNone.
Loop LoopOf(const SegmentedTask& task, DType accumulator);

// Whether that loop reads the input as it lies, so that no buffer limits its blocks.
bool FoldsInPlace(const SegmentedTask& task, DType accumulator);

// T is the accumulator. Meant to live on the stack.
template <typename T>
class BlockReader {
 public:
  // Row-major, as wide as the block.
  struct Elements {
    const T* values;
    const T* weights;  // or null, if all count once
    const T* rests;    // or null, if all are zero
  };

  explicit BlockReader(const SegmentedTask& task);

  // Of a part of a block, until the next call.
  Elements Read(const Block& part);

  // The loop's total for each vector and, if asked, where in its segment that first occurs.
  void Fold(const Block& block, Loop loop, double* totals, double* positions)
    requires std::is_floating_point_v<T>;

  // Writes each term over its vector's divisor to `normalized`. `divisors` has kLanes to spare.
  void Divide(const Block& block, const T* divisors)
    requires std::is_floating_point_v<T>;

 private:
  static constexpr int kCapacity = kBufferedColumns * kLeafTerms + kLanes;

  Columns<T> Terms(const Block& part);
  template <typename Out>
  void Gather(const Block& part, const void* matrix, DType dtype, Out* out) const;
  void GatherWeights(const Block& part);
  int64_t SourceRow(int64_t row) const { return task_.order ? task_.order[row] : row; }

  const SegmentedTask& task_;
  alignas(64) T values_[kCapacity];
  alignas(64) T weights_[kCapacity];
  alignas(64) T spare_[kCapacity];  // for rests or quotients
  alignas(64) T divisors_[kPieceTerms + kLanes];
};

}  // namespace vecreduce::kernels::cpu
