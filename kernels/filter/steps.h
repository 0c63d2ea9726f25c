// The steps that follow a computation on a table's rows: fetching other columns of the rows that it
// found, and keeping one row of each group.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/core/atomics.h"
#include "kernels/search/queries.h"

namespace vecreduce::kernels {

// Copies a column's values for some rows. Where there is no row, it writes zeros.
struct GatherTask {
  // Value i is that of row `rows[places[i]]`. A null list stands for 0, 1, 2 and so on, and a
  // negative place for no row.
  const int64_t* places = nullptr;
  const int64_t* rows = nullptr;
  int64_t count = 0;

  const std::byte* values = nullptr;
  const uint8_t* present = nullptr;  // optional
  int64_t width = 1;                 // the elements of a value
  int element_bytes = 0;
  // The values are the INT64 ends of lists. With a width of 2, it copies where each begins and
  // ends.
  bool lists = false;

  std::byte* to = nullptr;
  uint8_t* to_present = nullptr;  // optional

  int64_t items() const { return count * (width > 0 ? width : 1); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const int64_t i = width > 1 ? item / width : item;
    const int64_t element = width > 1 ? item - i * width : 0;
    const int64_t place = places != nullptr ? places[i] : i;
    const int64_t row = place < 0 || rows == nullptr ? place : rows[place];
    if (element == 0 && to_present != nullptr) {
      to_present[i] = row >= 0 && (present == nullptr || present[row] != 0) ? 1 : 0;
    }
    if (width == 0) return;
    const int64_t from = row < 0 ? -1 : (lists ? row - 1 : row * width) + element;
    if (element_bytes == 8) return Copy<uint64_t>(from, item);
    if (element_bytes == 4) return Copy<uint32_t>(from, item);
    if (element_bytes == 2) return Copy<uint16_t>(from, item);
    Copy<uint8_t>(from, item);
  }

  template <typename Element>
  VR_HOST_DEVICE void Copy(int64_t from, int64_t item) const {
    reinterpret_cast<Element*>(to)[item] =
        from < 0 ? Element{0} : reinterpret_cast<const Element*>(values)[from];
  }
};

// One query's ranking, best first, and a hash table with the first place of each group in it.
struct GroupedLine {
  const int64_t* rows;  // -1 for no match
  Scores scores;
  int64_t length;
  const void* groups;  // for each row of the table
  DType dtype;         // of those: INT64, INT32 or UINT8
  uint32_t* table;     // zeroed, with 2^TableBits slots. Places count from 1

  VR_HOST_DEVICE static int TableBits(int64_t length) { return CeilLog2(length) + 1; }
  int64_t items() const { return length; }

  VR_HOST_DEVICE int64_t GroupAt(int64_t place) const {
    if (dtype == DType::kInt64) return static_cast<const int64_t*>(groups)[rows[place]];
    if (dtype == DType::kInt32) return static_cast<const int32_t*>(groups)[rows[place]];
    return static_cast<const uint8_t*>(groups)[rows[place]];
  }

  // The slot of a place's group, which it claims if the group has none.
  VR_HOST_DEVICE uint32_t& SlotOf(int64_t place) const {
    const int64_t group = GroupAt(place);
    const int bits = TableBits(length);
    for (uint64_t slot = static_cast<uint64_t>(group) * 0x9e37'79b9'7f4a'7c15U >> (64 - bits);;
         slot = (slot + 1) & ((uint64_t{1} << bits) - 1)) {
      const uint32_t taken = AtomicClaim(table[slot], static_cast<uint32_t>(place + 1));
      if (taken == 0 || GroupAt(taken - 1) == group) return table[slot];
    }
  }
};

// Fills the table.
struct ClaimGroupsTask : GroupedLine {
  VR_HOST_DEVICE void Do(int64_t place) const {
    if (rows[place] < 0) return;
    uint32_t& first = SlotOf(place);
    const auto own = static_cast<uint32_t>(place + 1);
#ifdef __CUDA_ARCH__
    atomicMin(&first, own);
#else
    uint32_t seen = __atomic_load_n(&first, __ATOMIC_RELAXED);
    while (own < seen && !__atomic_compare_exchange_n(&first, &seen, own, /*weak=*/true,
                                                      __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
#endif
  }
};

// Then turns into NaN the scores that miss the threshold or are not the first of their group.
struct DropFollowersTask : GroupedLine {
  bool less_is_closer;
  double threshold;  // or kNoScore
  uint8_t* full;     // whether the last place is a match, so that there may be more

  VR_HOST_DEVICE void Do(int64_t place) const {
    const bool matches = rows[place] >= 0 && Reaches(less_is_closer, scores[place], threshold);
    if (place == length - 1) *full = matches ? 1 : 0;
    if (!matches || AtomicOr(SlotOf(place), 0) != place + 1) scores.Set(place, kNoScore);
  }
};

}  // namespace vecreduce::kernels
