// Reads a block of a segmented task, in any dtype and layout, and feeds it to the inner loops.
#pragma once

#include <cstdint>

#include "kernels/cpu/segmented_columns.h"
#include "kernels/cpu/segmented_loops.h"
#include "kernels/segmented.h"

namespace vecreduce::kernels::cpu {

// Scheduling only: a block's width never changes a result.
inline constexpr int kBlockVectors = 2048;
// The most columns that can pass through a buffer. A wider block's task must be one that
// FoldsInPlace.
inline constexpr int kBufferedColumns = kPieceTerms / kLanes;

// Up to one piece of each of up to kBlockVectors vectors: `width` neighbouring columns of
// consecutive segments, numbered as their results are.
//
// With inner == 1, only a task that FoldsInPlace may have a gap or more than a piece in all, and
// then not in its last kLanes rows. With inner > 1, segments share a block only if they are whole
// rows wide, at most ShortColumnRows long, and kPieceTerms in all.
struct Block {
  int64_t first_row;
  int64_t first_column;
  int width;
  int segments;
  const int32_t* bounds;  // [segments + 1], in rows from `first_row`
  int longest;            // no segment has more rows here
  int64_t gap = 0;        // with inner == 1: the rows between vectors, which the others leave out

  int rows() const { return bounds[segments]; }
  int vectors() const { return segments * width; }
};

// What to fold of each element x, with weight w and its vector's parameter p. An element that
// `skip_nan` leaves out gives the identity.
enum class Quantity : uint8_t {
  kTerm,              // w x
  kWeight,            // w
  kNonzero,           // 1 if w x is not 0
  kNotNan,            // 1 if w x is not NaN
  kScaledTerm,        // w x p
  kDeviation,         // w (x - p)
  kSquaredDeviation,  // w (x - p)^2
  kPositionOfMatch,   // the place within the block if w x is p or NaN, and otherwise the identity
};

// Plain terms are read in place. Everything else passes through buffers that fit the cache, so that
// the inner loops need not know of dtypes, weights or NaNs to skip. Meant to live on the stack.
template <typename T>
class BlockReader {
 public:
  BlockReader(const SegmentedTask& task, DType accumulator);

  // One result for each vector.
  void Fold(const Block& block, Op op, Quantity quantity, const T* parameters, Wide<T>* results);

  // Each vector's least or greatest term, and its first position in the block, or -1.
  void FindExtremes(const Block& block, Op op, Wide<T>* values, Wide<T>* positions);

  // Writes term * scale / divisor into the task's `normalized`. Null `scales` are ones.
  void Divide(const Block& block, const T* scales, const T* divisors)
    requires std::is_floating_point_v<T>;

 private:
  // Some of a block's rows, which fit a buffer.
  struct Patch {
    const Block& block;
    int begin;
    int rows;

    int width() const { return block.width; }
    int size() const { return rows * width(); }
  };

  Rows<T> ReadRows(const Block& block, Op op, Quantity quantity, const T* parameters);
  Columns<T> ReadColumns(const Patch& patch, Op op, Quantity quantity, const T* parameters);
  void FoldShortColumns(const Block& block, Op op, Quantity quantity, const T* parameters,
                        Wide<T>* results);
  void FoldColumns(const Block& block, Op op, Quantity quantity, const T* parameters,
                   Wide<T>* results);
  void MergeLanes(Op op, int used, int width);
  void DivideColumns(const Block& block, const T* scales, const T* divisors)
    requires std::is_floating_point_v<T>;
  // Has `divide_into` make `count` elements of `normalized`, from number `first` on.
  template <typename Function>
  void WriteQuotients(int64_t first, int count, Function divide_into);
  T TermAt(int64_t row, int64_t column);

  bool IsPlain(Quantity quantity) const;
  int64_t SourceRow(int64_t row) const { return task_.order ? task_.order[row] : row; }
  // Leaves `quantity` in `terms_`, row-major.
  void Stage(const Patch& patch, Op op, Quantity quantity, const T* parameters);
  void Gather(const Patch& patch, const void* matrix, DType dtype, T* out) const;
  void GatherWeights(const Patch& patch);
  // Gives each element its vector's parameter.
  static void Spread(const Patch& patch, const T* parameters, T* out);

  const SegmentedTask& task_;
  const DType accumulator_;
  const SegmentedLoops<T>& loops_;
  const ColumnLoops<T>& column_loops_;

  alignas(64) T terms_[kPieceTerms + kLanes];
  alignas(64) T weights_[kPieceTerms + kLanes];
  alignas(64) T parameters_[kPieceTerms + kLanes];
  alignas(64) T divisors_[kPieceTerms + kLanes];
  alignas(64) T lanes_[kLanes * kBlockVectors];
};

}  // namespace vecreduce::kernels::cpu
