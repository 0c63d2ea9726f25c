// A faster way to the results of kernels/search/search.h, bit for bit. Tensor cores bound every
// score, rows that cannot be among the closest are dropped, and the rest are scored exactly.
// docs/search.md proves the bounds. A query may be declined, and then needs the exact scan.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/core/context.h"
#include "kernels/score/pairwise.h"
#include "kernels/search/search.h"

namespace vecreduce::kernels {

inline constexpr int64_t kFilterMaxK = 1024;
inline constexpr int64_t kFilterMaxWidth = 16'384;
inline constexpr int64_t kFilterMaxRows = (int64_t{1} << 31) - 1024;
// Queries that share a pass. A split query counts twice.
inline constexpr int kFilterMaxColumns = 256;
// Windows begin at multiples of this.
inline constexpr int kFilterTileRows = 128;
// What a query takes of Filter::state at most, beside 8 bytes for each element.
inline constexpr int64_t kFilterBytesPerQuery = 410'000;

struct FilterOutcome {
  enum class Kind : int32_t {
    kAnswered,
    kCrowded,     // too many rows were too close to tell apart
    kUnsuitable,  // the query's norm is extreme, or this device has no tensor cores for the dtype
  };
  Kind kind;
  int32_t candidates;  // rows that passed the scan
  int32_t survivors;   // of those, the ones that needed an exact score
};

// Five launches for a corpus that is one window, and one for each further window.
struct Filter {
  Metric metric = Metric::kCosine;
  Rows corpus;  // FLOAT32 or 16-bit floats, not empty, and with `stats`
  std::span<const SearchQuery> queries;

  // Whether a query is held as a high and a low half, which tightens the bounds for twice the
  // arithmetic.
  bool split = false;
  // Whether to leave Hopper's own instructions unused.
  bool portable = false;

  // Consecutive windows cover the corpus, with all else the same. The last one writes `outcomes`
  // and the results of the queries that are answered.
  Interval window;
  std::byte* state = nullptr;  // FilterStateBytes of scratch
  FilterOutcome* outcomes = nullptr;
};

int64_t FilterStateBytes(const Filter& args);

void Launch(const Filter& args, cpu::Context& context);  // declines every query
void Launch(const Filter& args, cuda::Context& context);

}  // namespace vecreduce::kernels
