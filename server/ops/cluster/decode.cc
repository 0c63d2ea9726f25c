#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "server/api/decode.h"
#include "server/api/request_reader.h"
#include "server/ops/cluster/cluster.h"

namespace vecreduce::api {
namespace {

absl::Status CheckShape(const Shape& shape, const Limits& limits) {
  if (shape.size() != 2 || shape[0] == 0) {
    return Invalid("input has the shape %s; it must be [n, d], with one row or more",
                   ToString(shape));
  }
  const int64_t most = std::min(limits.max_cluster_rows, ops::ClusterJob::kMaxRows);
  if (shape[0] <= most) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "input has %d rows, and --max_cluster_rows allows %d; cluster a sample, or raise the limit",
      shape[0], most));
}

absl::StatusOr<kernels::Metric> MetricOf(const v1::ClusterRequest& request) {
  const bool ward = request.linkage() == v1::LINKAGE_WARD;
  if (request.metric() == v1::METRIC_UNSPECIFIED) {
    return ward ? kernels::Metric::kEuclidean : kernels::Metric::kCosine;
  }
  const auto metric = static_cast<kernels::Metric>(request.metric());
  const auto refuse = [&](absl::string_view why) {
    return Invalid("metric is %s%s", v1::Metric_Name(request.metric()), why);
  };
  if (ward && metric != kernels::Metric::kEuclidean) {
    return refuse("; with LINKAGE_WARD it must be METRIC_EUCLIDEAN");
  }
  if (TraitsOf(metric).as_distance == kernels::AsDistance::kNone) {
    return refuse(", which is not a distance; choose another, such as METRIC_COSINE");
  }
  return metric;
}

absl::Status ReadCut(const v1::ClusterRequest& request, ops::ClusterJob& job) {
  if (request.cut_case() == v1::ClusterRequest::kNumClusters) {
    if (request.num_clusters() < 1 || request.num_clusters() > job.rows()) {
      return Invalid("num_clusters is %d; it must be from 1 to %d, the rows of input",
                     request.num_clusters(), job.rows());
    }
    job.num_clusters = request.num_clusters();
  } else if (request.cut_case() == v1::ClusterRequest::kMaxDistance) {
    if (std::isnan(request.max_distance())) {
      return absl::InvalidArgumentError("max_distance is NaN; it must be a number");
    }
    job.max_distance = request.max_distance();
  }
  return absl::OkStatus();
}

}  // namespace

Decoded Decode(const v1::ClusterRequest& request, const DecodeContext& context) {
  RequestReader reader(context, request);
  auto job = std::make_unique<ops::ClusterJob>();
  VR_ASSIGN_OR_RETURN(job->input, reader.Tensor(request.input(), "input"));
  VR_RETURN_IF_ERROR(CheckShape(job->input.shape, context.limits));
  VR_ASSIGN_OR_RETURN(job->metric, MetricOf(request));
  if (request.linkage() != v1::LINKAGE_UNSPECIFIED) {
    job->linkage = static_cast<kernels::Linkage>(request.linkage());
  }
  VR_RETURN_IF_ERROR(ReadCut(request, *job));
  ReplyWithIds(job->input, "ids");
  reader.Compares(job->rows(), job->rows(), job->width());
  return reader.Finish(std::move(job), request.output());
}

}  // namespace vecreduce::api
