// The SharedDatabase on PostgreSQL: turns, commits, and the thread that keeps memory fresh.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/chore.h"
#include "server/store/postgres/follower.h"
#include "server/store/postgres/transaction.h"
#include "server/store/shared_database.h"

namespace vecreduce::store {
namespace postgres {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::nanoseconds kIdlePeriod = 250ms;  // between looks, when no call asks for one
constexpr std::chrono::nanoseconds kLostPeriod = 100ms;

// What callers are told. The cause may name hosts and users, so it goes to the log.
absl::Status Away() {
  return absl::UnavailableError(
      "the server cannot use its database now, and this call had no effect; retry");
}

absl::Status ForCaller(const absl::Status& status) {
  if (absl::IsCancelled(status)) return status;
  spdlog::warn("a write to --database failed: {}", std::string(status.message()));
  if (absl::IsUnknown(status)) {
    return absl::UnavailableError(
        "the server lost its database during the commit, so the write may or may not have taken "
        "effect; retry with the same write_id");
  }
  return absl::IsUnavailable(status) || absl::IsAborted(status) ? Away() : status;
}

class Replica final : public SharedDatabase {
 public:
  Replica(Address address, std::chrono::nanoseconds max_staleness, Share share, Namespaces& stores)
      : address_(std::move(address)),
        max_staleness_(max_staleness),
        follower_(address_, share, stores) {}

  ~Replica() override { stopping_ = true; }

  absl::StatusOr<Contents> List() override {
    if (const absl::Status status = SetUp(lookout_, address_); !status.ok()) {
      return absl::Status(status.code(), absl::StrCat("cannot use --database: ", status.message()));
    }
    fresh_at_ = Now();
    return follower_.List();
  }

  absl::Status Read(const std::string& name, ByteSink sink) override {
    return follower_.Read({Key::Kind::kTensor, name}, sink);
  }

  absl::Status ReadTable(const std::string& name, Share /*share*/, RowSink sink) override {
    return follower_.Read({Key::Kind::kTable, name}, sink);
  }

  // Much may have been written during the load.
  absl::StatusOr<std::string> BeginWriting() override {
    std::string id = follower_.Start();
    VR_RETURN_IF_ERROR(Refresh());
    started_ = true;
    for (Chore* chore : {&refreshing_, &touching_, &purging_}) chore->Wake();
    return id;
  }

  absl::StatusOr<Turn> TakeTurn(const std::atomic<bool>& cancelled) override {
    while (!turn_mutex_.try_lock_for(10ms)) {
      if (cancelled) return absl::CancelledError("the write was cancelled and had no effect");
    }
    Turn turn(this);
    if (lost_) return Away();
    std::unique_lock session(transaction_mutex_);
    const absl::StatusOr<Head> head = transaction_.Begin(cancelled);
    session.unlock();
    if (!head.ok()) return ForCaller(head.status());
    if (follower_.head() != *head) {
      const std::lock_guard lock(memory_mutex_);
      if (const absl::Status status = CatchUpTo(*head); !status.ok()) {
        return ForCaller(absl::UnavailableError(status.message()));
      }
    }
    base_ = *head;
    return turn;
  }

  absl::StatusOr<uint64_t> Commit(std::span<const Edit> edits, std::span<const Receipt> receipts,
                                  uint64_t least_version) override {
    std::vector<Effect> effects;
    effects.reserve(edits.size());
    for (const Edit& edit : edits) {
      effects.push_back({{Key::Kind::kTensor, edit.tensor.name},
                         /*drops=*/edit.verb == Verb::kDelete,
                         /*adds=*/edit.verb == Verb::kReplace || edit.verb == Verb::kAppend});
    }
    return Transact(effects, receipts, least_version, [&](uint64_t version) {
      for (Edit edit : edits) {
        edit.tensor.version = version;
        if (edit.tensor.first_version == 0) edit.tensor.first_version = version;
        VR_RETURN_IF_ERROR(transaction_.Write(edit));
      }
      return absl::OkStatus();
    });
  }

  absl::StatusOr<uint64_t> CommitTable(const TableEdit& edit, std::span<const Receipt> receipts,
                                       uint64_t least_version) override {
    const bool drops = edit.kind == TableEdit::Kind::kDrop;
    const Effect effect{{Key::Kind::kTable, edit.table.name}, drops, !drops && edit.born};
    return Transact({&effect, 1}, receipts, least_version, [&](uint64_t version) {
      TableEdit dated = edit;
      dated.table.version = version;
      if (edit.kind == TableEdit::Kind::kCreate) dated.table.first_version = version;
      return transaction_.Write(dated);
    });
  }

  // Such a write concerns this server's memory alone, and its receipt goes when that does.
  void Note(const Receipt& /*receipt*/) override {}

  bool IsFreshEnough() const override {
    return max_staleness_ > 0ns && Now() - fresh_at_.load() < max_staleness_;
  }

  void CatchUp(std::function<void(const absl::Status&)> done) override {
    if (lost_) return done(Away());  // or waiting calls would take the room of those that need none
    std::unique_lock lock(waiting_mutex_);
    waiting_.push_back(std::move(done));
    const bool first = waiting_.size() == 1;
    lock.unlock();
    if (first) refreshing_.Wake();
  }

  Health health() const override {
    return {!lost_, Now() - fresh_at_.load(), follower_.absent(), follower_.reloads()};
  }

 private:
  struct Effect {
    Key key;
    bool drops;
    bool adds;  // it may take more memory
  };

  void GiveUpTurn() override {
    if (committed_) follower_.NoteCommit(*std::exchange(committed_, std::nullopt));
    if (applying_) applying_.unlock();
    base_.reset();
    {
      const std::lock_guard lock(transaction_mutex_);
      transaction_.End();
    }
    turn_mutex_.unlock();
  }

  // A server that lacks something knows neither what quotas are left, nor that any server could
  // hold that and this write too.
  absl::Status CheckRoom(std::span<const Effect> effects) const {
    std::set<Key> keys;
    for (const Effect& effect : effects) keys.insert(effect.key);
    if (std::ranges::none_of(effects, &Effect::adds) || !follower_.LacksOtherThan(keys)) {
      return absl::OkStatus();
    }
    return absl::ResourceExhaustedError(
        "this server has no room for all that the database holds, so it adds nothing more; Delete "
        "tensors or tables, or raise --max_resident_bytes");
  }

  absl::StatusOr<uint64_t> Transact(std::span<const Effect> effects,
                                    std::span<const Receipt> receipts, uint64_t least_version,
                                    absl::FunctionRef<absl::Status(uint64_t)> write) {
    if (!base_) return absl::InternalError("a write came to the database without the turn");
    const Head base = *std::exchange(base_, std::nullopt);
    VR_RETURN_IF_ERROR(CheckRoom(effects));
    const uint64_t version = std::max(least_version, base.version + 1);
    const std::lock_guard session(transaction_mutex_);
    const auto commit = [&]() -> absl::StatusOr<Head> {
      VR_RETURN_IF_ERROR(write(version));
      VR_ASSIGN_OR_RETURN(const Head sealed, transaction_.Seal(receipts, version));
      // Memory moves on during a turn only if its session is lost, and may then wait for its
      // claims.
      if (!applying_.try_lock_for(address_.patience) || follower_.head() != base) {
        return absl::UnavailableError("the lock on writes was lost");
      }
      VR_RETURN_IF_ERROR(transaction_.Commit(sealed));
      return sealed;
    };
    const absl::StatusOr<Head> head = commit();
    if (!head.ok()) return ForCaller(head.status());
    for (const Effect& effect : effects) {
      follower_.NoteWrite(effect.key, effect.drops ? std::nullopt : std::optional(version));
    }
    committed_ = *head;
    return version;
  }

  // Needs `memory_mutex_`.
  absl::Status CatchUpTo(Head head) {
    return follower_.head() == head ? absl::OkStatus() : follower_.CatchUp(/*recover=*/false);
  }

  // Gives memory every write that was durable before now. When there is none, it takes one round
  // trip and no lock that a write holds.
  absl::Status Refresh() {
    const Clock::Time asked = Now();
    const Head before = follower_.head();
    VR_ASSIGN_OR_RETURN(const Head head, ReadHead(lookout_, /*in_transaction=*/false));
    if (head != before) {
      const std::lock_guard lock(memory_mutex_);
      VR_RETURN_IF_ERROR(CatchUpTo(head));
    }
    fresh_at_ = asked;
    return absl::OkStatus();
  }

  Clock::Time ServeWaiting() {
    if (!started_) return Chore::kWhenWoken;
    std::vector<std::function<void(const absl::Status&)>> served;
    {
      const std::lock_guard lock(waiting_mutex_);
      served.swap(waiting_);
    }
    const absl::Status status = stopping_ ? Away() : Refresh();
    const bool was_lost = lost_.exchange(!status.ok());
    const absl::Status answer = status.ok() ? status : Away();
    for (const auto& done : served) done(answer);
    if (stopping_) return Chore::kWhenWoken;

    if (!status.ok()) {
      const bool other_cause = std::exchange(last_failure_, status.code()) != status.code();
      if (!was_lost || other_cause || Now() >= next_complaint_) {
        spdlog::error("cannot use --database, and will keep trying: {}",
                      std::string(status.message()));
        next_complaint_ = Now() + 30s;
      }
      return Now() + kLostPeriod;
    }
    if (was_lost) spdlog::info("--database is back");
    if (follower_.RecoveryIsDue()) {
      if (const std::unique_lock turn(turn_mutex_, std::try_to_lock); turn) {
        const std::lock_guard lock(memory_mutex_);
        follower_.CatchUp(/*recover=*/true).IgnoreError();  // the next look tells what is wrong
      }
    }
    if (max_staleness_ == 0ns) return Now() + kIdlePeriod;
    return Now() + std::clamp<std::chrono::nanoseconds>(max_staleness_ / 4, 2ms, kIdlePeriod);
  }

  // A write's checks may take longer than other servers bear with a silent holder of the lock.
  Clock::Time Touch() {
    if (const std::unique_lock lock(transaction_mutex_, std::try_to_lock); lock && !stopping_) {
      transaction_.Touch();
    }
    return Now() + std::chrono::milliseconds(address_.patience) / 4;
  }

  Clock::Time Purge() {
    if (!started_ || stopping_) return Chore::kWhenWoken;
    if (lost_) return Now() + 1s;
    const absl::StatusOr<std::chrono::milliseconds> pause = purger_.Run(stopping_);
    if (!pause.ok()) {
      spdlog::warn("cannot erase deleted rows yet: {}", std::string(pause.status().message()));
    }
    return Now() + pause.value_or(kScrubPeriod);
  }

  const Address address_;
  const std::chrono::nanoseconds max_staleness_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> lost_ = false;  // the last look failed
  std::atomic<Clock::Time> fresh_at_;

  // Held by whoever changes durable memory: to catch up, or from a write's COMMIT until it has been
  // applied. So calls never wait for a write that is queuing for the lock or sending its rows.
  std::timed_mutex memory_mutex_;
  Follower follower_;

  std::timed_mutex turn_mutex_;  // guards the next three
  std::optional<Head> base_;     // what the turn's write was checked against
  std::optional<Head> committed_;
  std::unique_lock<std::timed_mutex> applying_{memory_mutex_, std::defer_lock};

  std::mutex transaction_mutex_;
  Transaction transaction_{address_};

  std::mutex waiting_mutex_;
  std::vector<std::function<void(const absl::Status&)>> waiting_;

  Connection lookout_{address_};  // this and the next two belong to `refreshing_`
  Clock::Time next_complaint_;
  absl::StatusCode last_failure_ = absl::StatusCode::kOk;
  Purger purger_{address_};
  Chore purging_{[this] { return Purge(); }};
  Chore touching_{[this] { return Touch(); }};
  Chore refreshing_{[this] { return ServeWaiting(); }};
};

// With the versions that the folder gave them, which callers may have kept.
absl::Status CopyContents(Database& folder, const Database::Contents& contents, Transaction& to) {
  for (const TensorInfo& tensor : contents.tensors) {
    const auto rows = [&](ByteSink sink) { return folder.Read(tensor.name, sink); };
    VR_RETURN_IF_ERROR(to.Write(Database::Edit{Verb::kReplace, tensor, {}, rows}));
    spdlog::info("sent the tensor {}", tensor.name);
  }
  for (const TableRecord& table : contents.tables) {
    const auto rows = [&](RowSink sink) { return folder.ReadTable(table.name, {}, sink); };
    VR_RETURN_IF_ERROR(to.Write(TableEdit{TableEdit::Kind::kCreate, table, rows}));
    spdlog::info("sent the table {}", table.name);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace postgres

absl::StatusOr<std::unique_ptr<SharedDatabase>> OpenPostgres(const std::string& url,
                                                             std::chrono::nanoseconds max_staleness,
                                                             Share share, Namespaces& stores) {
  VR_ASSIGN_OR_RETURN(postgres::Address address, postgres::Address::Parse(url));
  return std::make_unique<postgres::Replica>(std::move(address), max_staleness, share, stores);
}

absl::Status CopyToPostgres(const std::string& folder, const std::string& url) {
  VR_ASSIGN_OR_RETURN(const postgres::Address address, postgres::Address::Parse(url));
  if (std::error_code error; !std::filesystem::exists(folder + "/tensors.db", error)) {
    return absl::NotFoundError(absl::StrCat(folder, " is not a data folder: it has no tensors.db"));
  }
  VR_ASSIGN_OR_RETURN(const auto source, OpenDataFolder(folder, Clock::Steady()));
  VR_ASSIGN_OR_RETURN(Database::Contents contents, source->List());

  postgres::Transaction transaction(address);
  postgres::Connection& connection = transaction.connection();
  VR_RETURN_IF_ERROR(postgres::SetUp(connection, address));
  VR_ASSIGN_OR_RETURN(const postgres::Head base, transaction.Begin(/*cancelled=*/false));
  VR_ASSIGN_OR_RETURN(const int64_t taken,
                      connection.Integer("SELECT (SELECT count(*) FROM vecreduce.tensors) + "
                                         "(SELECT count(*) FROM vecreduce.tables)"));
  if (taken > 0) {
    return absl::FailedPreconditionError(
        "the database already holds tensors or tables, and was left as it is; use an empty one");
  }
  VR_RETURN_IF_ERROR(postgres::CopyContents(*source, contents, transaction));

  uint64_t last = base.version;
  for (const TensorInfo& tensor : contents.tensors) last = std::max(last, tensor.version);
  for (const TableRecord& table : contents.tables) last = std::max(last, table.version);
  std::vector<Receipt>& receipts = contents.noted;
  receipts.insert(receipts.end(), contents.receipts.begin(), contents.receipts.end());
  // No changes lead here from an earlier commit, so servers that are running must load anew.
  VR_RETURN_IF_ERROR(connection.Run("DELETE FROM vecreduce.commits"));
  VR_ASSIGN_OR_RETURN(const postgres::Head sealed, transaction.Seal(receipts, last + 1));
  VR_RETURN_IF_ERROR(transaction.Commit(sealed));
  spdlog::info("copied {} tensors and {} tables", contents.tensors.size(), contents.tables.size());
  return absl::OkStatus();
}

}  // namespace vecreduce::store
