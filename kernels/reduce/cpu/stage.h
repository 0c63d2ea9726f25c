// Brings part of a segmented task, in any dtype and layout, into a buffer that fits the cache.
#pragma once

#include <cstdint>

#include "kernels/reduce/cpu/loops.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels::cpu {

// Scheduling only: a block's width never changes a result.
inline constexpr int kBlockVectors = 2048;
// The most columns of which a buffer holds a row for each lane. A wider block's task must be one
// that FoldsInPlace.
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
  kPositionOfMatch,   // the place within the block if w x is p, and otherwise the identity
};

// Some of a block's rows, which fit a buffer.
struct Patch {
  const Block& block;
  int begin;
  int rows;

  int width() const { return block.width; }
  int size() const { return rows * width(); }
};

// Meant to live on the stack.
template <typename T>
class Stager {
 public:
  Stager(const SegmentedTask& task, DType accumulator);

  // The patch's `quantity`, row-major and followed by kLanes zeros, until the next call. A block's
  // patches must come in order.
  const T* Stage(const Patch& patch, Op op, Quantity quantity, const T* parameters);

  // Gives each element of a block's first patch its vector's parameter, which serves the later
  // patches too. Both arrays need kLanes elements to spare.
  static void Spread(const Patch& patch, const T* parameters, T* out);

 private:
  int64_t SourceRow(int64_t row) const { return task_.order ? task_.order[row] : row; }
  void Gather(const Patch& patch, const void* matrix, DType dtype, T* out) const;
  void GatherWeights(const Patch& patch);
  // Turns the gathered elements into `quantity`.
  void Transform(const Patch& patch, Op op, Quantity quantity);

  const SegmentedTask& task_;
  const DType accumulator_;

  alignas(64) T terms_[kPieceTerms + kLanes];
  alignas(64) T weights_[kPieceTerms + kLanes];
  alignas(64) T parameters_[kPieceTerms + kLanes];
};

}  // namespace vecreduce::kernels::cpu
