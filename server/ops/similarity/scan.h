// The searches of a batch, gathered by what they scan.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/core/for_each.h"
#include "kernels/search/queries.h"
#include "server/device/workspace.h"
#include "server/ops/similarity/costs.h"
#include "server/ops/similarity/similarity.h"

namespace vecreduce::ops {

// Queries of one dtype that look at the same columns of one corpus.
struct Scan {
  kernels::Metric metric;
  kernels::Rows corpus;
  const store::Pin* stored;  // the corpus, if it is a resident tensor as it was written
  // The row behind each column. With `listed`, each query has that many candidates instead.
  kernels::Numbers columns;
  bool listed;
  bool on_gpu;

  std::span<const kernels::Search> searches;  // on the host
  std::span<SimilarityJob* const> jobs;       // one for each of them
  kernels::Queries queries;                   // those that are still to be answered
  int64_t k;                                  // none of them has more results
  bool all_allowed = false;  // whether `columns` leaves out all that their bitmaps do

  Pairs pairs() const {
    return {queries.count(), columns.count, corpus.width, corpus.dtype, metric, !listed};
  }
  DType query_dtype() const { return searches.front().queries.dtype; }
  bool HasThresholds() const {
    return std::ranges::any_of(searches,
                               [](const auto& each) { return !std::isnan(each.threshold); });
  }
  bool Wanted() const { return std::ranges::any_of(jobs, &Job::ok); }
};

// One launch, if there is any task.
template <typename Task>
void LaunchEach(device::Workspace& workspace, const std::vector<Task>& tasks) {
  if (!tasks.empty()) workspace.Launch(kernels::ForEach<Task>{tasks});
}

template <typename Task>
void LaunchOne(device::Workspace& workspace, const Task& task) {
  workspace.Launch(kernels::ForEach<Task>{{&task, 1}});
}

// Answers the queries that are faster to prune, and leaves the others in `scan.queries`. It waits
// for the device if it prunes any.
void ScanPruned(Batch& batch, Pacer& pacer, Scan& scan);

// Where the scan's columns are a list of `*count` rows, which only the device knows yet, this
// answers its queries if that is at most the number returned.
int64_t ScanIfFew(device::Workspace& workspace, const Scan& scan, const int64_t* count);

// Scores every column. Small scans share their launches.
void ScanExactly(device::Workspace& workspace, Pacer& pacer, std::span<const Scan> scans);

}  // namespace vecreduce::ops
