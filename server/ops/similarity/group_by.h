#pragma once

#include <cstdint>

#include "base/dtype.h"
#include "server/engine/batch.h"

namespace vecreduce::ops {

// How many rows a query with `group_by` asks for at first.
inline constexpr int64_t kRowsPerGroup = 4;

// The plan of Similarity with `group_by`.
void RunGroupedSearches(Batch& batch, DType score_dtype);

}  // namespace vecreduce::ops
