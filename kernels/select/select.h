// The k best elements of each of many vectors, best first, in the order of rank.h.
//
// Launches do not grow with the tasks or the vectors. Tasks alike in k and length take one launch,
// or two if a vector may be long. On the GPU, a k too large for shared memory takes about twenty:
// on an H100, above 21,000 for floats with indices below 2^31, and otherwise above 10,000. So does
// a k of over 4,096 or 8,192 of a few vectors, where that is faster.
#pragma once

#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "kernels/core/context.h"

namespace vecreduce::kernels {

// No pointer here needs more than its element's alignment.
struct SelectTask {
  const void* input = nullptr;  // [elements]
  int64_t elements = 0;

  int64_t vectors = 0;
  // Vector v is elements offsets[v] up to offsets[v + 1]. They never fall, from 0 to at most
  // `elements`.
  const int64_t* offsets = nullptr;
  // Without `offsets`: the elements in each vector, which may be 0.
  // With them: a length that no vector exceeds, which can save launches, or 0 if none is known.
  int64_t length = 0;
  // Without `offsets`, and optional: [vectors]. Only the first min(counts[v], length) elements of
  // vector v are read.
  const uint32_t* counts = nullptr;

  // An element's index is its position in its vector plus `index_base`, or else its entry in
  // `ids`, [elements]. Ids are below `id_limit` and distinct within a vector. An element with a
  // negative id is left out, so earlier results can be merged, padding and all.
  const int64_t* ids = nullptr;
  int64_t index_base = 0;
  int64_t id_limit =
      int64_t{1} << 62;  // at most this. Below 2^31, floats are twice as fast on the GPU

  // Optional: index i is written as names[i].
  const int64_t* names = nullptr;

  int64_t k = 1;  // 1 or more
  bool smallest = false;
  bool skip_nan = false;  // leave NaNs out, instead of ranking them first

  // Vector v's k results start at element v * output_stride of each, and are padded with
  // PaddingScore() and -1. They overlap no task's input.
  void* values = nullptr;
  int64_t* indices = nullptr;
  int64_t output_stride = 0;  // 0 means k
  // Optional, [vectors]: where they start instead, without padding.
  const int64_t* output_starts = nullptr;
};

struct Select {
  DType dtype;  // of `input` and `values`: kFloat32, kFloat64 or kInt64
  std::span<const SelectTask> tasks;
};

// At most this much scratch goes into a task, on either backend. `length` is the greatest that a
// vector may have.
int64_t SelectScratchBytes(int64_t elements, int64_t vectors, int64_t length, int64_t k);

void Launch(const Select& args, cpu::Context& context);
void Launch(const Select& args, cuda::Context& context);

}  // namespace vecreduce::kernels
