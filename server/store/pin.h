#pragma once

#include <cstddef>
#include <memory>

#include "base/dtype.h"
#include "base/shape.h"

namespace vecreduce::kernels {
struct RowStats;  // kernels/score/row_stats.h
}

namespace vecreduce::store {

class Storage;

// One version of a resident tensor: row-major, in one range of device addresses. Appends,
// replacement and deletion leave it as it is. Rows are overwritten in place, so its elements may
// be read only under a ReadLease, which the engine holds while a batch runs.
struct Version {
  DType dtype;
  Shape shape;
  const std::byte* data;
  // One for each row if the tensor is a float matrix; otherwise null.
  const kernels::RowStats* row_stats;
  std::shared_ptr<Storage> storage;
};

using Pin = std::shared_ptr<const Version>;

}  // namespace vecreduce::store
