// The steps that put a list of matches in order for Select.
//
// A search's lines fall into classes by their number of matches. Each class becomes a matrix whose
// rows are as long as its longest line, so that none is padded to more than four times its length.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/atomics.h"
#include "kernels/search/lines.h"
#include "kernels/search/match_list.h"

namespace vecreduce::kernels {

// What is known of a search's matches once they have been counted.
struct MatchTally {
  static constexpr int kClasses = 16;

  struct Class {
    int64_t lines;
    int64_t longest;
    // Where its matrix lies among the others. The host works these out.
    int64_t first_vector;
    int64_t first_element;
  };

  int64_t found;
  int64_t results;
  int64_t short_lines;
  Class classes[kClasses];

  // Up to 4 matches, up to 16, and so on.
  VR_HOST_DEVICE static int ClassOf(int64_t count) {
    return std::clamp((CeilLog2(count) - 1) / 2, 0, kClasses - 1);
  }
};

// The lines of one search. Each pointer has an entry for each of them.
struct MatchLines {
  int64_t lines;
  const int64_t* counts;
  int64_t* places;  // first its number within its class, and then that of its next element
  int64_t* sums;    // with one more entry: its results from the second on, and then running sums
};

struct TallyMatchesTask : MatchLines {
  int64_t limit;      // of a line's results
  MatchTally* tally;  // starts at zero
  // Optional: gets the lines that have fewer than `limit`, counted from `first_line`.
  int64_t* short_lines;
  int64_t first_line;

  int64_t items() const { return lines; }

  VR_HOST_DEVICE void Do(int64_t i) const {
    const int64_t count = counts[i];
    sums[i + 1] = count < limit ? count : limit;
    if (short_lines != nullptr && count < limit)
      short_lines[AtomicCountTogether(tally->short_lines)] = first_line + i;
    if (count == 0) return;
    AtomicAddTogether(tally->results, sums[i + 1]);
    MatchTally::Class& own = tally->classes[MatchTally::ClassOf(count)];
    places[i] = AtomicCountTogether(own.lines);
    AtomicRaise(own.longest, count);
  }
};

// Writes SelectTask's `counts` and `output_starts` for the matrices.
struct LayOutMatchesTask : MatchLines {
  const MatchTally* tally;  // or null to write only the offsets
  uint32_t* lengths;
  int64_t* starts;
  int64_t stride;    // from one line's results to the next one's, or 0 if they follow at once
  int64_t* offsets;  // optional, with one more entry: gets where each line's results start

  int64_t items() const { return lines + 1; }

  VR_HOST_DEVICE void Do(int64_t i) const {
    const int64_t start = stride > 0 ? i * stride : sums[i] - sums[0];
    if (offsets != nullptr) offsets[i] = start;
    if (tally == nullptr || i == lines || counts[i] == 0) return;
    const MatchTally::Class& own = tally->classes[MatchTally::ClassOf(counts[i])];
    lengths[own.first_vector + places[i]] = static_cast<uint32_t>(counts[i]);
    starts[own.first_vector + places[i]] = start;
    places[i] = own.first_element + places[i] * own.longest;
  }
};

// Moves each match into its line's row of a matrix.
struct PlaceMatchesTask {
  MatchList matches;
  int64_t found;
  int64_t* places;  // for each line
  Scores scores;
  int64_t* rows;

  int64_t items() const { return found; }

  VR_HOST_DEVICE void Do(int64_t i) const {
    const Match match = matches.data[i];
    const uint64_t line = match.pair >> matches.row_bits;
    const int64_t place = AtomicCountTogether(places[line]);
    scores.Set(place, match.score);
    rows[place] = static_cast<int64_t>(match.pair - (line << matches.row_bits));
  }
};

}  // namespace vecreduce::kernels
