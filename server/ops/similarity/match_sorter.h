// Turns the lists of some searches' matches into their results. Launches do not grow with the
// searches.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/search/order_matches.h"
#include "kernels/search/queries.h"
#include "server/device/workspace.h"

namespace vecreduce::ops {

class MatchSorter {
 public:
  // The matches of one search.
  struct Entry {
    kernels::MatchList list;  // its data and room are given, and the rest is filled in
    int64_t lines;
    int64_t rows;   // of the corpus
    int64_t limit;  // of a line's results
    bool less_is_closer;

    // Optional, for Count: as in TallyMatchesTask.
    int64_t* short_lines = nullptr;
    int64_t first_line = 0;

    kernels::MatchTally tally{};  // after Count

    // For Sort. Without `indices` it writes no results. The last two are as in LayOutMatchesTask.
    kernels::Scores scores;
    int64_t* indices = nullptr;
    int64_t stride = 0;
    int64_t* offsets = nullptr;

    // Whether the list had room for all.
    bool complete() const { return tally.found <= list.room; }
  };

  MatchSorter(device::Workspace& workspace, DType score_dtype, std::vector<Entry> entries);

  std::span<Entry> entries() { return entries_; }

  // Once the lists are filled. It waits for the device.
  void Count();

  // At most this much goes into sorting an entry.
  int64_t ScratchBytes(const Entry& entry) const;

  // Writes the offsets, and the results of the complete entries.
  void Sort();

 private:
  kernels::MatchLines LinesOf(const Entry& entry) const;

  device::Workspace& workspace_;
  const DType dtype_;
  std::vector<Entry> entries_;
  int64_t lines_ = 0;  // of all

  // On the device. The last three have the entries' lines one after another.
  kernels::MatchTally* tallies_ = nullptr;
  int64_t* counts_ = nullptr;
  int64_t* places_ = nullptr;
  int64_t* sums_ = nullptr;
};

}  // namespace vecreduce::ops
