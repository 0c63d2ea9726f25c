#include "server/table/values.h"

#include <zlib.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "kernels/core/convert.h"
#include "server/table/dictionary.h"

namespace vecreduce::table {
namespace {

// A schema is a run with a cell for each column: these bytes, and then its name.
struct StoredField {
  Type type;
  DType dtype;
  uint16_t provisional;
  uint32_t width;
};
static_assert(sizeof(StoredField) == 8);

bool IsPossible(const Field& field) {
  if (field.type == Type::kVector) {
    return std::ranges::count(kDTypeTraits, field.dtype, &DTypeTraits::dtype) == 1 &&
           field.width >= 1 && field.width <= kMaxWidth;
  }
  return field.type >= Type::kInteger && field.type <= Type::kTextList && field.width == 0 &&
         field.dtype == ScalarField("", field.type).dtype;
}

// Between float dtypes. Neither side need be aligned.
bool ConvertElements(DType from_dtype, const char* from, DType to_dtype, char* to, int64_t count) {
  bool fits = true;
  VisitDType(from_dtype, [&]<typename From>(From) {
    VisitDType(to_dtype, [&]<typename To>(To) {
      if constexpr (!std::is_integral_v<From> && !std::is_integral_v<To>) {
        for (int64_t i = 0; i < count; ++i) {
          To element;
          fits &=
              kernels::Convert(NumberIn<From>({from + i * sizeof(From), sizeof(From)}), element);
          std::memcpy(to + i * sizeof(To), &element, sizeof(To));
        }
      }
    });
  });
  return fits;
}

}  // namespace

void AppendCell(std::string& run, Cell cell) {
  size_t mark = cell ? cell->size() + 1 : 0;
  for (; mark >= 128; mark >>= 7) run.push_back(static_cast<char>(mark | 128));
  run.push_back(static_cast<char>(mark));
  if (cell) run.append(cell->data(), cell->size());
}

Cell TakeCell(absl::string_view& run) {
  uint64_t mark = 0;
  for (int shift = 0; shift < 63 && !run.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(run.front());
    run.remove_prefix(1);
    mark |= uint64_t{byte & 127U} << shift;
    if (byte >= 128) continue;
    if (mark == 0) return std::nullopt;
    if (mark - 1 > run.size()) break;
    const absl::string_view cell = run.substr(0, mark - 1);
    run.remove_prefix(cell.size());
    return cell;
  }
  run = {};
  return std::nullopt;
}

Field ScalarField(std::string name, Type type) {
  Field field{std::move(name), type};
  if (type == Type::kNumber) field.dtype = DType::kFloat64;
  if (type == Type::kBoolean) field.dtype = DType::kUint8;
  if (type == Type::kText) field.dtype = DType::kInt32;
  return field;
}

int64_t ValueBytes(const Field& field) {
  return SizeOf(field.dtype) * (field.type == Type::kVector ? field.width : 1);
}

bool Suits(const Field& from, const Field& to) {
  if (from.type != Type::kVector || to.type != Type::kVector) {
    return from.type == to.type || (IsNumeric(from.type) && IsNumeric(to.type));
  }
  return from.width == to.width &&
         (from.dtype == to.dtype || (IsFloat(from.dtype) && IsFloat(to.dtype)));
}

bool ConvertCell(const Field& from, const Field& to, absl::string_view& cell, std::string& room) {
  if (from.dtype == to.dtype) return true;
  room.resize(ValueBytes(to));
  bool fits = true;
  if (to.type == Type::kVector) {
    fits = ConvertElements(from.dtype, cell.data(), to.dtype, room.data(), to.width);
  } else if (to.type == Type::kInteger) {
    int64_t integer = 0;
    fits = kernels::Convert(NumberIn<double>(cell), integer);
    std::memcpy(room.data(), &integer, sizeof(integer));
  } else {
    const auto number = static_cast<double>(NumberIn<int64_t>(cell));
    int64_t back = 0;
    fits = kernels::Convert(number, back) && back == NumberIn<int64_t>(cell);
    std::memcpy(room.data(), &number, sizeof(number));
  }
  if (fits) cell = room;
  return fits;
}

std::string Describe(const Field& field) {
  constexpr const char* kNames[] = {"integers",   "numbers", "booleans",
                                    "timestamps", "text",    "lists of text"};
  if (field.type != Type::kVector) {
    return kNames[static_cast<int>(field.type) - static_cast<int>(Type::kInteger)];
  }
  return absl::StrCat(NameOf(field.dtype), " vectors of width ", field.width);
}

std::string Quoted(absl::string_view text) {
  size_t shown = std::min<size_t>(text.size(), kMaxColumnNameBytes);
  while (shown > 0 && shown < text.size() && (text[shown] & 0xc0) == 0x80) --shown;
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(text.substr(0, shown)),
                      shown < text.size() ? "...\"" : "\"");
}

std::string DescribeId(Type type, absl::string_view cell) {
  return type == Type::kText ? Quoted(cell) : absl::StrCat(NumberIn<int64_t>(cell));
}

std::string DescribeValue(const Field& field, absl::string_view cell) {
  if (field.type == Type::kVector) return "a vector with too large an element";
  if (field.type == Type::kInteger) return absl::StrCat("the integer ", NumberIn<int64_t>(cell));
  char digits[32];
  return "the number " +
         std::string(digits, std::to_chars(digits, std::end(digits), NumberIn<double>(cell)).ptr);
}

std::string EncodeSchema(std::span<const Field> fields) {
  std::string schema;
  for (const Field& field : fields) {
    const StoredField stored{field.type, field.dtype, field.provisional,
                             static_cast<uint32_t>(field.width)};
    AppendCell(schema, absl::StrCat(BytesOf(stored), field.name));
  }
  return schema;
}

std::optional<std::vector<Field>> ParseSchema(absl::string_view schema) {
  std::vector<Field> fields;
  while (!schema.empty()) {
    const Cell cell = TakeCell(schema);
    if (!cell || cell->size() <= sizeof(StoredField)) return std::nullopt;
    const auto stored = NumberIn<StoredField>(*cell);
    fields.push_back({std::string(cell->substr(sizeof(stored))), stored.type, stored.dtype,
                      stored.width, stored.provisional != 0});
    if (!IsPossible(fields.back())) return std::nullopt;
  }
  if (fields.empty() || (fields[0].type != Type::kText && fields[0].type != Type::kInteger)) {
    return std::nullopt;
  }
  return fields;
}

// CRC-32 is linear, so ids in a pattern could share its low bits. The product's high bits mix all.
uint32_t HashOfId(absl::string_view cell) {
  const uint64_t crc = crc32_z(0, reinterpret_cast<const unsigned char*>(cell.data()), cell.size());
  return static_cast<uint32_t>(crc * 0x9e37'79b9'7f4a'7c15U >> 32);
}

Cell Values::At(int64_t row) const {
  if (!present.empty() && present[row] == 0) return std::nullopt;
  if (HasText(field.type)) {
    const int64_t begin = row == 0 ? 0 : ends[row - 1];
    return absl::string_view(bytes.data() + begin, ends[row] - begin);
  }
  const int64_t size = ValueBytes(field);
  return absl::string_view(bytes.data() + row * size, size);
}

void Values::Add(Cell cell) {
  if (cell) bytes.append(cell->data(), cell->size());
  if (HasText(field.type)) {
    ends.push_back(std::ssize(bytes));
  } else if (!cell) {
    bytes.append(ValueBytes(field), '\0');
  }
  if (!cell || !present.empty()) {
    present.resize(rows, 1);
    present.push_back(cell ? 1 : 0);
  }
  ++rows;
}

void Values::Clear() {
  rows = 0;
  bytes.clear();
  ends.clear();
  present.clear();
}

bool Values::Any() const {
  return present.empty() ? rows > 0 : std::ranges::find(present, 1) != present.end();
}

Values ValuesOf(const Column& column, const Gathered& gathered) {
  Values values{column};
  const int64_t size = ValueBytes(column);
  if (!HasText(column.type)) values.bytes.reserve(gathered.rows * size);
  int64_t item = 0;
  std::string run;
  for (int64_t row = 0; row < gathered.rows; ++row) {
    const absl::string_view entry(reinterpret_cast<const char*>(gathered.values) + row * size,
                                  size);
    if (gathered.present != nullptr && gathered.present[row] == 0) {
      values.Add(std::nullopt);
    } else if (column.type == Type::kText) {
      values.Add(column.dictionary->Text(NumberIn<int32_t>(entry)));
    } else if (column.type == Type::kTextList) {
      run.clear();
      for (const auto end = NumberIn<int64_t>(entry); item < end; ++item) {
        AppendCell(run, column.dictionary->Text(gathered.items[item]));
      }
      values.Add(run);
    } else {
      values.Add(entry);
    }
  }
  return values;
}

}  // namespace vecreduce::table
