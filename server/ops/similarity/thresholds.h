// Searches with a threshold, whose replies have a size that is not known beforehand.
//
// A search adds its matches to a list, which is then counted and sorted into the reply. If the list
// was too short, it has still given the counts. Once the reply is known to be within its limit, the
// queries are then searched again, as many at a time as the list has room for.
#pragma once

#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "server/ops/similarity/match_sorter.h"
#include "server/ops/similarity/scan.h"

namespace vecreduce::ops {

class Thresholds {
 public:
  Thresholds(Batch& batch, Pacer& pacer, DType score_dtype)
      : batch_(batch), workspace_(batch.workspace()), pacer_(pacer), dtype_(score_dtype) {}

  // Gives each search its threshold and its list, and scratch if it ranks before matching.
  void Prepare(std::span<const std::pair<SimilarityJob*, kernels::Search*>> searches);

  // Takes all the batch's scans, once those that rank have done so.
  void Answer(std::span<const Scan> scans);

 private:
  // One of the searches.
  struct Place {
    const Scan* scan;
    size_t number;  // within the scan
    MatchSorter::Entry* entry;
    int64_t charged;  // of scratch that is free after the scan

    SimilarityJob& job() const { return *scan->jobs[number]; }
    const kernels::Search& search() const { return scan->searches[number]; }
  };

  std::vector<Place> PlacesIn(std::span<const Scan> scans);
  // True if it leaves the exact scan to collect for the queries that `scan` then has.
  bool Collect(Scan& scan, int64_t likely_matches);
  void RankAndCollect(const Scan& scan);
  void Emit(Place& place);
  bool Charge(Place& place, int64_t bytes);
  void SearchAgain(Place& place);
  // False if its list was too short.
  bool SearchPart(Place& place, MatchSorter::Entry part, bool ranks);

  Batch& batch_;
  device::Workspace& workspace_;
  Pacer& pacer_;
  const DType dtype_;
  std::optional<MatchSorter> sorter_;
};

}  // namespace vecreduce::ops
