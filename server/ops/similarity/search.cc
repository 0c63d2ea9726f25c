// Every search is one for the best k. With a threshold, the size of the reply is not known, so a
// first scan counts the matches and keeps a few of them. Only queries that have more are scanned
// again, once their reply is known to be within the limits.
#include "server/ops/similarity/search.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "kernels/core/running_sums.h"
#include "kernels/search/allowed.h"
#include "kernels/search/list_rows.h"
#include "kernels/search/steps.h"
#include "server/metrics/metrics.h"
#include "server/ops/similarity/scan.h"
#include "server/table/filter.h"

namespace vecreduce::ops {
namespace {

using kernels::Bitmap;
using kernels::Search;

// A job with its inputs on the device.
struct Loaded {
  SimilarityJob* job;
  kernels::Rows corpus;
  Search search;
  const std::byte* mask = nullptr;
  Bitmap allowed;
  const store::Pin* stored = job->StoredCorpus();
};

// Searches that share a scan.
struct Group {
  const Loaded* first;
  std::vector<Search> searches;
  std::vector<SimilarityJob*> jobs;
};

// A search with a threshold, after its first scan.
struct Counted {
  Scan scan;
  Search search;
  SimilarityJob* job;
  kernels::OffsetsTask::Tally tally{};
};

class Plan {
 public:
  Plan(Batch& batch, DType score_dtype)
      : batch_(batch),
        workspace_(batch.workspace()),
        inputs_(workspace_),
        pacer_(batch),
        dtype_(score_dtype) {}

  void Run() {
    std::vector<Loaded> loaded = Load();
    ApplyFilters(loaded);
    PlanBitmaps(loaded);
    PlaceResults(loaded);
    std::vector<Group> groups = Gather(loaded);
    std::vector<Scan> scans;
    scans.reserve(groups.size());
    for (Group& group : groups) scans.push_back(ScanOf(group));
    // These have waited, so that the searches could go up in one copy with the inputs.
    LaunchBitmaps();
    std::vector<Scan> unanswered;
    for (size_t i = 0; i < scans.size(); ++i) {
      if (!SkipRows(*groups[i].first, scans[i], scans.size() == 1)) unanswered.push_back(scans[i]);
    }
    Answer(unanswered);
    inputs_.Judge();
    FinishThresholds(scans);
  }

 private:
  // Of the jobs whose inputs are not known to be bad.
  std::vector<Loaded> Load() {
    std::vector<Loaded> loaded;
    double work = 0;
    for (SimilarityJob* job : batch_.Live<SimilarityJob>()) {
      const auto [queries, corpus] = job->Load(inputs_);
      work += static_cast<double>(job->demand.work_bytes);
      Loaded one = {job, corpus, {.queries = queries, .skips_self = !job->corpus}};
      if (job->mask) one.mask = inputs_.RowMajor(*job, *job->mask, job->mask->dtype);
      if (job->candidates) {
        one.search.candidates =
            inputs_.Indices(*job, *job->candidates, IndexRule::Range(-1, corpus.count));
        one.search.candidate_stride = job->candidates->rank() == 2 ? job->columns() : 0;
      }
      loaded.push_back(one);
    }
    inputs_.Start();
    // A short search does not wait for the verdict on its inputs.
    if (work > kSliceBytes || !workspace_.on_gpu()) inputs_.Judge();
    std::erase_if(loaded, [](const Loaded& one) { return !one.job->ok(); });
    return loaded;
  }

  // Searches of a table's column all scan its longest version among them. Each one's bitmap leaves
  // out the rows that its own version lacks.
  void ApplyFilters(std::span<Loaded> loaded) {
    absl::flat_hash_map<const store::Storage*, const Loaded*> longest;
    for (const Loaded& one : loaded) {
      if (one.job->filter == nullptr) continue;
      const Loaded*& known = longest[(*one.stored)->storage.get()];
      if (known == nullptr || one.corpus.count > known->corpus.count) known = &one;
    }
    std::vector<table::WantedBitmap> bitmaps;
    std::vector<Loaded*> owners;
    for (Loaded& one : loaded) {
      const table::Filter* filter = one.job->filter;
      if (filter == nullptr) continue;
      const Loaded& shared = *longest.at((*one.stored)->storage.get());
      one.corpus = shared.corpus;
      one.stored = shared.stored;
      if (filter->KeepsEveryRow() && filter->table->rows == one.corpus.count) continue;
      bitmaps.push_back({filter, one.corpus.count});
      owners.push_back(&one);
    }
    table::MakeBitmaps(workspace_, bitmaps);
    for (size_t i = 0; i < owners.size(); ++i)
      owners[i]->allowed = {bitmaps[i].bits, bitmaps[i].rows};
  }

  // Masks become bitmaps, and so do candidates that many queries share.
  void PlanBitmaps(std::span<Loaded> loaded) {
    absl::flat_hash_map<std::tuple<const std::byte*, DType, int64_t>, Bitmap> by_mask;
    for (Loaded& one : loaded) {
      const SimilarityJob& job = *one.job;
      const int64_t rows = one.corpus.count;
      if (job.mask) {
        const auto [entry, added] = by_mask.try_emplace({one.mask, job.mask->dtype, rows});
        if (added) {
          entry->second = {workspace_.Scratch<uint32_t>(Bitmap::WordsFor(rows)), rows};
          masks_.push_back({one.mask, job.mask->dtype, entry->second});
        }
        one.allowed = entry->second;
      }
      if (job.candidates && !job.Listed()) {
        const Bitmap bitmap = {workspace_.ZeroedScratch<uint32_t>(Bitmap::WordsFor(rows)), rows};
        shared_candidates_.push_back({one.search.candidates, job.columns(), one.allowed, bitmap});
        one.allowed = bitmap;
      }
      one.search.allowed = one.allowed.allowed();
    }
  }

  void LaunchBitmaps() {
    LaunchEach(workspace_, std::exchange(masks_, {}));
    LaunchEach(workspace_, std::exchange(shared_candidates_, {}));
  }

  // A job with a threshold gets scratch for its first scan, and the others their replies.
  void PlaceResults(std::vector<Loaded>& loaded) {
    int64_t counts = 0;
    for (const Loaded& one : loaded) counts += one.job->threshold ? one.job->query_count() + 1 : 0;
    if (counts > 0)
      matches_ = {workspace_.ZeroedScratch<int64_t>(counts), static_cast<size_t>(counts)};
    int64_t* matches = matches_.data();
    for (Loaded& one : loaded) {
      SimilarityJob& job = *one.job;
      Search& search = one.search;
      search.k = job.FirstScanK(workspace_.on_gpu());
      if (!job.threshold) {
        Emit(job, job.ResultShape(), search);
        continue;
      }
      const auto kept =
          kernels::Ranking::In(workspace_, dtype_, job.query_count(), search.k, search.k);
      search.threshold = *job.threshold;
      search.scores = kept.scores;
      search.indices = kept.indices;
      search.matches = std::exchange(matches, matches + job.query_count() + 1) + 1;
      search.max_matches = job.MatchLimit();
    }
    std::erase_if(loaded, [](const Loaded& one) { return !one.job->ok(); });
  }

  // The wider field comes first, so that most replies past the limit get no memory at all.
  void Emit(Job& job, const Shape& shape, Search& search) {
    search.indices = reinterpret_cast<int64_t*>(batch_.Emit(job, "indices", DType::kInt64, shape));
    if (job.ok()) search.scores = {batch_.Emit(job, "scores", dtype_, shape), dtype_};
  }

  // The bitmaps whose searches are better off reading their few rows than sharing a scan of all. A
  // GPU scans for 128 queries as fast as for one, but a CPU pays for every pair.
  absl::flat_hash_set<const uint32_t*> Sparse(std::span<const Loaded> loaded) {
    constexpr int64_t kLeastCorpusBytes = 4 << 20;
    // Scoring a listed row costs about as much as this many pairs of a scan, or readings of a row.
    constexpr int64_t kPairs = 64;
    constexpr int64_t kReadings = 3;
    if (workspace_.on_gpu() || loaded.size() < 2 || !loaded[0].job->SharesScan()) return {};
    const kernels::Rows& corpus = loaded[0].corpus;
    if (corpus.count * corpus.width * SizeOf(corpus.dtype) < kLeastCorpusBytes) return {};
    LaunchBitmaps();
    absl::flat_hash_map<const uint32_t*, int64_t> kept = {{nullptr, corpus.count}};
    int64_t pairs = 0;
    for (const Loaded& one : loaded) {
      const auto [entry, added] = kept.try_emplace(one.allowed.words);
      for (int64_t i = 0; added && i < Bitmap::WordsFor(one.allowed.rows) / 2; ++i) {
        uint64_t bits = 0;  // the CPU's memory is the host's
        std::memcpy(&bits, one.allowed.words + 2 * i, sizeof(bits));
        entry->second += std::popcount(bits);
      }
      pairs += entry->second * one.search.queries.count;
    }
    absl::flat_hash_set<const uint32_t*> sparse;
    for (const auto& [words, rows] : kept) {
      if (rows * kPairs < corpus.count || pairs * kReadings < corpus.count) sparse.insert(words);
    }
    return sparse;
  }

  std::vector<Group> Gather(std::span<const Loaded> loaded) {
    const absl::flat_hash_set<const uint32_t*> sparse = Sparse(loaded);
    // Beyond this k, a search would slow the others of its scan by more than it saves.
    constexpr int64_t kSmallK = 256;
    using Key = std::tuple<const void*, DType, int64_t, int64_t, kernels::Metric, DType, bool,
                           int64_t, const void*, const uint32_t*>;
    absl::flat_hash_map<Key, size_t> places;
    std::vector<Group> groups;
    for (const Loaded& one : loaded) {
      const SimilarityJob& job = *one.job;
      const Key key = {one.corpus.data,
                       one.corpus.dtype,
                       one.corpus.count,
                       one.corpus.width,
                       job.metric,
                       one.search.queries.dtype,
                       one.search.k > kSmallK,
                       job.Listed() ? job.columns() : -1,
                       job.Listed() || job.SharesScan() ? nullptr : &job,
                       sparse.contains(one.allowed.words) ? one.allowed.words : nullptr};
      const auto [entry, added] = places.try_emplace(key, groups.size());
      if (added) groups.push_back({&one});
      groups[entry->second].searches.push_back(one.search);
      groups[entry->second].jobs.push_back(one.job);
    }
    return groups;
  }

  Scan ScanOf(Group& group) {
    const auto& [job, corpus, search, mask, allowed, stored] = *group.first;
    Scan scan = {.metric = job->metric,
                 .corpus = corpus,
                 .stored = stored,
                 .columns = {.count = job->Listed() ? job->columns() : corpus.count},
                 .listed = job->Listed(),
                 .on_gpu = workspace_.on_gpu(),
                 .searches = group.searches,
                 .jobs = group.jobs};
    for (Search& each : group.searches) {
      each.first =
          std::exchange(scan.queries.numbers.count, scan.queries.count() + each.queries.count);
      scan.k = std::max(scan.k, each.k);
    }
    scan.queries.searches = workspace_.Upload(group.searches);
    scan.queries.search_count = std::ssize(group.searches);
    return scan;
  }

  // If all the scan's searches allow the same rows, this may wait for the device and make those its
  // only columns. True if they were so few that it has answered the queries too.
  bool SkipRows(const Loaded& first, Scan& scan, bool alone) {
    const Bitmap& allowed = first.allowed;
    const auto same_rows = [&](const Search& each) { return each.allowed == allowed.allowed(); };
    // Compaction keeps the dead rows of a table few.
    const bool selective = first.job->filter == nullptr || !first.job->filter->steps.empty();
    if (allowed.words == nullptr || !selective || scan.listed ||
        !std::ranges::all_of(scan.searches, same_rows) ||
        !ShouldListRows(scan.pairs(), scan.on_gpu, alone)) {
      return false;
    }
    kernels::ListRows list = {allowed.allowed(), Bitmap::WordsFor(allowed.rows) / 2,
                              workspace_.Scratch<int64_t>(1)};
    Scan listing = scan;
    listing.all_allowed = true;
    const auto launch = [&](int64_t room) {
      list.room = room;
      list.rows = workspace_.Scratch<int64_t>(room);
      listing.columns = {.count = room, .list = list.rows};
      workspace_.Launch(list);
    };
    launch(FirstListRoom(allowed.rows));
    const int64_t few = ScanIfFew(workspace_, listing, list.count);
    const int64_t kept = workspace_.ReadWithSmallResults(list.count, 1).front();
    if (kept > few && kept > allowed.rows - allowed.rows / 16) return false;
    if (kept > list.room) launch(kept);
    scan = listing;
    scan.columns.count = kept;
    if (kept <= few) batch_.metrics().searches.exact.Add(scan.queries.count());
    return kept <= few;
  }

  void Answer(std::span<const Scan> scans) {
    std::vector<Scan> rest(scans.begin(), scans.end());
    for (Scan& scan : rest) ScanPruned(batch_, pacer_, scan);
    ScanExactly(workspace_, pacer_, rest);
  }

  // Lays out the replies of the searches with a threshold, and fills in what their first scan kept.
  void FinishThresholds(std::span<const Scan> scans) {
    if (matches_.empty()) return;
    workspace_.Launch(kernels::RunningSums{matches_.data(), std::ssize(matches_)});
    std::vector<Counted> counted = EmitOffsets(scans);
    std::vector<kernels::DeliverTask> deliveries;
    for (auto& [scan, search, job, tally] : counted) {
      const kernels::Ranking kept = {search.scores, search.indices, search.k, search.k};
      Emit(*job, {tally.total}, search);
      if (!job->ok()) continue;
      search.first = 0;
      search.matches = nullptr;
      scan.searches = {&search, 1};
      scan.jobs = {&job, 1};
      scan.queries = {workspace_.Upload(scan.searches), 1, {.count = search.queries.count}};
      if (tally.with_more < search.queries.count)
        deliveries.push_back({scan.queries, std::min(kept.k, tally.most), kept});
    }
    LaunchEach(workspace_, deliveries);
    for (const Counted& each : counted) {
      if (each.tally.with_more > 0) Rescan(each);
    }
  }

  // Waits for the device, to learn how many matches each search has.
  std::vector<Counted> EmitOffsets(std::span<const Scan> scans) {
    using Task = kernels::OffsetsTask;
    std::vector<Counted> counted;
    std::vector<Task> tasks;
    for (const Scan& scan : scans) {
      for (size_t i = 0; i < scan.searches.size(); ++i) {
        Search search = scan.searches[i];
        SimilarityJob& job = *scan.jobs[i];
        if (search.matches == nullptr || !job.ok()) continue;
        const int64_t queries = job.query_count();
        auto* offsets =
            reinterpret_cast<int64_t*>(batch_.Emit(job, "offsets", DType::kInt64, {queries + 1}));
        if (!job.ok()) continue;
        search.offsets = offsets;
        tasks.push_back({search.matches - 1, queries, search.k, offsets});
        counted.push_back({scan, search, &job});
      }
    }
    if (tasks.empty()) return {};
    auto* on_device = workspace_.StageFilled<Task::Tally>(0, std::ssize(tasks));
    for (size_t i = 0; i < tasks.size(); ++i) tasks[i].tally = on_device + i;
    LaunchEach(workspace_, tasks);
    const std::span<const Task::Tally> tallies = workspace_.Read(on_device, std::ssize(tasks));
    workspace_.Wait();
    for (size_t i = 0; i < tasks.size(); ++i) counted[i].tally = tallies[i];
    return counted;
  }

  // Answers the queries with more matches than were kept. If a few have far more than the others,
  // each goes with those of about as many.
  void Rescan(const Counted& counted) {
    constexpr int64_t kFewResults = 1 << 20;
    SimilarityJob& job = *counted.job;
    const auto [total, with_more, most] = counted.tally;
    const bool together = with_more <= (4 * total + kFewResults) / most;
    const kernels::Queries all = counted.scan.queries;
    Scan scan = counted.scan;
    int64_t charged = job.demand.scratch_bytes;
    for (int64_t fewest = counted.search.k; fewest < most && job.ok(); fewest = scan.k) {
      const device::Workspace::ScratchScope scope(workspace_);
      scan.k = together ? most : std::min(4 * fewest, most);
      scan.queries.numbers = all.numbers;
      if (!together || with_more < all.count()) {
        const kernels::ChooseQueriesTask choose = {all, fewest, scan.k,
                                                   workspace_.Scratch<int64_t>(all.count()),
                                                   workspace_.ZeroedScratch<int64_t>(1)};
        LaunchOne(workspace_, choose);
        const int64_t chosen =
            together ? with_more : workspace_.ReadWithSmallResults(choose.count, 1).front();
        scan.queries.numbers = {.count = chosen, .list = choose.chosen};
      }
      if (scan.queries.count() == 0) continue;
      const int64_t more = ExactPlan(scan.pairs(), scan.k).scratch_bytes - charged;
      if (more > 0 && !batch_.Charge(job, more)) return;
      charged += std::max<int64_t>(more, 0);
      Answer({&scan, 1});
    }
  }

  Batch& batch_;
  device::Workspace& workspace_;
  Inputs inputs_;
  std::vector<kernels::MaskBitsTask> masks_;
  std::vector<kernels::CandidateBitsTask> shared_candidates_;
  Pacer pacer_;
  const DType dtype_;
  std::span<int64_t>
      matches_;  // on the device: for each job with a threshold, a zero and its counts
};

}  // namespace

void RunSearches(Batch& batch, DType score_dtype) { Plan(batch, score_dtype).Run(); }

}  // namespace vecreduce::ops
