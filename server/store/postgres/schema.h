// What is kept in PostgreSQL, and for how long. docs/replicas.md describes the format.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

#include "server/store/postgres/connection.h"

namespace vecreduce::store::postgres {

inline constexpr int64_t kSchemaFormat = 1;

// In the column `died`: it has not.
inline constexpr int64_t kAlive = INT64_MAX;

// For the start of a transaction. Every statement here follows an index, whatever the statistics
// say after a bulk write, so rows flow from the first moment and silence means a fault.
inline constexpr const char* kPlanning =
    "SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off; "
    "SET LOCAL enable_sort = off; SET LOCAL jit = off; SET LOCAL statement_timeout = 0; ";

// A condition for the live chunks or rows of the id $1 that have one of the numbers $2. Given
// `number = ANY($2)` and old statistics, PostgreSQL may go through all that the id has.
std::string Numbered(const char* table);

// The last commit. A restore or a failover may bring a version back, but never with the same tag.
struct Head {
  uint64_t version = 0;
  int64_t tag = 0;

  bool operator==(const Head&) const = default;
};

inline constexpr const char* kHeadQuery =
    "SELECT version, tag FROM vecreduce.commits ORDER BY version DESC LIMIT 1";

// Outside a transaction it connects if need be.
absl::StatusOr<Head> ReadHead(Connection& connection, bool in_transaction);
absl::StatusOr<bool> HasCommit(Connection& connection, Head commit);

// Until the transaction ends, unless a purge is running just now.
absl::Status HoldOffPurges(Connection& connection);

// The store's id. FAILED_PRECONDITION if its format is newer than this server's.
absl::StatusOr<std::string> ReadStoreId(Connection& connection);

// Waits a while for the database to come up, and makes the schema unless another server has.
absl::Status SetUp(Connection& connection, const Address& address);

// Erases what has been deleted, and the history that servers no longer follow by.
class Purger {
 public:
  explicit Purger(const Address& address) : connection_(address) {}

  // Returns when to run again. Several servers may run theirs.
  absl::StatusOr<std::chrono::milliseconds> Run(const std::atomic<bool>& stopping);

 private:
  absl::StatusOr<bool> Step();

  Connection connection_;
  int64_t batch_ = 1024;  // rows in one statement, which must not take long
};

}  // namespace vecreduce::store::postgres
