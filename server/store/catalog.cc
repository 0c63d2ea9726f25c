#include "server/store/catalog.h"

#include <algorithm>

namespace vecreduce::store {

Clock::Time Catalog::Expire() {
  const Guard guard = Lock();
  return due_.empty() ? Chore::kWhenWoken : due_.begin()->first;
}

Catalog::Guard Catalog::Lock() {
  Guard guard{.lock = std::unique_lock(mutex_)};
  if (due_.empty()) return guard;
  const Clock::Time now = clock_.Now();
  while (!due_.empty() && due_.begin()->first <= now) {
    const std::string name = std::move(due_.extract(due_.begin()).value().second);
    Listing& listing = listings_.at(name);
    listing.due = listing.last_use + *listing.entry.ttl;
    if (claimed_.contains(name)) listing.due = std::max(listing.due, now + kPollPeriod);
    if (listing.due > now) {
      due_.emplace(listing.due, name);
    } else {
      Replace(guard, name, {});
    }
  }
  return guard;
}

void Catalog::Replace(Guard& guard, const std::string& name, Entry entry) {
  Listing& listing = listings_[name];
  if (listing.entry.ttl) due_.erase({listing.due, name});
  guard.dropped.push_back(std::exchange(listing.entry, std::move(entry)));
  if (!listing.entry.version && !listing.entry.absence) {
    listings_.erase(name);
  } else if (listing.entry.ttl) {
    listing.last_use = clock_.Now();
    listing.due = listing.last_use + *listing.entry.ttl;
    const auto place = due_.emplace(listing.due, name).first;
    if (place == due_.begin()) expiry_.Wake();
  }
}

Entry Catalog::Use(absl::string_view name) {
  const Guard guard = Lock();
  const auto found = listings_.find(name);
  if (found == listings_.end()) return {};
  Listing& listing = found->second;
  if (listing.entry.ttl) listing.last_use = clock_.Now();
  return listing.entry;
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
    const auto found = listings_.find(name);
    if (found != listings_.end()) tensors.push_back(found->second.entry.Info(name));
  }
  if (!names.empty()) return tensors;
  for (const auto& [name, listing] : listings_) tensors.push_back(listing.entry.Info(name));
  guard.lock.unlock();
  std::ranges::sort(tensors, {}, &TensorInfo::name);
  return tensors;
}

}  // namespace vecreduce::store
