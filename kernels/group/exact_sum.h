// Sums whose bits depend on the terms alone, and not on their order or on who adds them.
//
// Every answer is a function of the true sum, rounded once to a double. A Sum adds quickly and
// keeps track of how far it may be off. If both ends of that range give the same answer, which they
// nearly always do, the answer is settled. If not, a LongSum, which loses nothing, adds again.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "base/portable.h"

namespace vecreduce::kernels {

// Where the true sum, as rounded to a double, lies. For FLOAT64 answers that rounding is to
// nearest. For FLOAT32 answers it is to odd, so that rounding again does no harm.
struct Bounds {
  double low = 0;
  double high = 0;
  int exponent = 0;   // both stand to be multiplied by 2^this, if a double cannot hold the sum
  bool known = true;  // false: a term is missing, or the sum overflowed on the way

  VR_HOST_DEVICE bool exact() const { return !(low < high); }
};

VR_HOST_DEVICE double Scaled(double value, int exponent) {
  return exponent == 0 ? value : std::ldexp(value, exponent);
}

// a b 2^exponent and a / b 2^exponent, which leave the range of a double only at the last step.
VR_HOST_DEVICE double ScaledProduct(double a, double b, int exponent) {
  if (exponent == 0) return a * b;
  int of_a = 0;
  int of_b = 0;
  const double product = std::frexp(a, &of_a) * std::frexp(b, &of_b);
  return std::ldexp(product, exponent + of_a + of_b);
}

VR_HOST_DEVICE double ScaledQuotient(double a, double b, int exponent) {
  if (exponent == 0) return a / b;
  int of_a = 0;
  int of_b = 0;
  const double quotient = std::frexp(a, &of_a) / std::frexp(b, &of_b);
  return std::ldexp(quotient, exponent + of_a - of_b);
}

// How memory that one thread owns is updated. Both return what was there before.
struct Unshared {
  template <typename T>
  static VR_HOST_DEVICE T Add(T& place, T value) {
    const T before = place;
    place = before + value;
    return before;
  }
  template <typename T>
  static VR_HOST_DEVICE void Raise(T& place, T value) {
    place = place < value ? value : place;
  }
};

// Adds `term` to `sum`, and returns exactly what rounding lost: Knuth's two-sum.
template <typename Access>
VR_HOST_DEVICE double AddAndGetError(double& sum, double term) {
  const double before = Access::Add(sum, term);
  const double after = before + term;
  const double arrived = after - before;
  return (before - (after - arrived)) + (term - arrived);
}

// How far `rounded` may be off if the errors' magnitudes add up to `slack`. It allows for the
// rounding of `slack`, and for that of adding the result to `rounded`.
VR_HOST_DEVICE double Margin(double rounded, double slack) {
  return slack > 0 ? 2 * slack + std::abs(rounded) * 0x1p-51 : 0;
}

// A running sum for answers of type Number. All bytes zero is the empty sum.
template <typename Number>
struct Sum;

// Terms are products of a few floats, so a double cannot overflow.
template <>
struct Sum<float> {
  double sum;
  double slack;

  VR_HOST_DEVICE void Add(double term) { slack += std::abs(AddAndGetError<Unshared>(sum, term)); }

  template <typename Access>
  VR_HOST_DEVICE void Merge(const Sum& other) {
    Access::Add(slack, other.slack + std::abs(AddAndGetError<Access>(sum, other.sum)));
  }

  VR_HOST_DEVICE Bounds bounds() const {
    const double margin = Margin(sum, slack);  // an infinite sum has NaN for slack, and no margin
    return {sum - margin, sum + margin, 0, margin < std::numeric_limits<double>::infinity()};
  }
};

template <>
struct Sum<double> {
  double high;
  double low;
  double slack;
  double shrunk;  // too small to overflow, so it is finite unless some term is not

  VR_HOST_DEVICE void Add(double term) {
    slack += std::abs(AddAndGetError<Unshared>(low, AddAndGetError<Unshared>(high, term)));
    shrunk += term * 0x1p-64;
  }

  template <typename Access>
  VR_HOST_DEVICE void Merge(const Sum& other) {
    const double lost = AddAndGetError<Access>(low, AddAndGetError<Access>(high, other.high));
    const double also_lost = AddAndGetError<Access>(low, other.low);
    Access::Add(slack, other.slack + std::abs(lost) + std::abs(also_lost));
    Access::Add(shrunk, other.shrunk);
  }

  VR_HOST_DEVICE Bounds bounds() const {
    if (!std::isfinite(shrunk)) return {shrunk, shrunk};
    const double margin = Margin(low, slack);
    const double least = high + (low - margin);
    const double greatest = high + (low + margin);
    return {least, greatest, 0, std::isfinite(least) && std::isfinite(greatest)};
  }
};

// 128 bits, which are always enough.
template <>
struct Sum<int64_t> {
  uint64_t low;
  uint64_t high;

  static VR_HOST_DEVICE Sum Of(__int128_t value) {
    return {static_cast<uint64_t>(value), static_cast<uint64_t>(value >> 64)};
  }

  VR_HOST_DEVICE void Add(int64_t term) {
    Merge<Unshared>({static_cast<uint64_t>(term), static_cast<uint64_t>(term >> 63)});
  }

  template <typename Access>
  VR_HOST_DEVICE void Merge(const Sum& other) {
    const bool carry = Access::Add(low, other.low) + other.low < other.low;
    Access::Add(high, other.high + (carry ? 1 : 0));
  }

  VR_HOST_DEVICE bool fits_int64() const { return high + (low >> 63) == 0; }

  VR_HOST_DEVICE Bounds bounds() const {
    // Both parts convert exactly, so the sum is rounded once.
    const auto upper = static_cast<int64_t>(high << 16 | low >> 48);
    const auto lower = static_cast<int64_t>(low & ((uint64_t{1} << 48) - 1));
    const double sum = static_cast<double>(upper) * 0x1p48 + static_cast<double>(lower);
    return {sum, sum};
  }
};

// A float is an integer times a power of two, and integers add up the same in any order. Such an
// integer is cut into limbs of this many bits, each summed by itself in 64, with no carries.
inline constexpr int kLimbBits = 26;

// For an exponent from -1022 to 1023.
VR_HOST_DEVICE double PowerOfTwo(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52);
}

// -1023 for zero and subnormals, and 1024 for infinity and NaN.
VR_HOST_DEVICE int ExponentOf(double value) {
  return static_cast<int>(std::bit_cast<uint64_t>(value) >> 52 & 0x7ff) - 1023;
}

// The exact sum of up to 2^37 finite terms. It has limbs for every bit that a double can have, or
// with kProducts, a product of three doubles.
template <bool kProducts>
struct LongSum {
  static constexpr int kLowestBit = kProducts ? -3280 : -1074;
  static constexpr int kLimbs = kProducts ? 248 : 84;

  int64_t limbs[kLimbs];

  // Calls `add(limb, amount)` for the three limbs that term * 2^exponent touches.
  template <typename AddToLimb>
  static VR_HOST_DEVICE void Split(double term, int exponent, const AddToLimb& add) {
    const auto bits = std::bit_cast<uint64_t>(term);
    const int biased = ExponentOf(term) + 1023;
    const int position = (biased > 0 ? biased : 1) - 1075 + exponent - kLowestBit;
    const uint64_t mantissa = (bits << 12 >> 12) | (biased > 0 ? uint64_t{1} << 52 : 0);
    __uint128_t rest = static_cast<__uint128_t>(mantissa) << position % kLimbBits;
    for (int i = 0; i < 3; ++i, rest >>= kLimbBits) {
      const auto amount = static_cast<int32_t>(rest & ((1 << kLimbBits) - 1));
      add(position / kLimbBits + i, bits >> 63 != 0 ? -amount : amount);
    }
  }

  // Rounds the sum as Bounds describes, and uses the limbs up.
  template <typename Number>
  VR_HOST_DEVICE Bounds Round() {
    const bool negative = Carry(1);
    if (negative) Carry(-1);
    int next = kLimbs - 1;
    __uint128_t top = 0;
    while (next >= 0 && top >> 54 == 0) top = top << kLimbBits | limbs[next--];
    int exponent = (next + 1) * kLimbBits + kLowestBit;
    bool sticky = false;
    while (next >= 0) sticky |= limbs[next--] != 0;
    bool half = false;
    for (; top >> 53 != 0; top >>= 1, ++exponent) {
      sticky |= half;
      half = (top & 1) != 0;
    }
    auto mantissa = static_cast<int64_t>(top);
    if constexpr (std::is_same_v<Number, float>) {
      if (half || sticky) mantissa |= 1;
    } else {
      if (half && (sticky || mantissa % 2 != 0)) ++mantissa;
    }
    const auto whole = static_cast<double>(negative ? -mantissa : mantissa);
    const double sum = std::ldexp(whole, exponent);
    if (std::ldexp(sum, -exponent) == whole) return {sum, sum};
    return {whole, whole, exponent};
  }

 private:
  // Multiplies by `sign` and carries, so that only the last limb can be negative. Says if it is.
  VR_HOST_DEVICE bool Carry(int sign) {
    int64_t carry = 0;
    for (int i = 0; i < kLimbs; ++i) {
      limbs[i] = sign * limbs[i] + carry;
      carry = limbs[i] >> kLimbBits;
      if (i < kLimbs - 1) limbs[i] &= (1 << kLimbBits) - 1;
    }
    return carry < 0;
  }
};

}  // namespace vecreduce::kernels
