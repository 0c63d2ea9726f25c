// As much of SQLite as the store needs, with statuses for errors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <variant>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

struct sqlite3;
struct sqlite3_stmt;

namespace vecreduce::store {

// One thread uses it, and its statements, at a time. Errors name the file: DATA_LOSS if it is
// damaged, RESOURCE_EXHAUSTED if it cannot grow.
class Sqlite {
 public:
  // Text and blobs are not copied: they must last until the statement's last Step.
  using Value = std::variant<int64_t, const char*, std::span<const std::byte>>;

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

  // DATA_LOSS, for damage that only the caller can see.
  absl::Status Damaged(const std::string& how) const;

  // Whether a sync has failed, after which nobody can tell what the disk holds.
  bool sync_failed() const { return sync_failed_; }

 private:
  Sqlite(std::string path, sqlite3* handle);
  absl::Status Check(int code);

  std::string path_;
  std::unique_ptr<sqlite3, int (*)(sqlite3*)> handle_;
  bool sync_failed_ = false;
};

}  // namespace vecreduce::store
