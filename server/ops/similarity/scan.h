// Finds the best k of queries from many jobs, reading each corpus once for as many as it can.
#pragma once

#include <cstdint>
#include <vector>

#include "kernels/search/search.h"
#include "server/engine/batch.h"
#include "server/ops/similarity/similarity.h"
#include "server/ops/similarity/slices.h"

namespace vecreduce::ops {

// Roughly, the memory behind each score of a slice, and behind each query.
inline constexpr int64_t kScanBytesPerPair = 24;
inline constexpr int64_t kScanBytesPerQuery = 512;

// Queries of one corpus.
struct ScanGroup {
  kernels::Metric metric;
  kernels::Rows corpus;
  bool listed;  // as in kernels::Scan
  int64_t columns;

  std::vector<kernels::SearchQuery> queries;
  std::vector<SimilarityJob*> owners;  // one for each query

  void Add(const kernels::SearchQuery& query, SimilarityJob* owner) {
    queries.push_back(query);
    owners.push_back(owner);
  }
};

// Enqueues what is needed to write the queries' results, unless their job fails meanwhile. It may
// wait for the device.
void Scan(Batch& batch, Pacer& pacer, DType score_dtype, SearchPath path,
          std::vector<ScanGroup> groups);

}  // namespace vecreduce::ops
