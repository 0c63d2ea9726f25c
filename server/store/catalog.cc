#include "server/store/catalog.h"

#include <algorithm>

namespace vecreduce::store {

Catalog::Catalog(const Clock& clock)
    : clock_(clock),
      expiry_(
          [this] {
            const Guard guard = Lock();
            return due_.empty() ? Chore::kWhenWoken : due_.begin()->first;
          },
          clock) {}

Catalog::Guard Catalog::Lock() {
  Guard guard{.lock = std::unique_lock(mutex_)};
  if (due_.empty()) return guard;
  const Clock::Time now = clock_.Now();
  while (!due_.empty() && due_.begin()->first <= now) {
    const std::string name = std::move(due_.extract(due_.begin()).value().second);
    Slot& slot = slots_.at(name);
    slot.due = slot.last_use + *slot.entry.ttl;
    if (claimed_.contains(name)) slot.due = std::max(slot.due, now + kPollPeriod);
    if (slot.due > now) {
      due_.emplace(slot.due, name);
    } else {
      Replace(guard, name, {});
    }
  }
  return guard;
}

void Catalog::Replace(Guard& guard, const std::string& name, Entry entry) {
  Slot& slot = slots_[name];
  if (slot.entry.ttl) due_.erase({slot.due, name});
  guard.dropped.push_back(std::exchange(slot.entry, std::move(entry)));
  if (!slot.entry.version) {
    slots_.erase(name);
  } else if (slot.entry.ttl) {
    slot.last_use = clock_.Now();
    slot.due = slot.last_use + *slot.entry.ttl;
    const auto place = due_.emplace(slot.due, name).first;
    if (place == due_.begin()) expiry_.Wake();
  }
}

Entry Catalog::Use(absl::string_view name) {
  const Guard guard = Lock();
  const auto found = slots_.find(name);
  if (found == slots_.end()) return {};
  Slot& slot = found->second;
  if (slot.entry.ttl) slot.last_use = clock_.Now();
  return slot.entry;
}

Catalog::Claim Catalog::Acquire(std::vector<std::string> keys, const std::atomic<bool>* cancelled) {
  while (cancelled == nullptr || !*cancelled) {
    Guard guard = Lock();
    if (std::ranges::none_of(keys,
                             [&](const std::string& key) { return claimed_.contains(key); })) {
      claimed_.insert(keys.begin(), keys.end());
      return {this, Release{std::move(keys)}};
    }
    if (cancelled == nullptr) break;
    claim_released_.wait_for(guard.lock, kPollPeriod);
  }
  return nullptr;
}

void Catalog::Release::operator()(Catalog* catalog) const {
  const std::lock_guard lock(catalog->mutex_);
  for (const std::string& key : keys) catalog->claimed_.erase(key);
  catalog->claim_released_.notify_all();
}

void Catalog::Publish(const std::map<std::string, Entry>& entries) {
  Guard guard = Lock();
  for (const auto& [name, entry] : entries) Replace(guard, name, entry);
}

std::vector<TensorInfo> Catalog::List(const std::set<std::string>& names) {
  std::vector<TensorInfo> tensors;
  Guard guard = Lock();
  for (const std::string& name : names) {
    const auto found = slots_.find(name);
    if (found != slots_.end()) tensors.push_back(found->second.entry.Info(name));
  }
  if (!names.empty()) return tensors;
  for (const auto& [name, slot] : slots_) tensors.push_back(slot.entry.Info(name));
  guard.lock.unlock();
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  return tensors;
}

}  // namespace vecreduce::store
