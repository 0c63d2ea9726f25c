// When and how the room of dead rows and of earlier versions comes back.
#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "base/status_macros.h"
#include "server/store/namespaces.h"
#include "server/table/registry.h"

namespace vecreduce::table {
namespace {

using Steady = Versions::Clock;

constexpr std::chrono::milliseconds kTendingPeriod{250};
// A table is compacted once one part in so many is dead: while it is written, and once it is idle.
constexpr int64_t kBusyParts = 5;
constexpr int64_t kIdleParts = 50;
constexpr std::chrono::seconds kIdleAfter{2};
// It then rests for this many times as long as that took, unless a write needs room.
constexpr int kRestFactor = 4;

// So small a table is copied even where there is no room, since its arrays could not shrink.
constexpr int64_t kAlwaysCopiedBytes = 2 * store::kMaxPooledBytes;
// A download may take any time, and writes and new downloads wait meanwhile.
constexpr std::chrono::seconds kPatienceWithHolds{1};

}  // namespace

void Registry::Touch(const TablePtr& table) {
  const std::lock_guard lock(mutex_);
  touched_.insert(table);
  if (std::exchange(tending_, true)) return;
  if (!tender_) tender_.emplace([this] { return Tend(); });
  tender_->Wake();
}

int64_t Registry::Room() const {
  return std::min(store_.quota() - store_.resident_bytes(),
                  store_.max_resident_bytes() - store_.shared().resident_bytes());
}

Clock::Time Registry::Tend() {
  std::unique_lock lock(mutex_);
  std::set<TablePtr> tables = std::exchange(touched_, {});
  lock.unlock();
  std::erase_if(tables, [this](const TablePtr& table) { return stopping_ || !Tend(*table); });
  lock.lock();
  touched_.insert(tables.begin(), tables.end());
  tending_ = !touched_.empty();
  return tending_ ? Clock::Steady().Now() + kTendingPeriod : store::Chore::kWhenWoken;
}

// Says whether the table will need it again even if nobody writes.
bool Registry::Tend(Table& table) {
  const std::lock_guard compacting(compacting_);
  const Steady::time_point now = Steady::now();
  const bool keeps_versions = table.versions.Expire(now) > 0;
  if (table.unsettled) {
    if (const std::optional<Info> info = table.versions.Describe()) {
      const store::Catalog::Claim claim = Claim(info->name);
      if (!Settle(table, {})) return true;
    }
  }
  const Versions::Usage usage = table.versions.usage();
  const auto dead_by = [&](int64_t parts) {
    return usage.waste * parts >= usage.live_cost + usage.waste ||
           (usage.rows - usage.live_rows) * parts > usage.rows;
  };
  const bool tight = Room() < usage.waste;
  if (usage.waste <= 0 || !(tight || dead_by(kIdleParts))) return keeps_versions;
  const bool urgent = dead_by(tight ? kIdleParts : kBusyParts);
  if (now >= table.resting_until && (urgent || now - usage.last_write >= kIdleAfter)) {
    Compact(table);
    table.resting_until = Steady::now() + kRestFactor * (Steady::now() - now);
  }
  return true;
}

bool Registry::Reclaim(int64_t wanted) {
  const int64_t room_before = Room();
  const std::lock_guard compacting(compacting_);  // one that is under way may be all it takes
  const std::vector<TablePtr> tables = All();
  const auto drop_earlier = [](Table& table) {
    table.versions.Expire(Steady::time_point::max());
    return table.versions.AwaitEarlier(kPatienceWithHolds);
  };
  int64_t waste = 0;
  for (const TablePtr& table : tables) {
    if (table->versions.keeps_earlier()) drop_earlier(*table);
    waste += table->versions.usage().waste;
  }
  if (waste <= 0 || Room() + waste < wanted) return Room() > room_before || Room() >= wanted;
  for (const TablePtr& table : tables) {
    if (table->versions.usage().waste <= 0) continue;
    Compact(*table);
    drop_earlier(*table);
    Touch(table);
  }
  return true;
}

void Registry::Compact(Table& table) {
  Pin from = table.versions.Find().value_or(nullptr);
  if (!from) return;
  const std::string name = from->name;
  const Versions::Usage usage = table.versions.usage();
  // A copy leaves half of the room to others.
  if (usage.live_cost <= std::max(kAlwaysCopiedBytes, Room() / 2) &&
      !absl::IsResourceExhausted(CompactByCopy(table, from, usage.live_cost))) {
    if (Room() < usage.live_cost + usage.waste) table.versions.Expire(Steady::time_point::max());
    return;
  }
  from.reset();
  CompactInPlace(table, name);
}

// Nobody waits for it but writes, and they only for its last step.
absl::Status Registry::CompactByCopy(Table& table, const Pin& from, int64_t cost) {
  const std::vector<int64_t> rows = from->ledger->LiveRows(*from);
  VR_ASSIGN_OR_RETURN(Contents copy, Contents::Copy(store_, *from, rows, cost, stopping_));
  const store::Catalog::Claim claim = Claim(from->name);
  VR_ASSIGN_OR_RETURN(const Pin current, table.versions.Find());
  if (!copy.CatchUp(*from, rows, *table.contents, *current)) {
    return absl::AbortedError("the table's columns have changed meanwhile");
  }
  table.contents = std::move(copy);
  table.unsettled = false;
  table.versions.Publish(*table.contents);
  return absl::OkStatus();
}

// Searches go on, but writes and downloads wait for it.
void Registry::CompactInPlace(Table& table, const std::string& name) {
  const store::Catalog::Claim claim = Claim(name);
  Versions& versions = table.versions;
  if (!table.contents) return;
  {
    const absl::Cleanup admit = [&] { versions.AdmitHolds(); };
    if (!versions.ExcludeHolds(kPatienceWithHolds)) return;
    versions.Expire(Steady::time_point::max());
    if (!versions.AwaitEarlier(kPatience)) return;
    absl::StatusOr<Contents> slid = table.contents->SlideDown(**versions.Find());
    if (absl::IsDataLoss(slid.status())) Fail(table, name, slid.status());
    if (!slid.ok()) return;
    table.contents = *std::move(slid);
    versions.Publish(*table.contents);
  }
  table.slid_at = versions.MarkCurrent();
  table.unsettled = true;
  Settle(table, kPatience);
}

// The snapshot from before a slide takes the memory behind the live rows for dead rows of its own.
bool Registry::Settle(Table& table, Steady::duration patience) {
  if (!table.unsettled) return true;
  if (!table.versions.AwaitEarlier(patience, table.slid_at)) return false;
  table.unsettled = false;
  if (table.contents) table.contents->Trim();
  return true;
}

}  // namespace vecreduce::table
