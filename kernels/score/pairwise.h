// Scores pairs of vectors. Any number of tasks take one launch.
//
// On each backend a pair's score depends on the two vectors' values and the metric alone. It has
// the same bits under every pairing and window, in kernels/search/search.h, with the two vectors
// swapped, with or without `stats`, and whichever dtype holds the values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "kernels/core/context.h"
#include "kernels/score/metric.h"
#include "kernels/score/row_stats.h"
#include "kernels/score/vector.h"

namespace vecreduce::kernels {

// FLOAT64 for the dtypes whose values FLOAT32 cannot hold.
constexpr DType ScoreDTypeFor(DType corpus) {
  return corpus != DType::kFloat32 && SizeOf(corpus) >= 4 ? DType::kFloat64 : DType::kFloat32;
}

// A row-major matrix of VectorRefs.
struct Rows {
  const std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t count = 0;
  int64_t width = 0;                // may be 0
  const RowStats* stats = nullptr;  // optional

  VR_HOST_DEVICE const std::byte* row(int64_t i) const { return data + i * width * SizeOf(dtype); }
  VR_HOST_DEVICE VectorRef operator[](int64_t i) const { return {row(i), dtype}; }
};

// From `begin` up to but not including `end`.
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  VR_HOST_DEVICE constexpr int64_t size() const { return end - begin; }
};

// What column j of query i means, and where its score goes.
enum class Pairing : uint8_t {
  kAll,        // row j, to scores[i * columns + j]
  kCondensed,  // row j if j > i, to scores[CondensedIndex(i, j, columns)]
  kRowByRow,   // row i, to scores[i]; there is one column
  kListed,     // row listed[i * listed_stride + j], placed as in kAll; -1 scores NaN
};

// The place of the pair i < j of n rows in the order of SciPy's pdist.
VR_HOST_DEVICE constexpr int64_t CondensedIndex(int64_t i, int64_t j, int64_t n) {
  return i * n - i * (i + 1) / 2 + (j - i - 1);
}

struct PairwiseTask {
  Metric metric = Metric::kCosine;
  Pairing pairing = Pairing::kAll;
  Rows queries;
  Rows corpus;  // as wide as `queries`
  int64_t columns = 0;

  const int64_t* listed = nullptr;
  int64_t listed_stride = 0;  // `columns`, or 0 if the queries share one list

  // The part to compute now, which may be empty. Long work runs as several windows.
  Interval query_window;
  Interval column_window;

  void* scores = nullptr;  // of the whole, not of the window
};

struct Pairwise {
  DType score_dtype;  // kFloat32 or kFloat64
  std::span<const PairwiseTask> tasks;
};

void Launch(const Pairwise& args, cpu::Context& context);
void Launch(const Pairwise& args, cuda::Context& context);

}  // namespace vecreduce::kernels
