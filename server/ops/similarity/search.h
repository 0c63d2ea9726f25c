#pragma once

#include "base/dtype.h"
#include "server/engine/batch.h"
#include "server/ops/similarity/similarity.h"

namespace vecreduce::ops {

// The plan of Similarity with `top_k` or `threshold`.
void RunSearches(Batch& batch, DType score_dtype, SearchPath path);

}  // namespace vecreduce::ops
