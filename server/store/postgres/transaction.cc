#include "server/store/postgres/transaction.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "server/store/postgres/chunks.h"
#include "server/store/sqlite/records.h"

namespace vecreduce::store::postgres {
namespace {

using namespace std::chrono_literals;

// Other servers read the whole tensor again after an overwrite of more rows.
constexpr size_t kMaxListedRows = size_t{4} << 20;

constexpr size_t kDeathsAtOnce = 4096;

std::span<const std::byte> BytesOf(absl::string_view text) {
  return std::as_bytes(std::span(text));
}

}  // namespace

// ABORTED after a second in the queue.
absl::Status Transaction::TryLock() {
  absl::Status status = connection_.Begin(absl::StrCat(
      "BEGIN ISOLATION LEVEL READ COMMITTED;", kPlanning,
      "SET LOCAL lock_timeout = '1s'; SET LOCAL idle_in_transaction_session_timeout = ",
      3 * address_.patience / 1ms,
      "; SELECT set_config('synchronous_commit', 'on', true)"
      "  WHERE current_setting('synchronous_commit') = 'off';"
      "SELECT FROM vecreduce.store FOR UPDATE"));
  locked_ = status.ok();
  if (!absl::IsAborted(status)) return status;
  // PostgreSQL's own timeouts do not end a session that waits for the rest of a message.
  VR_RETURN_IF_ERROR(connection_.Ask(
      absl::StrCat("SELECT pg_terminate_backend(pid) FROM pg_stat_activity, vecreduce.store "
                   "WHERE backend_xid = store.xmax AND usename = session_user "
                   "AND wait_event_type = 'Client' AND state_change < now() - interval '1s' * ",
                   address_.patience.count()),
      [](const Row& /*row*/) {
        spdlog::warn("ended a silent session that held the database's lock on writes");
        return absl::OkStatus();
      }));
  return status;
}

absl::StatusOr<Head> Transaction::Begin(const std::atomic<bool>& cancelled) {
  while (!cancelled) {
    const absl::Status status = TryLock();
    if (absl::IsAborted(status)) continue;
    VR_RETURN_IF_ERROR(status);
    return ReadHead(connection_, /*in_transaction=*/true);
  }
  return absl::CancelledError("the write was cancelled and had no effect");
}

void Transaction::Touch() {
  if (locked_) connection_.Run("SELECT").IgnoreError();  // the write's next statement fails too
}

void Transaction::End() {
  if (std::exchange(locked_, false)) connection_.Run("ROLLBACK").IgnoreError();
}

// Only takes its name away. The purger erases the rest.
absl::Status Transaction::Drop(const std::string& kind, const std::string& name, uint64_t version) {
  return connection_.Run(
      "WITH was AS (DELETE FROM vecreduce." + kind +
          "s WHERE name = $3 RETURNING id) "
          "INSERT INTO vecreduce.dropped (id, version, kind, name) SELECT id, $1, $2, $3 FROM was",
      {version, kind, name});
}

absl::Status Transaction::Write(const Database::Edit& edit) {
  const TensorInfo& tensor = edit.tensor;
  if (edit.verb == Verb::kAppend || edit.verb == Verb::kOverwrite) return Amend(edit);
  VR_RETURN_IF_ERROR(Drop("tensor", tensor.name, tensor.version));
  if (edit.verb == Verb::kDelete) return absl::OkStatus();
  VR_ASSIGN_OR_RETURN(
      const int64_t id,
      connection_.Integer(
          "INSERT INTO vecreduce.tensors "
          "VALUES ($1, nextval('vecreduce.ids'), $2, $3, $2, $4, $5, $6) RETURNING id",
          {tensor.name, tensor.version, tensor.first_version, static_cast<int64_t>(tensor.dtype),
           absl::StrJoin(tensor.shape, ","), BytesOf(ColumnsText(tensor.columns))}));
  return Chunks(connection_, id).Extend(0, edit.new_rows);
}

absl::Status Transaction::Amend(const Database::Edit& edit) {
  const TensorInfo& tensor = edit.tensor;
  const bool listed = edit.at_rows.size() <= kMaxListedRows;
  std::vector<int64_t> at_rows;
  if (listed) at_rows.assign(edit.at_rows.begin(), edit.at_rows.end());
  std::ranges::sort(at_rows);
  int64_t id = 0;
  int64_t old_rows = 0;
  VR_RETURN_IF_ERROR(connection_.Run(
      "WITH was AS (SELECT id, split_part(shape, ',', 1)::bigint AS row_count"
      "  FROM vecreduce.tensors WHERE name = $1), "
      "changed AS (UPDATE vecreduce.tensors"
      "  SET version = $2, shape = $3, rewritten = greatest(rewritten, $4) WHERE name = $1) "
      "INSERT INTO vecreduce.tensor_changes SELECT $2, id, row_count, $5, $6 FROM was "
      "RETURNING id, first_row",
      {tensor.name, tensor.version, absl::StrJoin(tensor.shape, ","),
       listed ? uint64_t{0} : tensor.version, tensor.shape[0], std::as_bytes(std::span(at_rows))},
      [&](const Row& row) {
        id = row.Integer(0);
        old_rows = row.Integer(1);
        return absl::OkStatus();
      }));
  if (id == 0) return absl::DataLossError("vecreduce.tensors has lost the tensor's entry");
  Chunks chunks(connection_, id);
  const int64_t row_bytes = RowBytesOf(tensor);
  if (edit.verb == Verb::kAppend) return chunks.Extend(old_rows * row_bytes, edit.new_rows);
  return chunks.Overwrite(edit.at_rows, row_bytes, edit.new_rows, tensor.version);
}

absl::Status Transaction::Write(const TableEdit& edit) {
  const TableRecord& table = edit.table;
  int64_t id = 0;
  if (edit.kind == TableEdit::Kind::kChange) {
    VR_ASSIGN_OR_RETURN(
        id, connection_.Integer(
                "WITH changed AS (UPDATE vecreduce.tables SET version = $2, schema = $3,"
                "  row_count = $4, text_bytes = $5, next_order = $6 WHERE name = $1) "
                "INSERT INTO vecreduce.table_changes SELECT $2, id, $3, $4, $5, $6, next_order, $7 "
                "FROM vecreduce.tables WHERE name = $1 RETURNING id",
                {table.name, table.version, BytesOf(table.schema), table.rows, table.text_bytes,
                 table.next_order, std::ssize(edit.died)}));
    if (id == 0) return absl::DataLossError("vecreduce.tables has lost the table's entry");
  } else {
    VR_RETURN_IF_ERROR(Drop("table", table.name, table.version));
    if (edit.kind == TableEdit::Kind::kDrop) return absl::OkStatus();
    VR_ASSIGN_OR_RETURN(
        id, connection_.Integer(
                "INSERT INTO vecreduce.tables "
                "VALUES ($1, nextval('vecreduce.ids'), $2, $3, $4, $5, $6, $7) RETURNING id",
                {table.name, table.version, table.first_version, BytesOf(table.schema), table.rows,
                 table.text_bytes, table.next_order}));
  }
  const std::string kill = "UPDATE vecreduce.rows SET died = $3 WHERE " + Numbered("rows");
  for (size_t done = 0; done < edit.died.size(); done += kDeathsAtOnce) {
    const auto part = edit.died.subspan(done, std::min(kDeathsAtOnce, edit.died.size() - done));
    VR_RETURN_IF_ERROR(connection_.Run(kill, {id, part, table.version}));
  }
  if (!edit.born) return absl::OkStatus();
  return connection_.Copy("vecreduce.rows (id, number, hash, data)", [&](Connection::AddRow add) {
    return edit.born([&](const TableRow& row) {
      return add({id, row.order, int64_t{row.id_hash}, BytesOf(row.bytes)});
    });
  });
}

absl::StatusOr<Head> Transaction::Seal(std::span<const Receipt> receipts, uint64_t version) {
  VR_RETURN_IF_ERROR(connection_.Copy("vecreduce.receipts", [&](Connection::AddRow add) {
    int64_t number = 0;
    for (const Receipt& receipt : receipts) {
      const TensorInfo& tensor = receipt.tensor;
      VR_RETURN_IF_ERROR(
          add({version, number++, BytesOf(receipt.id), BytesOf(receipt.what), tensor.name,
               static_cast<int64_t>(tensor.dtype), absl::StrJoin(tensor.shape, ","),
               tensor.version == 0 ? version : tensor.version, int64_t{tensor.persistent},
               int64_t{tensor.ttl.value_or(0ns).count()}}));
    }
    return absl::OkStatus();
  }));
  const Head head{version, std::uniform_int_distribution<int64_t>()(random_)};
  VR_RETURN_IF_ERROR(connection_.Run(
      "INSERT INTO vecreduce.commits VALUES ($1, $2, clock_timestamp())", {version, head.tag}));
  return head;
}

// Once the lock can be had again, the first session's transaction is over, one way or the other.
absl::Status Transaction::Commit(Head sealed) {
  absl::Status reply = connection_.Run("COMMIT");
  locked_ = false;
  if (reply.ok()) return reply;
  const auto deadline = std::chrono::steady_clock::now() + 2 * address_.patience;
  do {
    if (TryLock().ok()) {
      const absl::StatusOr<bool> found = HasCommit(connection_, sealed);
      End();
      if (found.ok()) return *found ? absl::OkStatus() : reply;
    }
    std::this_thread::sleep_for(50ms);
  } while (std::chrono::steady_clock::now() < deadline);
  return absl::UnknownError(reply.message());
}

}  // namespace vecreduce::store::postgres
