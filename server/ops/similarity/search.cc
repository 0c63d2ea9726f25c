// Every search is one for the best k. With a threshold, the size of the reply is not known, so a
// first scan counts the matches and keeps a few of them. Only queries that have more are scanned
// again, once their reply is known to be within the limits.
#include "server/ops/similarity/search.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/core/materialize.h"
#include "server/ops/similarity/scan.h"

namespace vecreduce::ops {
namespace {

// A job with its inputs on the device.
struct Search {
  SimilarityJob* job;
  SimilarityJob::Matrices matrices;
  const std::byte* mask = nullptr;
  const int64_t* candidates = nullptr;

  // Where the first scan leaves k results for each query, and with a threshold, its count.
  int64_t k = 0;
  std::byte* scores = nullptr;
  int64_t* indices = nullptr;
  int64_t* matches = nullptr;

  kernels::SearchQuery Query(int64_t i) const {
    kernels::SearchQuery query;
    query.vector = matrices.queries.row(i);
    query.dtype = matrices.queries.dtype;
    query.has_threshold = job->threshold.has_value();
    query.threshold = job->threshold.value_or(0);
    if (job->mask) {
      query.mask = mask;
      query.mask_dtype = job->mask->dtype;
    }
    if (!job->corpus) query.skipped_row = i;
    if (job->candidates) {
      query.candidates = candidates + (job->candidates->rank() == 2 ? i * job->columns() : 0);
    }
    return query;
  }
};

// Gathers queries by what they scan.
class Groups {
 public:
  // Valid until the next call.
  ScanGroup& For(const Search& search) {
    const SimilarityJob& job = *search.job;
    const kernels::Rows& corpus = search.matrices.corpus;
    const bool listed = job.candidates.has_value();
    const Key key = {corpus.data, corpus.dtype, corpus.count, corpus.width,
                     job.metric,  listed,       job.columns()};
    const auto [entry, added] = places_.try_emplace(key, groups_.size());
    if (added) groups_.push_back({job.metric, corpus, listed, job.columns()});
    return groups_[entry->second];
  }

  std::vector<ScanGroup> Take() && { return std::move(groups_); }

 private:
  using Key = std::tuple<const void*, DType, int64_t, int64_t, kernels::Metric, bool, int64_t>;
  absl::flat_hash_map<Key, size_t> places_;
  std::vector<ScanGroup> groups_;
};

// Uploads lists of `length` candidates as kernels::SearchQuery wants them.
const int64_t* UploadDistinct(std::vector<int64_t> rows, int64_t length,
                              device::Workspace& workspace) {
  for (auto list = rows.begin(); list != rows.end(); list += length) {
    const auto end = list + length;
    const auto used = std::remove(list, end, -1);
    std::sort(list, used);
    std::fill(std::unique(list, used), end, -1);
  }
  return workspace.Upload(rows);
}

void LoadCandidates(Search& search, Inputs& inputs, device::Workspace& workspace) {
  SimilarityJob& job = *search.job;
  const IndexRule rule = IndexRule::Range(-1, job.row_count());
  if (job.candidates->resident != nullptr) {
    search.candidates = inputs.Indices(job, *job.candidates, rule);
  } else if (auto rows = ReadIndices(*job.candidates, rule); rows.ok()) {
    search.candidates = UploadDistinct(*std::move(rows), job.columns(), workspace);
  } else {
    job.Fail(rows.status());
  }
}

// Resident candidates make a round trip, to be sorted like sent ones.
void SortResidentCandidates(std::span<Search> searches, device::Workspace& workspace) {
  std::vector<std::pair<Search*, std::span<const int64_t>>> lists;
  for (Search& search : searches) {
    const std::optional<Operand>& candidates = search.job->candidates;
    if (!candidates || candidates->resident == nullptr) continue;
    lists.emplace_back(&search, workspace.Read(search.candidates, candidates->elements()));
  }
  if (!lists.empty()) workspace.Wait();
  for (const auto& [search, rows] : lists) {
    search->candidates =
        UploadDistinct({rows.begin(), rows.end()}, search->job->columns(), workspace);
  }
}

// Of the jobs whose inputs are good.
std::vector<Search> Load(Batch& batch) {
  const std::vector<SimilarityJob*> jobs = batch.Live<SimilarityJob>();
  std::vector<Search> searches;
  searches.reserve(jobs.size());
  Inputs inputs(batch.workspace());
  for (SimilarityJob* job : jobs) {
    job->report = {};
    Search& search = searches.emplace_back(Search{job, job->Load(inputs)});
    if (job->mask) search.mask = inputs.RowMajor(*job, *job->mask, job->mask->dtype);
    if (job->candidates) LoadCandidates(search, inputs, batch.workspace());
  }
  inputs.Prepare();
  std::erase_if(searches, [](const Search& search) { return !search.job->ok(); });
  SortResidentCandidates(searches, batch.workspace());
  return searches;
}

class Plan {
 public:
  Plan(Batch& batch, DType score_dtype, SearchPath path)
      : batch_(batch),
        workspace_(batch.workspace()),
        pacer_(batch),
        dtype_(score_dtype),
        score_bytes_(SizeOf(score_dtype)),
        path_(path) {}

  void Run() {
    std::vector<Search> searches = Load(batch_);
    int64_t counted = 0;
    for (const Search& search : searches) {
      if (search.job->threshold) counted += search.job->query_count();
    }
    int64_t* const matches = workspace_.ZeroedScratch<int64_t>(counted);

    Groups first;
    int64_t* next_matches = matches;
    for (Search& search : searches) {
      if (search.job->threshold) {
        search.matches = std::exchange(next_matches, next_matches + search.job->query_count());
      }
      PlanFirstScan(search, first);
    }
    Scan(batch_, pacer_, dtype_, path_, std::move(first).Take());

    std::span<const int64_t> counts;
    if (counted > 0) {
      counts = workspace_.Read(matches, counted);
      workspace_.Wait();
    }
    Groups second;
    for (const Search& search : searches) {
      if (!search.job->threshold || !search.job->ok()) continue;
      PlanMatches(search, counts.subspan(search.matches - matches, search.job->query_count()),
                  second);
    }
    if (!pieces_.empty()) workspace_.Launch(kernels::Materialize{pieces_});
    Scan(batch_, pacer_, dtype_, path_, std::move(second).Take());
  }

 private:
  void PlanFirstScan(Search& search, Groups& groups) {
    SimilarityJob& job = *search.job;
    if (job.threshold) {
      search.k = job.FirstScanMatches();
      search.scores = workspace_.ScratchBytes(job.query_count() * search.k * score_bytes_);
      search.indices = workspace_.Scratch<int64_t>(job.query_count() * search.k);
    } else {
      search.k = job.top_k;
      search.scores = batch_.Emit(job, "scores", dtype_, job.ResultShape());
      search.indices = EmitIntegers(job, "indices", job.ResultShape());
      if (!job.ok()) return;
    }
    ScanGroup& group = groups.For(search);
    for (int64_t i = 0; i < job.query_count(); ++i) {
      kernels::SearchQuery query = search.Query(i);
      query.k = search.k;
      query.scores = search.scores + i * search.k * score_bytes_;
      query.indices = search.indices + i * search.k;
      if (job.threshold) {
        query.matches = search.matches + i;
        query.count_past_k = job.MatchLimit() > search.k;
      }
      group.Add(query, &job);
    }
  }

  // Lays out the reply of a job with a threshold, given each query's count.
  void PlanMatches(const Search& search, std::span<const int64_t> counts, Groups& rescans) {
    SimilarityJob& job = *search.job;
    std::vector<int64_t> offsets = {0};
    offsets.reserve(counts.size() + 1);
    int64_t longest = 0;
    for (const int64_t count : counts) {
      const int64_t kept = std::min(count, job.MatchLimit());
      offsets.push_back(offsets.back() + kept);
      longest = std::max(longest, kept);
    }
    const int64_t total = offsets.back();
    // The widest field comes first, so that most replies past the limit get no memory at all.
    int64_t* indices = EmitIntegers(job, "indices", {total});
    std::byte* scores = job.ok() ? batch_.Emit(job, "scores", dtype_, {total}) : nullptr;
    int64_t* bounds = EmitIntegers(job, "offsets", {std::ssize(offsets)});
    if (!job.ok()) return;
    const int64_t in_a_slice = std::min(total, std::max(kSlicePairs, kTileQueries * longest));
    if (longest > search.k && !batch_.Charge(job, in_a_slice * kScanBytesPerPair)) return;

    constexpr int64_t kIndexBytes = sizeof(int64_t);
    Copy(bounds, workspace_.Upload(offsets), std::ssize(offsets) * kIndexBytes);
    for (int64_t i = 0; i < std::ssize(counts); ++i) {
      kernels::SearchQuery query = search.Query(i);
      query.k = offsets[i + 1] - offsets[i];
      query.scores = scores + offsets[i] * score_bytes_;
      query.indices = indices + offsets[i];
      if (query.k > search.k) {
        rescans.For(search).Add(query, &job);
      } else if (query.k > 0) {
        Copy(query.scores, search.scores + i * search.k * score_bytes_, query.k * score_bytes_);
        Copy(query.indices, search.indices + i * search.k, query.k * kIndexBytes);
      }
    }
  }

  void Copy(void* to, const void* from, int64_t bytes) {
    pieces_.push_back({from, DType::kUint8, to, DType::kUint8, bytes});
  }

  int64_t* EmitIntegers(Job& job, absl::string_view field, Shape shape) {
    if (!job.ok()) return nullptr;
    return reinterpret_cast<int64_t*>(batch_.Emit(job, field, DType::kInt64, std::move(shape)));
  }

  Batch& batch_;
  device::Workspace& workspace_;
  Pacer pacer_;
  const DType dtype_;
  const int64_t score_bytes_;
  const SearchPath path_;
  std::vector<kernels::MaterializeTask> pieces_;
};

}  // namespace

void RunSearches(Batch& batch, DType score_dtype, SearchPath path) {
  Plan(batch, score_dtype, path).Run();
}

}  // namespace vecreduce::ops
