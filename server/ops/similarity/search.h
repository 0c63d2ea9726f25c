#pragma once

#include "base/dtype.h"
#include "server/engine/batch.h"

namespace vecreduce::ops {

// The plan of Similarity with `top_k` or `threshold`.
void RunSearches(Batch& batch, DType score_dtype);

}  // namespace vecreduce::ops
