// One thread's run, as run.h describes it. All kinds give the same elements in the same order.
// Write(out, map) also writes map(element) over the run's place in `out`.
#pragma once

#include <type_traits>

#include "kernels/reduce/cuda/plan.h"
#include "kernels/reduce/run.h"

namespace vecreduce::kernels::cuda {

template <typename Acc>
inline constexpr int kRun = RunLength(sizeof(Acc));

using reduce::Element;
using reduce::kIsFloat;

// Two sets of sums take turns.
template <typename Run, typename Sums, typename Add>
__device__ Sums AddUp(const Run& run, Sums zero, Add add) {
  Sums next = zero;
  Sums last = zero;
  run.ForEach([&](const auto& element) {
    Sums sums = next;
    add(sums, element);
    next = last;
    last = sums;
  });
  return next + last;
}

// Calls `visit` with a value of the element type, among those that `Acc` accumulates.
template <typename Acc, typename Visitor>
__device__ auto VisitSource(DType dtype, Visitor visit) {
  if constexpr (std::is_same_v<Acc, float>) {
    if (dtype == DType::kFloat32) return visit(float{});
    return dtype == DType::kFloat16 ? visit(Float16{}) : visit(BFloat16{});
  } else {
    if constexpr (kIsFloat<Acc>) {
      if (dtype == DType::kFloat64) return visit(double{});
    }
    if (dtype == DType::kInt64) return visit(int64_t{});
    if (dtype == DType::kInt32) return visit(int32_t{});
    return dtype == DType::kUint8 ? visit(uint8_t{}) : visit(int8_t{});
  }
}

// The same for what Normalize writes, which is never an integer.
template <typename Acc, typename Visitor>
__device__ void VisitTarget(DType dtype, Visitor visit) {
  if constexpr (std::is_same_v<Acc, float>) {
    VisitSource<Acc>(dtype, visit);
  } else {
    visit(Acc{});
  }
}

// Where a run lies: its element i is `first + i * stride` elements from `base`. In a tile of rows
// `Index` is int and the stride is known to be 1.
template <typename Index>
struct RunPlace {
  const void* base;
  Index first;
  Index stride;
  int count;
  int64_t position;  // of its first element in its vector
  int64_t row;       // and in the task
  int64_t column;
};

// Elements whose loads are in flight together in a GeneralRun. Anywhere but down columns of floats,
// more than one takes too many registers from the plain tasks that share the kernel.
template <typename Acc, typename Index>
inline constexpr int kGeneralBurst = sizeof(Acc) == 4 && !std::is_same_v<Index, int> ? 7 : 1;

// The run of any task.
template <typename Acc, typename Index, int kBurst = 1>
class GeneralRun {
 public:
  static constexpr bool kPlain = false;

  __device__ GeneralRun(const SegmentedTask& task, const RunPlace<Index>& place)
      : task_(task), place_(place) {}

  __device__ int64_t position() const { return place_.position; }
  __device__ bool empty() const { return place_.count == 0; }
  __device__ GeneralRun<Acc, Index> Compact() const { return {task_, place_}; }

  __device__ void ForEach(auto body) const {
#pragma unroll 1
    for (int first = 0; first < place_.count; first += kBurst) {
      // Past the end, read the last element again: a branch would make each load wait for the last.
      const auto index = [&](int i) {
        return kBurst == 1 ? first : min(first + i, place_.count - 1);
      };
      const bool reordered = !std::is_same_v<Index, int> && task_.order != nullptr;
      int64_t rows[kBurst];
      Element<Acc> elements[kBurst];
#pragma unroll
      for (int i = 0; i < kBurst; ++i) {
        rows[i] = reordered ? task_.order[place_.row + index(i)] : place_.row + index(i);
      }
      VisitSource<Acc>(task_.dtype, [&]<typename T>(T) {
#pragma unroll
        for (int i = 0; i < kBurst; ++i) {
          const Index at = std::is_same_v<Index, int> ? place_.first + index(i)
                                                      : rows[i] * place_.stride + place_.column;
          elements[i] = Element<Acc>::Of(first + i, static_cast<const T*>(place_.base)[at]);
        }
      });
      Weigh(rows, elements);
#pragma unroll
      for (int i = 0; i < kBurst; ++i) {
        const bool skipped = task_.skip_nan && elements[i].TermIsNan();
        if (first + i < place_.count && !skipped) body(elements[i]);
      }
    }
  }

  __device__ void Write(void* out, auto map) const {
    ForEach([&](const Element<Acc>& element) {
      const Acc mapped = map(element);
      VisitTarget<Acc>(task_.dtype, [&]<typename T>(T) {
        static_cast<T*>(out)[place_.first + element.index * place_.stride] = Cast<T>(mapped);
      });
    });
  }

 protected:
  __device__ void Weigh(const int64_t (&rows)[kBurst], Element<Acc> (&elements)[kBurst]) const {
    using Weights = SegmentedTask::Weights;
    const auto* weights = static_cast<const Acc*>(task_.weights);
    if (weights == nullptr) return;
    const bool each = task_.weights_layout == Weights::kPerElement;
    const int64_t stride = each ? place_.stride : 1;
    int64_t first = each ? place_.column : 0;
    if (task_.weights_layout == Weights::kPerPosition) first = place_.position - place_.row;
#pragma unroll
    for (int i = 0; i < kBurst; ++i) elements[i].weight = weights[first + rows[i] * stride];
  }

  const SegmentedTask& task_;
  const RunPlace<Index> place_;
};

// The run of a plain task. It reads in bursts, so that many loads are in flight and no element
// needs a test of its own.
template <typename Acc, typename Index>
class PlainRun : public GeneralRun<Acc, Index> {
 public:
  static constexpr bool kPlain = true;

  using GeneralRun<Acc, Index>::GeneralRun;

  __device__ void ForEach(auto body) const {
    VisitSource<Acc>(this->task_.dtype, [&]<typename T>(T) { ForBursts<T>(body); });
  }

  __device__ void Write(void* out, auto map) const {
    VisitTarget<Acc>(this->task_.dtype, [&]<typename T>(T) {
      T* target = static_cast<T*>(out) + this->place_.first;
      ForBursts<T>([&](const Element<Acc>& element) {
        *target = Cast<T>(map(element));
        target += this->place_.stride;
      });
    });
  }

 private:
  // Device memory needs more in flight than shared memory does: a whole run takes two bursts.
  static constexpr int kBurst = std::is_same_v<Index, int> ? 8 : kRun<Acc> / 2 + 1;

  template <typename T>
  __device__ void ForBursts(auto body) const {
    const RunPlace<Index>& place = this->place_;
    const T* source = static_cast<const T*>(place.base) + place.first;
    int at = 0;
    const auto burst = [&]<int kCount>(std::integral_constant<int, kCount>) {
      T x[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i, source += place.stride) x[i] = *source;
#pragma unroll
      for (int i = 0; i < kCount; ++i) body(Element<Acc>::Of(at + i, x[i]));
      at += kCount;
    };
#pragma unroll 1
    while (at + kBurst <= place.count) burst(std::integral_constant<int, kBurst>());
    const int rest = place.count - at;
    if constexpr (kBurst > 16) {
      if ((rest & 16) != 0) burst(std::integral_constant<int, 16>());
    }
    if constexpr (kBurst > 8) {
      if ((rest & 8) != 0) burst(std::integral_constant<int, 8>());
    }
    if ((rest & 4) != 0) burst(std::integral_constant<int, 4>());
    if ((rest & 2) != 0) burst(std::integral_constant<int, 2>());
    if ((rest & 1) != 0) burst(std::integral_constant<int, 1>());
  }
};

// A plain run of full length, read once into registers.
template <typename Acc, typename Index>
class HeldRun : public GeneralRun<Acc, Index> {
 public:
  static constexpr bool kPlain = true;

  __device__ HeldRun(const SegmentedTask& task, const RunPlace<Index>& place)
      : GeneralRun<Acc, Index>(task, place) {
    VisitSource<Acc>(task.dtype, [&]<typename T>(T) {
      const T* source = static_cast<const T*>(place.base) + place.first;
#pragma unroll
      for (int i = 0; i < kRun<Acc>; ++i, source += place.stride) terms_[i] = Cast<Acc>(*source);
    });
  }

  __device__ void ForEach(auto body) const {
#pragma unroll
    for (int i = 0; i < kRun<Acc>; ++i) body(Element<Acc>{i, terms_[i]});
  }

 private:
  Acc terms_[kRun<Acc>];
};

}  // namespace vecreduce::kernels::cuda
