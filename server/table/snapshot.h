// One version of a table, as calls read it.
//
// Columns only grow. A row that is replaced or deleted stays where it is, marked with the version
// at which it died, so a snapshot is no more than a version and a count of rows. Compaction keeps
// the order of the live rows, and what earlier snapshots hold: see Tables::Find.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "base/dtype.h"
#include "server/store/pin.h"

namespace vecreduce::table {

class Dictionary;
class Ledger;

// The numbers are those of v1::ColumnType, and are stored.
enum class Type : uint8_t {
  kVector = 1,
  kInteger = 2,
  kNumber = 3,
  kBoolean = 4,
  kTimestamp = 5,
  kText = 6,
  kTextList = 7,
};

struct Field {
  std::string name;
  Type type = Type::kInteger;
  DType dtype = DType::kInt64;  // of Column::values
  int64_t width = 0;            // of vectors
  // It has never had a value, so the first one may still give it another type.
  bool provisional = false;

  bool operator==(const Field&) const = default;
};

// Each array has an entry for every row of its snapshot, dead ones too.
struct Column : Field {
  // Vectors are [rows, width], and the rest [rows]: INT64 integers and microseconds, FLOAT64
  // numbers, UINT8 booleans, INT32 codes of texts, and for lists the INT64 end of each in `items`.
  // A missing value is zeros, or an empty list.
  store::Pin values;
  store::Pin present;  // UINT8; null while no row lacks a value
  store::Pin items;    // of lists: INT32 codes
  // Of texts and lists. It may have grown since, with codes that this snapshot does not use.
  std::shared_ptr<const Dictionary> dictionary;
};

inline constexpr int64_t kAlive = std::numeric_limits<int64_t>::max();

struct Snapshot {
  // Null if there is none.
  const Column* Find(absl::string_view column) const {
    for (const Column& each : columns) {
      if (each.name == column) return &each;
    }
    return nullptr;
  }
  const Column& ids() const { return columns.front(); }

  std::string name;
  uint64_t version = 0;
  uint64_t first_version = 0;  // that of the write which created the table
  bool persistent = false;
  int64_t rows = 0;  // dead ones too
  int64_t live_rows = 0;
  std::vector<Column> columns;  // "id" first
  // INT64: the version at which each row died, or kAlive. A row is live here if that is greater
  // than `version`. Later writes store theirs while calls read, which changes no such comparison.
  // On the host, both sides use relaxed atomics.
  store::Pin died;
  // INT64: each live row's place in the order of writing, rising, and the same on every server.
  store::Pin order;
  std::shared_ptr<const Ledger> ledger;  // finds rows by id and by order
};

using Pin = std::shared_ptr<const Snapshot>;

}  // namespace vecreduce::table
