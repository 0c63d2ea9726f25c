// As much of SQLite as the store needs, with statuses for errors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_stmt;

namespace vecreduce::store {

inline constexpr int64_t kPageBytes = 4096;

// One thread uses it, and its statements, at a time. Errors name the file: DATA_LOSS if it is
// damaged, RESOURCE_EXHAUSTED if it cannot grow.
class Sqlite {
 public:
  // Text and blobs are not copied: they must last until the statement's last Step.
  using Value = std::variant<int64_t, std::string_view, std::span<const std::byte>>;

  class Statement {
   public:
    // Starts the statement afresh with these parameters.
    void Bind(std::initializer_list<Value> values);
    // Whether there is a row to read.
    absl::StatusOr<bool> Step();
    // Bind and Step, for a statement that returns no rows.
    absl::Status Run(std::initializer_list<Value> values);

    int64_t Integer(int column) const;
    std::string Text(int column) const;
    // Valid until the next Bind or Step.
    std::span<const std::byte> Blob(int column) const;

   private:
    friend class Sqlite;
    Statement(Sqlite& owner, sqlite3_stmt* handle);

    Sqlite* owner_;
    std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> handle_;
  };

  // Creates the file if it is missing.
  static absl::StatusOr<std::unique_ptr<Sqlite>> Open(const std::string& path);

  absl::Status Execute(const std::string& sql);
  absl::StatusOr<Statement> Prepare(const std::string& sql);
  // The first column of the first row.
  absl::StatusOr<int64_t> QueryInteger(const std::string& sql);

  // For a statement that is run once.
  absl::Status Run(const std::string& sql, std::initializer_list<Value> values);
  absl::Status ForEachRow(const std::string& sql,
                          absl::FunctionRef<absl::Status(const Statement&)> visit);

  // Runs `body` as one transaction. One that makes the file longer also needs room for the
  // journal's reserve: enough to drop any table and shrink the file once the disk is full.
  absl::Status Transact(absl::FunctionRef<absl::Status()> body);

  // Leaves nothing in the files but what the tables hold: no free pages, and an empty journal.
  absl::Status Scrub();

  // DATA_LOSS, for damage that only the caller can see.
  absl::Status Damaged(const std::string& how) const;

 private:
  Sqlite(std::string path, sqlite3* handle);
  absl::Status Check(int code);
  absl::Status CheckWritable() const;
  absl::Status Full(const std::string& cause) const;
  absl::Status ReserveJournal(bool empty);

  std::string path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
  int64_t reserved_bytes_ = 0;  // of the journal
  bool sync_failed_ = false;    // after which nobody can tell what the disk holds
};

}  // namespace vecreduce::store
