// Similarity: scores of pairs of vectors, or a search for the closest.
#pragma once

#include <cstdint>
#include <optional>

#include "kernels/score/pairwise.h"
#include "server/engine/job.h"
#include "server/plan/inputs.h"
#include "server/plan/operand.h"

namespace vecreduce::table {
struct Filter;
}

namespace vecreduce::ops {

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
  // The most results that a query of a search may have, but at least 1.
  int64_t ResultLimit() const;
  // How a search comes by its results.
  enum class Way : uint8_t {
    kRank,
    kRankAndMatch,  // ranks beside those without a threshold, and keeps the results that reach it
    kRankInParts,   // the same by itself, as it has too many results to hold at once
    kCollect,       // every match
  };
  Way way() const;
  // With a threshold: how many matches in all it is sure to have room for.
  int64_t MatchRoom() const;
  // The part of its scratch that is free again once it has scanned.
  int64_t PassBytes() const;

  // Whether a search scores each query's candidates one by one. Those that many queries share
  // become a mask instead.
  bool Listed() const { return candidates && (candidates->rank() == 2 || query_count() < 16); }
  // The corpus, if it is a resident tensor read as it was written.
  const store::Pin* StoredCorpus() const;
  // Whether it waits for other searches of the corpus, to read that once for them all.
  bool SharesScan() const;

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
  // With a whole column of a table as corpus: the rows that may match, and how to group them.
  const table::Filter* filter = nullptr;
  const table::Column* group_by = nullptr;
};

}  // namespace vecreduce::ops
