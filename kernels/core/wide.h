// Arithmetic that neither overflows nor underflows, for the few answers that need it.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "base/dtype.h"
#include "base/portable.h"

namespace vecreduce::kernels {

// A double times a power of 2^512. It rounds as a double with an unlimited exponent would.
class Wide {
 public:
  Wide() = default;
  VR_HOST_DEVICE explicit Wide(double value, int steps = 0) : value_(value), steps_(steps) {
    if (value == 0 || !std::isfinite(value)) {
      steps_ = value == 0 ? -kEndless : kEndless;
      return;
    }
    for (; std::abs(value_) >= 0x1p256; ++steps_) value_ /= kStep;
    for (; std::abs(value_) < 0x1p-256; --steps_) value_ *= kStep;
  }

  VR_HOST_DEVICE explicit operator double() const { return std::ldexp(value_, 512 * steps_); }

  // What the constructor takes.
  VR_HOST_DEVICE double value() const { return value_; }
  VR_HOST_DEVICE int steps() const { return steps_ == kEndless || value_ == 0 ? 0 : steps_; }

  VR_HOST_DEVICE friend Wide operator+(Wide a, Wide b) {
    if (a.steps_ == b.steps_) return Wide(a.value_ + b.value_, a.steps_);
    const Wide large = a.steps_ > b.steps_ ? a : b;
    const Wide small = a.steps_ > b.steps_ ? b : a;
    if (large.steps_ > small.steps_ + 1) return large;
    return Wide(large.value_ + small.value_ / kStep, large.steps_);
  }
  VR_HOST_DEVICE friend Wide operator-(Wide a, Wide b) {
    b.value_ = -b.value_;
    return a + b;
  }
  VR_HOST_DEVICE friend Wide operator*(Wide a, Wide b) {
    return Wide(a.value_ * b.value_, a.steps_ + b.steps_);
  }
  VR_HOST_DEVICE friend Wide operator/(Wide a, Wide b) {
    return Wide(a.value_ / b.value_, a.steps_ - b.steps_);
  }
  VR_HOST_DEVICE friend bool operator<(Wide a, Wide b) { return (a - b).value_ < 0; }
  VR_HOST_DEVICE friend bool operator==(Wide a, Wide b) { return (a - b).value_ == 0; }

  // Not fused, so that opposite terms cancel exactly.
  VR_HOST_DEVICE friend Wide MulAdd(Wide a, Wide b, Wide sum) { return a * b + sum; }
  VR_HOST_DEVICE friend Wide Abs(Wide a) { return Wide(std::abs(a.value_), a.steps_); }
  VR_HOST_DEVICE friend Wide Sqrt(Wide a) {
    const int odd = a.steps_ & 1;
    return Wide(std::sqrt(odd != 0 ? a.value_ * kStep : a.value_), (a.steps_ - odd) / 2);
  }

 private:
  static constexpr double kStep = 0x1p512;
  static constexpr int kEndless = 1 << 16;  // the steps of infinities and NaN; negated, of zero

  double value_ = 0;  // its size is in [2^-256, 2^256), unless it is zero or not finite
  int steps_ = -kEndless;
};

// An element of any dtype, exactly. Two large integers are subtracted before they are rounded.
struct WideElement {
  double rounded = 0;
  double rest = 0;

  template <typename Element>
  VR_HOST_DEVICE static WideElement Of(Element element) {
    const auto rounded = Cast<double>(element);
    if constexpr (std::is_same_v<Element, int64_t>) {
      const int64_t low = element & 0xffff'ffff;  // a double holds either half
      return {rounded, static_cast<double>(element - low) - rounded + static_cast<double>(low)};
    }
    return {rounded, 0};
  }

  VR_HOST_DEVICE friend Wide operator-(WideElement a, WideElement b) {
    return Wide(a.rounded) - Wide(b.rounded) + Wide(a.rest - b.rest);
  }
  VR_HOST_DEVICE friend Wide MulAdd(WideElement a, WideElement b, Wide sum) {
    return MulAdd(Wide(a.rounded), Wide(b.rounded), sum);
  }
};

// A sum of doubles or of Wides that keeps what each addition rounds away.
template <typename Number>
struct CompensatedSum {
  Number sum{0};
  Number lost{0};

  VR_HOST_DEVICE void Add(Number term) {
    const Number next = sum + term;
    const Number taken = next - sum;
    lost = lost + ((sum - (next - taken)) + (term - taken));
    sum = next;
  }
  VR_HOST_DEVICE Number value() const {
    return std::isnan(static_cast<double>(lost)) ? sum : sum + lost;
  }
};

}  // namespace vecreduce::kernels
