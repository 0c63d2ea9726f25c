// The one path of every write to a table: wait for its turn, check it, make it durable, apply it.
#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/namespaces.h"
#include "server/store/receipts.h"
#include "server/store/rules.h"
#include "server/table/plan.h"
#include "server/table/registry.h"

namespace vecreduce::table {
namespace {

using Kind = store::TableEdit::Kind;

// Larger upserts gain little from sharing a sync, and would delay small ones.
constexpr int64_t kMaxGroupedBytes = int64_t{256} << 10;

absl::Status Cancelled() {
  return absl::CancelledError("the write was cancelled and had no effect");
}

// Receipt::what. Receipts on disk hold it, so its form is part of their format.
std::string Summary(const Write& write) {
  return absl::StrCat(std::string(1, static_cast<char>(write.verb)), " ", write.table, ";");
}

// A receipt has the answer's numbers in the place of a shape.
enum Answer : uint8_t { kRows, kColumns, kSizeBytes, kDeleted, kAnswerSize };

store::Receipt ReceiptOf(const Write& write, const Outcome& outcome) {
  const Info& info = outcome.info;
  return {write.id,
          Summary(write),
          {.name = write.table,
           .shape = {info.rows, std::ssize(info.fields), info.size_bytes, outcome.deleted},
           .persistent = info.persistent}};
}

bool MayJoinOthers(const Write& write) {
  int64_t bytes = 0;
  for (const Block& block : write.blocks) {
    for (const Values& values : block) bytes += values.memory_bytes();
  }
  return write.verb == Verb::kUpsert && !write.only_new && bytes <= kMaxGroupedBytes;
}

// Several writes can count as one only where each finds the table as all the others do.
absl::Status MustGoAlone() { return absl::AbortedError("the writes must commit one by one"); }

}  // namespace

absl::StatusOr<Outcome> Registry::Commit(const Write& write, const std::atomic<bool>& cancelled) {
  return MayJoinOthers(write) ? CommitInGroup(write, cancelled) : CommitAlone(write, cancelled);
}

// The upserts that came while the last were on their way to the disk share one version and one
// sync. The first of their threads does the work.
absl::StatusOr<Outcome> Registry::CommitInGroup(const Write& write,
                                                const std::atomic<bool>& cancelled) {
  Waiting self{&write, &cancelled};
  std::unique_lock lock(groups_mutex_);
  std::vector<Waiting*>& queue = waiting_[write.table];
  queue.push_back(&self);
  group_done_.wait(lock, [&] { return self.result || queue.front() == &self; });
  if (self.result) return *std::move(self.result);

  std::vector<Waiting*> group;
  std::vector<const Write*> writes;
  for (Waiting* each : queue) {
    const auto repeats = [&](const Write* other) { return other->id == each->write->id; };
    if (!each->write->id.empty() && std::ranges::any_of(writes, repeats)) break;
    group.push_back(each);
    writes.push_back(each->write);
  }
  lock.unlock();

  std::vector<absl::StatusOr<Outcome>> results;
  const auto gone = [](const Waiting* each) { return each->cancelled->load(); };
  if (group.size() > 1 && std::ranges::none_of(group, gone)) {
    Attempt attempt{writes, cancelled};
    const absl::StatusOr<Outcome> result = Try(attempt);
    if (result.ok() || attempt.reached_database) results.assign(group.size(), result);
  }
  for (size_t i = results.size(); i < group.size(); ++i) {
    results.push_back(CommitAlone(*writes[i], *group[i]->cancelled));
  }

  lock.lock();
  for (size_t i = 0; i < group.size(); ++i) group[i]->result = std::move(results[i]);
  queue.erase(queue.begin(), queue.begin() + std::ssize(group));
  if (queue.empty()) waiting_.erase(write.table);
  group_done_.notify_all();
  return *std::move(self.result);
}

absl::StatusOr<Outcome> Registry::CommitAlone(const Write& write,
                                              const std::atomic<bool>& cancelled) {
  const Write* const writes[] = {&write};
  Attempt attempt{writes, cancelled};
  absl::StatusOr<Outcome> result = Try(attempt);
  for (int round = 0; round < kReclaimRounds && attempt.room_wanted; ++round) {
    if (!Reclaim(*std::exchange(attempt.room_wanted, std::nullopt))) break;
    result = Try(attempt);
  }
  return result;
}

absl::Status Registry::CheckRoom(const std::string& name, Growth growth) {
  int64_t wanted = growth.bytes;
  if (const absl::StatusOr<Pin> table = Find(name, 0); table.ok()) {
    wanted += (*table)->live_rows * growth.bytes_per_row;
  } else if (!absl::IsNotFound(table.status())) {
    return table.status();
  }
  const auto fits = [&] { return wanted <= std::max<int64_t>(Room(), 0); };
  for (int round = 0; round < kReclaimRounds && !fits(); ++round) {
    if (!Reclaim(wanted)) break;
  }
  if (fits()) return absl::OkStatus();
  store::Charge charge = store_.NewCharge();
  return store_.Afford(charge, wanted, 0, [&] {
    return absl::StrCat("this shard's share of the write to the table ", Quoted(name));
  });
}

absl::StatusOr<Outcome> Registry::Try(Attempt& attempt) {
  std::vector<std::string> keys = {KeyOf(attempt.writes.front()->table)};
  for (const Write* each : attempt.writes) {
    if (!each->id.empty()) keys.push_back("id " + each->id);
  }
  for (store::SharedDatabase::Turn turn;;) {
    if (NeedsTurn(attempt)) {
      VR_ASSIGN_OR_RETURN(turn, store_.shared().TakeTurn(attempt.cancelled));
    }
    const store::Catalog::Claim claim = store_.catalog().Acquire(keys, &attempt.cancelled);
    if (!claim) return Cancelled();
    // Another server may have made a durable table of that name just now.
    if (turn || !NeedsTurn(attempt)) return TryClaimed(attempt);
  }
}

bool Registry::NeedsTurn(const Attempt& attempt) const {
  if (store_.shared().shared_database() == nullptr) return false;
  if (const TablePtr table = Lookup(attempt.writes.front()->table)) {
    const std::optional<Info> info = table->Describe();
    return !info || info->persistent;
  }
  return std::ranges::any_of(attempt.writes,
                             [](const Write* write) { return write->persist.value_or(true); });
}

absl::StatusOr<Outcome> Registry::TryClaimed(Attempt& attempt) {
  const Write& write = *attempt.writes.front();
  const bool alone = attempt.writes.size() == 1;
  for (const Write* each : attempt.writes) {
    const std::optional<store::Receipt> receipt = store_.receipts().Find(each->id);
    if (receipt) return alone ? Repeat(write, *receipt) : MustGoAlone();
    if (each->known_repeat) return alone ? store::ReceiptHasGone() : MustGoAlone();
  }
  const TablePtr table = Lookup(write.table);
  if (!table && write.verb != Verb::kUpsert) return NoSuchTable(write.table);
  if (write.verb == Verb::kDrop) return Drop(attempt, *table);
  Pin current;
  if (table) {
    VR_ASSIGN_OR_RETURN(current, table->versions.Find());
  }
  bool persistent = false;
  for (const Write* each : attempt.writes) {
    VR_ASSIGN_OR_RETURN(persistent, IsPersistent(*each, current));
  }

  const store::TableRecord old = table ? table->contents->record() : store::TableRecord();
  Plan plan(store_, attempt.writes, std::move(current), old);
  VR_RETURN_IF_ERROR(plan.Make());
  const store::TableEdit& edit = plan.edit();
  if (!alone && edit.table.schema != old.schema) return MustGoAlone();

  // A shard that could not follow would take the table from all of them, even for deletes.
  const store::Share share = store_.shared().share();
  if (share.count > 1) {
    std::vector<Growth> growth = plan.GrowthOfShards();
    growth[share.index] = {};  // Change sees to this one
    VR_RETURN_IF_ERROR(write.check_room(growth));
  }

  Outcome outcome = {{write.table, edit.table.rows, plan.fields(),
                      CostOf(plan.fields(), edit.table.rows, edit.table.text_bytes), persistent},
                     write.verb == Verb::kDelete ? std::ssize(edit.died) : 0};
  int64_t wanted = 0;
  const auto reserve = [&](Contents& contents, Contents::Allowance allowance, int64_t freed) {
    const auto [rows, text] = plan.born(share.index);
    wanted = rows * RowCost(plan.fields()) + text - freed;
    absl::Status room = contents.Afford(write.table, plan.fields(), rows, text, allowance);
    if (room.ok() || (freed == 0 && contents.waste() <= 0)) return room;
    return absl::Status(room.code(),
                        absl::StrCat(room.message(), "; without its dead rows, the table needs ",
                                     outcome.info.size_bytes, " bytes"));
  };
  const auto commit = [&]() -> absl::StatusOr<store::TableRecord> {
    VR_RETURN_IF_ERROR(MakeDurable(attempt, edit, outcome));
    store::TableRecord record = edit.table;
    record.version = outcome.info.version;
    if (edit.kind == Kind::kCreate) record.first_version = record.version;
    return record;
  };
  absl::Status status = Change(table, edit, persistent, /*despite_quota=*/false, reserve, commit);
  if (status.ok()) return outcome;
  if (absl::IsResourceExhausted(status) && !attempt.reached_database) attempt.room_wanted = wanted;
  return status;
}

absl::StatusOr<Outcome> Registry::Repeat(const Write& write, const store::Receipt& receipt) const {
  const store::TensorInfo& first = receipt.tensor;
  if (receipt.what != Summary(write) || first.shape.size() != kAnswerSize) {
    return absl::AlreadyExistsError(absl::StrCat(
        "another write with the write_id ", Quoted(write.id), " has been applied, as version ",
        first.version, " of \"", first.name, "\", and this call changed nothing"));
  }
  Outcome outcome = {{first.name,
                      first.shape[kRows],
                      {},
                      first.shape[kSizeBytes],
                      first.persistent,
                      first.version},
                     first.shape[kDeleted]};
  // Columns are only ever added, so they are known unless the table has been dropped since.
  const TablePtr table = Lookup(write.table);
  if (table && table->contents && table->contents->record().first_version <= first.version) {
    const std::vector<Field>& fields = table->contents->fields();
    outcome.info.fields.assign(
        fields.begin(), fields.begin() + std::min(first.shape[kColumns], std::ssize(fields)));
  }
  return outcome;
}

absl::StatusOr<Outcome> Registry::Drop(Attempt& attempt, const Table& table) {
  const std::string& name = attempt.writes.front()->table;
  Outcome outcome;
  outcome.info.persistent =
      table.contents ? table.contents->persistent() : store_.shared().database() != nullptr;
  VR_RETURN_IF_ERROR(MakeDurable(attempt, {Kind::kDrop, {name}}, outcome));
  Replace(name, nullptr);
  return outcome;
}

absl::StatusOr<bool> Registry::IsPersistent(const Write& write, const Pin& current) const {
  const bool can = store_.shared().database() != nullptr;
  const bool persistent = write.persist.value_or(current ? current->persistent : can);
  if (current && persistent != current->persistent) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the table \"", write.table, "\" is ", persistent ? "not " : "",
        "persistent, and stays so; leave persist out, or drop the table and make it anew"));
  }
  if (persistent && !can) {
    return absl::FailedPreconditionError(
        "persist is set, but this server keeps nothing on disk; start it with --data_dir");
  }
  if (!persistent && store_.shared().share().count > 1) {
    return absl::FailedPreconditionError(
        "persist is false, but shards get their rows from the database; leave it out");
  }
  return persistent;
}

// Sets the outcome's version, once the receipts are kept and what must be durable is.
absl::Status Registry::MakeDurable(Attempt& attempt, const store::TableEdit& edit,
                                   Outcome& outcome) {
  const bool durable = outcome.info.persistent;
  std::vector<store::Receipt> receipts;
  // Noted receipts may not be on the disk yet, and a repeat of theirs would undo this write.
  if (durable && edit.kind == Kind::kCreate) {
    store_.receipts().CollectUnsaved(edit.table.name, receipts);
  }
  for (const Write* write : attempt.writes) {
    if (!write->id.empty()) receipts.push_back(ReceiptOf(*write, outcome));
  }
  const auto qualified = [this](store::Receipt receipt) {
    receipt.tensor.name = store_.Qualified(receipt.tensor.name);
    return receipt;
  };

  attempt.reached_database = true;
  store::Database* const database = store_.shared().database();
  uint64_t& version = outcome.info.version;
  version = store_.shared().NextVersion();
  if (durable) {
    std::vector<store::Receipt> saved(receipts.size());
    std::ranges::transform(receipts, saved.begin(), qualified);
    store::TableEdit stored = edit;
    stored.table.name = store_.Qualified(edit.table.name);
    VR_ASSIGN_OR_RETURN(version, database->CommitTable(stored, saved, version));
    store_.shared().VersionAfter(version);
  }
  for (store::Receipt& receipt : receipts) {
    if (receipt.tensor.version == 0) receipt.tensor.version = version;
    if (!durable && database != nullptr) database->Note(qualified(receipt));
    store_.receipts().Add(receipt, /*saved=*/durable);
  }
  return absl::OkStatus();
}

}  // namespace vecreduce::table
