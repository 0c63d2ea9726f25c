// The one path of every write: wait for its turn, check it, make it durable, apply it.
#include <algorithm>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/namespaces.h"
#include "server/store/receipts.h"
#include "server/store/rules.h"

namespace vecreduce::store {
namespace {

constexpr std::atomic<bool> kNeverCancelled = false;

// Receipt::what. Receipts on disk hold it, so its form is part of their format.
std::string Summary(const Write& write) {
  std::string what;
  for (const Change& change : write.changes) {
    absl::StrAppend(&what, std::string(1, static_cast<char>(change.verb)), " ", change.name, ";");
  }
  return absl::StrCat(what, write.basis);
}

// A write claims its tensors' names, and its id. No name has a space.
std::vector<std::string> KeysOf(const Write& write) {
  std::vector<std::string> keys;
  keys.reserve(write.changes.size() + 1);
  for (const Change& change : write.changes) keys.push_back(change.name);
  if (!write.id.empty()) keys.push_back("id " + write.id);
  return keys;
}

absl::Status AlreadyApplied(const Receipt& receipt) {
  return absl::AlreadyExistsError(absl::StrCat(
      "the write with the write_id \"", absl::Utf8SafeCHexEscape(receipt.id),
      "\" has been applied, as version ", receipt.tensor.version, " of \"", receipt.tensor.name,
      "\", and this call changed nothing; the first reply cannot be given again, since the call "
      "differs or its inputs have changed"));
}

}  // namespace

// One change on its way through a commit. All that can fail on a sound device comes before the
// disk, and the disk before anything that a reader can see.
class Store::Step {
 public:
  Step(Store& store, Change& change, Entry old, Entry planned)
      : store_(store), change_(change), old_(std::move(old)), new_(std::move(planned)) {}

  const std::string& name() const { return change_.name; }
  bool becomes_durable() const { return new_.persistent() && !old_.persistent(); }

  // Takes the device memory that Apply needs. Appended rows go behind the current version, where no
  // reader looks.
  absl::Status Prepare() {
    if (!appends() && change_.at_rows.empty()) return absl::OkStatus();
    if (overwrites() && new_.persistent() && store_.shared_.shared_database() != nullptr) {
      VR_RETURN_IF_ERROR(GetAwayFromReaders());
    }
    return store_.OnDevice([&](device::Workspace& workspace) {
      if (appends()) {
        longer_.emplace(old_.version->rows).Absorb(workspace, change_.draft->rows);
      } else {
        const auto at = std::as_bytes(std::span(change_.at_rows));
        at_rows_.emplace(store_.shared_.allocator(), DType::kInt64,
                         Shape{std::ssize(change_.at_rows)});
        workspace.Copy(at_rows_->data(), workspace.Borrow(at), at.size());
      }
      return absl::OkStatus();
    });
  }

  void Abandon() const {
    if (longer_) old_.version->rows.Trim();
  }

  // The tensor as it will be, but for its version.
  TensorInfo Outline() const {
    if (change_.verb == Verb::kDelete) return {.name = name()};
    const DeviceRows& rows = overwrites() ? old_.version->rows : NewRows();
    return {name(), rows.dtype(), rows.shape(), new_.persistent(),
            0,      new_.ttl,     new_.columns, new_.first_version};
  }

  // Adds what the database must do, if anything.
  void AddEdit(std::vector<Database::Edit>& edits) const {
    TensorInfo tensor = new_.persistent() ? Outline() : TensorInfo();
    tensor.name = store_.Qualified(name());
    if (new_.persistent()) {
      edits.push_back({appends() || overwrites() ? change_.verb : Verb::kReplace, std::move(tensor),
                       change_.at_rows, [this](ByteSink sink) { return PassNewRows(sink); }});
    } else if (old_.persistent()) {
      edits.push_back({Verb::kDelete, std::move(tensor)});
    }
  }

  // Returns the entry to publish. Fails only if the device does.
  absl::StatusOr<Entry> Apply(uint64_t version) {
    if (new_.first_version == 0) new_.first_version = version;
    if (overwrites()) {
      VR_RETURN_IF_ERROR(Overwrite(version));
      new_.version = old_.version;
    } else if (appends()) {
      const std::shared_ptr<Storage>& storage = old_.version->storage;
      storage->charge().GrowFrom(change_.draft->charge,
                                 DeviceRows::Cost(longer_->dtype(), longer_->shape()));
      new_.version = std::make_shared<Snapshot>(storage, *longer_, version);
    } else if (change_.draft) {
      new_.version = FirstVersion(name(), std::move(*change_.draft), version);
    }
    return new_;
  }

 private:
  bool appends() const { return change_.verb == Verb::kAppend && old_.version; }
  bool overwrites() const { return change_.verb == Verb::kOverwrite; }
  const DeviceRows& NewRows() const { return longer_ ? *longer_ : change_.draft->rows; }

  // Other servers and calls wait behind this write, so it cannot wait for slow readers as it would
  // on a server alone. It leaves the rows to them, and overwrites a copy.
  absl::Status GetAwayFromReaders() {
    using namespace std::chrono_literals;
    const Snapshot& old = *old_.version;
    if (old.storage->AwaitQuiet(500ms)) return absl::OkStatus();
    const auto copy = store_.Reserve(name(), old.dtype, old.shape, kDespiteQuota);
    if (!copy.ok()) return old.storage->AwaitQuiet(10s) ? absl::OkStatus() : copy.status();
    VR_RETURN_IF_ERROR(store_.OnDevice([&](device::Workspace& workspace) {
      if (old.rows.bytes() > 0) workspace.Copy((*copy)->rows.data(), old.data, old.rows.bytes());
      (*copy)->rows.Measure(workspace, 0);
      return absl::OkStatus();
    }));
    old_.version = FirstVersion(name(), std::move(**copy), old.number);
    return absl::OkStatus();
  }

  absl::Status PassNewRows(ByteSink sink) const {
    if (const std::optional<Draft::Sent>& sent = change_.draft->sent) {
      for (const std::vector<std::byte>& block : sent->blocks) VR_RETURN_IF_ERROR(sink(block));
      return absl::OkStatus();
    }
    constexpr int64_t kSliceBytes = int64_t{16} << 20;
    const int64_t end = NewRows().bytes();
    for (int64_t at = appends() ? old_.version->rows.bytes() : 0; at < end; at += kSliceBytes) {
      VR_RETURN_IF_ERROR(store_.OnDevice([&](device::Workspace& workspace) {
        return sink(NewRows().Download(workspace, at, std::min(kSliceBytes, end - at)));
      }));
    }
    return absl::OkStatus();
  }

  // The only step for which readers wait.
  absl::Status Overwrite(uint64_t version) const {
    return store_.OnDevice([&](device::Workspace& workspace) {
      Storage& storage = *old_.version->storage;
      const std::lock_guard lock(storage);
      old_.version->number = version;
      if (!at_rows_) return absl::OkStatus();
      store_.derived().NoteOverwrite(storage, change_.at_rows);
      for (Watcher* watcher : storage.watchers()) watcher->BeforeOverwrite(change_.at_rows);
      old_.version->rows.Scatter(workspace, NewRows(),
                                 reinterpret_cast<const int64_t*>(at_rows_->data()));
      workspace.Wait();
      return absl::OkStatus();
    });
  }

  Store& store_;
  Change& change_;
  Entry old_;
  Entry new_;
  std::optional<DeviceRows> longer_;   // the tensor with an append's rows
  std::optional<DeviceRows> at_rows_;  // an overwrite's, on the device
};

absl::StatusOr<Entry> Store::Check(const Change& change) {
  VR_RETURN_IF_ERROR(CheckChange(change));
  return Plan(change, catalog_.Use(change.name), shared_.database() != nullptr);
}

absl::Status Store::CheckNotApplied(const std::string& write_id) const {
  const std::optional<Receipt> receipt = receipts_->Find(write_id);
  return receipt ? AlreadyApplied(*receipt) : absl::OkStatus();
}

// An overwrite waits for the calls that pinned a shorter version, and one of those may be about to
// store a result under the same name. So it waits before it claims the name, under a second claim
// that only keeps appends from making more such versions.
absl::StatusOr<TensorInfo> Store::Commit(Write write, const std::atomic<bool>& cancelled) {
  std::vector<std::string> amended;
  for (const Change& change : write.changes) {
    if (change.amends()) amended.push_back("rows of " + change.name);
  }
  const Catalog::Claim rows_claim = catalog_.Acquire(std::move(amended), &cancelled);
  for (const Change& change : write.changes) {
    const Pin current = change.at_rows.empty() ? nullptr : Find(change.name);
    if (current) current->storage->AwaitOldVersions(cancelled);
  }
  for (SharedDatabase::Turn turn;;) {
    if (NeedsTurn(write)) {
      VR_ASSIGN_OR_RETURN(turn, shared_.TakeTurn(cancelled));
    }
    const Catalog::Claim claim = catalog_.Acquire(KeysOf(write), &cancelled);
    if (!claim) return absl::CancelledError("the write was cancelled and had no effect");
    // Another server may have made one of its names durable just now.
    if (turn || !NeedsTurn(write)) return CommitClaimed(std::move(write), turn != nullptr);
  }
}

// Deleting what does not exist counts too, so that every server knows a repeat of it.
bool Store::NeedsTurn(const Write& write) {
  if (shared_.shared_database() == nullptr) return false;
  return std::ranges::any_of(write.changes, [&](const Change& change) {
    const Entry old = catalog_.Use(change.name);
    if (old.persistent() || (change.verb == Verb::kDelete && !old.version)) return true;
    return Plan(change, old, /*has_database=*/true).value_or(Entry()).persistent();
  });
}

absl::Status Store::Follow(Change change, const TensorInfo& result, int64_t rows,
                           const ByteSource& bytes) {
  Shape shape = result.shape;
  shape[0] = rows;
  auto draft = Reserve(change.name, result.dtype, shape, kDespiteQuota);
  if (!draft.ok() && change.verb == Verb::kOverwrite) {
    draft = Reserve(change.name, result.dtype, shape, kOverwriteOverdraft);
  }
  VR_ASSIGN_OR_RETURN(change.draft, std::move(draft));
  VR_RETURN_IF_ERROR(Fill(*change.draft, bytes));

  const Catalog::Claim claim = catalog_.Acquire({change.name}, &kNeverCancelled);
  Entry old = catalog_.Use(change.name);
  const int64_t old_rows = result.shape[0] - (change.verb == Verb::kAppend ? rows : 0);
  if (change.amends() && (!old.version || old.version->shape[0] != old_rows)) {
    return absl::InternalError("the database's change does not fit the tensor in memory");
  }
  Step step(*this, change, std::move(old),
            {nullptr, Origin::kPersistent, std::nullopt, result.columns, result.first_version});
  if (absl::Status status = step.Prepare(); !status.ok()) {
    step.Abandon();
    return status;
  }
  VR_ASSIGN_OR_RETURN(Entry entry, step.Apply(result.version));
  catalog_.Publish({{change.name, std::move(entry)}});
  return absl::OkStatus();
}

void Store::Set(const std::string& name, Entry entry) {
  const Catalog::Claim claim = catalog_.Acquire({name}, &kNeverCancelled);
  catalog_.Publish({{name, std::move(entry)}});
}

std::optional<absl::StatusOr<TensorInfo>> Store::TryCommit(Write& write) {
  const Catalog::Claim claim = catalog_.Acquire(KeysOf(write), /*cancelled=*/nullptr);
  const auto may_wait = [&](const Change& change) {
    return change.verb != Verb::kStore || catalog_.Use(change.name).persistent();
  };
  if (!claim || std::ranges::any_of(write.changes, may_wait)) return std::nullopt;
  return CommitClaimed(std::move(write), /*has_turn=*/false);
}

// Needs the claim on KeysOf(write).
absl::StatusOr<TensorInfo> Store::CommitClaimed(Write write, bool has_turn) {
  if (std::optional<Receipt> receipt = receipts_->Find(write.id)) {
    if (receipt->what != Summary(write)) return AlreadyApplied(*receipt);
    const std::vector<TensorInfo> now = List({receipt->tensor.name});
    return !now.empty() && now[0].version == receipt->tensor.version ? now[0] : receipt->tensor;
  }
  if (write.known_repeat) return ReceiptHasGone();
  if (write.changes.empty()) return absl::StatusOr<TensorInfo>(absl::in_place);

  std::vector<Step> steps;
  for (Change& change : write.changes) {
    if (!change.draft && change.verb != Verb::kDelete) {
      return absl::InvalidArgumentError(
          "rows is missing; send at least one block, which may have no rows");
    }
    Entry old = catalog_.Use(change.name);
    VR_ASSIGN_OR_RETURN(Entry planned, Plan(change, old, shared_.database() != nullptr));
    steps.emplace_back(*this, change, std::move(old), std::move(planned));
    // Its rows were within the quota as they arrived, but other servers have written since.
    if (has_turn && change.draft && change.verb != Verb::kOverwrite && resident_bytes() > quota()) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "\"", change.name, "\" does not fit this namespace's quota, max_bytes=", quota(),
          ", beside what other servers have just written; Delete tensors or tables, or have the "
          "quota raised"));
    }
  }

  const absl::StatusOr<uint64_t> version = MakeDurable(write, steps, has_turn);
  if (!version.ok()) {
    for (const Step& step : steps) step.Abandon();
    return version.status();
  }

  TensorInfo first = steps.front().Outline();
  first.version = *version;
  std::map<std::string, Entry> entries;
  for (Step& step : steps) {
    VR_ASSIGN_OR_RETURN(entries[step.name()], step.Apply(*version));
  }
  catalog_.Publish(entries);
  return first;
}

// Returns the write's version, once its receipt is kept and what must be durable is.
absl::StatusOr<uint64_t> Store::MakeDurable(const Write& write, std::vector<Step>& steps,
                                            bool has_turn) {
  std::vector<Database::Edit> edits;
  std::vector<Receipt> receipts;
  for (Step& step : steps) {
    VR_RETURN_IF_ERROR(step.Prepare());
    step.AddEdit(edits);
    // Noted receipts may not be on the disk yet, and a repeat of theirs would undo this write.
    if (step.becomes_durable()) receipts_->CollectUnsaved(step.name(), receipts);
  }
  if (!write.id.empty()) {
    receipts.push_back({write.id, Summary(write), steps.front().Outline()});
    receipts.back().tensor.columns = nullptr;
  }

  Database* const database = shared_.database();
  const auto qualified = [this](Receipt receipt) {
    receipt.tensor.name = Qualified(receipt.tensor.name);
    return receipt;
  };
  uint64_t version = shared_.NextVersion();
  const bool durable = !edits.empty() || (has_turn && !receipts.empty());
  if (durable) {
    std::vector<Receipt> saved(receipts.size());
    std::ranges::transform(receipts, saved.begin(), qualified);
    VR_ASSIGN_OR_RETURN(version, database->Commit(edits, saved, version));
    shared_.VersionAfter(version);
  }
  if (!write.id.empty()) {
    receipts.back().tensor.version = version;
    if (!durable && database != nullptr) database->Note(qualified(receipts.back()));
  }
  for (const Receipt& receipt : receipts) receipts_->Add(receipt, /*saved=*/durable);
  return version;
}

}  // namespace vecreduce::store
