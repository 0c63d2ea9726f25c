// The exact scan: scores every row as kernels/score/pairwise.h does and keeps each query's closest.
// The number of launches does not depend on the number of scans or queries.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "kernels/core/context.h"
#include "kernels/score/pairwise.h"

namespace vecreduce::kernels {

// A row matches if Allows(row) and Accepts(metric, its score).
struct SearchQuery {
  const std::byte* vector = nullptr;  // as wide as the corpus
  DType dtype = DType::kFloat32;      // as for Rows

  bool has_threshold = false;
  DType mask_dtype = DType::kUint8;  // any
  double threshold = 0;
  const std::byte* mask = nullptr;  // optional, one element for each row of the corpus
  int64_t skipped_row = -1;

  // With Scan::listed: column j is row candidates[j]. They ascend strictly, and then -1 fills the
  // unused places.
  const int64_t* candidates = nullptr;

  // The k closest matches, closest first and ties by ascending row, padded with NaN and -1.
  int64_t k = 0;  // at least 1; it may exceed the rows
  void* scores = nullptr;
  int64_t* indices = nullptr;
  // If set: how many rows match, which may be more than k.
  int64_t* matches = nullptr;
  bool count_past_k = true;  // if not, any count from k up may stand for "k or more"

  VR_HOST_DEVICE bool Allows(int64_t row) const {
    if (row == skipped_row) return false;
    return mask == nullptr || VisitDType(mask_dtype, [&](auto zero) {
             return Cast<double>(reinterpret_cast<const decltype(zero)*>(mask)[row]) != 0;
           });
  }

  VR_HOST_DEVICE bool Accepts(Metric metric, double score) const {
    if (!has_threshold) return score == score;
    return TraitsOf(metric).less_is_closer ? score <= threshold : score >= threshold;
  }
};

// Queries that share one reading of a corpus.
struct Scan {
  Metric metric = Metric::kCosine;
  Rows corpus;
  std::span<const SearchQuery> queries;
  bool listed = false;  // whether columns are the queries' candidates, not the corpus's rows

  // The columns to scan now, which may be none. Long work runs as consecutive windows, one to a
  // launch. The window that begins at 0 writes the queries' results; later ones update them.
  Interval window;
};

// The CUDA backend takes scratch for every score in the windows, so the caller bounds them.
struct Search {
  DType score_dtype;  // kFloat32 or kFloat64
  std::span<const Scan> scans;
};

void Launch(const Search& args, cpu::Context& context);
void Launch(const Search& args, cuda::Context& context);

}  // namespace vecreduce::kernels
