#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/store/table_edit.h"
#include "server/table/snapshot.h"
#include "server/table/write.h"

namespace vecreduce::store {
class Store;
}

namespace vecreduce::table {

// The tables of one Store. Thread-safe. It must outlive every Pin. No method throws.
class Tables : public store::TableSet {
 public:
  // For store::Options::make_tables.
  static std::unique_ptr<store::TableSet> Make(store::Store& store);

  // The current version, or unless `version` is 0 that one. NOT_FOUND if there is no such table,
  // and ABORTED if that version is not kept: they last some seconds after they were replaced or
  // last asked for. Never waits for a device, a disk or a write.
  //
  // It is for jobs. Where memory is short, compaction slides the live rows down their arrays, under
  // the snapshot. So a row's number holds only during one store::ReadLease on any of its arrays,
  // and the pin must be dropped as soon as the job has run.
  virtual absl::StatusOr<Pin> Find(absl::string_view name, uint64_t version = 0) = 0;

  // The same for callers that may wait. Its rows stay where they are for as long as it is held, and
  // need no lease.
  virtual absl::StatusOr<Pin> Hold(absl::string_view name, uint64_t version = 0) = 0;

  // Holds a version for some seconds, for a download on another server. It may wait.
  virtual absl::Status Lease(absl::string_view name, uint64_t version) = 0;

  // Those of `names` that exist, or all if it is empty. Sorted by name. Never waits.
  virtual std::vector<Info> List(const std::set<std::string>& names) = 0;

  // RESOURCE_EXHAUSTED if this server could not follow a write that another is about to commit. The
  // table need not exist yet. It may wait, to take back the room of dead rows.
  virtual absl::Status CheckRoom(const std::string& name, Growth growth) = 0;

  // Waits for its turn, checks the write, makes it durable and applies it. If `cancelled` is set
  // before its turn comes, it has no effect. A repeat of an id gets the first answer, or
  // ALREADY_EXISTS if it is not the same write.
  virtual absl::StatusOr<Outcome> Commit(const Write& write,
                                         const std::atomic<bool>& cancelled) = 0;
};

}  // namespace vecreduce::table
