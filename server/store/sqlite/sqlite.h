// As much of SQLite as the store needs, with statuses for errors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_stmt;

namespace vecreduce::store {

inline constexpr const char* kDatabaseFile = "tensors.db";
inline constexpr int64_t kPageBytes = 4096;

// One thread uses it at a time. Errors name the file: DATA_LOSS if it is
// damaged, RESOURCE_EXHAUSTED if it cannot grow.
class Sqlite {
 public:
  using Value = std::variant<int64_t, std::string_view, std::span<const std::byte>>;

  // It lasts, with its blobs, as long as the visit.
  struct Row {
    int64_t Integer(int column) const;
    std::span<const std::byte> Blob(int column) const;
    std::string Text(int column) const;

    sqlite3_stmt* statement;
  };

  // Creates the file if it is missing.
  static absl::StatusOr<std::unique_ptr<Sqlite>> Open(const std::string& path);

  // Any number of statements.
  absl::Status Execute(const std::string& sql);
  // One statement, with `values` for its parameters. It is compiled once if it is run often.
  absl::Status Run(
      const std::string& sql, std::initializer_list<Value> values,
      absl::FunctionRef<absl::Status(const Row&)> visit = [](const Row&) {
        return absl::OkStatus();
      });
  // Of one row with one column.
  absl::StatusOr<int64_t> QueryInteger(const std::string& sql);

  // Runs `body` as one transaction. One that makes the file longer also needs room for the
  // journal's reserve: enough to drop any table and shrink the file once the disk is full.
  absl::Status Transact(absl::FunctionRef<absl::Status()> body);

  // Leaves nothing in the files but what the tables hold: no free pages, and an empty journal.
  absl::Status Scrub();

  // DATA_LOSS, for damage that only the caller can see.
  absl::Status Damaged(const std::string& how) const;

  sqlite3* handle() { return handle_.get(); }

 private:
  Sqlite(std::string path, sqlite3* handle);
  absl::Status Check(int code);
  absl::Status CheckWritable() const;
  absl::Status Full(const std::string& cause) const;
  absl::Status ReserveJournal(bool empty);

  std::string path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
  std::map<std::string, std::shared_ptr<sqlite3_stmt>> compiled_;
  int64_t reserved_bytes_ = 0;  // of the journal
  bool sync_failed_ = false;    // after which nobody can tell what the disk holds
};

}  // namespace vecreduce::store
