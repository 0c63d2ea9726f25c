// One pass of tally.h over rows in any order, with no sort: each element is added to its cell in a
// table, as integers, so that the order does not matter.
//
// A table is a bet. It has room for a range of keys and for a window of magnitudes, which a sample
// chooses. If the Verdict then has `stray_key` or `unsettled`, the answers are not to be used.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/group/group.h"
#include "kernels/group/tally.h"

namespace vecreduce::kernels {

// Elements and cells are numbered in 32 bits, and no word of a cell can overflow.
inline constexpr int64_t kMaxTableElements = int64_t{1} << 30;
inline constexpr int64_t kMaxTableWidth = 64;

// What went wrong in a table. Each starts at 0 and is only ever set to 1.
struct Verdict {
  int32_t stray_key;  // a table has no place for some key
  int32_t unsettled;  // a table could not settle some answer
};

// The magnitudes that the limbs of a table's sums stand for.
template <typename Number>
struct Window {
  static constexpr int kLimbs = std::is_same_v<Number, float> ? 3 : 4;

  double unit;  // of the first limb, which is the highest

  // Terms up to 2^10 times the greatest of the sample fit, and 71 or 97 bits below it are kept.
  static VR_HOST_DEVICE Window Around(int exponent) {
    return {PowerOfTwo((exponent < -900 ? -900 : (exponent > 900 ? 900 : exponent)) - 19)};
  }

  VR_HOST_DEVICE bool Holds(double term) const { return std::abs(term) < unit * 0x1p30; }

  // Says whether the limbs hold all of `term`. If not, they miss half a unit of the last at most.
  VR_HOST_DEVICE bool Split(double term, int32_t (&limbs)[kLimbs]) const {
    // Adding this rounds to whole units, and leaves their number in the lowest bits.
    double shifter = unit * 0x1.8p52;
    for (int32_t& limb : limbs) {
      const double shifted = term + shifter;
      limb = static_cast<int32_t>(std::bit_cast<uint64_t>(shifted));
      term -= shifted - shifter;
      shifter *= 1.0 / (1 << kLimbBits);
    }
    return term == 0;
  }

  VR_HOST_DEVICE Sum<Number> Join(const uint64_t* words, uint64_t inexact_terms) const {
    Sum<Number> sum = {};
    double own_unit = unit * (1 << kLimbBits);
    for (int i = 0; i < kLimbs; ++i) {
      own_unit *= 1.0 / (1 << kLimbBits);
      // In two parts, each of which a double holds.
      const auto lower = static_cast<int32_t>(words[i]);
      sum.Add(static_cast<double>(static_cast<int64_t>(words[i]) - lower) * own_unit);
      sum.Add(lower * own_unit);
    }
    sum.slack += static_cast<double>(inexact_terms) * own_unit;
    return sum;
  }
};

template <>
struct Window<int64_t> {
  static constexpr int kLimbs = 3;

  double unit;  // unused

  static VR_HOST_DEVICE Window Around(int /*exponent*/) { return {}; }

  VR_HOST_DEVICE bool Holds(int64_t /*term*/) const { return true; }

  // Limbs have signs, so that a small term has only one that is not zero.
  VR_HOST_DEVICE bool Split(int64_t term, int32_t (&limbs)[kLimbs]) const {
    for (int i = kLimbs - 1; i >= 0; --i) {
      limbs[i] = static_cast<int32_t>(term << (64 - kLimbBits) >> (64 - kLimbBits));
      term = (term >> kLimbBits) + (limbs[i] < 0 ? 1 : 0);
    }
    return true;
  }

  VR_HOST_DEVICE Sum<int64_t> Join(const uint64_t* words, uint64_t /*inexact_terms*/) const {
    __int128_t sum = 0;
    for (int i = 0; i < kLimbs; ++i) sum = sum * (1 << kLimbBits) + static_cast<int64_t>(words[i]);
    return Sum<int64_t>::Of(sum);
  }
};

// The 64-bit words of a cell, which start at zero: a count with marks above it, the limbs of each
// sum that is in use, and the two extremes if the pass has them.
template <typename T>
struct Cell {
  using Window = kernels::Window<typename T::Summed>;
  static constexpr int kLimbs = Window::kLimbs;
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();
  static constexpr int kMaxAddedWords = 1 + T::kSums * kLimbs;

  static VR_HOST_DEVICE int AddedWords(bool weighted) {
    return kMaxAddedWords - (T::InUse(T::kSums - 1, weighted) ? 0 : kLimbs);
  }
  static VR_HOST_DEVICE int Words(bool weighted) {
    return AddedWords(weighted) + (T::kHasExtremes ? 2 : 0);
  }

  // Each sum has the first four marks. NaN is both infinities.
  enum Mark : uint32_t {
    kInexact = 1,
    kMissing = 2,  // a finite term that the window does not hold
    kInfinite = 4,
    kMinusInfinite = 8,
    kSkipped = 1U << 30,
  };
  static constexpr int kMarksPerSum = 4;

  // Turns an element into what it adds to each word. Returns the marks that it sets.
  static VR_HOST_DEVICE uint32_t Encode(const typename T::Entry& entry,
                                        const Window (&windows)[T::kSums], bool weighted,
                                        int32_t (&amounts)[kMaxAddedWords]) {
    amounts[0] = entry.skipped ? 0 : 1;
    uint32_t marks =
        (entry.skipped ? uint32_t{kSkipped} : 0) | (entry.out_of_range ? uint32_t{kMissing} : 0);
    for (int sum = 0; sum < T::kSums; ++sum) {
      int32_t limbs[kLimbs] = {};
      if (T::InUse(sum, weighted)) {
        auto term = entry.terms[sum];
        uint32_t own = 0;
        if (!windows[sum].Holds(term)) {
          own = (term < 0 ? 0 : uint32_t{kInfinite}) | (term > 0 ? 0 : uint32_t{kMinusInfinite});
          own = std::abs(static_cast<double>(term)) < kInfinity ? uint32_t{kMissing} : own;
          term = 0;
        }
        own |= windows[sum].Split(term, limbs) ? 0 : uint32_t{kInexact};
        marks |= own << (sum * kMarksPerSum);
      }
      for (int i = 0; i < kLimbs; ++i) amounts[1 + sum * kLimbs + i] = limbs[i];
    }
    return marks;
  }

  static VR_HOST_DEVICE T Decode(const uint64_t* words, const double* units, bool weighted) {
    T tally = {};
    tally.count = static_cast<uint32_t>(words[0]);
    for (int sum = 0; sum < T::kSums; ++sum) {
      if (!T::InUse(sum, weighted)) break;
      const uint64_t marks = words[0] >> (32 + sum * kMarksPerSum);
      tally.sums[sum] = Window{units[sum]}.Join(words + 1 + sum * kLimbs,
                                                (marks & kInexact) != 0 ? tally.count : 0);
      if constexpr (!T::kWhole) {
        if ((marks & kMissing) != 0) tally.sums[sum].slack = kInfinity;
        if ((marks & kInfinite) != 0) tally.sums[sum].Add(kInfinity);
        if ((marks & kMinusInfinite) != 0) tally.sums[sum].Add(-kInfinity);
      }
    }
    for (int i = 0; T::kHasExtremes && i < 2; ++i) {
      tally.extremes[i] = static_cast<typename T::Key>(words[AddedWords(weighted) + i]);
    }
    return tally;
  }
};

inline int CellWords(const Summands& summands, Pass pass) {
  int words = 0;
  VisitTally(summands.number, pass, [&]<typename T>(const T& /*type*/) {
    words = Cell<T>::Words(summands.weights != nullptr);
  });
  return words;
}

struct Table {
  static constexpr int kSamples = 4096;
  static constexpr int kMaxSums = 3;
  static constexpr int kNoExponent = -1024;  // below every other

  Summands summands;  // of 1 to kMaxTableElements elements, without `take`
  Keys keys;
  // The keys from `low` on, `slots` of them, each have a row of cells.
  int64_t low = 0;
  int64_t slots = 0;

  Pass pass = Pass::kPlain;
  uint64_t* words = nullptr;  // [slots, width, CellWords], zeros at first
  double* units = nullptr;    // [kMaxSums]: of each sum's window
  void* centers = nullptr;    // as in Answers, but [slots, width]
  Verdict* verdict = nullptr;

  VR_HOST_DEVICE int64_t elements() const { return summands.rows * summands.width; }
  VR_HOST_DEVICE int64_t cells() const { return slots * summands.width; }

  // At least `slots` if the key has none.
  VR_HOST_DEVICE uint64_t SlotOf(int64_t key) const {
    return static_cast<uint64_t>(key) - static_cast<uint64_t>(low);
  }

  template <typename T>
  VR_HOST_DEVICE typename T::Entry EntryOf(typename T::Number value, typename T::Number weight,
                                           uint32_t cell) const {
    Center<typename T::Real> center = {};
    if constexpr (T::kPass == Pass::kSpread) center = static_cast<decltype(center)*>(centers)[cell];
    return T::EntryOf(value, weight, center, summands.skip_nan);
  }

  // Raises `exponents` to those of the finite terms of one element of the sample.
  template <typename T>
  VR_HOST_DEVICE void Sample(uint32_t number, int (&exponents)[T::kSums]) const {
    using Number = typename T::Number;
    constexpr uint32_t kGoldenRatio = 0x9e37'79b9U;  // its multiples spread evenly
    const auto element = static_cast<uint32_t>(uint64_t{number * kGoldenRatio} * elements() >> 32);
    const auto width = static_cast<uint32_t>(summands.width);
    const int64_t row = element / width;
    const uint32_t column = element % width;
    const uint64_t slot = SlotOf(keys.At(row));
    Number value = 0;
    VisitValues<Number>(summands,
                        [&](const auto* values) { value = Cast<Number>(values[element]); });
    if (slot >= static_cast<uint64_t>(slots)) return;
    const auto entry = EntryOf<T>(value, summands.WeightAt<Number>(row, column),
                                  static_cast<uint32_t>(slot) * width + column);
    for (int sum = 0; sum < T::kSums; ++sum) {
      const int exponent = ExponentOf(static_cast<double>(entry.terms[sum]));
      if (exponent < 1024) exponents[sum] = std::max(exponents[sum], exponent);
    }
  }
};

// What a table may take for each of its rows, with the copies that the CPU's threads keep.
inline constexpr int64_t kTableBytesPerRow = 24;

// Adds the rows to the table, and sets its units. One launch.
struct FillTable {
  Table table;
};

void Launch(const FillTable& args, cpu::Context& context);
void Launch(const FillTable& args, cuda::Context& context);

// Counts the slots that have rows, for each run of `run` slots; or lists their keys.
struct FindGroupsTask {
  const uint64_t* words;
  int64_t words_per_slot;
  int64_t low;
  int64_t slots;
  int64_t run;
  int32_t* counts;        // written if there are no `keys`
  const int32_t* firsts;  // with `keys`: the sums of the counts before each
  int64_t* keys;

  int64_t items() const { return CeilDiv(slots, run); }

  VR_HOST_DEVICE void Do(int64_t item) const {
    int32_t found = 0;
    for (int64_t slot = item * run; slot < std::min((item + 1) * run, slots); ++slot) {
      if (words[slot * words_per_slot] == 0) continue;
      if (keys != nullptr) keys[firsts[item] + found] = low + slot;
      ++found;
    }
    if (keys == nullptr) counts[item] = found;
  }
};

// Writes the answers of a table that has been filled. One launch.
struct ReadTable {
  Table table;
  int64_t groups;
  int64_t* keys;    // [groups]
  bool every_slot;  // the groups are the slots, and it writes `keys`; otherwise it reads them
  Answers answers;

  template <typename T>
  VR_HOST_DEVICE void Do(uint32_t cell) const {
    const auto width = static_cast<uint32_t>(table.summands.width);
    const uint32_t group = cell / width;
    const uint32_t column = cell % width;
    const int64_t own = (every_slot ? group : table.SlotOf(keys[group])) * width + column;
    const bool weighted = table.summands.weights != nullptr;
    const T tally =
        Cell<T>::Decode(table.words + own * Cell<T>::Words(weighted), table.units, weighted);
    if (!tally.Finish(answers, cell, own, weighted)) Report(table.verdict->unsettled);
    if (column != 0) return;
    if (every_slot) keys[group] = table.low + group;
    if (answers.rows != nullptr) answers.rows[group] = static_cast<int64_t>(tally.count);
  }
};

void Launch(const ReadTable& args, cpu::Context& context);
void Launch(const ReadTable& args, cuda::Context& context);

}  // namespace vecreduce::kernels
