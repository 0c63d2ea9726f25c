// The implementation of Tables: registry.cc finds tables and applies edits, commit.cc has the path
// of a write, and compaction.cc takes back the room of dead rows.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "server/store/chore.h"
#include "server/store/store.h"
#include "server/store/write.h"
#include "server/table/contents.h"
#include "server/table/tables.h"
#include "server/table/versions.h"

namespace vecreduce::table {

class Registry final : public Tables {
 public:
  explicit Registry(store::Store& store);
  ~Registry() override;

  absl::StatusOr<Pin> Find(absl::string_view name, uint64_t version) override;
  absl::StatusOr<Pin> Hold(absl::string_view name, uint64_t version) override;
  absl::Status Lease(absl::string_view name, uint64_t version) override;
  std::vector<Info> List(const std::set<std::string>& names) override;
  absl::Status CheckRoom(const std::string& name, Growth growth) override;
  absl::StatusOr<Outcome> Commit(const Write& write, const std::atomic<bool>& cancelled) override;
  absl::Status Apply(const store::TableEdit& edit) override;
  void SetAbsent(const std::string& name, absl::Status why,
                 const store::TableRecord* record) override;

 private:
  // A write that replaces rows adds nothing in the end, so even a full store lends it this much.
  static constexpr int64_t kMaxOverdraft = int64_t{64} << 20;
  // Other writes may take the room that one round has made.
  static constexpr int kReclaimRounds = 3;
  // How long the jobs that pinned earlier snapshots may take.
  static constexpr std::chrono::seconds kPatience{10};

  struct Table {
    std::optional<Info> Describe() const { return absent ? absent : versions.Describe(); }

    Versions versions;
    std::optional<Info> absent;  // of one that only the database holds. It never changes
    // These need the claim on its name.
    std::optional<Contents> contents;  // nothing while it is absent, and once it is dropped
    int64_t slid_at = 0;               // Versions::MarkCurrent after the last slide
    // Whether the snapshot from before that may be in use. Changing it needs the claim.
    std::atomic<bool> unsettled = false;
    // This needs `compacting_`.
    Versions::Clock::time_point resting_until;
  };
  using TablePtr = std::shared_ptr<Table>;

  // One try at a commit, and what its failure calls for.
  struct Attempt {
    std::span<const Write* const> writes;
    const std::atomic<bool>& cancelled;
    std::optional<int64_t> room_wanted;  // if it found too little
    bool reached_database = false;
  };

  // A small upsert that waits for the one before it.
  struct Waiting {
    const Write* write;
    const std::atomic<bool>* cancelled;
    std::optional<absl::StatusOr<Outcome>> result;
  };

  // registry.cc
  static std::string KeyOf(const std::string& name) { return "table " + name; }
  static absl::Status NoSuchTable(absl::string_view name);
  store::Catalog::Claim Claim(const std::string& name);
  TablePtr Lookup(absl::string_view name) const;
  std::vector<TablePtr> All() const;
  // These need the claim on the name. `table` is null if there is none.
  void Replace(const std::string& name, TablePtr table);
  // Prepares `edit`, has `commit` fill in its versions, and publishes it. If anything before that
  // fails, nothing changes. `reserve` may refuse early.
  using Reserve = absl::FunctionRef<absl::Status(Contents&, Contents::Allowance, int64_t freed)>;
  absl::Status Change(TablePtr table, const store::TableEdit& edit, bool persistent,
                      bool despite_quota, Reserve reserve,
                      absl::FunctionRef<absl::StatusOr<store::TableRecord>()> commit);
  void Fail(Table& table, const std::string& name, const absl::Status& why);

  // commit.cc
  absl::StatusOr<Outcome> CommitInGroup(const Write& write, const std::atomic<bool>& cancelled);
  absl::StatusOr<Outcome> CommitAlone(const Write& write, const std::atomic<bool>& cancelled);
  absl::StatusOr<Outcome> Try(Attempt& attempt);
  bool NeedsTurn(const Attempt& attempt) const;
  absl::StatusOr<Outcome> TryClaimed(Attempt& attempt);
  absl::StatusOr<Outcome> Repeat(const Write& write, const store::Receipt& receipt) const;
  absl::StatusOr<Outcome> Drop(Attempt& attempt, const Table& table);
  absl::StatusOr<bool> IsPersistent(const Write& write, const Pin& current) const;
  absl::Status MakeDurable(Attempt& attempt, const store::TableEdit& edit, Outcome& outcome);

  // compaction.cc
  void Touch(const TablePtr& table);
  Clock::Time Tend();
  bool Tend(Table& table);
  int64_t Room() const;
  // Frees what dead rows and earlier versions hold, unless that could not leave `wanted` bytes.
  // Says whether another try is worth while. Hold no claim.
  bool Reclaim(int64_t wanted);
  // These need `compacting_`.
  void Compact(Table& table);
  absl::Status CompactByCopy(Table& table, const Pin& from, int64_t cost);
  void CompactInPlace(Table& table, const std::string& name);
  // Needs the claim. Says whether the table can get rows.
  static bool Settle(Table& table, Versions::Clock::duration patience);

  store::Store& store_;
  std::atomic<bool> stopping_ = false;

  mutable std::mutex mutex_;  // guards the next three, and is never held across a wait
  std::map<std::string, TablePtr> tables_;
  std::set<TablePtr> touched_;  // those that may need tending
  bool tending_ = false;

  std::mutex groups_mutex_;                               // guards the next one, and results
  std::map<std::string, std::vector<Waiting*>> waiting_;  // for each table with a group under way
  std::condition_variable group_done_;

  std::mutex compacting_;               // taken before any claim
  std::optional<store::Chore> tender_;  // started under `mutex_`, by the first change to a table
};

}  // namespace vecreduce::table
