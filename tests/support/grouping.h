#pragma once

#include <cstdint>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::test {

struct Grouped {
  DType dtype;
  Shape shape;
  std::vector<double> values;
  std::vector<double> tolerances;
  std::vector<int64_t> keys;
  std::vector<int64_t> counts;
};

// The answer to a request whose tensors carry their elements.
Grouped ReferenceGroups(const v1::ReduceByKeyRequest& request);

}  // namespace vecreduce::test
