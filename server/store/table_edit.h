// Tables as the store and its database know them. What schemas and rows hold is server/table's
// business: here they are bytes.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace vecreduce::store {

// Which rows of every table a server holds.
struct Share {
  bool Holds(uint32_t id_hash) const { return id_hash % count == index; }

  uint32_t index = 0;
  uint32_t count = 1;
};

// Of a whole table, whatever share of it a server holds.
struct TableRecord {
  std::string name;
  std::string schema;  // any bytes
  uint64_t version = 0;
  uint64_t first_version = 0;  // that of the write which created it
  int64_t rows = 0;
  int64_t text_bytes = 0;  // what the texts of those rows count against --max_resident_bytes
  int64_t next_order = 0;  // greater than the order of every row that it has ever had
};

struct TableRow {
  int64_t order;  // its place in the order of writing, from 0 on
  uint32_t id_hash;
  absl::string_view bytes;
};

// Takes the next row, whose bytes last until it returns.
using RowSink = absl::FunctionRef<absl::Status(const TableRow&)>;
// Passes some rows to a sink, by rising order.
using RowSource = std::function<absl::Status(RowSink)>;

// A write to a table as a value, once it has been checked.
struct TableEdit {
  enum class Kind : uint8_t {
    kCreate,  // in place of any table of that name. Loading a table is this, with all its rows
    kChange,
    kDrop,  // if it exists. Only the name counts
  };

  Kind kind = Kind::kChange;
  // As it will be. Before the commit it lacks its version, and for kCreate its first version.
  TableRecord table;
  RowSource born;                 // or null. Their orders follow those of all earlier rows
  std::span<const int64_t> died;  // orders, rising, of earlier rows
};

// The tables of one Store, which owns them. table::Tables implements it. Thread-safe.
class TableSet {
 public:
  virtual ~TableSet() = default;

  // Makes a durable edit visible, all at once or not at all, whatever the quota. It calls `born`
  // once, or again if it had to make room first. It passes over born rows that are not in this
  // server's share, and orders that it lacks. A kChange of an absent table does nothing.
  virtual absl::Status Apply(const TableEdit& edit) = 0;

  // Frees the memory of a durable table. Calls on it get `why`, until it is created or dropped.
  // It is listed as `record` has it, or without one as before.
  virtual void SetAbsent(const std::string& name, absl::Status why, const TableRecord* record) = 0;
};

}  // namespace vecreduce::store
