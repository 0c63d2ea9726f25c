#include "server/store/sqlite/sqlite.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/sqlite/batched_io.h"

namespace vecreduce::store {

int64_t Sqlite::Row::Integer(int column) const { return sqlite3_column_int64(statement, column); }

std::span<const std::byte> Sqlite::Row::Blob(int column) const {
  const auto* data = static_cast<const std::byte*>(sqlite3_column_blob(statement, column));
  return {data, static_cast<size_t>(sqlite3_column_bytes(statement, column))};
}

std::string Sqlite::Row::Text(int column) const {
  const std::span<const std::byte> bytes = Blob(column);
  const auto* text = reinterpret_cast<const char*>(bytes.data());
  return {text, text + bytes.size()};
}

Sqlite::Sqlite(std::string path, sqlite3* handle)
    : path_(std::move(path)), handle_(handle, sqlite3_close) {}

absl::StatusOr<std::unique_ptr<Sqlite>> Sqlite::Open(const std::string& path) {
  sqlite3* handle = nullptr;
  const int code = sqlite3_open_v2(path.c_str(), &handle,
                                   SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX,
                                   BatchedIoVfs());
  auto sqlite = absl::WrapUnique(new Sqlite(path, handle));
  VR_RETURN_IF_ERROR(sqlite->Check(code));
  return sqlite;
}

absl::Status Sqlite::Execute(const std::string& sql) {
  return Check(sqlite3_exec(handle_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

absl::Status Sqlite::Run(const std::string& sql, std::initializer_list<Value> values,
                         absl::FunctionRef<absl::Status(const Row&)> visit) {
  if (!compiled_.contains(sql)) {
    sqlite3_stmt* made = nullptr;
    VR_RETURN_IF_ERROR(Check(sqlite3_prepare_v2(handle_.get(), sql.c_str(), -1, &made, nullptr)));
    if (compiled_.size() >= 64) compiled_.clear();  // each tensor has statements of its own
    compiled_[sql].reset(made, sqlite3_finalize);
  }
  const std::shared_ptr<sqlite3_stmt> statement = compiled_[sql];
  const absl::Cleanup reset = [&] { sqlite3_reset(statement.get()); };
  int index = 0;
  for (const Value& value : values) {
    ++index;
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      sqlite3_bind_int64(statement.get(), index, *integer);
    } else if (const auto* text = std::get_if<std::string_view>(&value)) {
      sqlite3_bind_text64(statement.get(), index, text->data(), text->size(), SQLITE_STATIC,
                          SQLITE_UTF8);
    } else if (const auto* blob = std::get_if<std::span<const std::byte>>(&value)) {
      sqlite3_bind_blob64(statement.get(), index, blob->data(), blob->size(), SQLITE_STATIC);
    }
  }
  while (true) {
    const int code = sqlite3_step(statement.get());
    if (code != SQLITE_ROW) return Check(code == SQLITE_DONE ? SQLITE_OK : code);
    VR_RETURN_IF_ERROR(visit({statement.get()}));
  }
}

absl::StatusOr<int64_t> Sqlite::QueryInteger(const std::string& sql) {
  int64_t integer = 0;
  VR_RETURN_IF_ERROR(Run(sql, {}, [&](const Row& row) {
    integer = row.Integer(0);
    return absl::OkStatus();
  }));
  return integer;
}

absl::Status Sqlite::Transact(absl::FunctionRef<absl::Status()> body) {
  VR_RETURN_IF_ERROR(CheckWritable());
  VR_RETURN_IF_ERROR(Execute("BEGIN IMMEDIATE"));
  // After some errors SQLite has rolled back already, and says so.
  absl::Cleanup roll_back = [this] { Execute("ROLLBACK").IgnoreError(); };
  VR_ASSIGN_OR_RETURN(const int64_t pages_before, QueryInteger("PRAGMA page_count"));
  VR_RETURN_IF_ERROR(body());
  VR_ASSIGN_OR_RETURN(const int64_t pages, QueryInteger("PRAGMA page_count"));
  if (pages > pages_before) VR_RETURN_IF_ERROR(ReserveJournal(/*empty=*/false));
  VR_RETURN_IF_ERROR(Execute("COMMIT"));
  std::move(roll_back).Cancel();
  return absl::OkStatus();
}

// secure_delete = ON would zero free pages too, but only after copying each to the journal, for
// which a full disk has no room. Filling them with the file's last pages costs no more.
absl::Status Sqlite::Scrub() {
  VR_RETURN_IF_ERROR(CheckWritable());
  VR_ASSIGN_OR_RETURN(const int64_t free_pages, QueryInteger("PRAGMA freelist_count"));
  if (free_pages > 0) {
    // This vacuums in one pass; incremental_vacuum searches the free list for each page.
    absl::Status status = Execute("PRAGMA auto_vacuum = FULL");
    status.Update(Execute("PRAGMA auto_vacuum = INCREMENTAL"));
    VR_RETURN_IF_ERROR(status);
  }
  return ReserveJournal(/*empty=*/true);
}

// Dropping tables and vacuuming change the pages that point to others: about one in 200.
absl::Status Sqlite::ReserveJournal(bool empty) {
  constexpr int64_t kStepBytes = int64_t{64} << 10;
  // Once a query has succeeded, no rollback is left that needs the journal.
  VR_ASSIGN_OR_RETURN(const int64_t pages, QueryInteger("PRAGMA page_count"));
  const int64_t bytes = (pages * kPageBytes / 100 / kStepBytes + 2) * kStepBytes;
  if (!empty && bytes <= reserved_bytes_) return absl::OkStatus();
  // SQLite cuts a longer journal back to this whenever a transaction ends, even in failure.
  VR_RETURN_IF_ERROR(Execute(absl::StrCat("PRAGMA journal_size_limit = ", bytes)));

  const char* path = sqlite3_filename_journal(sqlite3_db_filename(handle_.get(), "main"));
  const int journal = open(path, O_RDWR | O_CREAT | O_CLOEXEC | (empty ? O_TRUNC : 0), 0644);
  int error = journal < 0 ? errno : posix_fallocate(journal, 0, bytes);
  if (error == 0 && empty && fsync(journal) != 0) error = errno;
  if (journal >= 0) close(journal);
  reserved_bytes_ = error == 0 ? bytes : 0;
  return error == 0 ? absl::OkStatus() : Full(std::generic_category().message(error));
}

absl::Status Sqlite::CheckWritable() const {
  if (!sync_failed_) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the disk under --data_dir failed to sync, so persistent tensors are read-only until the "
      "server restarts");
}

absl::Status Sqlite::Full(const std::string& cause) const {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot write ", path_, ": the disk is full or refuses writes (", cause,
                   "); nothing was changed; Delete a tensor, or make room under --data_dir"));
}

absl::Status Sqlite::Damaged(const std::string& how) const {
  return absl::DataLossError(absl::StrCat(path_, " is damaged (", absl::CHexEscape(how),
                                          ") and was left as it is; restore it from a backup"));
}

absl::Status Sqlite::Check(int code) {
  if (code == SQLITE_OK) return absl::OkStatus();
  const int detail = sqlite3_extended_errcode(handle_.get());
  const std::string message = sqlite3_errmsg(handle_.get());
  sync_failed_ |= detail == SQLITE_IOERR_FSYNC || detail == SQLITE_IOERR_DIR_FSYNC;
  // SQLite reports a quota or a limit on file size as a failed write.
  if (code == SQLITE_FULL || detail == SQLITE_IOERR_WRITE) return Full(message);
  // Our own SQL is right, so SQLITE_ERROR means that a table or a column is not as we left it.
  if (code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR) {
    return Damaged(message);
  }
  if (code == SQLITE_BUSY) {
    return absl::FailedPreconditionError(absl::StrCat(path_, " is in use by another program"));
  }
  return absl::InternalError(absl::StrCat("cannot use ", path_, ": ", message));
}

}  // namespace vecreduce::store
