#include "server/batch/queues.h"

#include <algorithm>
#include <iterator>

namespace vecreduce::batch {
namespace {

bool TakesLong(const QueueId& id) { return id.heavy || id.key.scanned != nullptr; }

}  // namespace

void Queues::Push(Task& task) {
  const QueueId id{.key = task.demand.key,
                   .heavy = task.bytes >= policy_.heavy_bytes ||
                            task.demand.work_bytes >= policy_.heavy_work_bytes,
                   .space = task.space};
  auto queue = std::ranges::find(queues_, id, &Queue::id);
  if (queue == queues_.end()) queue = queues_.insert(queue, {.id = id, .oldest = task.arrival});
  std::deque<Task*>& tasks = queue->by_caller[task.caller];
  if (tasks.empty()) queue->turns.push_back(task.caller);
  tasks.push_back(&task);
  Count(*queue, task, 1);
}

bool Queues::Blocked(const QueueId& id) const {
  const auto leaves = [&](int free, auto is_of_kind) {
    return std::ranges::count_if(running_, is_of_kind) < std::max(policy_.slots - free, 1);
  };
  if (std::ssize(running_) >= policy_.slots) return true;
  if (id.heavy && !leaves(2, [](const QueueId& other) { return other.heavy; })) return true;
  return TakesLong(id) && !leaves(1, TakesLong);
}

Clock::time_point Queues::ScanDue(const Queue& queue) const {
  const auto scans = queue.id.key.scanned == nullptr ? 0 : std::ranges::count(running_, queue.id);
  if (scans == 0) return Clock::time_point::min();
  const bool overlap = scans == 1 && policy_.min_overlapped_requests > 0 &&
                       queue.requests >= policy_.min_overlapped_requests &&
                       last_scan_.id == queue.id && last_scan_.device_time.count() > 0;
  return overlap ? last_scan_.began + last_scan_.device_time : Clock::time_point::max();
}

Clock::time_point Queues::Due(const Queue& queue) const {
  if (Blocked(queue.id)) return Clock::time_point::max();
  const Clock::time_point scan_due = ScanDue(queue);
  if (policy_.max_delay.count() <= 0) return scan_due;
  const bool full = queue.requests >= policy_.max_requests || queue.bytes >= policy_.max_bytes ||
                    queue.scan_queries >= policy_.max_scan_queries || queue.next().demand.alone;
  return full ? scan_due : std::max(scan_due, queue.oldest + policy_.max_delay);
}

Clock::time_point Queues::NextDue() const {
  Clock::time_point due = Clock::time_point::max();
  for (const Queue& queue : queues_) {
    due = std::min(due, Due(queue));
    if (due == Clock::time_point::min()) break;
  }
  return due;
}

std::list<Queues::Queue>::iterator Queues::Next(Clock::time_point now) {
  auto next = queues_.end();
  for (auto queue = queues_.begin(); queue != queues_.end(); ++queue) {
    const bool sooner = next == queues_.end() || spaces_.Precedes(queue->id.space, next->id.space);
    if (sooner && Due(*queue) <= now) next = queue;
  }
  return next;
}

std::optional<QueueId> Queues::Pop(Clock::time_point now, std::vector<Task*>& batch,
                                   std::vector<Task*>& dead) {
  for (auto queue = Next(now); queue != queues_.end(); queue = Next(now)) {
    const QueueId id = queue->id;
    Fill(*queue, now, batch, dead);
    queues_.splice(queues_.end(), queues_, queue);
    Tidy(queue);
    if (batch.empty()) continue;
    running_.push_back(id);
    spaces_.Begin(id.space);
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
int64_t Queues::ScanWidth(const Queue& queue) const {
  const int64_t half = policy_.max_scan_queries / 2;
  const bool wide =
      queue.scan_queries >= half + half / 2 || queue.next().demand.scan_queries > half;
  return wide ? policy_.max_scan_queries : half;
}

void Queues::Fill(Queue& queue, Clock::time_point now, std::vector<Task*>& batch,
                  std::vector<Task*>& dead) {
  int64_t bytes = 0;
  int64_t work_bytes = 0;
  int64_t scan_queries = 0;
  const int64_t scan_width = ScanWidth(queue);
  const auto fits = [&](const Task& task) {
    return !task.demand.alone && !batch.front()->demand.alone &&
           std::ssize(batch) < policy_.max_requests && task.bytes <= policy_.max_bytes - bytes &&
           task.demand.work_bytes <= policy_.max_work_bytes - work_bytes &&
           task.demand.scan_queries <= scan_width - scan_queries;
  };
  while (!queue.turns.empty()) {
    const uint64_t caller = queue.turns.front();
    const auto tasks = queue.by_caller.find(caller);
    Task* task = tasks->second.front();
    if (task->Dead(now)) {
      dead.push_back(task);
    } else if (batch.empty() || fits(*task)) {
      batch.push_back(task);
      bytes += task->bytes;
      work_bytes += task->demand.work_bytes;
      scan_queries += task->demand.scan_queries;
    } else {
      return;  // it keeps its turn, and so opens the next batch
    }
    Count(queue, *task, -1);
    tasks->second.pop_front();
    queue.turns.pop_front();
    if (tasks->second.empty()) {
      queue.by_caller.erase(tasks);
    } else {
      queue.turns.push_back(caller);
    }
  }
}

void Queues::Count(Queue& queue, const Task& task, int sign) {
  queue.requests += sign;
  queue.bytes += sign * task.bytes;
  queue.scan_queries += sign * task.demand.scan_queries;
  waiting_ += sign;
}

void Queues::Tidy(std::list<Queue>::iterator queue) {
  if (queue->requests == 0) {
    queues_.erase(queue);
  } else if (policy_.max_delay.count() > 0) {
    queue->oldest = Clock::time_point::max();
    for (const auto& [caller, tasks] : queue->by_caller) {
      queue->oldest = std::min(queue->oldest, tasks.front()->arrival);
    }
  }
}

void Queues::Release(const QueueId& id, std::chrono::nanoseconds device_time) {
  running_.erase(std::ranges::find(running_, id));
  spaces_.End(id.space);
  if (id == last_scan_.id) last_scan_.device_time = device_time;
}

void Queues::RemoveDead(Clock::time_point now, std::vector<Task*>& dead) {
  for (auto next = queues_.begin(); next != queues_.end();) {
    const auto queue = next++;
    const auto remove_task = [&](Task* task) {
      if (!task->Dead(now)) return false;
      Count(*queue, *task, -1);
      dead.push_back(task);
      return true;
    };
    std::erase_if(queue->turns, [&](uint64_t caller) {
      std::deque<Task*>& tasks = queue->by_caller.at(caller);
      std::erase_if(tasks, remove_task);
      return tasks.empty() && queue->by_caller.erase(caller) > 0;
    });
    Tidy(queue);
  }
}

}  // namespace vecreduce::batch
