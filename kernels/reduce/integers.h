// The operators that only integers have. See operators.h.
#pragma once

#include <cstdint>

#include "kernels/reduce/run.h"

namespace vecreduce::kernels::reduce {

// Exact, in 192 bits: only the whole sum has to fit INT64.
struct IntegerSum {
  using Acc = int64_t;
  struct State {
    uint64_t low;
    uint64_t middle;
    int64_t high;
  };
  const SegmentedTask& task;

  static VR_HOST_DEVICE bool Serves(const SegmentedTask& task) { return task.fold == Fold::kSum; }
  VR_HOST_DEVICE State Identity() const { return {0, 0, 0}; }

  template <typename Run>
  VR_HOST_DEVICE State Of(const Run& run) const {
    if constexpr (Run::kPlain) {
      const auto add_up = [&](auto sum) {
        run.ForEach([&](const auto& element) { sum += element.value; });
        return Widened(sum);
      };
      return task.dtype == DType::kInt64 ? add_up(__int128_t{0}) : add_up(int64_t{0});
    } else {
      State sum = Identity();
      run.ForEach([&](const auto& element) {
        sum = Merge(sum, Widened(__int128_t{element.value} * element.weight));
      });
      return sum;
    }
  }

  VR_HOST_DEVICE State Merge(State left, State right) const {
    const __uint128_t low = __uint128_t{left.low} + right.low;
    const __uint128_t middle = (low >> 64) + left.middle + right.middle;
    return {static_cast<uint64_t>(low), static_cast<uint64_t>(middle),
            left.high + right.high + static_cast<int64_t>(middle >> 64)};
  }

  VR_HOST_DEVICE int64_t Finish(State total, int64_t /*length*/) const {
    const auto sum = static_cast<int64_t>(total.low);
    const State fitting = Widened(sum);
    if (total.middle != fitting.middle || total.high != fitting.high) ReportOverflow(task);
    return sum;
  }

 private:
  static VR_HOST_DEVICE State Widened(__int128_t sum) {
    return {static_cast<uint64_t>(sum), static_cast<uint64_t>(sum >> 64), sum < 0 ? -1 : 0};
  }
};

// The size stops growing at 2^64 - 1, from where only a zero brings it back.
struct IntegerProduct {
  using Acc = int64_t;
  struct State {
    uint64_t size;
    uint64_t negative;
  };
  const SegmentedTask& task;

  static VR_HOST_DEVICE bool Serves(const SegmentedTask& task) {
    return task.fold == Fold::kProduct;
  }
  VR_HOST_DEVICE State Identity() const { return {1, 0}; }

  template <typename Run>
  VR_HOST_DEVICE State Of(const Run& run) const {
    State product = Identity();
    run.ForEach([&](const auto& element) {
      product = Merge(product, Split(element.value));
      if constexpr (!Run::kPlain) product = Merge(product, Split(element.weight));
    });
    return product;
  }

  VR_HOST_DEVICE State Merge(State left, State right) const {
    const __uint128_t size = __uint128_t{left.size} * right.size;
    return {size >> 64 != 0 ? ~uint64_t{0} : static_cast<uint64_t>(size),
            left.negative ^ right.negative};
  }

  VR_HOST_DEVICE int64_t Finish(State total, int64_t /*length*/) const {
    if (total.size >= (uint64_t{1} << 63) + total.negative) ReportOverflow(task);
    return static_cast<int64_t>(total.negative != 0 ? 0 - total.size : total.size);
  }

 private:
  static VR_HOST_DEVICE State Split(int64_t factor) {
    const auto bits = static_cast<uint64_t>(factor);
    return {factor < 0 ? 0 - bits : bits, bits >> 63};
  }
};

}  // namespace vecreduce::kernels::reduce
