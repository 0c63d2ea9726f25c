#include "server/store/catalog.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/cancellation.h"

namespace vecreduce::store {
namespace {

// How soon a tensor that would have expired during a write is looked at again.
constexpr std::chrono::milliseconds kClaimedReprieve{10};

}  // namespace

TensorInfo InfoOf(const std::string& name, const Entry& entry) {
  return {name, entry.version->dtype, entry.version->shape, entry.origin == Origin::kPersistent};
}

absl::Status CheckWritable(absl::string_view name, Origin origin) {
  if (origin != Origin::kPreloaded) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "name \"", name, "\" was loaded from --preload_dir and is read-only; use another name"));
}

Catalog::Claim::Claim(Catalog& catalog, std::string name, Entry entry)
    : catalog_(catalog), name_(std::move(name)), entry_(std::move(entry)) {}

Catalog::Claim::~Claim() {
  const std::lock_guard lock(catalog_.mutex_);
  catalog_.UseLocked(name_);
  catalog_.claims_.erase(name_);
  catalog_.claim_released_.notify_all();
}

void Catalog::Claim::Publish(Entry entry) {
  const std::lock_guard lock(catalog_.mutex_);
  const auto slot = catalog_.slots_.find(name_);
  if (slot != catalog_.slots_.end() && slot->second.entry.version != entry_.version) return;
  catalog_.ExchangeLocked(name_, std::move(entry));  // entry_ still holds the old version
}

Catalog::Catalog() : expirer_([this] { ExpireUntilStopped(); }) {}

Catalog::~Catalog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  due_sooner_.notify_one();
  expirer_.join();
}

Entry Catalog::UseLocked(absl::string_view name) {
  const auto found = slots_.find(name);
  if (found == slots_.end()) return {};
  Slot& slot = found->second;
  if (slot.entry.ttl) slot.last_use = Clock::now();
  return slot.entry;
}

Entry Catalog::Use(absl::string_view name) {
  const std::lock_guard lock(mutex_);
  return UseLocked(name);
}

std::unique_ptr<Catalog::Claim> Catalog::Acquire(const std::string& name, bool persist,
                                                 const std::atomic<bool>& cancelled) {
  std::unique_lock lock(mutex_);
  if (!AwaitUnlessCancelled(claim_released_, lock, cancelled,
                            [&] { return !claims_.contains(name); })) {
    return nullptr;
  }
  claims_[name] = persist;
  return std::make_unique<Claim>(*this, name, UseLocked(name));
}

absl::Status Catalog::CheckStorableLocked(absl::string_view name) const {
  const auto slot = slots_.find(name);
  const Origin origin = slot == slots_.end() ? Origin::kMemory : slot->second.entry.origin;
  VR_RETURN_IF_ERROR(CheckWritable(name, origin));
  const auto claim = claims_.find(name);
  if (origin == Origin::kPersistent || (claim != claims_.end() && claim->second)) {
    return absl::FailedPreconditionError(
        absl::StrCat("output.store names \"", name,
                     "\", a persistent tensor; use another name, or Delete it first"));
  }
  return absl::OkStatus();
}

absl::Status Catalog::CheckStorable(absl::string_view name) const {
  const std::lock_guard lock(mutex_);
  return CheckStorableLocked(name);
}

absl::Status Catalog::StoreResults(std::span<std::pair<std::string, Entry>> results) {
  const std::lock_guard lock(mutex_);
  for (const auto& [name, entry] : results) VR_RETURN_IF_ERROR(CheckStorableLocked(name));
  for (auto& [name, entry] : results) entry = ExchangeLocked(name, std::move(entry));
  return absl::OkStatus();
}

std::vector<TensorInfo> Catalog::List() const {
  std::vector<TensorInfo> tensors;
  {
    const std::lock_guard lock(mutex_);
    tensors.reserve(slots_.size());
    for (const auto& [name, slot] : slots_) tensors.push_back(InfoOf(name, slot.entry));
  }
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  return tensors;
}

Entry Catalog::ExchangeLocked(const std::string& name, Entry entry) {
  Slot& slot = slots_[name];
  if (slot.entry.ttl) due_.erase({slot.due, name});
  std::swap(slot.entry, entry);
  if (!slot.entry.version) {
    slots_.erase(name);
  } else if (slot.entry.ttl) {
    slot.last_use = Clock::now();
    slot.due = slot.last_use + *slot.entry.ttl;
    const auto place = due_.emplace(slot.due, name).first;
    if (place == due_.begin()) due_sooner_.notify_one();
  }
  return entry;
}

std::vector<Entry> Catalog::TakeExpiredLocked(Clock::time_point now) {
  std::vector<Entry> expired;
  while (!due_.empty() && due_.begin()->first <= now) {
    const std::string name = std::move(due_.extract(due_.begin()).value().second);
    Slot& slot = slots_.at(name);
    slot.due = slot.last_use + slot.entry.ttl.value_or(Clock::duration::zero());
    if (claims_.contains(name)) slot.due = std::max(slot.due, now + kClaimedReprieve);
    if (slot.due > now) {
      due_.emplace(slot.due, name);
    } else {
      expired.push_back(ExchangeLocked(name, {}));
    }
  }
  return expired;
}

void Catalog::ExpireUntilStopped() {
  while (true) {
    std::vector<Entry> expired;  // outlives the lock
    std::unique_lock lock(mutex_);
    if (stopping_) return;
    expired = TakeExpiredLocked(Clock::now());
    if (!expired.empty()) continue;
    if (due_.empty()) {
      due_sooner_.wait(lock);
    } else {
      const Clock::time_point next = due_.begin()->first;
      due_sooner_.wait_until(lock, next);
    }
  }
}

}  // namespace vecreduce::store
