#include "server/ops/similarity/thresholds.h"

#include <algorithm>
#include <limits>

#include "absl/container/flat_hash_map.h"
#include "kernels/search/matches.h"

namespace vecreduce::ops {
namespace {

using Entry = MatchSorter::Entry;
using kernels::Search;
using Way = SimilarityJob::Way;

constexpr int64_t kMatchBytes = sizeof(kernels::Match);

// Room that stays empty costs little, and a second search much. So a job that collects gets more
// than it is sure of, while memory is plentiful.
int64_t RoomFor(Batch& batch, SimilarityJob& job, int64_t jobs) {
  constexpr int64_t kForEachQuery = 1 << 15;
  constexpr int64_t kLeastForAll = 1 << 20;
  const int64_t queries = job.query_count();
  const int64_t most = MostMatches(batch.workspace().on_gpu()) / jobs;
  const int64_t ample =
      std::min({std::max(CappedProduct(queries, kForEachQuery), kLeastForAll / jobs),
                std::max(most, 2 * queries), CappedProduct(queries, job.columns())});
  const int64_t more = job.way() == Way::kRankAndMatch ? 0 : ample - job.MatchRoom();
  return job.MatchRoom() + (more > 0 && batch.ChargeIfRoom(job, more * kMatchBytes) ? more : 0);
}

// Takes the matches of `queries` from the results of their search.
kernels::CollectTask FromRanking(const Scan& scan, const Search& search, kernels::Queries queries) {
  return {queries, scan.less_is_closer(), search.scores, {.count = search.k}, search.indices};
}

void GiveScratch(device::Workspace& workspace, DType dtype, int64_t lines, Search& search) {
  const auto ranking = kernels::Ranking::In(workspace, dtype, lines, search.k, search.k);
  search.scores = ranking.scores;
  search.indices = ranking.indices;
}

}  // namespace

void Thresholds::Prepare(std::span<const std::pair<SimilarityJob*, Search*>> searches) {
  if (searches.empty()) return;
  std::vector<Entry> entries;
  entries.reserve(searches.size());
  for (const auto& [job, search] : searches) {
    const int64_t lines = job->query_count();
    search->threshold = *job->threshold;
    if (job->way() == Way::kRankAndMatch) GiveScratch(workspace_, dtype_, lines, *search);
    const int64_t room = RoomFor(batch_, *job, std::ssize(searches));
    entries.push_back({.list = {workspace_.Scratch<kernels::Match>(room), room},
                       .lines = lines,
                       .rows = job->row_count(),
                       .limit = search->k,
                       .less_is_closer = TraitsOf(job->metric).less_is_closer});
  }
  const std::span<const Entry> prepared =
      sorter_.emplace(workspace_, dtype_, std::move(entries)).entries();
  for (size_t i = 0; i < searches.size(); ++i) searches[i].second->matches = prepared[i].list;
}

void Thresholds::Answer(std::span<const Scan> scans) {
  if (!sorter_) return;
  std::vector<Place> places = PlacesIn(scans);
  std::vector<kernels::CollectTask> ranked;
  for (const Place& place : places) {
    const Scan& scan = *place.scan;
    const Search& search = place.search();
    if (scan.collects || !place.job().ok()) continue;
    ranked.push_back(
        FromRanking(scan, search, scan.queries.Part(search.first, search.queries.count)));
  }
  LaunchEach(workspace_, ranked);
  std::vector<Scan> exact;
  for (Scan scan : scans) {
    if (scan.collects && Collect(scan, /*likely_matches=*/1)) exact.push_back(scan);
  }
  ScanExactly(workspace_, pacer_, exact);

  sorter_->Count();
  for (Place& place : places) Emit(place);
  sorter_->Sort();
  for (Place& place : places) {
    if (place.job().ok() && !place.entry->complete()) SearchAgain(place);
  }
}

std::vector<Thresholds::Place> Thresholds::PlacesIn(std::span<const Scan> scans) {
  absl::flat_hash_map<const int64_t*, Entry*> entries;
  for (Entry& entry : sorter_->entries()) entries[entry.list.found] = &entry;
  std::vector<Place> places;
  for (const Scan& scan : scans) {
    for (size_t i = 0; i < scan.searches.size(); ++i) {
      const auto entry = entries.find(scan.searches[i].matches.found);
      if (entry == entries.end()) continue;
      places.push_back({&scan, i, entry->second, scan.jobs[i]->PassBytes()});
    }
  }
  return places;
}

bool Thresholds::Collect(Scan& scan, int64_t likely_matches) {
  if (scan.jobs.front()->way() == Way::kCollect) {
    if (ScanMarked(batch_, pacer_, scan, likely_matches)) return true;
    scan.gave_up = true;
  }
  RankAndCollect(scan);
  return false;
}

// For a scan of one search.
void Thresholds::RankAndCollect(const Scan& scan) {
  const int64_t height = std::max<int64_t>(kMostRankedMatches / scan.k, 1);
  const kernels::Numbers all = scan.queries.numbers;
  for (int64_t first = 0; first < all.count && scan.Wanted(); first += height) {
    const device::Workspace::ScratchScope scope(workspace_);
    const int64_t count = std::min(height, all.count - first);
    Search search = scan.searches.front();
    search.first_line = all.first + first;
    GiveScratch(workspace_, dtype_, count, search);
    Scan ranking = scan.Only(workspace_, 0, search, count);
    ranking.collects = false;
    RankFastest(batch_, pacer_, {ranking});
    if (scan.Wanted())
      LaunchOne(workspace_, FromRanking(scan, search, scan.queries.Part(first, count)));
  }
}

void Thresholds::Emit(Place& place) {
  SimilarityJob& job = place.job();
  Entry& entry = *place.entry;
  auto* offsets =
      reinterpret_cast<int64_t*>(batch_.Emit(job, "offsets", DType::kInt64, {entry.lines + 1}));
  Search reply;
  EmitResults(batch_, job, {entry.tally.results}, reply);
  if (!job.ok() || (entry.complete() && !Charge(place, sorter_->ScratchBytes(entry)))) return;
  entry.scores = reply.scores;
  entry.indices = reply.indices;
  entry.offsets = offsets;
}

// For scratch that takes the place of the passes'.
bool Thresholds::Charge(Place& place, int64_t bytes) {
  const int64_t more = bytes - place.charged;
  if (more <= 0) return true;
  place.charged += more;
  return batch_.Charge(place.job(), more);
}

void Thresholds::SearchAgain(Place& place) {
  const Entry& whole = *place.entry;
  const std::span<const int64_t> offsets = workspace_.Read(whole.offsets, whole.lines + 1);
  const std::span<const int64_t> counts = workspace_.Read(whole.list.counts, whole.lines);
  workspace_.Wait();
  // Where a limit cuts off most matches, ranking finds only those that it leaves.
  const bool ranks = whole.tally.found > 4 * whole.tally.results;
  const auto size_of = [&](int64_t i) { return ranks ? offsets[i + 1] - offsets[i] : counts[i]; };
  for (int64_t first = 0, end = 0; first < whole.lines && place.job().ok(); first = end) {
    int64_t room = size_of(end++);
    while (end < whole.lines && room + size_of(end) <= whole.list.room) room += size_of(end++);
    const Entry part = {.list = {whole.list.data, room},
                        .lines = end - first,
                        .rows = whole.rows,
                        .limit = whole.limit,
                        .less_is_closer = whole.less_is_closer,
                        .first_line = first,
                        .scores = whole.scores.From(offsets[first]),
                        .indices = whole.indices + offsets[first]};
    // Queries that were ranked the first time may have more matches than were counted.
    if (!SearchPart(place, part, ranks)) SearchPart(place, part, /*ranks=*/true);
  }
}

bool Thresholds::SearchPart(Place& place, Entry part, bool ranks) {
  const device::Workspace::ScratchScope scope(workspace_);
  SimilarityJob& job = place.job();
  const int64_t room = part.list.room;
  if (room > std::numeric_limits<uint32_t>::max())
    job.Fail(absl::ResourceExhaustedError("a query has 2^32 matches or more"));
  const int64_t list_bytes = room > place.entry->list.room ? room * kMatchBytes : 0;
  if (!job.ok() || !Charge(place, list_bytes + job.PassBytes())) return true;
  if (list_bytes > 0) part.list.data = workspace_.Scratch<kernels::Match>(room);

  MatchSorter sorter(workspace_, dtype_, {part});
  const Entry& entry = sorter.entries().front();
  Search search = place.search();
  search.first_line = part.first_line;
  search.matches = entry.list;
  Scan scan = place.scan->Only(workspace_, place.number, search, part.lines);
  scan.repeats = true;
  if (ranks) {
    RankAndCollect(scan);
  } else if (Collect(scan, room / part.lines + 1)) {
    ScanExactly(workspace_, pacer_, {&scan, 1});
  }
  sorter.Count();
  if (!entry.complete()) return false;
  pacer_.Spend(kMatchCost * static_cast<double>(room));
  if (job.ok() && Charge(place, list_bytes + sorter.ScratchBytes(entry))) sorter.Sort();
  return true;
}

}  // namespace vecreduce::ops
