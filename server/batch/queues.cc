#include "server/batch/queues.h"

#include <algorithm>
#include <iterator>

namespace vecreduce::batch {
namespace {

bool TakesLong(const LaneId& id) { return id.heavy || id.key.scanned != nullptr; }

}  // namespace

void Queues::Push(Entry& entry) {
  const Task& task = *entry.task;
  const LaneId id{.key = task.demand.key,
                  .heavy = task.bytes >= policy_.heavy_bytes ||
                           task.demand.work_bytes >= policy_.heavy_work_bytes};
  const auto [found, is_new] = lane_by_id_.try_emplace(id);
  if (is_new) found->second = lanes_.insert(lanes_.end(), {.id = id, .oldest = entry.arrival});

  Lane& lane = *found->second;
  std::deque<Entry*>& entries = lane.by_caller[task.caller];
  if (entries.empty()) lane.turns.push_back(task.caller);
  entries.push_back(&entry);
  ++lane.requests;
  lane.bytes += task.bytes;
  lane.scan_queries += task.demand.scan_queries;
  ++waiting_;
}

bool Queues::Blocked(const LaneId& id) const {
  const auto leaves = [&](int free, auto is_of_kind) {
    return std::ranges::count_if(running_, is_of_kind) < std::max(policy_.slots - free, 1);
  };
  if (std::ssize(running_) >= policy_.slots) return true;
  if (id.heavy && !leaves(2, [](const LaneId& other) { return other.heavy; })) return true;
  return TakesLong(id) && !leaves(1, TakesLong);
}

Clock::time_point Queues::ScanDue(const Lane& lane) const {
  const auto scans = lane.id.key.scanned == nullptr ? 0 : std::ranges::count(running_, lane.id);
  if (scans == 0) return Clock::time_point::min();
  const bool overlap = scans == 1 && policy_.min_overlapped_requests > 0 &&
                       lane.requests >= policy_.min_overlapped_requests &&
                       last_scan_.id == lane.id && last_scan_.device_time.count() > 0;
  return overlap ? last_scan_.began + last_scan_.device_time : Clock::time_point::max();
}

Clock::time_point Queues::Due(const Lane& lane) const {
  if (Blocked(lane.id)) return Clock::time_point::max();
  const Clock::time_point scan_due = ScanDue(lane);
  if (policy_.max_delay.count() <= 0) return scan_due;
  const bool full = lane.requests >= policy_.max_requests || lane.bytes >= policy_.max_bytes ||
                    lane.scan_queries >= policy_.max_scan_queries ||
                    lane.by_caller.at(lane.turns.front()).front()->task->demand.alone;
  return full ? scan_due : std::max(scan_due, lane.oldest + policy_.max_delay);
}

Clock::time_point Queues::NextDue() const {
  Clock::time_point due = Clock::time_point::max();
  for (const Lane& lane : lanes_) {
    due = std::min(due, Due(lane));
    if (due == Clock::time_point::min()) break;
  }
  return due;
}

std::optional<LaneId> Queues::Pop(Clock::time_point now, std::vector<Entry*>& batch,
                                  std::vector<Entry*>& dead) {
  for (auto next = lanes_.begin(); next != lanes_.end();) {
    const auto lane = next++;
    if (Due(*lane) > now) continue;
    const LaneId id = lane->id;
    Fill(*lane, now, batch, dead);
    if (Tidy(lane)) lanes_.splice(lanes_.end(), lanes_, lane);
    if (batch.empty()) continue;
    running_.push_back(id);
    if (id.key.scanned != nullptr) {
      if (last_scan_.id != id) last_scan_ = {.id = id};
      last_scan_.began = now;
    }
    return id;
  }
  return std::nullopt;
}

// Up to half the most queries cost no more than reading the tensor. One more makes the scan about
// half as long again, which takes half as many queries again to pay for.
int64_t Queues::ScanWidth(const Lane& lane) const {
  const int64_t half = policy_.max_scan_queries / 2;
  const Task& first = *lane.by_caller.at(lane.turns.front()).front()->task;
  const bool wide = lane.scan_queries >= half + half / 2 || first.demand.scan_queries > half;
  return wide ? policy_.max_scan_queries : half;
}

void Queues::Fill(Lane& lane, Clock::time_point now, std::vector<Entry*>& batch,
                  std::vector<Entry*>& dead) {
  int64_t bytes = 0;
  int64_t work_bytes = 0;
  int64_t scan_queries = 0;
  const int64_t scan_width = ScanWidth(lane);
  const auto fits = [&](const Task& task) {
    return !task.demand.alone && !batch.front()->task->demand.alone &&
           std::ssize(batch) < policy_.max_requests && task.bytes <= policy_.max_bytes - bytes &&
           task.demand.work_bytes <= policy_.max_work_bytes - work_bytes &&
           task.demand.scan_queries <= scan_width - scan_queries;
  };
  while (!lane.turns.empty()) {
    const uint64_t caller = lane.turns.front();
    const auto entries = lane.by_caller.find(caller);
    Entry* entry = entries->second.front();
    if (entry->task->Dead(now)) {
      dead.push_back(entry);
    } else if (batch.empty() || fits(*entry->task)) {
      batch.push_back(entry);
      bytes += entry->task->bytes;
      work_bytes += entry->task->demand.work_bytes;
      scan_queries += entry->task->demand.scan_queries;
    } else {
      return;  // it keeps its turn, and so opens the next batch
    }
    Uncount(lane, *entry);
    entries->second.pop_front();
    lane.turns.pop_front();
    if (entries->second.empty()) {
      lane.by_caller.erase(entries);
    } else {
      lane.turns.push_back(caller);
    }
  }
}

void Queues::Uncount(Lane& lane, const Entry& entry) {
  --lane.requests;
  lane.bytes -= entry.task->bytes;
  lane.scan_queries -= entry.task->demand.scan_queries;
  --waiting_;
}

bool Queues::Tidy(Lanes::iterator lane) {
  if (lane->requests == 0) {
    lane_by_id_.erase(lane->id);
    lanes_.erase(lane);
    return false;
  }
  if (policy_.max_delay.count() > 0) {
    lane->oldest = Clock::time_point::max();
    for (const auto& [caller, entries] : lane->by_caller) {
      lane->oldest = std::min(lane->oldest, entries.front()->arrival);
    }
  }
  return true;
}

void Queues::Release(const LaneId& id, std::chrono::nanoseconds device_time) {
  running_.erase(std::ranges::find(running_, id));
  if (id == last_scan_.id) last_scan_.device_time = device_time;
}

template <typename Predicate>
void Queues::RemoveIf(Predicate predicate, std::vector<Entry*>& removed) {
  for (auto next = lanes_.begin(); next != lanes_.end();) {
    const auto lane = next++;
    const auto remove_entry = [&](Entry* entry) {
      if (!predicate(*entry->task)) return false;
      Uncount(*lane, *entry);
      removed.push_back(entry);
      return true;
    };
    std::erase_if(lane->turns, [&](uint64_t caller) {
      std::deque<Entry*>& entries = lane->by_caller.at(caller);
      std::erase_if(entries, remove_entry);
      return entries.empty() && lane->by_caller.erase(caller) > 0;
    });
    Tidy(lane);
  }
}

void Queues::RemoveDead(Clock::time_point now, std::vector<Entry*>& dead) {
  RemoveIf([now](const Task& task) { return task.Dead(now); }, dead);
}

void Queues::RemoveAll(std::vector<Entry*>& removed) {
  RemoveIf([](const Task& /*task*/) { return true; }, removed);
}

}  // namespace vecreduce::batch
