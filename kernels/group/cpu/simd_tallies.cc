// The loops are plain ones, which Highway has compiled for each instruction set.
#include "kernels/group/cpu/simd_tallies.h"

#include <algorithm>

#include "kernels/core/cpu/convert.h"
#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/group/cpu/simd_tallies.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace {

// Many tallies, with each of their fields in an array of its own.
template <typename T>
struct Lanes {
  using Number = typename T::Number;
  using Field = std::conditional_t<T::kWhole, uint64_t, double>;
  static constexpr int kFields = sizeof(T::sums[0]) / sizeof(Field);

  Field sums[T::kSums][kFields][kBlockColumns];
  uint64_t counts[kBlockColumns];
  typename T::Key extremes[2][kBlockColumns];
  Center<typename T::Real> centers[kBlockColumns];
  Number weights[kBlockColumns];  // of the values that come next

  // Loads or stores the fields of lane `i` that the pass uses.
  template <bool kStore>
  HWY_INLINE void Move(int i, T& tally, bool weighted) {
    const auto move = [](auto& own, auto& in_lane) { kStore ? in_lane = own : own = in_lane; };
    for (int s = 0; s < T::kSums; ++s) {
      if (!T::InUse(s, weighted)) continue;
      if constexpr (kFields == 2) {
        auto& [a, b] = tally.sums[s];
        move(a, sums[s][0][i]);
        move(b, sums[s][1][i]);
      } else {
        auto& [a, b, c, d] = tally.sums[s];
        move(a, sums[s][0][i]);
        move(b, sums[s][1][i]);
        move(c, sums[s][2][i]);
        move(d, sums[s][3][i]);
      }
    }
    if constexpr (T::kPass != Pass::kPlain) move(tally.count, counts[i]);
    for (int e = 0; T::kHasExtremes && e < 2; ++e) move(tally.extremes[e], extremes[e][i]);
  }

  // The compiler vectorizes it only if both options are constants.
  template <bool kWeighted, bool kSkipNan>
  HWY_NOINLINE void AddWith(const Number* HWY_RESTRICT values, int count) {
    for (int i = 0; i < count; ++i) {
      T tally = {};
      Move<false>(i, tally, kWeighted);
      tally.Add(T::EntryOf(values[i], kWeighted ? weights[i] : 1, centers[i], kSkipNan), kWeighted);
      Move<true>(i, tally, kWeighted);
    }
  }

  template <bool kWeighted>
  void Add(const Number* values, int count, bool skip_nan) {
    if (skip_nan) return AddWith<kWeighted, T::kMayWeigh>(values, count);
    AddWith<kWeighted, false>(values, count);
  }
};

template <typename T>
void AddRows(const SegmentsTask& task, const Portion& portion, const Cells& cells, T* tallies) {
  using Number = typename T::Number;
  constexpr int kLanesWanted = 128;
  constexpr int kRowsAhead = 8;
  const Summands& summands = task.summands;
  const int columns = cells.columns;
  const bool weighted = T::kMayWeigh && summands.weights != nullptr;
  // Narrow rows are added several at a time, side by side. Each costs a merge at the end.
  const int64_t rows = portion.end - portion.begin;
  const int together = 1 << CeilLog2(std::min<int64_t>(kLanesWanted / columns, rows / 16));
  const bool adjacent =
      task.order == nullptr && summands.take == nullptr && columns == summands.width;

  Lanes<T> lanes;  // NOLINT(cppcoreguidelines-pro-type-member-init): as far as it is used
  T empty = {};
  for (int i = 0; i < together * columns; ++i) lanes.template Move<true>(i, empty, weighted);
  for (int i = 0; T::kPass == Pass::kSpread && i < together * columns; ++i) {
    lanes.centers[i] = task.CenterOf<T>(cells.first + i % columns);
  }
  const auto first_of = [&](int64_t row) {
    return task.StoredRow(row) * summands.width + cells.first_column;
  };
  Number read[kBlockColumns];
  for (int64_t row = portion.begin; row < portion.end; row += together) {
    const auto taken = static_cast<int>(std::min<int64_t>(together, portion.end - row));
    const Number* values = read;
    if ((adjacent || taken == 1) && summands.dtype == kDTypeOf<Number>) {
      values = static_cast<const Number*>(summands.values) + first_of(row);
    } else if (adjacent) {
      ReadAs(summands.values, summands.dtype, first_of(row), taken * columns, read);
    } else {
      for (int r = 0; r < taken; ++r) {
        ReadAs(summands.values, summands.dtype, first_of(row + r), columns, read + r * columns);
      }
    }
    for (int r = 0; !adjacent && r < taken; ++r) {
      const int64_t ahead = std::min(row + r + together + kRowsAhead, task.segments.rows - 1);
      __builtin_prefetch(static_cast<const char*>(summands.values) +
                         first_of(ahead) * SizeOf(summands.dtype));
    }
    if (!weighted) {
      lanes.template Add<false>(values, taken * columns, summands.skip_nan);
      continue;
    }
    for (int r = 0; r < taken; ++r) {
      for (int c = 0; c < columns; ++c) {
        lanes.weights[r * columns + c] =
            summands.WeightAt<Number>(task.Row(row + r), cells.first_column + c);
      }
    }
    lanes.template Add<T::kMayWeigh>(values, taken * columns, summands.skip_nan);
  }
  for (int c = 0; c < columns; ++c) {
    T total = {};
    lanes.template Move<false>(c, total, weighted);
    for (int r = 1; r < together; ++r) {
      T other = {};
      lanes.template Move<false>(r * columns + c, other, weighted);
      total.Merge(other, weighted);
    }
    tallies[c] = total;
  }
}

}  // namespace

void AddAnyRows(const SegmentsTask& task, const Portion& portion, const Cells& cells,
                void* tallies) {
  VisitTally(task.summands.number, PassOf(task.summands, task.answers),
             [&]<typename T>(const T& /*type*/) {
               AddRows(task, portion, cells, static_cast<T*>(tallies));
             });
}

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {

HWY_EXPORT(AddAnyRows);

void TallyWithSimd(const SegmentsTask& task, const Portion& portion, const Cells& cells,
                   void* tallies) {
  HWY_DYNAMIC_DISPATCH(AddAnyRows)(task, portion, cells, tallies);
}

}  // namespace vecreduce::kernels::cpu
#endif
