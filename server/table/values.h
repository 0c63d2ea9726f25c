// Columns and rows on the host, and their stored form.
//
// A *cell* is one row's value in one column, as bytes: the little-endian elements of a vector or a
// number, a text's UTF-8, or a list's texts as a run. A *run* is cells one after another, each
// behind a varint that is its length plus one, or 0 if it is missing. A stored row is the run of
// its cells in the order of the columns, and lacks those of columns that were added later.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "server/table/snapshot.h"

namespace vecreduce::table {

// Past any of these, a write is refused.
inline constexpr int64_t kMaxIdBytes = 1024;
inline constexpr int64_t kMaxTextBytes = int64_t{1} << 20;
inline constexpr int64_t kMaxListItems = 65'536;
inline constexpr int64_t kMaxWidth = int64_t{1} << 20;
inline constexpr int64_t kMaxRowBytes = int64_t{16} << 20;
inline constexpr int64_t kMaxColumns = 1024;
inline constexpr int64_t kMaxColumnNameBytes = 128;
inline constexpr int64_t kMaxRows = 2'000'000'000;  // on one server, dead ones too

using Cell = std::optional<absl::string_view>;  // nothing: the value is missing

template <typename T>
absl::string_view BytesOf(const T& number) {
  return {reinterpret_cast<const char*>(&number), sizeof(T)};
}

template <typename T>
T NumberIn(absl::string_view cell) {
  T number;
  std::memcpy(&number, cell.data(), sizeof(T));
  return number;
}

void AppendCell(std::string& run, Cell cell);
// Removes a run's first cell. A run that is empty or cut short gives a missing one, and ends.
Cell TakeCell(absl::string_view& run);

// With the dtype that the type has, for anything but vectors.
Field ScalarField(std::string name, Type type);
inline bool HasText(Type type) { return type == Type::kText || type == Type::kTextList; }
// The bytes of each row in Column::values.
int64_t ValueBytes(const Field& field);
inline bool IsNumeric(Type type) { return type == Type::kInteger || type == Type::kNumber; }

// Whether values of `from` may go into a column of `to`: those of its own type, integers and
// numbers into each other, and float vectors into others of their width.
bool Suits(const Field& from, const Field& to);
// Makes such a cell one of `to`, which may then lie in `room`. False, leaving it as it was, unless
// a scalar keeps its exact value and a vector's finite elements stay finite.
bool ConvertCell(const Field& from, const Field& to, absl::string_view& cell, std::string& room);

// Such as "text" or "FLOAT16 vectors of width 768".
std::string Describe(const Field& field);
// For messages: an id, a value that ConvertCell refused, and any text, escaped and cut short.
std::string DescribeId(Type type, absl::string_view cell);
std::string DescribeValue(const Field& field, absl::string_view cell);
std::string Quoted(absl::string_view text);

// store::TableRecord::schema. Parsing gives nothing for one that is damaged.
std::string EncodeSchema(std::span<const Field> fields);
std::optional<std::vector<Field>> ParseSchema(absl::string_view schema);

// The same on every machine and in every release, since it is stored.
uint32_t HashOfId(absl::string_view cell);

// One column's values for some rows.
struct Values {
  Cell At(int64_t row) const;
  // A cell must have the size that `field` says.
  void Add(Cell cell);
  void Clear();      // keeps the field, and the memory
  bool Any() const;  // whether some row has a value
  int64_t memory_bytes() const { return bytes.size() + 8 * ends.size() + present.size(); }

  Field field;
  int64_t rows = 0;
  std::string bytes;             // the cells. A missing one is zeros, or of texts and lists nothing
  std::vector<int64_t> ends;     // of texts and lists: where each cell ends
  std::vector<uint8_t> present;  // empty: all are. If none is, the two above may be empty
};

// Some rows' entries in the arrays of a Column, copied to the host.
struct Gathered {
  int64_t rows = 0;
  // As in Column::values, but the ends of lists count from the start of `items` here.
  const std::byte* values = nullptr;
  const uint8_t* present = nullptr;  // null: all are. Where it is 0, the value is not looked at
  const int32_t* items = nullptr;
};

Values ValuesOf(const Column& column, const Gathered& gathered);

}  // namespace vecreduce::table
