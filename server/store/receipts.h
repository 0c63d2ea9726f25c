// The receipts of the latest writes, by id.
#pragma once

#include <array>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/store/write.h"

namespace vecreduce::store {

// Thread-safe. Those that are saved in the database have a queue of their own, so that the others,
// which can be a hundred times as frequent, do not push them out.
class Receipts {
 public:
  void Add(const Receipt& receipt, bool saved) {
    const std::lock_guard lock(mutex_);
    std::deque<Receipt>& queue = queues_[saved ? 1 : 0];
    by_id_[receipt.id] = &queue.emplace_back(receipt);
    if (std::ssize(queue) <= kMaxReceipts) return;
    if (IsCurrent(queue.front())) by_id_.erase(queue.front().id);
    queue.pop_front();
  }

  // For when the database may have lost their writes.
  void ForgetSaved() {
    const std::lock_guard lock(mutex_);
    for (const Receipt& receipt : queues_[1]) {
      if (IsCurrent(receipt)) by_id_.erase(receipt.id);
    }
    queues_[1].clear();
  }

  std::optional<Receipt> Find(const std::string& id) const {
    const std::lock_guard lock(mutex_);
    const auto found = by_id_.find(id);
    return found == by_id_.end() ? std::nullopt : std::optional(*found->second);
  }

  // Adds to `receipts` the latest of the writes to `name` that are not saved.
  void CollectUnsaved(const std::string& name, std::vector<Receipt>& receipts) const {
    constexpr size_t kMost = 1000;
    const std::string word = " " + name + ";";
    const std::lock_guard lock(mutex_);
    for (auto it = queues_[0].rbegin(); it != queues_[0].rend() && receipts.size() < kMost; ++it) {
      if (it->what.find(word) != std::string::npos && IsCurrent(*it)) receipts.push_back(*it);
    }
  }

 private:
  // False of one that has been added again.
  bool IsCurrent(const Receipt& receipt) const {
    const auto found = by_id_.find(receipt.id);
    return found != by_id_.end() && found->second == &receipt;
  }

  mutable std::mutex mutex_;                   // guards the rest
  std::array<std::deque<Receipt>, 2> queues_;  // unsaved and saved, oldest first
  absl::flat_hash_map<std::string, const Receipt*> by_id_;
};

}  // namespace vecreduce::store
