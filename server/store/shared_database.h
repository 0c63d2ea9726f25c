// A database that other servers write to as well. postgres/ implements it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <string>

#include "server/store/database.h"

namespace vecreduce::store {

class Namespaces;

// From BeginWriting on, it keeps the stores' memory up with what the others write.
class SharedDatabase : public Database {
 public:
  struct EndTurn {
    void operator()(SharedDatabase* database) const { database->GiveUpTurn(); }
  };
  // The sole right to write, among all servers. It stays with the thread that took it.
  using Turn = std::unique_ptr<SharedDatabase, EndTurn>;

  struct Health {
    bool reachable;
    std::chrono::nanoseconds lag;  // since memory was last known to have every write
    int64_t absent;                // tensors and tables that memory lacks
    int64_t reloads;               // how often everything was loaded anew
  };

  // Waits for the turn, and then until memory has every write. Hold no claim on a name meanwhile,
  // since catching up takes them. Commit and CommitTable need the turn, once each turn, and it must
  // last until the write has been applied. If they give UNAVAILABLE, the write may yet prove to be
  // durable, and then reaches memory as another server's would.
  virtual absl::StatusOr<Turn> TakeTurn(const std::atomic<bool>& cancelled) = 0;

  // Whether memory was up to date less than --max_staleness ago. Never waits.
  virtual bool IsFreshEnough() const = 0;

  // Calls `done` once memory has every write that was durable when this was called, or with
  // UNAVAILABLE. It never waits. `done` runs on any thread, perhaps this one, and must not wait.
  virtual void CatchUp(std::function<void(const absl::Status&)> done) = 0;

  // The same, waiting for as long as `wanted` is OK.
  absl::Status AwaitCatchUp(const std::function<absl::Status()>& wanted) {
    const auto outcome = std::make_shared<std::promise<absl::Status>>();
    std::future<absl::Status> ready = outcome->get_future();
    CatchUp([outcome](const absl::Status& status) { outcome->set_value(status); });
    while (ready.wait_for(std::chrono::milliseconds(20)) != std::future_status::ready) {
      if (absl::Status status = wanted(); !status.ok()) return status;
    }
    return ready.get();
  }

  virtual Health health() const = 0;

 private:
  virtual void GiveUpTurn() = 0;
};

// Sets the database up if it is new. No message quotes `url`. `stores` must outlive the result.
absl::StatusOr<std::unique_ptr<SharedDatabase>> OpenPostgres(const std::string& url,
                                                             std::chrono::nanoseconds max_staleness,
                                                             Share share, Namespaces& stores);

// Copies all of a data folder, or nothing, into a database that has no tensor and no table.
absl::Status CopyToPostgres(const std::string& folder, const std::string& url);

}  // namespace vecreduce::store
