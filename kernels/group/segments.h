// One pass of tally.h over groups whose rows follow one another, as they lie or after a sort.
// Launches do not grow with the tasks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/core/work_list.h"
#include "kernels/group/tally.h"

namespace vecreduce::kernels {

// Groups of consecutive rows.
struct Segments {
  int64_t rows = 0;
  int64_t groups = 0;
  // Group g is rows offsets[g] up to offsets[g + 1]. They never fall, from 0 to `rows`.
  const int64_t* offsets = nullptr;
  int64_t length = 0;  // without `offsets`: rows in each group. The last may be shorter

  // For a group up to and including `groups`.
  VR_HOST_DEVICE int64_t Begin(int64_t group) const {
    return offsets != nullptr ? offsets[group] : std::min(group * length, rows);
  }

  VR_HOST_DEVICE int64_t GroupOf(int64_t row) const {
    if (offsets == nullptr) return row / length;
    return CountWhile(groups, [&](int64_t group) { return offsets[group + 1] <= row; });
  }

  // To divide the work evenly, each group takes one place and each of its rows one more.
  VR_HOST_DEVICE int64_t places() const { return rows + groups; }
  VR_HOST_DEVICE int64_t GroupsBefore(int64_t place) const {
    if (offsets == nullptr) return std::min(CeilDiv(place, length + 1), groups);
    return CountWhile(groups, [&](int64_t group) { return offsets[group] + group < place; });
  }
};

// What a tile of places adds of one group. A tile takes whole the groups that begin in it, unless
// they are longer than a tile. Those are shared: each tile takes the rows that lie within it.
struct Portion {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t group_rows = 0;
  int64_t first_tile = -1;  // if the group is shared; no other shared group begins there

  // `group` begins in the tile, or is the last to begin before it. In that case there may be
  // nothing to do, and then it returns false.
  VR_HOST_DEVICE bool Find(const Segments& segments, int64_t group, int64_t tile, int tile_bits) {
    begin = segments.Begin(group);
    end = segments.Begin(group + 1);
    group_rows = end - begin;
    const int64_t begins_in = (begin + group) >> tile_bits;
    if (group_rows <= int64_t{1} << tile_bits) return begins_in == tile;
    first_tile = begins_in;
    begin = std::max(begin, (tile << tile_bits) - group);
    end = std::min(end, ((tile + 1) << tile_bits) - group);
    return begin < end;
  }
};

// Rows that have been brought together by group.
struct Grouped {
  Summands summands;
  Segments segments;
  const int64_t* order = nullptr;  // if set, row r of `segments` is row order[r] of `summands`

  VR_HOST_DEVICE int64_t cells() const { return segments.groups * summands.width; }
  VR_HOST_DEVICE int64_t Row(int64_t row) const { return order != nullptr ? order[row] : row; }
  VR_HOST_DEVICE int64_t StoredRow(int64_t row) const {
    return summands.take != nullptr ? summands.take[Row(row)] : Row(row);
  }

  // For a row of `segments`.
  template <typename Number>
  VR_HOST_DEVICE Number ValueAt(int64_t row, int64_t column) const {
    Number value = 0;
    VisitValues<Number>(summands, [&](const auto* values) {
      value = Cast<Number>(values[StoredRow(row) * summands.width + column]);
    });
    return value;
  }
};

// With a cell or more.
struct SegmentsTask : Grouped {
  Answers answers;

  template <typename T>
  VR_HOST_DEVICE Center<typename T::Real> CenterOf(int64_t cell) const {
    if constexpr (T::kPass != Pass::kSpread) return {};
    return static_cast<const Center<typename T::Real>*>(answers.centers)[cell];
  }

  // The slow way to add an element. Calls `add(sum, limb, amount)` as LongSum::Split does for each
  // of its finite terms, and adds the others to `not_finite`. Says whether the element counts.
  template <typename T, typename AddToLimb>
  VR_HOST_DEVICE bool SplitElement(int64_t row, int64_t column, int64_t cell,
                                   double (&not_finite)[T::kSums], const AddToLimb& add) const {
    using Number = typename T::Number;
    const auto value = ValueAt<Number>(row, column);
    const auto weight = summands.WeightAt<Number>(Row(row), column);
    auto entry = T::EntryOf(value, weight, CenterOf<T>(cell), summands.skip_nan);
    if (entry.skipped) return false;
    int exponents[T::kSums] = {};
    if constexpr (T::kMayLeaveRange) {
      if (entry.out_of_range) T::Rescale(value, weight, CenterOf<T>(cell), entry.terms, exponents);
    }
    for (int sum = 0; sum < T::kSums && T::InUse(sum, summands.weights != nullptr); ++sum) {
      if (std::isfinite(entry.terms[sum])) {
        T::Exact::Split(entry.terms[sum], exponents[sum],
                        [&](int limb, int amount) { add(sum, limb, amount); });
      } else {
        not_finite[sum] += entry.terms[sum];
      }
    }
    return true;
  }

  // Writes the answers of a cell from the exact sums of its finite terms, and the sums of the rest.
  template <typename T>
  VR_HOST_DEVICE void Settle(typename T::Exact (&sums)[T::kSums],
                             const double (&not_finite)[T::kSums], uint64_t count,
                             int64_t cell) const {
    Bounds bounds[T::kSums];
    for (int i = 0; i < T::kSums; ++i) {
      bounds[i] = not_finite[i] != 0 ? Bounds{not_finite[i], not_finite[i]}
                                     : sums[i].template Round<typename T::Summed>();
    }
    T::Settle(bounds, count, answers, cell, cell, summands.weights != nullptr);
  }
};

// What a pass needs at most, on either backend.
constexpr int64_t SegmentsScratchBytes(int64_t elements, int64_t cells) {
  return std::min(4 * (elements + cells), int64_t{200} << 20) + cells / 4;
}

// No task may read centers that another writes.
struct TallySegments {
  std::span<const SegmentsTask> tasks;
};

void Launch(const TallySegments& args, cpu::Context& context);
void Launch(const TallySegments& args, cuda::Context& context);

}  // namespace vecreduce::kernels
