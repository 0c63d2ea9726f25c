#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"

namespace vecreduce::service {

// 1048576, 1MiB, 1Mi, 1.5GB or 2G: with an i a unit is a power of 1,024, and otherwise of 1,000.
inline std::optional<int64_t> ParseByteCount(absl::string_view text) {
  const std::string lower = absl::AsciiStrToLower(text);
  absl::string_view number = absl::StripSuffix(lower, "b");
  const bool binary = absl::ConsumeSuffix(&number, "i");
  // npos + 1 is 0: no unit.
  const size_t power = number.empty() ? 0 : absl::string_view("kmgt").find(number.back()) + 1;
  if (power > 0) number.remove_suffix(1);
  double value = -1;
  const bool parsed = absl::SimpleAtod(number, &value) && (power > 0 || !binary);
  value *= std::pow(binary ? 1024 : 1000, power);
  if (!parsed || !(value == 0 || (value >= 1 && value < 1e18))) return std::nullopt;
  return std::llround(value);
}

}  // namespace vecreduce::service
