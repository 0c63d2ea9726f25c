#include "server/api/column_codec.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/api/tensor_codec.h"

namespace vecreduce::api {
namespace {

using table::Cell;
using table::Type;
using table::Values;

constexpr int64_t kMicrosPerSecond = 1'000'000;
// What google.protobuf.Timestamp can hold: the years 1 to 9999.
constexpr int64_t kFirstSecond = -62'135'596'800;
constexpr int64_t kLastSecond = 253'402'300'799;

// Decodes one message.
class ColumnDecoder {
 public:
  ColumnDecoder(const v1::Column& column, const std::string& name, const Values* ids)
      : column_(column), name_(name), ids_(ids) {}

  absl::StatusOr<Values> Run() {
    VR_RETURN_IF_ERROR(CheckFields());
    VR_ASSIGN_OR_RETURN(const int64_t places, CountPlaces());
    if (column_.has_tensor()) {
      VR_RETURN_IF_ERROR(ReadTensor());
    } else if (places > 0) {
      VR_RETURN_IF_ERROR(MarkMissing(places));
      VR_RETURN_IF_ERROR(ReadList());
    }
    if (values_.rows == 0) VR_RETURN_IF_ERROR(ReadNothing());
    VR_RETURN_IF_ERROR(CheckStatedType());
    if (values_.field.type == Type::kNumber) DropNans();
    values_.field.provisional = !values_.Any();
    return std::move(values_);
  }

  absl::StatusOr<Values> RunOnIds() {
    VR_ASSIGN_OR_RETURN(values_, Run());
    const auto missing = std::ranges::find(values_.present, 0);
    if (missing != values_.present.end()) {
      return Refuse(missing - values_.present.begin(), "no value", "every row needs an id");
    }
    const Type type = values_.field.type;
    if (type == Type::kText || type == Type::kInteger) return std::move(values_);
    if (values_.rows == 0) {
      values_.field = table::ScalarField(name_, Type::kText);
      values_.field.provisional = true;
    } else if (type == Type::kNumber) {
      VR_RETURN_IF_ERROR(ConvertTo(Type::kInteger));
    } else {
      return Refuse(
          absl::StrCat("has ", table::Describe(values_.field), "; ids are text or integers"));
    }
    return std::move(values_);
  }

 private:
  Type stated() const { return static_cast<Type>(column_.type()); }
  bool states_type() const { return column_.type() != v1::COLUMN_TYPE_UNSPECIFIED; }
  bool Has(int64_t row) const { return values_.present.empty() || values_.present[row] != 0; }

  absl::Status Refuse(absl::string_view what) const {
    return Invalid("the column %s %s", table::Quoted(name_), what);
  }

  absl::Status Refuse(int64_t row, absl::string_view what, absl::string_view rule) const {
    const bool named = ids_ != nullptr && row < ids_->rows;
    return Refuse(
        absl::StrCat("has ", what,
                     named ? " for the id " + table::DescribeId(ids_->field.type, *ids_->At(row))
                           : absl::StrCat(" at position ", row),
                     "; ", rule));
  }

  // CheckKnown does not look into maps, and would take long over lists.
  absl::Status CheckFields() const {
    const bool known = v1::ColumnType_IsValid(column_.type()) &&
                       v1::Column::GetReflection()->GetUnknownFields(column_).empty();
    if (!known) return CheckKnown(column_);
    return column_.has_tensor() ? CheckKnown(column_.tensor()) : absl::OkStatus();
  }

  absl::StatusOr<int64_t> CountPlaces() {
    const std::pair<Type, int> lists[] = {{Type::kText, column_.texts_size()},
                                          {Type::kInteger, column_.integers_size()},
                                          {Type::kNumber, column_.numbers_size()},
                                          {Type::kBoolean, column_.booleans_size()},
                                          {Type::kTimestamp, column_.timestamps_size()},
                                          {Type::kTextList, column_.text_lists_size()}};
    int64_t places = 0;
    for (const auto& [type, size] : lists) {
      if (size == 0) continue;
      if (places > 0 || column_.has_tensor()) {
        return Refuse("has values of two kinds; set one of the lists, or tensor");
      }
      values_.field = table::ScalarField(name_, type);
      places = size;
    }
    return places;
  }

  absl::Status MarkMissing(int64_t rows) {
    values_.rows = rows;
    if (!column_.missing().empty()) values_.present.assign(rows, 1);
    int64_t last = -1;
    for (const int64_t row : column_.missing()) {
      if (row <= last || row >= rows) {
        return Refuse(absl::StrCat("has ", row, " in missing, whose positions must rise from 0 to ",
                                   rows - 1, " at most"));
      }
      values_.present[last = row] = 0;
    }
    return absl::OkStatus();
  }

  // A column without places.
  absl::Status ReadNothing() {
    const bool shaped = values_.field.type == Type::kVector;
    if (!shaped && (!column_.has_tensor() || states_type())) {
      const bool known = states_type() && stated() != Type::kVector;
      values_.field = table::ScalarField(name_, known ? stated() : Type::kText);
    }
    return MarkMissing(column_.missing_size());
  }

  absl::Status ReadList() {
    const auto copy = [this](const auto& list) {
      values_.bytes.assign(reinterpret_cast<const char*>(list.data()),
                           list.size() * sizeof(list[0]));
    };
    const Type type = values_.field.type;
    if (type == Type::kInteger) copy(column_.integers());
    if (type == Type::kNumber) copy(column_.numbers());
    if (type == Type::kBoolean) copy(column_.booleans());
    for (int row = 0; row < values_.rows; ++row) {
      if (type == Type::kTimestamp) VR_RETURN_IF_ERROR(ReadTimestamp(row));
      if (!table::HasText(type)) continue;
      if (Has(row)) VR_RETURN_IF_ERROR(type == Type::kText ? ReadText(row) : ReadTextList(row));
      values_.ends.push_back(std::ssize(values_.bytes));
    }
    return absl::OkStatus();
  }

  absl::Status CheckLength(int row, const std::string& text) const {
    const bool id = name_ == "id";
    const int64_t limit = id ? table::kMaxIdBytes : table::kMaxTextBytes;
    if (std::ssize(text) <= limit) return absl::OkStatus();
    return Refuse(row, absl::StrCat("a text of ", text.size(), " bytes"),
                  absl::StrCat(id ? "an id" : "a text", " may have ", limit, " at most"));
  }

  absl::Status ReadText(int row) {
    VR_RETURN_IF_ERROR(CheckLength(row, column_.texts(row)));
    values_.bytes += column_.texts(row);
    return absl::OkStatus();
  }

  absl::Status ReadTextList(int row) {
    const auto& texts = column_.text_lists(row).texts();
    if (texts.size() > table::kMaxListItems) {
      return Refuse(row, absl::StrCat("a list of ", texts.size(), " texts"),
                    absl::StrCat("a list may have ", table::kMaxListItems, " at most"));
    }
    for (const std::string& text : texts) {
      VR_RETURN_IF_ERROR(CheckLength(row, text));
      table::AppendCell(values_.bytes, text);
    }
    return absl::OkStatus();
  }

  absl::Status RefuseTime(int64_t row) const {
    return Refuse(row, "a timestamp that is out of range", "it must lie in the years 1 to 9999");
  }

  absl::Status ReadTimestamp(int row) {
    int64_t micros = 0;
    if (Has(row)) {
      const google::protobuf::Timestamp& time = column_.timestamps(row);
      if (time.seconds() < kFirstSecond || time.seconds() > kLastSecond || time.nanos() < 0 ||
          time.nanos() >= std::nano::den) {
        return RefuseTime(row);
      }
      micros = time.seconds() * kMicrosPerSecond + time.nanos() / 1000;
    }
    absl::StrAppend(&values_.bytes, table::BytesOf(micros));
    return absl::OkStatus();
  }

  absl::Status ReadTensor() {
    const v1::Tensor& tensor = column_.tensor();
    if (!tensor.name().empty() || !tensor.table().empty() || !tensor.column().empty()) {
      return Refuse("names resident data in its tensor; send the values themselves");
    }
    VR_ASSIGN_OR_RETURN(
        ops::Operand sent,
        DecodeSent(tensor, absl::StrCat("columns[", table::Quoted(name_), "].tensor"),
                   DType::kFloat32));
    if (sent.rank() == 2 && sent.shape[1] == 1 && states_type() && stated() != Type::kVector) {
      sent.shape.pop_back();
    }
    const bool scalars = sent.rank() == 1 && (stated() != Type::kVector || sent.elements() == 0);
    if (scalars) {
      const Type suggested = IsFloat(sent.dtype) ? Type::kNumber : Type::kInteger;
      const bool labelled = stated() == Type::kBoolean || stated() == Type::kTimestamp;
      values_.field = table::ScalarField(name_, labelled ? stated() : suggested);
    } else if (sent.rank() != 2 || sent.shape[1] < 1 || sent.shape[1] > table::kMaxWidth) {
      return Refuse(absl::StrCat("has a tensor of the shape ", ToString(sent.shape),
                                 "; vectors are [rows, width], with a width from 1 to ",
                                 table::kMaxWidth));
    } else {
      values_.field = {name_, Type::kVector, sent.dtype, sent.shape[1]};
    }
    if (sent.shape[0] == 0) return absl::OkStatus();
    VR_RETURN_IF_ERROR(MarkMissing(sent.shape[0]));
    VR_RETURN_IF_ERROR(ConvertSent(values_.field.dtype, sent));
    values_.bytes.assign(reinterpret_cast<const char*>(sent.sent.data()), sent.sent.size());
    return scalars ? CheckScalars() : absl::OkStatus();
  }

  absl::Status CheckScalars() const {
    const Type type = values_.field.type;
    if (type != Type::kBoolean && type != Type::kTimestamp) return absl::OkStatus();
    for (int64_t row = 0; row < values_.rows; ++row) {
      const Cell cell = values_.At(row);
      if (!cell) continue;
      if (type == Type::kBoolean) {
        if (table::NumberIn<uint8_t>(*cell) > 1) {
          return Refuse(row, "a boolean other than 0 and 1", "send one of those");
        }
      } else if (const auto micros = table::NumberIn<int64_t>(*cell);
                 micros < kFirstSecond * kMicrosPerSecond ||
                 micros >= (kLastSecond + 1) * kMicrosPerSecond) {
        return RefuseTime(row);
      }
    }
    return absl::OkStatus();
  }

  // Integers and numbers stand for each other where that is exact.
  absl::Status CheckStatedType() {
    const Type type = values_.field.type;
    if (!states_type() || stated() == type || !values_.Any()) return absl::OkStatus();
    if (!table::IsNumeric(type) || !table::IsNumeric(stated())) {
      return Refuse(absl::StrCat("has ", table::Describe(values_.field), ", but its type is ",
                                 v1::ColumnType_Name(column_.type())));
    }
    if (type == Type::kNumber) DropNans();
    return ConvertTo(stated());
  }

  absl::Status ConvertTo(Type type) {
    Values converted{table::ScalarField(name_, type)};
    std::string room;
    for (int64_t row = 0; row < values_.rows; ++row) {
      Cell cell = values_.At(row);
      if (cell && !table::ConvertCell(values_.field, converted.field, *cell, room)) {
        return Refuse(row, table::DescribeValue(values_.field, *cell),
                      absl::StrCat(table::Describe(converted.field), " cannot hold it exactly"));
      }
      converted.Add(cell);
    }
    values_ = std::move(converted);
    return absl::OkStatus();
  }

  void DropNans() {
    for (int64_t row = 0; row < values_.rows; ++row) {
      const Cell cell = values_.At(row);
      if (!cell || !std::isnan(table::NumberIn<double>(*cell))) continue;
      values_.present.resize(values_.rows, 1);
      values_.present[row] = 0;
    }
  }

  const v1::Column& column_;
  const std::string& name_;
  const Values* ids_;
  Values values_;
};

void AddToList(Type type, absl::string_view cell, v1::Column& column) {
  if (type == Type::kText) {
    column.add_texts(cell.data(), cell.size());
  } else if (type == Type::kTextList) {
    v1::TextList& list = *column.add_text_lists();
    while (const Cell text = table::TakeCell(cell)) list.add_texts(text->data(), text->size());
  } else if (type == Type::kInteger) {
    column.add_integers(table::NumberIn<int64_t>(cell));
  } else if (type == Type::kNumber) {
    column.add_numbers(table::NumberIn<double>(cell));
  } else if (type == Type::kBoolean) {
    column.add_booleans(cell[0] != 0);
  } else {
    const auto micros = table::NumberIn<int64_t>(cell);
    const int64_t rest = (micros % kMicrosPerSecond + kMicrosPerSecond) % kMicrosPerSecond;
    google::protobuf::Timestamp& time = *column.add_timestamps();
    time.set_seconds((micros - rest) / kMicrosPerSecond);
    time.set_nanos(static_cast<int32_t>(rest * 1000));
  }
}

}  // namespace

absl::StatusOr<Values> DecodeColumn(const v1::Column& column, const std::string& name,
                                    const Values* ids) {
  return ColumnDecoder(column, name, ids).Run();
}

absl::StatusOr<Values> DecodeIds(const v1::Column& column) {
  const std::string name = "id";
  return ColumnDecoder(column, name, nullptr).RunOnIds();
}

void EncodeColumn(const Values& values, bool raw, v1::Column& column) {
  const table::Field& field = values.field;
  column.set_type(static_cast<v1::ColumnType>(field.type));
  for (int64_t row = 0; row < std::ssize(values.present); ++row) {
    if (values.present[row] == 0) column.add_missing(row);
  }
  if (field.type == Type::kVector || (raw && !table::HasText(field.type))) {
    Shape shape = {values.rows};
    if (field.type == Type::kVector) shape.push_back(field.width);
    const auto* elements = reinterpret_cast<const std::byte*>(values.bytes.data());
    EncodeTensor(field.dtype, shape, values.bytes.empty() ? nullptr : elements, raw,
                 *column.mutable_tensor());
    return;
  }
  const absl::string_view zeros("\0\0\0\0\0\0\0\0", table::HasText(field.type) ? 0 : 8);
  for (int64_t row = 0; row < values.rows; ++row) {
    AddToList(field.type, values.At(row).value_or(zeros), column);
  }
}

}  // namespace vecreduce::api
