#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "server/engine/job.h"
#include "server/plan/aggregates.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

struct ReduceByKeyJob final : Job {
  enum class Grouping : uint8_t { kKeys, kKeyColumns, kRunKeys, kOffsets, kGroupSize };

  // What a shard adds to its results, so that they can be merged as kernels/group/partial.h says.
  // Its aggregates must include a count, and none that comes from a tally's sums.
  struct Partial {
    static constexpr absl::string_view kField = "partial";  // INT64, a row of words for each cell

    bool extremes = false;  // whether a first pass must have them
    // For a second pass: the bytes of each cell's center.
    std::optional<absl::string_view> centers;
    // The exact sums of these cells, in place of the tallies of all.
    std::span<const int64_t> exact_cells;

    bool first_tallies() const { return !centers && exact_cells.empty(); }
  };

  Operand values;                  // [n] or [n, d]
  std::optional<Operand> weights;  // [n or 1, d or 1]
  Aggregates aggregates;
  bool skip_nan = false;

  Grouping grouping = Grouping::kGroupSize;
  std::vector<Operand> keys;  // one, or with kKeyColumns one or more
  Operand offsets;
  int64_t group_size = 1;  // from 1 to max(n, 1)
  int64_t num_groups = 0;  // with kKeys; 0: the keys that occur
  std::optional<Partial> partial;

  int64_t rows() const { return values.shape[0]; }
  int64_t columns() const { return values.rank() == 2 ? values.shape[1] : 1; }
  bool has_keys() const { return !keys.empty(); }
  bool may_sort() const { return has_keys() && grouping != Grouping::kRunKeys; }

  // 0 where the keys decide.
  int64_t KnownGroups() const;

  batch::Demand Describe() const override;
  Fields ReplyFields() const override;
  void RunBatch(Batch& batch) const override;
};

}  // namespace vecreduce::ops
