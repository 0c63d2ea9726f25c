#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <utility>

#include "server/batch/turns.h"

namespace vecreduce::batch {

// Work that waits for its namespace's turn. Each one's keeps its order. It has no lock.
class FairQueue {
 public:
  using Work = std::function<void()>;

  bool empty() const { return queues_.empty(); }
  int64_t under_way(uint32_t space) const { return turns_.under_way(space); }

  void Push(uint32_t space, Work work) { queues_[space].push_back(std::move(work)); }

  // Whose turn it is. Some work must be waiting.
  uint32_t Next() const {
    const auto sooner = [this](auto& a, auto& b) { return turns_.Precedes(a.first, b.first); };
    return std::ranges::min_element(queues_, sooner)->first;
  }

  // Takes the namespace's oldest work, which is under way until End.
  Work Begin(uint32_t space) {
    const auto queue = queues_.find(space);
    Work work = std::move(queue->second.front());
    queue->second.pop_front();
    if (queue->second.empty()) queues_.erase(queue);
    turns_.Begin(space);
    return work;
  }
  void End(uint32_t space) { turns_.End(space); }

 private:
  std::map<uint32_t, std::deque<Work>> queues_;  // none is empty
  Turns turns_;
};

}  // namespace vecreduce::batch
