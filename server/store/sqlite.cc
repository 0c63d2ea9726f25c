#include "server/store/sqlite.h"

#include <sqlite3.h>

#include <utility>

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
    } else if (const auto* text = std::get_if<const char*>(&value)) {
      sqlite3_bind_text(handle_.get(), index, *text, -1, SQLITE_STATIC);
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
  if (code == SQLITE_FULL || detail == SQLITE_IOERR_WRITE) {
    return absl::ResourceExhaustedError(
        absl::StrCat("cannot write ", path_, ": the disk is full or refuses writes (", message,
                     "); nothing was changed; make room under --data_dir"));
  }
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
