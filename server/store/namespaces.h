// The stores of all namespaces, and what they share: the device's memory, the database and the
// order of versions. Calls never see this. Each gets its own namespace's Store alone.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/chore.h"
#include "server/store/shared_database.h"
#include "server/store/store.h"

namespace vecreduce::store {

struct Options {
  // Each is set by the flag of its name.
  int64_t max_resident_bytes = 0;  // positive: the caller works out the flag's default
  std::string data_dir;            // empty: nothing persists
  std::string preload_dir;         // for the default namespace
  std::string database_url;        // --database, in place of `data_dir`
  std::chrono::nanoseconds max_staleness{0};
  Share share;  // --shard

  // A namespace's host memory for the overwritten rows that Gets under way still need.
  int64_t max_saved_row_bytes = int64_t{256} << 20;
  // For ttl and scrubbing. It must outlive the store.
  const Clock* clock = &Clock::Steady();
  // In place of `data_dir`.
  std::shared_ptr<Database> database;
  // Makes Store::tables() for each new Store. It must not call Of or All.
  std::function<std::unique_ptr<TableSet>(Store&)> make_tables;
};

// Thread-safe. Its device must outlive it.
class Namespaces {
 public:
  // Returns once the tensors of the database and of `preload_dir` are in device memory.
  static absl::StatusOr<std::unique_ptr<Namespaces>> Open(const Options& options,
                                                          device::Device& device);

  // Made on first use, without a quota, and then as lasting as this. The default one's name is "".
  Store& Of(absl::string_view name);
  std::vector<Store*> All() const;
  // The inverse of Store::Qualified.
  std::pair<Store&, std::string> Resolve(absl::string_view qualified);

  // Gives a receipt from the database to the namespace that its qualified `tensor.name` is in.
  void Remember(Receipt receipt, bool saved);
  // Makes a tensor of `store` from its bytes, whatever the quota.
  absl::Status Load(Store& store, const TensorInfo& tensor, Origin origin, const ByteSource& rows);

  // Greater than `version`, and than every one that it has returned.
  uint64_t VersionAfter(uint64_t version);
  // For a new write. It follows the time, so a restart does not repeat the versions of what was in
  // memory, and a namespace's versions do not count the writes of others.
  uint64_t NextVersion();

  // Of all namespaces together.
  int64_t resident_bytes() const { return resident_.used; }
  DerivedCache& derived() { return derived_; }
  Allocator& allocator() { return allocator_; }
  device::Device& device() { return device_; }
  Share share() const { return options_.share; }
  // Either may be null.
  Database* database() { return shared_database_ ? shared_database_.get() : database_.get(); }
  SharedDatabase* shared_database() { return shared_database_.get(); }

  // For a write that may be durable, before it claims any name. Null without a shared database.
  absl::StatusOr<SharedDatabase::Turn> TakeTurn(const std::atomic<bool>& cancelled) {
    if (!shared_database_) return SharedDatabase::Turn();
    return shared_database_->TakeTurn(cancelled);
  }

 private:
  friend class Store;
  friend class Writer;

  Namespaces(const Options& options, device::Device& device);

  absl::Status PreloadFile(const std::string& path);
  Clock::Time Expire() const;

  const Options options_;
  device::Device& device_;
  std::string id_;
  Budget resident_;
  // Host memory. A namespace may take half of each of the first three, so no one of them takes all.
  Budget saved_rows_;   // for the old rows that slow Gets still need,
  Budget row_numbers_;  // for the lists of rows of Gets and Puts,
  Budget staged_rows_;  // for the rows of calls on tables,
  Budget sent_rows_;    // and for uploads on their way to the database
  Allocator allocator_;
  DerivedCache derived_;
  std::mutex mutex_;  // guards the next two
  std::vector<std::unique_ptr<device::Workspace>> idle_workspaces_;
  uint64_t last_version_ = 0;
  std::shared_ptr<Database> database_;
  mutable std::mutex stores_mutex_;
  std::map<std::string, std::unique_ptr<Store>> stores_;  // after all that their tensors use
  Chore expiry_;                                          // frees memory when nobody calls
  std::unique_ptr<SharedDatabase> shared_database_;       // last, since its threads use the rest
};

}  // namespace vecreduce::store
