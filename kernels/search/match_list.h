// All the rows that reach a search's threshold, in any order.
#pragma once

#include <cstdint>

#include "base/portable.h"
#include "kernels/core/atomics.h"

namespace vecreduce::kernels {

struct alignas(16) Match {
  uint64_t pair;  // its query, and below that its row
  double score;
};

// Matches past the room are counted all the same.
struct MatchList {
  Match* data = nullptr;
  int64_t room = 0;
  int row_bits = 0;
  int64_t* found = nullptr;   // starts at zero
  int64_t* counts = nullptr;  // for each query; they start at zero

  // Returns the first place for `count` more of a query.
  VR_HOST_DEVICE int64_t Reserve(int64_t query, uint32_t count) const {
    AtomicAddTogether(counts[query], count);
    return AtomicAddTogether(*found, count);
  }
  VR_HOST_DEVICE int64_t ReserveOne(int64_t query) const {
    AtomicCountTogether(counts[query]);
    return AtomicCountTogether(*found);
  }
  VR_HOST_DEVICE void Put(int64_t place, int64_t query, int64_t row, double score) const {
    if (place < room) data[place] = {static_cast<uint64_t>(query) << row_bits | row, score};
  }
};

}  // namespace vecreduce::kernels
