// The rows that describe tensors and writes, each with a checksum.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "server/store/sqlite/sqlite.h"
#include "server/store/write.h"

namespace vecreduce::store {

inline constexpr int64_t kFormatVersion = 3;

struct Record {
  int64_t id;  // in the name of its table of chunks
  TensorInfo tensor;
};
using Records = std::map<std::string, Record>;  // by name

// From sizes joined by commas. One that is not a number becomes -1.
Shape ParseShape(const std::string& text);

// One name on each line, with C's escapes.
std::string ColumnsText(const Columns& columns);
Columns ParseColumns(const std::string& text);

// DATA_LOSS if a row fails its checks. Receipts come oldest first.
absl::StatusOr<Records> ReadRecords(Sqlite& sqlite, int64_t format);
absl::StatusOr<std::vector<Receipt>> ReadReceipts(Sqlite& sqlite);

// Both need a transaction. The oldest receipts beyond kMaxReceipts are forgotten.
absl::Status WriteRecord(Sqlite& sqlite, const Record& record);
absl::Status WriteReceipt(Sqlite& sqlite, const Receipt& receipt);

}  // namespace vecreduce::store
