#include "server/table/versions.h"

#include <algorithm>
#include <condition_variable>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace vecreduce::table {
namespace {

constexpr std::chrono::seconds kKeptOnceReplaced{3};
constexpr std::chrono::seconds kKeptOnceAskedFor{10};
constexpr std::chrono::seconds kLease{6};
// Of all the earlier snapshots of a table together, at some hundreds of bytes each.
constexpr int64_t kMostKeptColumns = 32'768;

}  // namespace

struct Versions::Readers {
  std::mutex mutex;  // guards the rest
  std::condition_variable changed;
  int64_t last_mark = 0;
  std::set<int64_t> marks;                 // of the snapshots that exist
  std::multiset<Clock::time_point> holds;  // when each began
  bool excluding = false;
};

Versions::Versions() : readers_(std::make_shared<Readers>()) {}

absl::StatusOr<Pin> Versions::Find(uint64_t version) {
  const std::lock_guard lock(mutex_);
  if (!absent_.ok()) return absent_;
  const Snapshot& now = *current_.pin;
  if (version == 0) return current_.pin;
  const auto earlier = earlier_.find(version);
  if (version != now.version && earlier == earlier_.end()) {
    if (const auto lease = leases_.find(version); lease != leases_.end()) return lease->second.pin;
    return absl::AbortedError(absl::StrCat("the table \"", now.name, "\" is at version ",
                                           now.version, ", and this server does not have version ",
                                           version, "; start again with the current one"));
  }
  Kept& kept = version == now.version ? current_ : earlier->second;
  kept.until = Clock::now() + kKeptOnceAskedFor;
  return kept.pin;
}

absl::StatusOr<Pin> Versions::Hold(uint64_t version) {
  std::unique_lock lock(readers_->mutex);
  readers_->changed.wait(lock, [this] { return !readers_->excluding; });
  const auto hold = readers_->holds.insert(Clock::now());
  lock.unlock();
  const std::shared_ptr<Pin> held(new Pin(), [readers = readers_, hold](const Pin* pin) {
    delete pin;
    const std::lock_guard releasing(readers->mutex);
    readers->holds.erase(hold);
    if (readers->holds.empty()) readers->changed.notify_all();
  });
  VR_ASSIGN_OR_RETURN(*held, Find(version));
  return Pin(held, held->get());
}

absl::Status Versions::Lease(uint64_t version) {
  VR_ASSIGN_OR_RETURN(const Pin held, Hold(version));
  const std::lock_guard lock(mutex_);
  VR_RETURN_IF_ERROR(absent_);
  leases_.try_emplace(version, Kept{held}).first->second.until = Clock::now() + kLease;
  return absl::OkStatus();
}

std::optional<Info> Versions::Describe() const {
  const std::lock_guard lock(mutex_);
  if (!current_.pin) return std::nullopt;
  const Snapshot& now = *current_.pin;
  return Info{now.name,    whole_rows_,    {now.columns.begin(), now.columns.end()},
              whole_cost_, now.persistent, now.version};
}

Versions::Usage Versions::usage() const {
  const std::lock_guard lock(mutex_);
  return usage_;
}

bool Versions::keeps_earlier() const {
  const std::lock_guard lock(mutex_);
  return !earlier_.empty();
}

void Versions::NoteUsage(const Contents& contents) {
  const Usage usage{contents.live_cost(), contents.waste(), contents.rows(), contents.live_rows(),
                    Clock::now()};
  const std::lock_guard lock(mutex_);
  usage_ = usage;
}

void Versions::Publish(const Contents& contents) {
  NoteUsage(contents);
  std::unique_lock marking(readers_->mutex);
  const int64_t mark = ++readers_->last_mark;
  readers_->marks.insert(mark);
  marking.unlock();
  const auto release = [readers = readers_, mark](const void* /*nothing*/) {
    const std::lock_guard lock(readers->mutex);
    readers->marks.erase(mark);
    readers->changed.notify_all();
  };
  Pin pin = contents.MakeSnapshot({nullptr, release});
  const store::TableRecord& record = contents.record();
  const int64_t cost = CostOf(contents.fields(), record.rows, record.text_bytes);

  std::vector<Pin> dropped;  // outlives the lock
  const std::lock_guard lock(mutex_);
  absent_ = absl::OkStatus();
  whole_rows_ = record.rows;
  whole_cost_ = cost;
  const Pin& last = dropped.emplace_back(std::exchange(current_.pin, std::move(pin)));
  if (!last || last->version == record.version) return;
  const Clock::time_point usual = Clock::now() + kKeptOnceReplaced;
  earlier_[last->version] = {last, std::max(std::exchange(current_.until, {}), usual)};
  // The oldest goes that nobody has asked for, or failing that the oldest.
  while (std::ssize(earlier_) * std::ssize(contents.fields()) > kMostKeptColumns) {
    auto oldest = std::ranges::find_if(
        earlier_, [&](const auto& each) { return each.second.until <= usual; });
    if (oldest == earlier_.end()) oldest = earlier_.begin();
    dropped.push_back(std::move(earlier_.extract(oldest).mapped().pin));
  }
}

void Versions::SetAbsent(absl::Status why) {
  Expire(Clock::time_point::max());
  Kept dropped;  // these outlive the lock
  std::map<uint64_t, Kept> ended;
  const std::lock_guard lock(mutex_);
  absent_ = std::move(why);
  usage_ = {};
  std::swap(current_, dropped);
  std::swap(leases_, ended);
}

int64_t Versions::Expire(Clock::time_point when) {
  const Clock::time_point usual = Clock::now() + kKeptOnceReplaced;
  std::vector<Pin> dropped;  // outlives the lock
  const std::lock_guard lock(mutex_);
  for (auto it = earlier_.begin(); it != earlier_.end();) {
    const auto each = it++;
    // One that a call still reads costs nothing to keep, and its caller may ask for it again.
    Kept& kept = each->second;
    if (kept.pin.use_count() > 1) kept.until = std::max(kept.until, usual);
    if (kept.until > when) continue;
    dropped.push_back(std::move(earlier_.extract(each).mapped().pin));
  }
  for (auto it = leases_.begin(); it != leases_.end();) {
    const auto each = it++;
    if (each->second.until > Clock::now()) continue;
    dropped.push_back(std::move(leases_.extract(each).mapped().pin));
  }
  return std::ssize(earlier_) + std::ssize(leases_);
}

int64_t Versions::MarkCurrent() const {
  const std::lock_guard lock(readers_->mutex);
  return readers_->last_mark;
}

bool Versions::AwaitEarlier(Clock::duration patience, std::optional<int64_t> mark) const {
  std::unique_lock lock(readers_->mutex);
  const int64_t first = mark.value_or(readers_->last_mark);
  return readers_->changed.wait_for(
      lock, patience, [&] { return readers_->marks.empty() || *readers_->marks.begin() >= first; });
}

bool Versions::ExcludeHolds(Clock::duration patience) {
  std::unique_lock lock(readers_->mutex);
  readers_->excluding = true;
  const auto& holds = readers_->holds;
  return holds.empty() || readers_->changed.wait_until(lock, *holds.begin() + patience,
                                                       [&] { return holds.empty(); });
}

void Versions::AdmitHolds() {
  const std::lock_guard lock(readers_->mutex);
  readers_->excluding = false;
  readers_->changed.notify_all();
}

}  // namespace vecreduce::table
