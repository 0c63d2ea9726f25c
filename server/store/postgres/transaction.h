// One write's transaction, from taking the lock that all writers share to a known outcome.
#pragma once

#include <atomic>
#include <cstdint>
#include <random>
#include <span>

#include "server/store/database.h"
#include "server/store/postgres/schema.h"

namespace vecreduce::store::postgres {

// One thread uses it at a time, for one transaction after another.
class Transaction {
 public:
  explicit Transaction(const Address& address) : address_(address), connection_(address) {}

  // Waits for the lock, and returns the commit that this one will follow. It ends the session of a
  // holder that has been silent for the address's patience.
  absl::StatusOr<Head> Begin(const std::atomic<bool>& cancelled);
  // Shows that the holder is alive, if the lock is held.
  void Touch();
  // Without effect, if it has not committed.
  void End();

  // What is written has the versions that it states.
  absl::Status Write(const Database::Edit& edit);
  absl::Status Write(const TableEdit& edit);
  // Adds the receipts, and makes this the commit `version`. Only Commit may follow.
  absl::StatusOr<Head> Seal(std::span<const Receipt> receipts, uint64_t version);
  // If the reply is lost, it looks for the commit's tag. UNKNOWN if it cannot.
  absl::Status Commit(Head sealed);

  Connection& connection() { return connection_; }

 private:
  absl::Status TryLock();
  absl::Status Drop(const std::string& kind, const std::string& name, uint64_t version);
  absl::Status Amend(const Database::Edit& edit);

  const Address& address_;
  Connection connection_;
  bool locked_ = false;
  std::random_device random_;
};

}  // namespace vecreduce::store::postgres
