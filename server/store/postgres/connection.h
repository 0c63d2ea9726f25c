// A session with PostgreSQL in which no wait is endless. Values travel as binary parameters or in a
// binary COPY, and never as part of a statement.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

struct pg_conn;
struct pg_result;

namespace vecreduce::store::postgres {

// Where a database is, and how to log in. No message ever quotes the text that it came from.
struct Address {
  // From a URL, or from libpq's `keyword=value` form. libpq's variables and files fill the gaps.
  static absl::StatusOr<Address> Parse(const std::string& url);

  std::map<std::string, std::string> settings;
  // connect_timeout, which is also how long the other side may stay silent.
  std::chrono::seconds patience{0};
  // How many sessions have fallen silent. Those that were open then are not trusted again.
  std::unique_ptr<std::atomic<int64_t>> silences = std::make_unique<std::atomic<int64_t>>();
};

// A parameter or a field of a COPY. It refers to the text or bytes that it was made from.
class Value {
 public:
  Value(int64_t integer);                    // bigint
  Value(uint64_t integer);                   // likewise
  Value(const std::string& text);            // text
  Value(std::span<const std::byte> bytes);   // bytea
  Value(std::span<const int64_t> integers);  // bigint[]

  unsigned type() const { return type_; }
  absl::string_view bytes() const { return borrowed_.data() != nullptr ? borrowed_ : own_; }

 private:
  unsigned type_;
  absl::string_view borrowed_;
  std::string own_;
};

using Values = std::initializer_list<Value>;

// One row of a result. A null reads as 0 or as empty.
class Row {
 public:
  explicit Row(const pg_result* result) : result_(result) {}

  int64_t Integer(int column) const;  // of a bigint
  std::span<const std::byte> Bytes(int column) const;
  std::string Text(int column) const;

 private:
  const pg_result* result_;
};

using RowReader = absl::FunctionRef<absl::Status(const Row&)>;

// One thread uses it at a time. Any failure, even a sink's, closes the session, which undoes its
// transaction. A lost or silent session gives UNAVAILABLE, and a wait for a lock ABORTED.
class Connection {
 public:
  // `address` must outlive it.
  explicit Connection(const Address& address);

  // Runs `sql`, which may be several statements, has no parameters and must be safe to repeat. It
  // is the only method that connects, so a transaction never goes on in another session.
  absl::Status Begin(const std::string& sql);
  // The same for one query outside any transaction.
  absl::Status Ask(const std::string& sql, RowReader sink);

  // Rows reach `sink` as they arrive.
  absl::Status Run(const std::string& sql, Values parameters, RowReader sink);
  absl::Status Run(const std::string& sql, Values parameters = {});
  // The first column of the last row, or 0.
  absl::StatusOr<int64_t> Integer(const std::string& sql, Values parameters = {});

  // Adds the rows that `source` passes to its argument. `target` is "table (column, ...)".
  using AddRow = absl::FunctionRef<absl::Status(Values)>;
  absl::Status Copy(const std::string& target, absl::FunctionRef<absl::Status(AddRow)> source);

  void Close() { session_.reset(); }
  bool open() const { return session_ != nullptr; }
  // Whether the database takes connections, though perhaps not with this name and password.
  bool Listens() const;

 private:
  using Result = std::unique_ptr<pg_result, void (*)(pg_result*)>;

  absl::Status Connect();
  absl::Status Connected(absl::FunctionRef<absl::Status()> exchange);
  absl::Status Exchange(absl::FunctionRef<absl::Status()> exchange);
  absl::Status Await(bool writing);
  absl::Status Flush(int sent);
  absl::StatusOr<Result> Next();
  absl::Status Drain(RowReader sink);
  absl::Status Lost() const;

  const Address& address_;
  std::unique_ptr<pg_conn, void (*)(pg_conn*)> session_;
  int64_t silences_ = 0;  // the address's, when the session began
};

}  // namespace vecreduce::store::postgres
