// Builds the columns and conditions of calls on tables.
//
//   client->Upsert("docs", {{"id", Texts(ids)}, {"embedding", Vectors(View(floats, {n, 768}))},
//                           {"year", Integers(years)}});
//   client->Search(query, ColumnOf("docs", "embedding"), 10,
//                  All({Gte("year", 2020), In("id", Texts({"a7", "a8"}))}));
#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "vecreduce/tensor.h"
#include "vecreduce/v1/table.pb.h"

namespace vecreduce::client {
namespace internal {

inline void SetTime(absl::Time time, google::protobuf::Timestamp& timestamp) {
  const timespec parts = absl::ToTimespec(time);
  timestamp.set_seconds(parts.tv_sec);
  timestamp.set_nanos(static_cast<int32_t>(parts.tv_nsec));
}

template <typename Range, typename Add>
v1::Column MakeColumn(v1::ColumnType type, const Range& values, Add add) {
  v1::Column column;
  column.set_type(type);
  for (const auto& value : values) add(column, value);
  return column;
}

}  // namespace internal

// A table's column, which goes wherever a tensor does.
inline v1::Tensor ColumnOf(std::string table, std::string column) {
  v1::Tensor tensor;
  tensor.set_table(std::move(table));
  tensor.set_column(std::move(column));
  return tensor;
}

// Equally long columns by name, one of them "id".
using Rows = std::map<std::string, v1::Column>;

// Each of these takes a container, or values in braces. `add_missing` marks a row as having none.

template <typename Range = std::initializer_list<const char*>>
v1::Column Texts(const Range& values) {
  return internal::MakeColumn(v1::COLUMN_TYPE_TEXT, values, [](auto& column, const auto& text) {
    column.add_texts()->assign(text);
  });
}

template <typename Range = std::initializer_list<int64_t>>
v1::Column Integers(const Range& values) {
  return internal::MakeColumn(v1::COLUMN_TYPE_INTEGER, values,
                              [](auto& column, int64_t value) { column.add_integers(value); });
}

template <typename Range = std::initializer_list<double>>
v1::Column Numbers(const Range& values) {
  return internal::MakeColumn(v1::COLUMN_TYPE_NUMBER, values,
                              [](auto& column, double value) { column.add_numbers(value); });
}

template <typename Range = std::initializer_list<bool>>
v1::Column Booleans(const Range& values) {
  return internal::MakeColumn(v1::COLUMN_TYPE_BOOLEAN, values,
                              [](auto& column, bool value) { column.add_booleans(value); });
}

template <typename Range = std::initializer_list<absl::Time>>
v1::Column Timestamps(const Range& values) {
  return internal::MakeColumn(v1::COLUMN_TYPE_TIMESTAMP, values, [](auto& column, absl::Time time) {
    internal::SetTime(time, *column.add_timestamps());
  });
}

template <typename Range = std::initializer_list<std::initializer_list<const char*>>>
v1::Column TextLists(const Range& lists) {
  return internal::MakeColumn(v1::COLUMN_TYPE_TEXT_LIST, lists, [](auto& column, const auto& list) {
    v1::TextList* const added = column.add_text_lists();
    for (const auto& text : list) added->add_texts()->assign(text);
  });
}

// `rows` is [rows, width].
inline v1::Column Vectors(v1::Tensor rows) {
  v1::Column column;
  column.set_type(v1::COLUMN_TYPE_VECTOR);
  *column.mutable_tensor() = std::move(rows);
  return column;
}
inline v1::Column Vectors(const TensorView& rows) { return Vectors(MakeTensor(rows)); }

// What a column is compared with. Text, a number, a bool and a time each convert to it.
struct Scalar {
  Scalar(std::string text) { value.set_text(std::move(text)); }
  Scalar(const char* text) { value.set_text(text); }
  Scalar(absl::Time time) { internal::SetTime(time, *value.mutable_timestamp()); }
  Scalar(std::same_as<bool> auto boolean) { value.set_boolean(boolean); }
  Scalar(std::floating_point auto number) { value.set_number(number); }
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  Scalar(T integer) {
    // Past INT64 it is greater than every integer of a table, and so is the number that it becomes.
    if (std::in_range<int64_t>(integer)) {
      value.set_integer(static_cast<int64_t>(integer));
    } else {
      value.set_number(static_cast<double>(integer));
    }
  }

  v1::Value value;
};

// Conditions. Of the comparisons, a missing value matches only Ne, NotIn and Exists(column, false).

#define VECREDUCE_COMPARISON(Name, Operand, field, member)         \
  inline v1::Condition Name(std::string column, Operand operand) { \
    v1::Condition condition;                                       \
    condition.set_column(std::move(column));                       \
    *condition.mutable_##field() = std::move(member);              \
    return condition;                                              \
  }
VECREDUCE_COMPARISON(Eq, Scalar, eq, operand.value)
VECREDUCE_COMPARISON(Ne, Scalar, ne, operand.value)
VECREDUCE_COMPARISON(Gt, Scalar, gt, operand.value)
VECREDUCE_COMPARISON(Gte, Scalar, gte, operand.value)
VECREDUCE_COMPARISON(Lt, Scalar, lt, operand.value)
VECREDUCE_COMPARISON(Lte, Scalar, lte, operand.value)
VECREDUCE_COMPARISON(Contains, Scalar, contains, operand.value)
VECREDUCE_COMPARISON(In, v1::Column, is_in, operand)
VECREDUCE_COMPARISON(NotIn, v1::Column, not_in, operand)
#undef VECREDUCE_COMPARISON

inline v1::Condition Exists(std::string column, bool exists = true) {
  v1::Condition condition;
  condition.set_column(std::move(column));
  condition.set_exists(exists);
  return condition;
}

// Of no conditions: every row.
inline v1::Condition All(const std::vector<v1::Condition>& conditions) {
  v1::Condition all;
  for (const v1::Condition& condition : conditions) *all.mutable_all()->add_of() = condition;
  return all;
}

// Of no conditions: no row.
inline v1::Condition Any(const std::vector<v1::Condition>& conditions) {
  v1::Condition any;
  any.mutable_any()->mutable_of()->Add(conditions.begin(), conditions.end());
  return any;
}

inline v1::Condition Not(v1::Condition condition) {
  v1::Condition none;
  *none.mutable_none()->add_of() = std::move(condition);
  return none;
}

}  // namespace vecreduce::client
