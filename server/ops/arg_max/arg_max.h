#pragma once

#include <cstdint>

#include "base/dtype.h"
#include "base/shape.h"
#include "server/engine/job.h"
#include "server/plan/vectors.h"

namespace vecreduce::ops {

struct ArgMaxJob final : Job {
  Vectors vectors;
  int64_t k = 0;  // 0: the best, with no axis for it
  bool smallest = false;
  bool skip_nan = false;

  // Of the terms that are ranked and returned.
  DType accumulator() const;
  Shape ResultShape() const;

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
