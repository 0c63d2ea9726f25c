#pragma once

#include "kernels/dtype.h"
#include "server/ops/batch.h"
#include "server/ops/similarity.h"

namespace vecreduce::ops {

// The plan of Similarity with `top_k` or `threshold`.
void RunSearches(Batch& batch, DType score_dtype, SearchPath path);

}  // namespace vecreduce::ops
