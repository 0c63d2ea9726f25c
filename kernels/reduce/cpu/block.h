// Feeds a block of a segmented task to the inner loops.
#pragma once

#include <cstdint>

#include "kernels/reduce/cpu/columns.h"
#include "kernels/reduce/cpu/loops.h"
#include "kernels/reduce/cpu/stage.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels::cpu {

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
  Rows<T> ReadRows(const Block& block, Op op, Quantity quantity, const T* parameters);
  Columns<T> ReadColumns(const Patch& patch, Op op, Quantity quantity, const T* parameters);
  Columns<T> StageColumns(const Patch& patch, Op op, Quantity quantity, const T* parameters);
  void FoldShortColumns(const Block& block, Op op, Quantity quantity, const T* parameters,
                        Wide<T>* results);
  void FoldColumns(const Block& block, Op op, Quantity quantity, const T* parameters,
                   Wide<T>* results);
  void FindExtremesOfColumns(const Block& block, Op op, Wide<T>* values, Wide<T>* positions);
  void FindExtremesSkippingNan(const Block& block, Op op, Wide<T>* values, Wide<T>* positions);
  void MergeLanes(Op op, int used, int width);
  void DivideColumns(const Block& block, const T* scales, const T* divisors)
    requires std::is_floating_point_v<T>;
  // Has `divide_into` make `count` elements of `normalized`, from number `first` on.
  template <typename Function>
  void WriteQuotients(int64_t first, int count, Function divide_into);
  T TermAt(int64_t row, int64_t column);

  bool IsPlain(Quantity quantity) const;
  // Whether the input has what ColumnSegments needs after the block's last element.
  bool IsPadded(const Block& block) const;

  const SegmentedTask& task_;
  const SegmentedLoops<T>& loops_;
  const ColumnLoops<T>& column_loops_;

  Stager<T> stager_;
  alignas(64) T divisors_[kPieceTerms + kLanes];
  alignas(64) T lanes_[kLanes * kBlockVectors];
};

}  // namespace vecreduce::kernels::cpu
