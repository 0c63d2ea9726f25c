// Agglomerative clustering by its definition, in double precision.
#pragma once

#include <gtest/gtest.h>

#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::test {

// Replays a linkage matrix. Each row must be well formed, join a closest pair of the clusters that
// are left, and state their distance, all within `tolerance` relative to it (or, for cosines, to
// 1). That allows one tree on untied data, and any order of ties. `request` carries its elements.
testing::AssertionResult IsLinkageOf(const v1::Tensor& merges, const v1::ClusterRequest& request,
                                     double tolerance);

}  // namespace vecreduce::test
