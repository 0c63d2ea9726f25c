// The searches of a batch, gathered by what they scan.
#pragma once

#include <algorithm>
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
  bool collects = false;     // whether the searches want all their matches, instead of a ranking
  bool gave_up = false;      // whether pruning has been tried in vain
  bool repeats = false;      // whether the metrics have its queries already

  Pairs pairs() const {
    return {queries.count(),
            columns.count,
            corpus.width,
            corpus.dtype,
            metric,
            !listed,
            on_gpu ? std::optional(query_dtype()) : std::nullopt};
  }
  DType query_dtype() const { return searches.front().queries.dtype; }
  DType score_dtype() const { return kernels::ScoreDTypeFor(corpus.dtype); }
  bool less_is_closer() const { return TraitsOf(metric).less_is_closer; }
  bool Wanted() const { return std::ranges::any_of(jobs, &Job::ok); }

  // The same for only the search at `place`, as `search` now describes it. That must outlive the
  // result. Of its queries, it has `count` from Search::first_line on.
  Scan Only(device::Workspace& workspace, size_t place, kernels::Search& search,
            int64_t count) const {
    search.first = 0;
    Scan only = *this;
    only.searches = {&search, 1};
    only.jobs = jobs.subspan(place, 1);
    only.queries = {workspace.Upload(only.searches), 1, {search.first_line, count}};
    only.k = search.k;
    return only;
  }
};

// Gives a search the fields of its job's reply to write, unless that fails the job. The wider one
// comes first, so that most replies past the limit get no memory at all.
inline void EmitResults(Batch& batch, SimilarityJob& job, const Shape& shape,
                        kernels::Search& search) {
  const DType dtype = job.score_dtype();
  search.indices = reinterpret_cast<int64_t*>(batch.Emit(job, "indices", DType::kInt64, shape));
  if (job.ok()) search.scores = {batch.Emit(job, "scores", dtype, shape), dtype};
}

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

// The same for a scan that collects. About `matches` are expected for each query. False if it
// stopped because they have so many more than k that they had better be ranked.
bool ScanMarked(Batch& batch, Pacer& pacer, Scan& scan, int64_t matches);

// Answers a search for a large k, if it is faster to collect all that reach a threshold which a
// sample of the columns suggests. Leaves the queries that it does not answer in `scan.queries`.
void ScanBySample(Batch& batch, Pacer& pacer, Scan& scan);

// Where the scan's columns are a list of `*count` rows, which only the device knows yet, this
// answers its queries if that is at most the number returned.
int64_t ScanIfFew(device::Workspace& workspace, const Scan& scan, const int64_t* count);

// Scores every column. Small scans share their launches.
void ScanExactly(device::Workspace& workspace, Pacer& pacer, std::span<const Scan> scans);

// Ranks for all the scans' queries, each by its fastest way.
inline void RankFastest(Batch& batch, Pacer& pacer, std::vector<Scan> scans) {
  for (Scan& scan : scans) {
    ScanBySample(batch, pacer, scan);
    ScanPruned(batch, pacer, scan);
  }
  ScanExactly(batch.workspace(), pacer, scans);
}

}  // namespace vecreduce::ops
