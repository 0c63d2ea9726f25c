// Similarity: scores of pairs of vectors, or a search for the closest.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/score/pairwise.h"
#include "server/engine/job.h"
#include "server/plan/inputs.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

// How a search is computed. Every path gives the same bits, so only tests and benchmarks choose.
enum class SearchPath : uint8_t {
  kAuto,
  kExact,
  // The filter wherever it can be used, even if that is slower.
  kFilter,
  kPortableFilter,
};

// What became of a job's queries.
struct SearchReport {
  int64_t filtered = 0;   // answered by the filter
  int64_t retried = 0;    // given to it a second time, split
  int64_t fell_back = 0;  // declined by it, and scanned exactly
  // Rows, summed over the filtered queries: see kernels::FilterOutcome.
  int64_t candidates = 0;
  int64_t survivors = 0;
};

class SimilarityJob final : public Job {
 public:
  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;

  // The corpus, which may be the queries themselves.
  const Operand& scanned() const { return corpus ? *corpus : queries; }
  int64_t query_count() const { return queries.rank() == 1 ? 1 : queries.shape[0]; }
  int64_t row_count() const { return corpus ? corpus->shape[0] : query_count(); }
  int64_t width() const { return queries.shape.back(); }
  // What each query is scored against: rows or candidates.
  int64_t columns() const;
  bool searches() const { return top_k > 0 || threshold.has_value(); }

  DType score_dtype() const;
  // Of `scores` and `indices`, unless there is a threshold.
  Shape ResultShape() const;
  // With a threshold: the most matches that a query may return, and how many of them the first
  // scan has room for.
  int64_t MatchLimit() const;
  int64_t FirstScanMatches() const;

  struct Matrices {
    kernels::Rows queries;
    kernels::Rows corpus;
  };
  Matrices Load(Inputs& inputs);

  Operand queries;                // [m, d] or [d]
  std::optional<Operand> corpus;  // [n, d]
  kernels::Metric metric = kernels::Metric::kCosine;
  kernels::Pairing pairing = kernels::Pairing::kAll;  // kListed if there are candidates
  int64_t top_k = 0;
  std::optional<double> threshold;
  std::optional<Operand> mask;        // [n]
  std::optional<Operand> candidates;  // [c] or [m, c]

  SearchPath path = SearchPath::kAuto;
  SearchReport report;
};

}  // namespace vecreduce::ops
