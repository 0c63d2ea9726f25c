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

namespace vecreduce::store {

Sqlite::Statement::Statement(Sqlite& owner, sqlite3_stmt* handle)
    : owner_(&owner), handle_(handle, sqlite3_finalize) {}

void Sqlite::Statement::Bind(std::initializer_list<Value> values) {
  sqlite3_reset(handle_.get());
  int index = 0;
  for (const Value& value : values) {
    ++index;
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      sqlite3_bind_int64(handle_.get(), index, *integer);
    } else if (const auto* text = std::get_if<std::string_view>(&value)) {
      sqlite3_bind_text(handle_.get(), index, text->data(), static_cast<int>(text->size()),
                        SQLITE_STATIC);
    } else if (const auto* blob = std::get_if<std::span<const std::byte>>(&value)) {
      sqlite3_bind_blob64(handle_.get(), index, blob->data(), blob->size(), SQLITE_STATIC);
    }
  }
}

absl::StatusOr<bool> Sqlite::Statement::Step() {
  const int code = sqlite3_step(handle_.get());
  if (code == SQLITE_ROW || code == SQLITE_DONE) return code == SQLITE_ROW;
  return owner_->Check(code);
}

absl::Status Sqlite::Statement::Run(std::initializer_list<Value> values) {
  Bind(values);
  return Step().status();
}

int64_t Sqlite::Statement::Integer(int column) const {
  return sqlite3_column_int64(handle_.get(), column);
}

std::string Sqlite::Statement::Text(int column) const {
  const std::span<const std::byte> bytes = Blob(column);
  return bytes.empty() ? ""
                       : std::string(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

std::span<const std::byte> Sqlite::Statement::Blob(int column) const {
  const auto* data = static_cast<const std::byte*>(sqlite3_column_blob(handle_.get(), column));
  return {data, static_cast<size_t>(sqlite3_column_bytes(handle_.get(), column))};
}

Sqlite::Sqlite(std::string path, sqlite3* handle)
    : path_(std::move(path)), handle_(handle, sqlite3_close) {}

absl::StatusOr<std::unique_ptr<Sqlite>> Sqlite::Open(const std::string& path) {
  sqlite3* handle = nullptr;
  const int code =
      sqlite3_open_v2(path.c_str(), &handle,
                      SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX, nullptr);
  auto sqlite = absl::WrapUnique(new Sqlite(path, handle));
  VR_RETURN_IF_ERROR(sqlite->Check(code));
  return sqlite;
}

absl::Status Sqlite::Execute(const std::string& sql) {
  return Check(sqlite3_exec(handle_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

absl::StatusOr<Sqlite::Statement> Sqlite::Prepare(const std::string& sql) {
  sqlite3_stmt* handle = nullptr;
  VR_RETURN_IF_ERROR(Check(sqlite3_prepare_v2(handle_.get(), sql.c_str(), -1, &handle, nullptr)));
  return Statement(*this, handle);
}

absl::StatusOr<int64_t> Sqlite::QueryInteger(const std::string& sql) {
  VR_ASSIGN_OR_RETURN(Statement statement, Prepare(sql));
  VR_RETURN_IF_ERROR(statement.Step().status());
  return statement.Integer(0);
}

absl::Status Sqlite::Run(const std::string& sql, std::initializer_list<Value> values) {
  VR_ASSIGN_OR_RETURN(Statement statement, Prepare(sql));
  return statement.Run(values);
}

absl::Status Sqlite::ForEachRow(const std::string& sql,
                                absl::FunctionRef<absl::Status(const Statement&)> visit) {
  VR_ASSIGN_OR_RETURN(Statement statement, Prepare(sql));
  while (true) {
    VR_ASSIGN_OR_RETURN(const bool found, statement.Step());
    if (!found) return absl::OkStatus();
    VR_RETURN_IF_ERROR(visit(statement));
  }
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
