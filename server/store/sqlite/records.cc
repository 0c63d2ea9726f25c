#include "server/store/sqlite/records.h"

#include <algorithm>
#include <string>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "server/store/rules.h"
#include "server/store/sqlite/chunks.h"

namespace vecreduce::store {
namespace {

// From a statement's first four columns.
TensorInfo TensorIn(const Sqlite::Row& row) {
  return {.name = row.Text(0),
          .dtype = static_cast<DType>(std::clamp<int64_t>(row.Integer(1), 0, UINT8_MAX)),
          .shape = ParseShape(row.Text(2)),
          .version = static_cast<uint64_t>(row.Integer(3))};
}

int64_t ChecksumOf(const absl::AlphaNum& key, const TensorInfo& tensor, int64_t format) {
  std::string text = absl::StrCat(key, " ", tensor.name, " ", static_cast<int>(tensor.dtype), " ",
                                  absl::StrJoin(tensor.shape, ","));
  if (format > 1) absl::StrAppend(&text, " ", tensor.version, " ", ColumnsText(tensor.columns));
  return Checksum(0, std::as_bytes(std::span(text)));
}

int64_t ChecksumOf(const Record& record, int64_t format) {
  std::string key = absl::StrCat(record.id);
  if (format > 1) absl::StrAppend(&key, " ", record.tensor.first_version);
  return ChecksumOf(key, record.tensor, format);
}

int64_t TtlOf(const TensorInfo& tensor) { return tensor.ttl ? tensor.ttl->count() : 0; }

int64_t ChecksumOf(const Receipt& receipt) {
  const TensorInfo& tensor = receipt.tensor;
  return ChecksumOf(
      absl::StrCat(receipt.id, " ", receipt.what, " ", int{tensor.persistent}, " ", TtlOf(tensor)),
      tensor, kFormatVersion);
}

}  // namespace

std::string ColumnsText(const Columns& columns) {
  std::string text;
  if (!columns) return text;
  for (const std::string& name : *columns)
    absl::StrAppend(&text, absl::Utf8SafeCEscape(name), "\n");
  return text;
}

Columns ParseColumns(const std::string& text) {
  std::vector<std::string> names = absl::StrSplit(text, '\n');
  names.pop_back();
  for (std::string& name : names) absl::CUnescape(std::string(name), &name);
  return ShareColumns(std::move(names));
}

Shape ParseShape(const std::string& text) {
  Shape shape;
  for (const absl::string_view part : absl::StrSplit(text, ',', absl::SkipEmpty())) {
    if (!absl::SimpleAtoi(part, &shape.emplace_back())) shape.back() = -1;
  }
  return shape;
}

absl::StatusOr<Records> ReadRecords(Sqlite& sqlite, int64_t format) {
  Records records;
  const auto read = [&](const Sqlite::Row& row) {
    Record record{row.Integer(5), TensorIn(row)};
    TensorInfo& tensor = record.tensor;
    tensor.columns = ParseColumns(row.Text(4));
    tensor.first_version = row.Integer(7);
    records[tensor.name] = record;
    if (row.Integer(6) == ChecksumOf(record, format) && record.id > 0 &&
        std::ranges::count(kDTypeTraits, tensor.dtype, &DTypeTraits::dtype) == 1 &&
        !tensor.shape.empty() && IsPossible(tensor.shape) && IsQualifiedName(tensor.name)) {
      return absl::OkStatus();
    }
    return sqlite.Damaged(absl::StrCat("the entry of tensor ", record.id, " fails its checks"));
  };
  VR_RETURN_IF_ERROR(sqlite.Run(
      absl::StrCat("SELECT name, dtype, shape, ", format > 1 ? "version, columns" : "1, ''",
                   ", id, checksum, ", format > 1 ? "first_version" : "1", " FROM tensors"),
      {}, read));
  VR_ASSIGN_OR_RETURN(
      const int64_t tables,
      sqlite.QueryInteger("SELECT count(*) FROM sqlite_master WHERE name GLOB 'chunks_*'"));
  if (tables == std::ssize(records)) return records;
  return sqlite.Damaged(absl::StrCat("it lists ", records.size(), " tensors but holds ", tables));
}

absl::StatusOr<std::vector<Receipt>> ReadReceipts(Sqlite& sqlite) {
  std::vector<Receipt> receipts;
  const auto read = [&](const Sqlite::Row& row) {
    Receipt& receipt = receipts.emplace_back(Receipt{row.Text(6), row.Text(7), TensorIn(row)});
    receipt.tensor.persistent = row.Integer(4) != 0;
    if (row.Integer(5) != 0) receipt.tensor.ttl = std::chrono::nanoseconds(row.Integer(5));
    return row.Integer(8) == ChecksumOf(receipt) ? absl::OkStatus()
                                                 : sqlite.Damaged("a receipt fails its checksum");
  };
  VR_RETURN_IF_ERROR(
      sqlite.Run("SELECT name, dtype, shape, version, persistent, ttl, write_id, what, checksum "
                 "FROM receipts ORDER BY number",
                 {}, read));
  return receipts;
}

absl::Status WriteRecord(Sqlite& sqlite, const Record& record) {
  const TensorInfo& tensor = record.tensor;
  return sqlite.Run(
      "REPLACE INTO tensors VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
      {record.id, tensor.name, static_cast<int64_t>(tensor.dtype), absl::StrJoin(tensor.shape, ","),
       ChecksumOf(record, kFormatVersion), static_cast<int64_t>(tensor.version),
       ColumnsText(tensor.columns), static_cast<int64_t>(tensor.first_version)});
}

absl::Status WriteReceipt(Sqlite& sqlite, const Receipt& receipt) {
  const TensorInfo& tensor = receipt.tensor;
  VR_RETURN_IF_ERROR(
      sqlite.Run("INSERT INTO receipts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
                 {receipt.id, receipt.what, tensor.name, static_cast<int64_t>(tensor.dtype),
                  absl::StrJoin(tensor.shape, ","), static_cast<int64_t>(tensor.version),
                  int64_t{tensor.persistent}, TtlOf(tensor), ChecksumOf(receipt)}));
  return sqlite.Run("DELETE FROM receipts WHERE number <= last_insert_rowid() - ?", {kMaxReceipts});
}

}  // namespace vecreduce::store
