#include "server/store/memory/storage.h"

#include <algorithm>
#include <utility>

namespace vecreduce::store {

void Storage::lock_shared() {
  std::unique_lock lock(mutex_);
  if (!writing_) {
    ++readers_;
    return;
  }
  ++waiting_readers_;
  changed_.wait(lock, [this, before = writes_] { return writes_ != before; });
}

void Storage::unlock_shared() {
  const std::lock_guard lock(mutex_);
  if (--readers_ == 0 && writing_) changed_.notify_all();
}

void Storage::lock() {
  std::unique_lock lock(mutex_);
  writing_ = true;
  changed_.wait(lock, [this] { return readers_ == 0; });
}

void Storage::unlock() {
  const std::lock_guard lock(mutex_);
  writing_ = false;
  ++writes_;
  readers_ += std::exchange(waiting_readers_, 0);
  changed_.notify_all();
}

void Storage::AwaitOldVersions(const std::atomic<bool>& cancelled) {
  std::unique_lock lock(mutex_);
  while (versions_ > 1 && !cancelled) changed_.wait_for(lock, kPollPeriod);
}

// New readers wait meanwhile, as they would for the write.
bool Storage::AwaitQuiet(std::chrono::nanoseconds patience) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  std::unique_lock lock(mutex_);
  if (!changed_.wait_until(lock, deadline, [this] { return versions_ == 1; })) return false;
  writing_ = true;
  const bool quiet = changed_.wait_until(lock, deadline, [this] { return readers_ == 0; });
  lock.unlock();
  unlock();
  return quiet;
}

void Storage::Watch(Watcher& watcher) {
  const std::lock_guard lock(mutex_);
  watchers_.push_back(&watcher);
}

void Storage::Unwatch(Watcher& watcher) {
  const std::lock_guard lock(mutex_);
  std::erase(watchers_, &watcher);
}

Snapshot::Snapshot(std::shared_ptr<Storage> shared, DeviceRows memory, uint64_t version)
    : Version{memory.dtype(),    memory.shape(),
              memory.data(),     reinterpret_cast<const kernels::RowStats*>(memory.stats()),
              std::move(shared), version},
      rows(std::move(memory)) {
  const std::lock_guard lock(storage->mutex_);
  ++storage->versions_;
}

Snapshot::~Snapshot() {
  const std::lock_guard lock(storage->mutex_);
  if (--storage->versions_ == 1) storage->changed_.notify_all();
}

std::shared_ptr<const Snapshot> FirstVersion(const std::string& name, Draft draft,
                                             uint64_t version) {
  return std::make_shared<Snapshot>(std::make_shared<Storage>(name, std::move(draft.charge)),
                                    std::move(draft.rows), version);
}

// Every lease locks in the order of addresses, so leases that wait behind writers form no cycle.
ReadLease::ReadLease(std::span<const Pin> pins) {
  for (const Pin& pin : pins) {
    if (held_.empty() || held_.back() != pin->storage) held_.push_back(pin->storage);
  }
  std::sort(held_.begin(), held_.end());
  held_.erase(std::unique(held_.begin(), held_.end()), held_.end());
  for (const auto& storage : held_) storage->lock_shared();
}

void ReadLease::Release() {
  for (const auto& storage : held_) storage->unlock_shared();
  held_.clear();
}

}  // namespace vecreduce::store
