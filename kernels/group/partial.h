// Statistics of groups whose rows lie on several servers, with the bits that one server gives.
//
// Each server makes a pass of tally.h and hands over its cells unrounded (Answers::tallies). One of
// them merges those and rounds. For the rare cell that this leaves unsettled, each then adds its
// own rows again without loss, and those sums are merged instead.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/portable.h"
#include "kernels/core/atomics.h"
#include "kernels/group/segments.h"

namespace vecreduce::kernels {

// The 64-bit words of a cell's exact sums. They start at zero, and merge by addition.
template <typename T>
struct ExactWords {
  // Each sum has its limbs, and then how often it met infinity and minus infinity. NaN is both.
  static constexpr int kInfinite = T::Exact::kLimbs;
  static constexpr int kMinusInfinite = kInfinite + 1;
  static constexpr int kPerSum = kMinusInfinite + 1;
  static constexpr int kCount = T::kSums * kPerSum;  // of the elements
  static constexpr int kSize = kCount + 1;
};

// Calls `visit` with the empty Tally whose exact sums serve a pass. A first pass over integers is
// always settled, and has none.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Visitor>
VR_HOST_DEVICE void VisitExactTally(DType number, Pass pass, const Visitor& visit) {
  VisitNumber(number, [&]<typename Number>(Number /*type*/) {
    if (pass == Pass::kSpread) return visit(Tally<Number, Pass::kSpread>{});
    if constexpr (!std::is_integral_v<Number>) visit(Tally<Number, Pass::kFull>{});
  });
}

// Adds up some cells without loss. A task for kernels/core/for_each.h.
struct ExactSumsTask {
  SegmentsTask segments;  // of whose answers it reads `centers`, in the second pass
  Pass pass;
  const int64_t* cells;
  int64_t cell_count;
  int64_t pieces;  // that each cell's rows are cut into
  int64_t* words;  // [cell_count, ExactWords::kSize], zeros at first

  int64_t items() const { return cell_count * pieces; }

  VR_HOST_DEVICE void Do(int64_t item) const {
    VisitExactTally(segments.summands.number, pass,
                    [&]<typename T>(const T& /*type*/) { Add<T>(item / pieces, item % pieces); });
  }

  template <typename T>
  VR_HOST_DEVICE void Add(int64_t listed, int64_t piece) const {
    using Words = ExactWords<T>;
    int64_t* const own = words + listed * Words::kSize;
    const int64_t cell = cells[listed];
    const int64_t group = cell / segments.summands.width;
    const int64_t begin = segments.segments.Begin(group);
    const int64_t end = segments.segments.Begin(group + 1);
    const int64_t length = CeilDiv(end - begin, pieces);
    double not_finite[T::kSums] = {};
    int64_t count = 0;
    for (int64_t row = begin + piece * length; row < std::min(begin + (piece + 1) * length, end);
         ++row) {
      count += segments.SplitElement<T>(row, cell % segments.summands.width, cell, not_finite,
                                        [&](int sum, int limb, int amount) {
                                          if (amount != 0)
                                            AtomicAdd(own[sum * Words::kPerSum + limb], amount);
                                        });
    }
    if (count != 0) AtomicAdd(own[Words::kCount], count);
    for (int sum = 0; sum < T::kSums; ++sum) {
      if (!(not_finite[sum] <= 0)) AtomicAdd(own[sum * Words::kPerSum + Words::kInfinite], 1);
      if (!(not_finite[sum] >= 0)) AtomicAdd(own[sum * Words::kPerSum + Words::kMinusInfinite], 1);
    }
  }
};

// The sizes of one cell in a pass, in 64-bit words.
int TallyWords(DType number, Pass pass);
int ExactSumWords(DType number, Pass pass);

// One pass over all servers' rows, in host memory.
class MergedTallies {
 public:
  MergedTallies(DType number, Pass pass, bool weighted, int64_t cells);

  // Adds one server's tallies, [places.size(), TallyWords] in any alignment, each to its place.
  void Add(const char* tallies, std::span<const int64_t> places);
  // Writes `answers`, and returns the cells that are left to Settle.
  std::vector<int64_t> Finish(const Answers& answers) const;
  // Writes a cell's answers from its ExactWords, summed over the servers.
  void Settle(int64_t cell, const int64_t* words, const Answers& answers) const;

 private:
  DType number_;
  Pass pass_;
  bool weighted_;
  int64_t cells_;
  std::vector<uint64_t> words_;
};

}  // namespace vecreduce::kernels
