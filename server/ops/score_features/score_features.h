#pragma once

#include <cstdint>
#include <optional>

#include "base/dtype.h"
#include "server/engine/job.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

struct ScoreFeaturesJob final : Job {
  Operand samples;                 // [n, d]
  Operand high;                    // [f, p], with p above 0 unless f is 0
  Operand low;                     // [f, q], likewise
  std::optional<Operand> labels;   // [n]
  std::optional<Operand> weights;  // [n]

  int64_t rows() const { return samples.shape[0]; }
  int64_t columns() const { return samples.shape[1]; }
  int64_t features() const { return high.shape[0]; }
  DType errors_dtype() const;

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
