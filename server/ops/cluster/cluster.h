#pragma once

#include <cstdint>
#include <optional>

#include "kernels/cluster/cluster.h"
#include "kernels/score/pairwise.h"
#include "server/engine/job.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

struct ClusterJob final : Job {
  // Whatever --max_cluster_rows says: the kernels count members in FLOAT32.
  static constexpr int64_t kMaxRows = int64_t{1} << 24;

  Operand input;                                      // [n, d], with n from 1 to kMaxRows
  kernels::Metric metric = kernels::Metric::kCosine;  // a distance; kEuclidean with kWard
  kernels::Linkage linkage = kernels::Linkage::kAverage;
  // At most one cut.
  std::optional<int64_t> num_clusters;
  std::optional<double> max_distance;

  int64_t rows() const { return input.shape[0]; }
  int64_t width() const { return input.shape[1]; }
  bool has_cut() const { return num_clusters || max_distance; }

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
