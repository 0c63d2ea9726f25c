// Applies an operator to blocks.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "kernels/core/cpu/convert.h"
#include "kernels/reduce/cpu/block.h"
#include "kernels/reduce/norm.h"

namespace vecreduce::kernels::cpu {

// A leaf, as run.h describes a run.
template <typename T, bool kIsPlain>
struct Run {
  static constexpr bool kPlain = kIsPlain;

  typename BlockReader<T>::Elements elements;
  int count;
  int64_t start;
  bool skip_nan;

  int64_t position() const { return start; }
  bool empty() const { return count == 0; }
  Run Compact() const { return *this; }

  VR_HOST_DEVICE void At(int i, const auto& body) const {
    reduce::Element<T> element{i, elements.values[i]};
    if constexpr (!kPlain) {
      element.weight = elements.weights[i];
      if (elements.rests) element.rest = elements.rests[i];
      if (skip_nan && element.TermIsNan()) return;
    }
    body(element);
  }

  VR_HOST_DEVICE void ForEach(const auto& body) const {
    for (int i = 0; i < count; ++i) At(i, body);
  }
};

// In the order of loops.h. The compiler makes vector instructions of the lanes.
template <typename T, bool kPlain, typename Number, int kCount>
VR_HOST_DEVICE auto AddUp(const Run<T, kPlain>& run, reduce::Numbers<Number, kCount> sums,
                          const auto& add) {
  Number lanes[kCount][kLanes] = {};
  const auto add_to_lane = [&](int lane, int i) __attribute__((always_inline)) {
    for (int n = 0; n < kCount; ++n) sums[n] = lanes[n][lane];
    run.At(i, [&](const auto& element) { add(sums, element); });
    for (int n = 0; n < kCount; ++n) lanes[n][lane] = sums[n];
  };
  int first = 0;
  for (; first + kLanes <= run.count; first += kLanes) {
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; ++lane) add_to_lane(lane, first + lane);
  }
  for (int i = first; i < run.count; ++i) add_to_lane(i - first, i);
#pragma GCC unroll 4
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int n = 0; n < kCount; ++n) {
      for (int i = 0; i < half; ++i) lanes[n][i] = lanes[n][i] + lanes[n][i + half];
    }
  }
  for (int n = 0; n < kCount; ++n) sums[n] = lanes[n][0];
  return sums;
}

// Meant to live on the stack.
template <typename Op>
class BlockFolder {
 public:
  using T = typename Op::Acc;
  using State = typename Op::State;
  static_assert(sizeof(State) <= kStateBytes);

  explicit BlockFolder(const SegmentedTask& task)
      : task_(task), loop_(LoopOf(task, kDTypeOf<T>)), reader_(task) {}

  // Calls `use(state_of)`, where state_of(v) is the state of the block's vector v.
  void Fold(const Block& block, const auto& use) {
    const auto stored = [&](int v) { return states_[v]; };
    if constexpr (std::is_floating_point_v<T> && requires(Op op) { op.Adopt(0, 0); }) {
      if (loop_ != Loop::kNone) {
        double totals[kBlockVectors];
        double positions[kRanks ? kBlockVectors : 1];
        reader_.Fold(block, loop_, totals, kRanks ? positions : nullptr);
        const SegmentedTask task = task_;  // which the compiler then knows that nothing overwrites
        const Op op{task};
        const auto adopted = [&](int v) {
          const int64_t start = block.position < 0 ? 0 : block.PositionOf(v / block.width);
          return op.Adopt(totals[v], kRanks ? start + static_cast<int64_t>(positions[v]) : 0);
        };
        int doubted = 0;
        for (int v = 0; v < block.vectors(); ++v)
          doubted += op.Trusts(static_cast<T>(totals[v])) ? 0 : 1;
        if (doubted == 0) return use(adopted);
        for (int v = 0; v < block.vectors(); ++v) {
          states_[v] = adopted(v);
          if (op.Trusts(static_cast<T>(totals[v]))) continue;
          block.WithVector(v, [&](const Block& alone) { FoldRuns(alone, states_ + v); });
        }
        return use(stored);
      }
    }
    FoldRuns(block, states_);
    use(stored);
  }

  // Writes the results of a block's whole vectors, from number `first` on.
  void Finish(const Block& block, int64_t first, const auto& state_of,
              const auto& length_of_segment) const {
    const SegmentedTask task = task_;  // as in Fold
    const Op op{task};
    auto* values = static_cast<decltype(op.Finish(State{}, 0))*>(task_.values) + first;
    const auto write = [&](int v, int segment) {
      values[v] = WithOneNan(op.Finish(state_of(v), length_of_segment(segment)));
      if constexpr (kRanks) task.indices[first + v] = state_of(v).index();
    };
    const int segments = block.segments;
    const int width = block.width;
    for (int v = 0; width == 1 && v < segments; ++v) write(v, v);
    for (int s = 0; width > 1 && s < segments; ++s) {
      for (int v = s * width; v < (s + 1) * width; ++v) write(v, s);
    }
  }

  // Writes the block's part of `normalized`, given the states of its whole vectors.
  void Normalize(const Block& block, const auto& state_of) {
    if constexpr (reduce::kIsNorm<Op>) {
      const Op op{task_};
      T divisors[kBlockVectors + kLanes];
      std::fill_n(divisors + block.vectors(), kLanes, 1);
      int others = 0;
      for (int v = 0; v < block.vectors(); ++v) {
        const T root = op.Root(state_of(v));
        divisors[v] = op.IsOrdinary(state_of(v)) ? root : 1;
        others += op.IsOrdinary(state_of(v)) ? 0 : 1;
      }
      reader_.Divide(block, divisors);
      for (int v = 0; others > 0 && v < block.vectors(); ++v) {
        if (op.IsOrdinary(state_of(v)) || state_of(v).sum == 0) continue;
        block.WithVector(v, [&](const Block& alone) { DivideCarefully(alone, state_of(v)); });
      }
    }
  }

 private:
  static constexpr bool kRanks = requires(State state) { state.index(); };

  void FoldRuns(const Block& block, State* states) {
    const Op op{task_};
    std::fill_n(states, block.vectors(), op.Identity());
    block.ForEachPart([&](const Block& part, int /*earlier*/) {
      const auto elements = reader_.Read(part);
      for (int s = 0, v = 0; s < part.segments; ++s) {
        for (int column = 0; column < part.width; ++column, ++v) {
          for (int done = 0; done < part.length(s); done += kLeafTerms) {
            const int count = std::min(part.length(s) - done, kLeafTerms);
            const int first = (part.bounds[s] + done) * part.width + column;
            states[v] = op.Merge(
                states[v], FoldLeaf(elements, first, part.width, count, part.PositionOf(s) + done));
          }
        }
      }
    });
  }

  VR_HOST_DEVICE State FoldLeaf(const typename BlockReader<T>::Elements& elements, int first,
                                int stride, int count, int64_t position) const {
    T copies[3][kLeafTerms];
    const auto packed = [&](const T* from, T* copy) -> const T* {
      if (from == nullptr || stride == 1) return from ? from + first : nullptr;
      for (int i = 0; i < count; ++i) copy[i] = from[first + i * stride];
      return copy;
    };
    const typename BlockReader<T>::Elements all{packed(elements.values, copies[0]),
                                                packed(elements.weights, copies[1]),
                                                packed(elements.rests, copies[2])};
    const Op op{task_};
    if (all.weights) return op.Of(Run<T, false>{all, count, position, task_.skip_nan});
    return op.Of(Run<T, true>{all, count, position, false});
  }

  void DivideCarefully(const Block& vector, State total) {
    const auto elements = reader_.Read(vector);
    for (int i = 0; i < vector.rows(); ++i) {
      const reduce::Element<T> element{i, elements.values[i],
                                       elements.weights ? elements.weights[i] : 1};
      const T quotient = WithOneNan(Op{task_}.Quotient(element, total));
      WriteAs(&quotient, 1, task_.normalized, task_.dtype,
              (vector.first_row + i) * task_.inner + vector.first_column);
    }
  }

  const SegmentedTask& task_;
  const Loop loop_;
  BlockReader<T> reader_;
  State states_[kBlockVectors];
};

}  // namespace vecreduce::kernels::cpu
