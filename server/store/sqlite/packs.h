// Tables on disk: a record of each, and for each an SQL table of checksummed packs of its rows.
//
// A pack is some consecutive rows, padded to fill whole pages. SQLite moves smaller records from
// page to page and may leave copies of them behind, which a later delete would not erase.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "server/store/sqlite/sqlite.h"
#include "server/store/table_edit.h"

namespace vecreduce::store {

struct StoredTable {
  int64_t id;  // in the name of its SQL table of packs
  TableRecord record;
};
using StoredTables = std::map<std::string, StoredTable>;  // by name

// Both give DATA_LOSS if anything fails its checks. The sink may be called on other threads, one at
// a time.
absl::StatusOr<StoredTables> ReadStoredTables(Sqlite& sqlite);
absl::Status ReadPacks(Sqlite& sqlite, const StoredTable& table, RowSink sink);

// Both need a transaction. `table` is as `edit` leaves it.
absl::Status WriteTable(Sqlite& sqlite, const StoredTable& table, const TableEdit& edit);
absl::Status DropTable(Sqlite& sqlite, const StoredTable& table);

}  // namespace vecreduce::store
