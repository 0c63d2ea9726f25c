#pragma once

#include <cstdint>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::test {

struct Ranking {
  DType dtype;
  Shape shape;
  std::vector<int64_t> indices;
  std::vector<double> values;
};

// The answer to a request whose tensors carry their elements, by sorting doubles.
Ranking ReferenceRanking(const v1::ArgMaxRequest& request);

}  // namespace vecreduce::test
