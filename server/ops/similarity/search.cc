// Loads the searches of a batch, works out which rows they allow, and gathers them into scans.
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
#include "kernels/search/allowed.h"
#include "kernels/search/list_rows.h"
#include "server/metrics/metrics.h"
#include "server/ops/similarity/scan.h"
#include "server/ops/similarity/sketches.h"
#include "server/ops/similarity/thresholds.h"
#include "server/table/filter.h"

namespace vecreduce::ops {
namespace {

using kernels::Bitmap;
using kernels::Search;

// Whether its scan is left to Thresholds.
bool Collects(const SimilarityJob& job) {
  return job.way() == SimilarityJob::Way::kRankInParts || job.way() == SimilarityJob::Way::kCollect;
}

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

class Plan {
 public:
  Plan(Batch& batch, DType score_dtype)
      : batch_(batch),
        workspace_(batch.workspace()),
        inputs_(workspace_),
        pacer_(batch),
        thresholds_(batch, pacer_, score_dtype) {}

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
    std::vector<Scan> unranked;
    for (size_t i = 0; i < scans.size(); ++i) {
      const bool ranked = SkipRows(*groups[i].first, scans[i]);
      if (!ranked && !scans[i].collects) unranked.push_back(scans[i]);
    }
    RankFastest(batch_, pacer_, std::move(unranked));
    inputs_.Judge();
    thresholds_.Answer(scans);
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

  // A job with a threshold gets a list for its matches, and the others their replies.
  void PlaceResults(std::vector<Loaded>& loaded) {
    std::vector<std::pair<SimilarityJob*, Search*>> with_thresholds;
    for (Loaded& one : loaded) {
      one.search.k = one.job->ResultLimit();
      if (one.job->threshold) {
        with_thresholds.emplace_back(one.job, &one.search);
      } else {
        EmitResults(batch_, *one.job, one.job->ResultShape(), one.search);
      }
    }
    thresholds_.Prepare(with_thresholds);
    std::erase_if(loaded, [](const Loaded& one) { return !one.job->ok(); });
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
    using Key = std::tuple<const void*, DType, int64_t, int64_t, kernels::Metric, DType, bool, bool,
                           int64_t, const void*, const uint32_t*>;
    absl::flat_hash_map<Key, size_t> places;
    std::vector<Group> groups;
    for (const Loaded& one : loaded) {
      const SimilarityJob& job = *one.job;
      const bool collects = Collects(job);
      // One that collects up to a limit may have to rank instead, by itself.
      const bool shares =
          collects ? job.SharesScan() && job.top_k == 0 : job.Listed() || job.SharesScan();
      const Key key = {one.corpus.data,
                       one.corpus.dtype,
                       one.corpus.count,
                       one.corpus.width,
                       job.metric,
                       one.search.queries.dtype,
                       collects,
                       !collects && one.search.k > kSmallK,
                       job.Listed() ? job.columns() : -1,
                       shares ? nullptr : &job,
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
                 .jobs = group.jobs,
                 .collects = Collects(*job)};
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
  bool SkipRows(const Loaded& first, Scan& scan) {
    const Bitmap& allowed = first.allowed;
    const auto same_rows = [&](const Search& each) { return each.allowed == allowed.allowed(); };
    // Compaction keeps the dead rows of a table few.
    const bool selective = first.job->filter == nullptr || !first.job->filter->steps.empty();
    if (allowed.words == nullptr || !selective || scan.listed ||
        !std::ranges::all_of(scan.searches, same_rows) ||
        !ShouldListRows(scan.pairs(), scan.collects ? 1 : scan.k, SettingOf(scan, workspace_))) {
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

  Batch& batch_;
  device::Workspace& workspace_;
  Inputs inputs_;
  std::vector<kernels::MaskBitsTask> masks_;
  std::vector<kernels::CandidateBitsTask> shared_candidates_;
  Pacer pacer_;
  Thresholds thresholds_;
};

}  // namespace

void RunSearches(Batch& batch, DType score_dtype) { Plan(batch, score_dtype).Run(); }

}  // namespace vecreduce::ops
