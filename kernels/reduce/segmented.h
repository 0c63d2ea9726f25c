// Reduces many vectors of any lengths: the one walk behind Normalize, Reduce, ReduceByKey and
// ArgMax. Any number of tasks take one launch; long vectors may take up to three more.
//
// On each backend a vector's bits depend on its own elements, weights and length alone: not on
// its neighbours, its alignment, `inner`, or whether `offsets` or `length` describes it.
// An answer that fits its dtype is right, whatever the range of the terms and the partial results.
#pragma once

#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/reduce/fold.h"

namespace vecreduce::kernels {

inline constexpr int kStateBytes = 40;  // room for any operator's partial result

// A row-major matrix, [rows, inner], cut into segments of consecutive rows. Each column of each
// segment is one vector, and results are [segments, inner].
struct SegmentedTask {
  Fold fold = Fold::kSum;
  bool skip_nan = false;  // leave out elements whose term is NaN; not with the norms
  int32_t ddof = 0;

  const void* input = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t inner = 1;

  int64_t segments = 0;
  // Segment s is rows offsets[s] up to offsets[s + 1]. They never fall, from 0 to `rows`.
  const int64_t* offsets = nullptr;
  // Without `offsets`: rows in each segment, which may be 0. The last may be shorter.
  int64_t length = 0;
  // With inner > 1, and not for the norms: row r is read from row order[r] of input and weights.
  const int64_t* order = nullptr;

  enum class Weights : uint8_t {
    kPerElement,   // [rows, inner]
    kPerRow,       // [rows]
    kPerPosition,  // [length], the same for every segment; not with `order`
  };
  const void* weights = nullptr;  // in the accumulator's dtype
  Weights weights_layout = Weights::kPerElement;

  void* values = nullptr;
  int64_t* indices = nullptr;
  void* normalized = nullptr;  // shaped and typed like `input`
  // With kInt64: set to 1 if a sum, a product, or a weighted term that is compared does not fit.
  int32_t* overflow = nullptr;

  VR_HOST_DEVICE bool all_count_once() const { return weights == nullptr && !skip_nan; }
};

// The tasks' folds are of one FoldKind.
struct Segmented {
  // kFloat32 for FLOAT32 and 16-bit floats; kFloat64 for FLOAT64; kFloat64 or kInt64 for integers.
  DType accumulator;
  std::span<const SegmentedTask> tasks;
};

void Launch(const Segmented& args, cpu::Context& context);
void Launch(const Segmented& args, cuda::Context& context);

}  // namespace vecreduce::kernels
