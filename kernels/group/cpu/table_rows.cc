// A few hundred elements at a time are encoded with SIMD, and then added to their cells one by one.
// The loops are plain ones, which Highway has compiled for each instruction set.
#include "kernels/group/cpu/table_rows.h"

#include <algorithm>

#include "kernels/core/cpu/convert.h"
#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/group/cpu/table_rows.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kAtOnce = 256;
static_assert(kAtOnce >= kMaxTableWidth);

// Says whether every key has a slot.
bool FindCells(const Table& table, int64_t first_row, int rows, uint32_t* HWY_RESTRICT cells) {
  const Table own = table;
  uint64_t highest = 0;
  VisitKeys(own.keys, [&](const auto* keys) {
    for (int i = 0; i < rows; ++i) {
      const uint64_t slot = own.SlotOf(keys[first_row + i]);
      highest = std::max(highest, slot);
      cells[i] = static_cast<uint32_t>(slot);
    }
  });
  const auto width = static_cast<uint32_t>(own.summands.width);
  for (int i = width > 1 ? rows - 1 : -1; i >= 0; --i) {
    const uint32_t first = cells[i] * width;
    for (uint32_t column = 0; column < width; ++column) cells[i * width + column] = first + column;
  }
  return highest < static_cast<uint64_t>(own.slots);
}

template <typename T, bool kWeighted>
struct Elements {
  using Number = typename T::Number;
  using Words = Cell<T>;

  uint32_t cells[kAtOnce];
  Number values[kAtOnce];
  Number weights[kAtOnce];
  Center<typename T::Real> centers[kAtOnce];

  int32_t amounts[Words::kMaxAddedWords][kAtOnce];
  uint32_t marks[kAtOnce];
  typename T::Key extremes[2][kAtOnce];

  // Returns all the marks. The compiler vectorizes it only if both options are constants.
  template <bool kSkipNan>
  HWY_NOINLINE uint32_t Encode(const Table& table, int count) {
    typename Words::Window windows[T::kSums];
    for (int sum = 0; sum < T::kSums; ++sum) windows[sum] = {table.units[sum]};
    uint32_t all = 0;
    for (int i = 0; i < count; ++i) {
      const auto entry = T::EntryOf(values[i], kWeighted ? weights[i] : 1, centers[i], kSkipNan);
      int32_t own[Words::kMaxAddedWords];
      all |= marks[i] = Words::Encode(entry, windows, kWeighted, own);
      for (int word = 0; word < Words::AddedWords(kWeighted); ++word) amounts[word][i] = own[word];
      for (int e = 0; T::kHasExtremes && e < 2; ++e) extremes[e][i] = entry.extremes[e];
    }
    return all;
  }

  void Add(const Table& table, int64_t begin, int64_t end, uint64_t* HWY_RESTRICT words) {
    const Summands& summands = table.summands;
    const auto width = static_cast<int>(summands.width);
    const int added = Words::AddedWords(kWeighted);
    const auto words_of = [&](int i) {
      return words + uint64_t{cells[i]} * Words::Words(kWeighted);
    };
    for (int64_t row = begin; row < end; row += kAtOnce / width) {
      const auto rows = static_cast<int>(std::min<int64_t>(kAtOnce / width, end - row));
      const int count = rows * width;
      if (!FindCells(table, row, rows, cells)) return Report(table.verdict->stray_key);
      ReadAs(summands.values, summands.dtype, row * width, count, values);
      for (int i = 0; kWeighted && i < count; ++i) {
        weights[i] = summands.WeightAt<Number>(row + i / width, i % width);
      }
      for (int i = 0; T::kPass == Pass::kSpread && i < count; ++i) {
        centers[i] = static_cast<const Center<typename T::Real>*>(table.centers)[cells[i]];
      }
      const bool marked = (summands.skip_nan ? Encode<T::kMayWeigh>(table, count)
                                             : Encode<false>(table, count)) != 0;
      for (int i = 0; i < count; ++i) {
        __builtin_prefetch(words_of(std::min(i + 16, count - 1)), 1);
        uint64_t* own = words_of(i);
        for (int word = 0; word < added; ++word) own[word] += amounts[word][i];
        for (int e = 0; T::kHasExtremes && e < 2; ++e) {
          Unshared::Raise(own[added + e], uint64_t{extremes[e][i]});
        }
      }
      for (int i = 0; marked && i < count; ++i) *words_of(i) |= uint64_t{marks[i]} << 32;
    }
  }
};

}  // namespace

void AddAnyRows(const Table& table, int64_t begin, int64_t end, uint64_t* words) {
  VisitTally(table.summands.number, table.pass, [&]<typename T>(const T& /*type*/) {
    if (table.summands.weights != nullptr) {
      Elements<T, T::kMayWeigh>().Add(table, begin, end, words);
    } else {
      Elements<T, false>().Add(table, begin, end, words);
    }
  });
}

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {

HWY_EXPORT(AddAnyRows);

void AddTableRows(const Table& table, int64_t begin, int64_t end, uint64_t* words) {
  HWY_DYNAMIC_DISPATCH(AddAnyRows)(table, begin, end, words);
}

}  // namespace vecreduce::kernels::cpu
#endif
