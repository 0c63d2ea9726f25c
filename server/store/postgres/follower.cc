#include "server/store/postgres/follower.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/namespaces.h"
#include "server/store/receipts.h"

namespace vecreduce::store::postgres {
namespace {

using namespace std::chrono_literals;

bool IsTable(const Key& key) { return key.kind == Key::Kind::kTable; }
const char* KindOf(const Key& key) { return IsTable(key) ? "table" : "tensor"; }

}  // namespace

absl::StatusOr<Database::Contents> Follower::List() {
  Database::Contents contents;
  VR_RETURN_IF_ERROR(snapshot_.Begin());
  VR_RETURN_IF_ERROR(snapshot_.KeepHistory());
  VR_ASSIGN_OR_RETURN(listed_, snapshot_.Items(0));
  VR_ASSIGN_OR_RETURN(contents.receipts, snapshot_.Receipts(0));
  for (const auto& [key, item] : listed_) {
    IsTable(key) ? contents.tables.push_back(item.table) : contents.tensors.push_back(item.tensor);
    held_[key] = item.version;
  }
  return contents;
}

std::string Follower::Start() {
  listed_.clear();
  NoteCommit(snapshot_.head());
  snapshot_.End();
  return store_id_ = snapshot_.store_id();
}

void Follower::NoteWrite(const Key& key, std::optional<uint64_t> version) {
  if (version) {
    held_[key] = *version;
  } else {
    held_.erase(key);
  }
  const std::lock_guard lock(mutex_);
  absent_.erase(key);
}

void Follower::NoteCommit(Head commit) {
  const std::lock_guard lock(mutex_);
  head_ = reached_ = commit;
}

Head Follower::head() const {
  const std::lock_guard lock(mutex_);
  return head_ == reached_ ? head_ : Head();
}

int64_t Follower::absent() const {
  const std::lock_guard lock(mutex_);
  return std::ssize(absent_);
}

bool Follower::LacksOtherThan(const std::set<Key>& keys) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(absent_, [&](const auto& each) { return !keys.contains(each.first); });
}

bool Follower::RecoveryIsDue() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(absent_, [](const auto& each) { return each.second.due <= Now(); });
}

std::optional<Follower::Retry> Follower::RetryOf(const Key& key) const {
  const std::lock_guard lock(mutex_);
  const auto found = absent_.find(key);
  return found == absent_.end() ? std::nullopt : std::optional(found->second);
}

// What has just become absent has freed its memory, which may be all that it needed.
absl::Status Follower::CatchUp(bool recover) {
  for (bool done = false; !done; recover = true) {
    VR_ASSIGN_OR_RETURN(done, Pass(recover));
  }
  return absl::OkStatus();
}

// Returns false if it must be followed by another.
absl::StatusOr<bool> Follower::Pass(bool recover) {
  const absl::Cleanup end = [this] { snapshot_.End(); };
  VR_RETURN_IF_ERROR(snapshot_.Begin());
  if (snapshot_.store_id() != store_id_) {
    return absl::FailedPreconditionError(
        "it now holds another store than the one that this server loaded; restore the old one, or "
        "restart the server to use the new one");
  }
  VR_ASSIGN_OR_RETURN(const bool same_history, snapshot_.Has(reached_));
  if (!same_history) {
    Forget();
    VR_RETURN_IF_ERROR(snapshot_.KeepHistory());
  }
  {
    const std::lock_guard lock(mutex_);
    reached_ = snapshot_.head();
  }
  stores_.VersionAfter(reached_.version);

  // Receipts come first, so that a retry is never refused because of its own first attempt.
  const uint64_t after = head_.version;
  VR_ASSIGN_OR_RETURN(const std::vector<Receipt> receipts, snapshot_.Receipts(after));
  for (const Receipt& receipt : receipts) stores_.Remember(receipt, /*saved=*/true);

  const bool all = recover || after < snapshot_.horizon();
  VR_ASSIGN_OR_RETURN(const auto items, snapshot_.Items(all ? 0 : after));
  std::set<Key> dropped;
  if (all) {
    for (const auto& [key, version] : held_) dropped.insert(key);
  } else {
    VR_ASSIGN_OR_RETURN(dropped, snapshot_.Dropped(after));
  }
  for (const Key& key : dropped) {
    if (held_.contains(key) && !items.contains(key)) VR_RETURN_IF_ERROR(Drop(key));
  }

  bool done = same_history;  // what was written during a load is read before a purge can take it
  for (const auto& [key, item] : items) {
    const Clock::Time began = Now();
    absl::Status status = Update(key, item, recover);
    if (status.ok()) continue;
    if (!snapshot_.open() && (absl::IsUnavailable(status) || absl::IsAborted(status)))
      return status;
    done = done && RetryOf(key).has_value();
    GiveUp(key, item, status, began);
    if (!snapshot_.open()) return false;
  }
  NoteCommit(reached_);
  return done;
}

// Memory may hold writes that the database has lost, so none of it can be trusted.
void Follower::Forget() {
  spdlog::warn(
      "loading everything anew: the database was restored or has failed over, or this server was "
      "away for longer than its history goes back");
  ++reloads_;
  NoteCommit({});
  for (Store* store : stores_.All()) store->receipts().ForgetSaved();
  const absl::Status why = absl::UnavailableError("it is being loaded anew");
  for (auto& [key, version] : held_) {
    version = 0;
    SetAbsent(key, nullptr, why);
    const std::lock_guard lock(mutex_);
    absent_[key] = {Now(), 0ns, why};
  }
}

absl::Status Follower::Update(const Key& key, const Item& item, bool recover) {
  const auto found = held_.find(key);
  const uint64_t held = found == held_.end() ? 0 : found->second;
  const std::optional<Retry> retry = RetryOf(key);
  if (held < item.rewritten || (retry && recover && retry->due <= Now())) return Load(key, item);
  if (held == item.version) return absl::OkStatus();
  if (retry) {
    held_[key] = item.version;
    SetAbsent(key, &item, retry->why);
    return absl::OkStatus();
  }
  const bool has_history = std::max(held, head_.version) >= snapshot_.horizon();
  return has_history ? Replay(key, item) : Load(key, item);
}

absl::Status Follower::Load(const Key& key, const Item& item) {
  auto [store, name] = stores_.Resolve(key.name);
  if (IsTable(key)) {
    TableEdit edit{TableEdit::Kind::kCreate, item.table,
                   [&](RowSink sink) { return snapshot_.Read(item, sink); }};
    edit.table.name = name;
    VR_RETURN_IF_ERROR(store.table_set()->Apply(edit));
  } else {
    TensorInfo tensor = item.tensor;
    tensor.name = name;
    VR_RETURN_IF_ERROR(store.Follow({name, Verb::kReplace}, tensor, tensor.shape[0],
                                    [&](ByteSink sink) { return snapshot_.Read(item, sink); }));
  }
  if (RetryOf(key) && held_[key] != 0) spdlog::info("the {} {} is back", KindOf(key), key.name);
  NoteWrite(key, item.version);
  return absl::OkStatus();
}

absl::Status Follower::Replay(const Key& key, const Item& item) {
  const std::pair<Store&, std::string> place = stores_.Resolve(key.name);
  if (IsTable(key)) {
    return snapshot_.Replay(item, held_[key], [&](TableEdit edit) {
      edit.table.name = place.second;
      VR_RETURN_IF_ERROR(place.first.table_set()->Apply(edit));
      held_[key] = edit.table.version;
      return absl::OkStatus();
    });
  }
  return snapshot_.Replay(
      item, held_[key],
      [&](TensorInfo tensor, std::vector<int64_t> at_rows, int64_t rows, const ByteSource& bytes) {
        tensor.name = place.second;
        Change change{.name = tensor.name,
                      .verb = at_rows.empty() ? Verb::kAppend : Verb::kOverwrite,
                      .at_rows = std::move(at_rows)};
        VR_RETURN_IF_ERROR(place.first.Follow(std::move(change), tensor, rows, bytes));
        held_[key] = tensor.version;
        return absl::OkStatus();
      });
}

absl::Status Follower::Drop(const Key& key) {
  auto [store, name] = stores_.Resolve(key.name);
  if (IsTable(key)) {
    VR_RETURN_IF_ERROR(store.table_set()->Apply({TableEdit::Kind::kDrop, {.name = name}}));
  } else {
    store.Set(name, {});
  }
  NoteWrite(key, std::nullopt);
  return absl::OkStatus();
}

// Without an `item` it keeps its description.
void Follower::SetAbsent(const Key& key, const Item* item, const absl::Status& why) {
  auto [store, name] = stores_.Resolve(key.name);
  const absl::Status answer = absl::UnavailableError(absl::StrCat(
      "the ", KindOf(key), " \"", name, "\" is in the database, but this server ",
      "does not hold it now; retry, or ask another server. The cause: ", why.message()));
  if (IsTable(key))
    return store.table_set()->SetAbsent(name, answer, item != nullptr ? &item->table : nullptr);
  Absence absence{answer, item != nullptr ? item->tensor : store.FindEntry(name).Info(name)};
  absence.tensor.name = name;
  store.Set(name, {.origin = Origin::kPersistent,
                   .absence = std::make_shared<const Absence>(std::move(absence))});
}

// Attempts take at most a tenth of the time, since calls may wait behind them.
void Follower::GiveUp(const Key& key, const Item& item, const absl::Status& why,
                      Clock::Time began) {
  SetAbsent(key, &item, why);
  held_[key] = item.version;
  Retry next{Now(), 0ns, why};
  if (const std::optional<Retry> last = RetryOf(key)) {
    if (last->pause == 0ns) {
      spdlog::error("cannot hold the {} {}, and will keep trying: {}", KindOf(key), key.name,
                    std::string(why.message()));
    }
    next.pause = std::clamp<std::chrono::nanoseconds>(2 * last->pause, 50ms, 2s);
    next.due += next.pause + 10 * (Now() - began);
  }
  const std::lock_guard lock(mutex_);
  absent_[key] = next;
}

}  // namespace vecreduce::store::postgres
