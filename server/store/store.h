// One namespace: its named tensors in device memory, its tables, its receipts and its quota.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/store/catalog.h"
#include "server/store/derived_cache.h"

namespace vecreduce::device {
class Error;
}

namespace vecreduce::table {
class Tables;
}

namespace vecreduce::store {

class Namespaces;
class Receipts;
class TableSet;

// Overwriting rows adds nothing in the end, so even a full store lends it this much on the way.
inline constexpr int64_t kOverwriteOverdraft = int64_t{64} << 20;

// Thread-safe. Its Namespaces must outlive every pin, lease, draft, Writer and Reader. No method
// throws. writer.h and reader.h have Put and Get.
class Store {
 public:
  ~Store();

  // Empty for the default namespace.
  const std::string& name() const { return name_; }
  // Counts up from the default namespace's 0, in this process.
  uint32_t number() const { return number_; }
  // What the database calls a tensor or a table: "acme/docs", or "docs" in the default namespace.
  std::string Qualified(absl::string_view name) const;

  // Only with Options::make_tables. server/table defines it.
  table::Tables& tables();
  // The same, or else null.
  TableSet* table_set() { return tables_.get(); }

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
  // `overdraft` past the quota or --max_resident_bytes. See also kDespiteQuota.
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
  std::string id() const;

  // What counts against the quota and --max_resident_bytes: tensors and tables with their row
  // statistics, uploads under way, and old versions that calls still read.
  int64_t resident_bytes() const { return resident_.used; }
  int64_t max_resident_bytes() const { return resident_.whole->limit; }
  // kUnlimited unless set. One below resident_bytes() takes nothing away, and refuses more.
  int64_t quota() const { return resident_.limit; }
  void set_quota(int64_t bytes) { resident_.limit = bytes; }

  DerivedCache& derived();

  // Accounts for the host memory of a Get's `take` or a Put's `at_rows`. A short request can name a
  // long list, and a slow caller keeps it. UNAVAILABLE if other calls have the room for now.
  absl::StatusOr<Charge> HoldRowNumbers(absl::string_view field, int64_t count);

  // Accounts likewise for the rows that a call on a table holds on the host, raising `charge`.
  Charge NewStagingCharge() { return Charge(staged_rows_); }
  absl::Status Stage(Charge& charge, int64_t bytes) const;

  // Runs `work` on one of the stores' own workspaces and waits for the device, on every path. A
  // device::Error becomes the status. There are as many as threads have needed at once.
  absl::Status OnDevice(absl::FunctionRef<absl::Status(device::Workspace&)> work);

  // The rest is for the code that commits writes, which is commit.cc's and the tables'.

  Namespaces& shared() { return shared_; }
  Catalog& catalog() { return catalog_; }
  // Their names are plain. The database gets copies whose `tensor.name` is qualified.
  Receipts& receipts() { return *receipts_; }
  // An empty share of the quota and of --max_resident_bytes, for Afford to raise.
  Charge NewCharge() { return Charge(resident_); }
  // Raises `charge` to `bytes`, or gives RESOURCE_EXHAUSTED, where `what` says what they were for.
  absl::Status Afford(Charge& charge, int64_t bytes, int64_t overdraft,
                      absl::FunctionRef<std::string()> what);
  // The same, to the cost of such a tensor.
  absl::Status Afford(Charge& charge, const std::string& name, DType dtype, const Shape& shape,
                      int64_t overdraft);
  absl::Status Report(const device::Error& error);

  // These two apply what another server has committed, whatever the quota, and in place of any
  // tensor of that name in this server's memory alone. `change` has `rows` rows, which come from
  // `bytes`, and leaves the tensor as `result`.
  absl::Status Follow(Change change, const TensorInfo& result, int64_t rows,
                      const ByteSource& bytes);
  void Set(const std::string& name, Entry entry);

 private:
  friend class Namespaces;
  friend class Reader;
  class Step;

  Store(Namespaces& shared, std::string name, uint32_t number);

  // commit.cc
  bool NeedsTurn(const Write& write);
  absl::StatusOr<TensorInfo> CommitClaimed(Write write, bool has_turn);
  absl::StatusOr<uint64_t> MakeDurable(const Write& write, std::vector<Step>& steps, bool has_turn);

  // load.cc
  absl::Status Fill(Draft& draft, const ByteSource& bytes);

  Namespaces& shared_;
  const std::string name_;
  const uint32_t number_;
  // Each is a part of the one of its name in Namespaces.
  Budget resident_;
  Budget saved_rows_;
  Budget row_numbers_;
  Budget staged_rows_;
  const std::unique_ptr<Receipts> receipts_;
  Catalog catalog_;  // after all that its tensors use
  std::unique_ptr<TableSet> tables_;
};

}  // namespace vecreduce::store
