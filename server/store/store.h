// Named tensors in device memory.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/store/catalog.h"
#include "server/store/database.h"
#include "server/store/derived_cache.h"
#include "server/store/receipts.h"

namespace vecreduce::device {
class Error;
}

namespace vecreduce::store {

struct Options {
  // Each is set by the flag of its name.
  int64_t max_resident_bytes = 0;  // positive: the caller works out the flag's default
  std::string data_dir;            // empty: nothing persists
  std::string preload_dir;

  // Host memory for the overwritten rows that Gets under way still need.
  int64_t max_saved_row_bytes = int64_t{256} << 20;
  // For ttl and scrubbing. It must outlive the store.
  const Clock* clock = &Clock::Steady();
  // In place of `data_dir`.
  std::shared_ptr<Database> database;
};

// Thread-safe. It must outlive every pin, lease, draft, Writer and Reader, and its device must
// outlive it. No method throws. writer.h and reader.h have Put and Get.
class Store {
 public:
  // Returns once the tensors of the database and of `preload_dir` are in device memory.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const Options& options,
                                                     device::Device& device);

  // The current version, or null. Counts as a use of the tensor. Never waits for a device, a disk
  // or a write. Drop pins as soon as their job has run: overwriting rows may wait for them.
  Pin Find(absl::string_view name) { return catalog_.Use(name).version; }

  // The same, with what else is known of that version.
  Entry FindEntry(absl::string_view name) { return catalog_.Use(name); }

  // Those of `names` that exist, or all if it is empty. Sorted by name.
  std::vector<TensorInfo> List(const std::set<std::string>& names = {}) {
    return catalog_.List(names);
  }

  // Uninitialized rows for a Change. RESOURCE_EXHAUSTED past the device's memory, or more than
  // `overdraft` past --max_resident_bytes.
  absl::StatusOr<std::shared_ptr<Draft>> Reserve(const std::string& name, DType dtype,
                                                 const Shape& shape, int64_t overdraft = 0);

  // What `change`, which need not have its rows yet, would do if it came now. Never waits.
  absl::StatusOr<Entry> Check(const Change& change);
  // ALREADY_EXISTS if a write with this id has been applied. Never waits.
  absl::Status CheckNotApplied(const std::string& write_id) const;

  // Commits changes that have passed Check, and returns the first one's tensor as it left it. From
  // then on every Find sees the write, and what is durable is on disk. It may wait for other
  // writes, for readers and for the disk, so hold no ReadLease. If `cancelled` is set before its
  // turn comes, it has no effect.
  //
  // A repeat of an id gets the first answer, or ALREADY_EXISTS if it is not the same write. So a
  // write with an id and no changes waits for any with that id, and tells whether it was applied.
  absl::StatusOr<TensorInfo> Commit(Write write, const std::atomic<bool>& cancelled = false);

  // The same, unless that would mean waiting. Then it returns nothing and leaves `write` as it was.
  std::optional<absl::StatusOr<TensorInfo>> TryCommit(Write& write);

  absl::Status Delete(const std::string& name, const std::atomic<bool>& cancelled = false,
                      const std::string& write_id = "") {
    return Commit({{{.name = name, .verb = Verb::kDelete}}, write_id}, cancelled).status();
  }

  // The same for as long as the database lasts, and for no other store.
  const std::string& id() const { return id_; }

  // What counts against --max_resident_bytes: tensors with their row statistics, uploads under
  // way, and old versions that calls still read.
  int64_t resident_bytes() const { return resident_.used; }
  int64_t max_resident_bytes() const { return resident_.limit; }

  DerivedCache& derived() { return derived_; }

  // Accounts for the host memory of a Get's `take` or a Put's `at_rows`. A short request can name a
  // long list, and a slow caller keeps it. UNAVAILABLE if other calls have the room for now.
  absl::StatusOr<Charge> HoldRowNumbers(absl::string_view field, int64_t count);

  // Runs `work` on one of the store's own workspaces and waits for the device, on every path. A
  // device::Error becomes the status. There are as many as threads have needed at once.
  absl::Status OnDevice(absl::FunctionRef<absl::Status(device::Workspace&)> work);

 private:
  friend class Reader;
  friend class Writer;
  class Step;

  Store(const Options& options, device::Device& device);

  // Raises `charge` to the cost of such a tensor, or gives RESOURCE_EXHAUSTED.
  absl::Status Afford(Charge& charge, const std::string& name, DType dtype, const Shape& shape,
                      int64_t overdraft);
  absl::Status Report(const device::Error& error);

  // load.cc
  absl::Status Load(const TensorInfo& tensor, Origin origin, const ByteSource& rows);
  absl::Status PreloadFile(const std::string& path);

  // commit.cc
  absl::StatusOr<TensorInfo> CommitClaimed(Write write);
  absl::StatusOr<uint64_t> MakeDurable(const Write& write, std::vector<Step>& steps);
  uint64_t VersionAfter(uint64_t version);

  device::Device& device_;
  std::string id_;
  Budget resident_;
  Budget saved_rows_;   // host memory: for the old rows that slow Gets still need,
  Budget row_numbers_;  // for the lists of rows of Gets and Puts,
  Budget sent_rows_;    // and for uploads on their way to the database
  Allocator allocator_;
  DerivedCache derived_;
  std::mutex mutex_;  // guards the next two
  std::vector<std::unique_ptr<device::Workspace>> idle_workspaces_;
  uint64_t last_version_ = 0;
  std::shared_ptr<Database> database_;  // or null
  Receipts receipts_;
  Catalog catalog_;  // after all that its tensors use
};

}  // namespace vecreduce::store
