#include "server/store/postgres/snapshot.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/postgres/chunks.h"
#include "server/store/rules.h"
#include "server/store/sqlite/records.h"

namespace vecreduce::store::postgres {
namespace {

absl::Status Damaged(const char* table) {
  return absl::DataLossError(absl::StrCat(
      "vecreduce.", table, " holds what no server wrote; restore the database from a backup"));
}

// From a row's first four columns.
TensorInfo TensorIn(const Row& row) {
  return {.name = row.Text(0),
          .dtype = static_cast<DType>(std::clamp<int64_t>(row.Integer(1), 0, UINT8_MAX)),
          .shape = ParseShape(row.Text(2)),
          .version = static_cast<uint64_t>(row.Integer(3))};
}

// From a row's first five columns.
void ReadRecord(const Row& row, TableRecord& table) {
  table.version = row.Integer(0);
  table.schema = row.Text(1);
  table.rows = row.Integer(2);
  table.text_bytes = row.Integer(3);
  table.next_order = row.Integer(4);
}

}  // namespace

absl::Status Snapshot::Begin() {
  VR_RETURN_IF_ERROR(
      connection_.Begin(absl::StrCat("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;", kPlanning,
                                     "SET LOCAL idle_in_transaction_session_timeout = '10min'")));
  VR_ASSIGN_OR_RETURN(store_id_, ReadStoreId(connection_));
  return connection_.Run(
      absl::StrCat("SELECT *, (SELECT min(version) FROM vecreduce.commits) FROM (", kHeadQuery,
                   ") AS head"),
      {}, [&](const Row& row) {
        head_ = {static_cast<uint64_t>(row.Integer(0)), row.Integer(1)};
        horizon_ = row.Integer(2);
        return absl::OkStatus();
      });
}

void Snapshot::End() { connection_.Run("ROLLBACK").IgnoreError(); }

absl::StatusOr<std::map<Key, Item>> Snapshot::Items(uint64_t after) {
  std::map<Key, Item> items;
  VR_RETURN_IF_ERROR(connection_.Run(
      "SELECT name, dtype, shape, version, first_version, columns, id, rewritten "
      "FROM vecreduce.tensors WHERE version > $1",
      {after}, [&](const Row& row) {
        Item& item = items[{Key::Kind::kTensor, row.Text(0)}];
        TensorInfo& tensor = item.tensor = TensorIn(row);
        tensor.persistent = true;
        tensor.first_version = row.Integer(4);
        tensor.columns = ParseColumns(row.Text(5));
        item.id = row.Integer(6);
        item.version = tensor.version;
        item.rewritten = row.Integer(7);
        const bool sound =
            std::ranges::count(kDTypeTraits, tensor.dtype, &DTypeTraits::dtype) == 1 &&
            !tensor.shape.empty() && IsPossible(tensor.shape) && IsQualifiedName(tensor.name);
        return sound ? absl::OkStatus() : Damaged("tensors");
      }));
  VR_RETURN_IF_ERROR(connection_.Run(
      "SELECT version, schema, row_count, text_bytes, next_order, name, first_version, id "
      "FROM vecreduce.tables WHERE version > $1",
      {after}, [&](const Row& row) {
        Item& item = items[{Key::Kind::kTable, row.Text(5)}];
        ReadRecord(row, item.table);
        item.table.name = row.Text(5);
        item.table.first_version = item.rewritten = row.Integer(6);
        item.id = row.Integer(7);
        item.version = item.table.version;
        return IsQualifiedName(item.table.name) ? absl::OkStatus() : Damaged("tables");
      }));
  return items;
}

absl::StatusOr<std::set<Key>> Snapshot::Dropped(uint64_t after) {
  std::set<Key> keys;
  VR_RETURN_IF_ERROR(connection_.Run(
      "SELECT kind, name FROM vecreduce.dropped WHERE version > $1", {after}, [&](const Row& row) {
        keys.insert({row.Text(0) == "table" ? Key::Kind::kTable : Key::Kind::kTensor, row.Text(1)});
        return absl::OkStatus();
      }));
  return keys;
}

absl::StatusOr<std::vector<Receipt>> Snapshot::Receipts(uint64_t after) {
  std::vector<Receipt> receipts;
  VR_RETURN_IF_ERROR(connection_.Run(
      "SELECT name, dtype, shape, version, persistent, ttl, write_id, what "
      "FROM vecreduce.receipts WHERE committed > $1 ORDER BY committed, number",
      {after}, [&](const Row& row) {
        Receipt& receipt = receipts.emplace_back(Receipt{row.Text(6), row.Text(7), TensorIn(row)});
        receipt.tensor.persistent = row.Integer(4) != 0;
        if (row.Integer(5) != 0) receipt.tensor.ttl = std::chrono::nanoseconds(row.Integer(5));
        return absl::OkStatus();
      }));
  return receipts;
}

absl::Status Snapshot::Read(const Item& tensor, ByteSink sink) {
  const Range all{0, tensor.tensor.shape[0] * RowBytesOf(tensor.tensor)};
  return Chunks(connection_, tensor.id).Read({&all, 1}, tensor.version, sink);
}

absl::Status Snapshot::Read(const Item& table, RowSink sink) {
  int64_t count = 0;
  VR_RETURN_IF_ERROR(
      ReadRows(table.id, 0, table.table.next_order, table.version, [&](const TableRow& row) {
        ++count;
        return sink(row);
      }));
  return share_.count > 1 || count == table.table.rows ? absl::OkStatus() : Damaged("rows");
}

// Those with orders from `first` up to `end` that were alive at `version`. One statement passes
// over a bounded number of dead rows and of other shards' rows, so that it is never silent for
// long.
absl::Status Snapshot::ReadRows(int64_t id, int64_t first, int64_t end, uint64_t version,
                                RowSink sink) {
  constexpr int64_t kOrdersAtOnce = 1 << 16;
  absl::Status taken;  // a sink's failure leaves the snapshot open, for another try
  for (; first < end && taken.ok(); first += kOrdersAtOnce) {
    VR_RETURN_IF_ERROR(connection_.Run(
        "SELECT number, hash, data FROM vecreduce.rows WHERE id = $1 AND number >= $2 "
        "AND number < $3 AND died > $4 AND hash % $5 = $6 ORDER BY number",
        {id, first, std::min(end, first + kOrdersAtOnce), version, int64_t{share_.count},
         int64_t{share_.index}},
        [&](const Row& row) {
          const std::span<const std::byte> data = row.Bytes(2);
          if (!taken.ok()) return absl::OkStatus();
          taken = sink({row.Integer(0),
                        static_cast<uint32_t>(row.Integer(1)),
                        {reinterpret_cast<const char*>(data.data()), data.size()}});
          return absl::OkStatus();
        }));
  }
  return taken;
}

absl::Status Snapshot::Replay(const Item& tensor, uint64_t after, TensorChange apply) {
  const int64_t row_bytes = RowBytesOf(tensor.tensor);
  TensorInfo then = tensor.tensor;
  for (then.version = after; then.version < tensor.version;) {
    int64_t first_row = -1;
    std::vector<int64_t> at_rows;
    VR_RETURN_IF_ERROR(connection_.Run(
        "SELECT version, first_row, row_count, at_rows FROM vecreduce.tensor_changes "
        "WHERE id = $1 AND version > $2 ORDER BY version LIMIT 1",
        {tensor.id, then.version}, [&](const Row& row) {
          then.version = row.Integer(0);
          first_row = row.Integer(1);
          then.shape[0] = row.Integer(2);
          at_rows.resize(row.Bytes(3).size() / sizeof(int64_t));
          std::copy_n(row.Bytes(3).begin(), at_rows.size() * sizeof(int64_t),
                      reinterpret_cast<std::byte*>(at_rows.data()));
          return absl::OkStatus();
        }));
    const auto outside = [&](int64_t row) { return row < 0 || row >= first_row; };
    if (first_row < 0 || then.shape[0] < first_row || std::ranges::any_of(at_rows, outside)) {
      return Damaged("tensor_changes");
    }
    std::vector<Range> ranges;
    ranges.reserve(at_rows.size() + 1);
    for (const int64_t row : at_rows) ranges.push_back({row * row_bytes, (row + 1) * row_bytes});
    if (at_rows.empty()) ranges.push_back({first_row * row_bytes, then.shape[0] * row_bytes});
    const int64_t rows = at_rows.empty() ? then.shape[0] - first_row : std::ssize(at_rows);
    VR_RETURN_IF_ERROR(apply(then, std::move(at_rows), rows, [&](ByteSink sink) {
      return Chunks(connection_, tensor.id).Read(ranges, then.version, sink);
    }));
  }
  return absl::OkStatus();
}

absl::Status Snapshot::Replay(const Item& table, uint64_t after,
                              absl::FunctionRef<absl::Status(const TableEdit&)> apply) {
  TableEdit edit{.table = table.table};
  TableRecord& then = edit.table;
  for (then.version = after; then.version < table.version;) {
    int64_t first_order = -1;
    int64_t deaths = 0;
    VR_RETURN_IF_ERROR(connection_.Run(
        "SELECT version, schema, row_count, text_bytes, next_order, first_order, deaths "
        "FROM vecreduce.table_changes WHERE id = $1 AND version > $2 ORDER BY version LIMIT 1",
        {table.id, then.version}, [&](const Row& row) {
          ReadRecord(row, then);
          first_order = row.Integer(5);
          deaths = row.Integer(6);
          return absl::OkStatus();
        }));
    if (first_order < 0) return Damaged("table_changes");
    std::vector<int64_t> died;
    if (deaths > 0) {
      VR_RETURN_IF_ERROR(
          connection_.Run("SELECT number FROM vecreduce.rows WHERE died = $1 ORDER BY number",
                          {then.version}, [&](const Row& row) {
                            died.push_back(row.Integer(0));
                            return absl::OkStatus();
                          }));
    }
    if (std::ssize(died) != deaths) return Damaged("rows");
    edit.died = died;
    edit.born = [&](RowSink sink) {
      return ReadRows(table.id, first_order, then.next_order, then.version, sink);
    };
    if (first_order == then.next_order) edit.born = nullptr;
    VR_RETURN_IF_ERROR(apply(edit));
  }
  return absl::OkStatus();
}

}  // namespace vecreduce::store::postgres
