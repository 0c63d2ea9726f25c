#include "server/api/condition_keys.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "base/status_macros.h"
#include "server/api/decode.h"
#include "server/api/tensor_codec.h"
#include "server/table/dictionary.h"
#include "server/table/values.h"

namespace vecreduce::api {
namespace {

using kernels::FilterKey;
using table::Column;
using table::Quoted;
using table::Type;
using Wide = absl::int128;

Place At(Wide key) { return {key, key}; }

Place AmongIntegers(double number) {
  const double near = std::clamp(number, -0x1p64, 0x1p64);
  return {Wide(std::floor(near)), Wide(std::ceil(near))};
}

Place AmongNumbers(int64_t integer) {
  const auto nearest = static_cast<double>(integer);
  const Wide key = FilterKey(nearest);
  return {key - (Wide(nearest) > integer ? 1 : 0), key + (Wide(nearest) < integer ? 1 : 0)};
}

Place AmongMicroseconds(int64_t seconds, int64_t nanoseconds) {
  const Wide floor = Wide(seconds) * 1'000'000 + nanoseconds / 1000;
  return {floor, floor + (nanoseconds % 1000 != 0 ? 1 : 0)};
}

// A date, or a date and a time, which is in UTC unless it has an offset.
std::optional<Place> ReadTime(const std::string& text) {
  for (const char* format :
       {"%E4Y-%m-%d%ET%H:%M:%E*S%Ez", "%E4Y-%m-%d%ET%H:%M:%E*S", "%E4Y-%m-%d %H:%M:%E*S%Ez",
        "%E4Y-%m-%d %H:%M:%E*S", "%E4Y-%m-%d%ET%H:%M%Ez", "%E4Y-%m-%d%ET%H:%M",
        "%E4Y-%m-%d %H:%M%Ez", "%E4Y-%m-%d %H:%M", "%E4Y-%m-%d"}) {
    absl::Time time;
    if (!absl::ParseTime(format, text, &time, nullptr)) continue;
    const timespec parts = absl::ToTimespec(time);
    return AmongMicroseconds(parts.tv_sec, parts.tv_nsec);
  }
  return std::nullopt;
}

absl::Status Unfit(const Column& column, const char* comparison, absl::string_view what) {
  return Invalid("where has `%s` with %s on the column %s, which holds %s", comparison, what,
                 Quoted(column.name), table::Describe(column));
}

// An integer of a list whose `type` may make it something else.
void SetInteger(int64_t integer, v1::ColumnType type, v1::Value& value) {
  if (type == v1::COLUMN_TYPE_BOOLEAN) return value.set_boolean(integer != 0);
  if (type != v1::COLUMN_TYPE_TIMESTAMP) return value.set_integer(integer);
  const timespec parts = absl::ToTimespec(absl::FromUnixMicros(integer));
  value.mutable_timestamp()->set_seconds(parts.tv_sec);
  value.mutable_timestamp()->set_nanos(static_cast<int32_t>(parts.tv_nsec));
}

}  // namespace

KeyRange KeyRangeOf(const Column& column) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (column.type == Type::kNumber) return {FilterKey(-kInfinity), FilterKey(kInfinity)};
  if (column.type == Type::kBoolean) return {0, 1};
  return {std::numeric_limits<int64_t>::min(), std::numeric_limits<int64_t>::max()};
}

absl::Status Mismatch(const Column& column, const char* comparison, const v1::Value& value) {
  constexpr std::array<const char*, 6> kKinds = {"no value", "a text",    "an integer",
                                                 "a number", "a boolean", "a timestamp"};
  return Unfit(column, comparison, kKinds[value.kind_case()]);
}

absl::StatusOr<Place> PlaceOf(const v1::Value& value, const Column& column,
                              const char* comparison) {
  const v1::Value::KindCase kind = value.kind_case();
  const Type type = column.type;
  if (kind == v1::Value::kInteger && type == Type::kInteger) return At(value.integer());
  if (kind == v1::Value::kInteger && type == Type::kNumber) return AmongNumbers(value.integer());
  if (kind == v1::Value::kBoolean && type == Type::kBoolean) return At(value.boolean() ? 1 : 0);
  if (kind == v1::Value::kNumber && (type == Type::kInteger || type == Type::kNumber)) {
    if (std::isnan(value.number())) {
      return Invalid(
          "where has `%s` with NaN on the column %s, and nothing compares with NaN; `exists` "
          "tests for a missing value",
          comparison, Quoted(column.name));
    }
    return type == Type::kNumber ? At(FilterKey(value.number())) : AmongIntegers(value.number());
  }
  if (kind == v1::Value::kText && table::HasText(type)) {
    const std::optional<int32_t> code = column.dictionary->Find(value.text());
    return code ? At(*code) : Place{-1, 0};
  }
  if (kind == v1::Value::kTimestamp && type == Type::kTimestamp) {
    const int32_t nanos = value.timestamp().nanos();
    if (nanos >= 0 && nanos < std::nano::den) {
      return AmongMicroseconds(value.timestamp().seconds(), nanos);
    }
    return Unfit(column, comparison, "nanos outside 0 to 999,999,999");
  }
  if (kind == v1::Value::kText && type == Type::kTimestamp) {
    if (const std::optional<Place> time = ReadTime(value.text())) return *time;
    return Invalid(
        "where has `%s` with the text %s on the column %s, which holds timestamps; write a time as "
        "2026-03-01 or 2026-03-01T12:30:00Z",
        comparison, Quoted(value.text()), Quoted(column.name));
  }
  return Mismatch(column, comparison, value);
}

absl::Status AddKey(const v1::Value& value, const Column& column, const char* comparison,
                    std::vector<uint64_t>& keys) {
  VR_ASSIGN_OR_RETURN(const Place place, PlaceOf(value, column, comparison));
  const KeyRange held = KeyRangeOf(column);
  if (place.floor == place.ceiling && place.floor >= held.low && place.floor <= held.high) {
    keys.push_back(absl::Int128Low64(place.floor));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<uint64_t>> KeysOf(const v1::Column& list, const Column& column,
                                             const char* comparison) {
  if (!list.missing().empty()) {
    return Invalid("where has a missing value in `%s` on the column %s; test that with `exists`",
                   comparison, Quoted(column.name));
  }
  if (!list.text_lists().empty()) return Unfit(column, comparison, "lists of text");
  std::vector<uint64_t> keys;
  v1::Value value;
  absl::Status status;
  const auto add = [&](const auto& values, const auto& set) {
    for (const auto& each : values) {
      if (!status.ok()) return;
      set(each);
      status = AddKey(value, column, comparison, keys);
    }
  };
  const auto set_integer = [&](int64_t integer) { SetInteger(integer, list.type(), value); };
  const auto set_number = [&](double number) { value.set_number(number); };
  add(list.texts(), [&](const std::string& text) { value.set_text(text); });
  add(list.integers(), set_integer);
  add(list.numbers(), set_number);
  add(list.booleans(), [&](bool boolean) { value.set_boolean(boolean); });
  add(list.timestamps(), [&](const auto& time) { *value.mutable_timestamp() = time; });
  if (list.has_tensor()) {
    const v1::Tensor& tensor = list.tensor();
    if (!tensor.name().empty() || !tensor.table().empty()) {
      return Invalid("where has a resident tensor or a column in `%s`; send the values",
                     comparison);
    }
    VR_ASSIGN_OR_RETURN(ops::Operand sent, DecodeSent(tensor, comparison, DType::kInt64));
    VR_RETURN_IF_ERROR(RequireVector(sent));
    VR_RETURN_IF_ERROR(ConvertSent(IsFloat(sent.dtype) ? DType::kFloat64 : DType::kInt64, sent));
    std::vector<int64_t> words(sent.elements());
    std::copy_n(sent.sent.data(), sent.sent.size(), reinterpret_cast<std::byte*>(words.data()));
    add(words, [&](int64_t word) {
      IsFloat(sent.dtype) ? set_number(std::bit_cast<double>(word)) : set_integer(word);
    });
  }
  VR_RETURN_IF_ERROR(status);
  return keys;
}

}  // namespace vecreduce::api
