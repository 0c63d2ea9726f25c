// Decides which tasks run together, and when. It has no thread, lock or clock of its own.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <limits>
#include <list>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/batch/task.h"
#include "server/batch/turns.h"

namespace vecreduce::batch {

struct Policy {
  // A batch takes its first task whatever its size, and more while it stays within all of these.
  int64_t max_requests = 1024;
  int64_t max_bytes = int64_t{256} << 20;
  int64_t max_work_bytes = int64_t{8} << 30;
  // What one reading of a tensor serves. A few more would cost a whole reading of their own, and
  // had better share the next batch's.
  int64_t max_scan_queries = std::numeric_limits<int64_t>::max();

  // How long the first task of a batch that is not full waits for company.
  std::chrono::nanoseconds max_delay{0};

  // A task that reaches either is heavy.
  int64_t heavy_bytes = int64_t{64} << 20;
  int64_t heavy_work_bytes = int64_t{1} << 30;

  // Batches in flight. Heavy ones leave two of them free, and heavy ones and scans together one,
  // but each kind always gets at least one.
  int slots = 4;

  // Scans of one tensor run one at a time, so that calls gather for the next. But packing a large
  // batch takes long, and the device would stand idle meanwhile. So once this many calls wait, the
  // next may begin one scan's device time after the last did, to be ready as that ends. 0: never.
  int64_t min_overlapped_requests = 0;
};

// Heavy and light tasks of one key wait and run apart, so that light ones can pass. So do those of
// different namespaces, so that a quiet one's task never rides in a busy one's long batch.
struct QueueId {
  Key key;
  bool heavy = false;
  uint32_t space = 0;

  bool operator==(const QueueId&) const = default;
};

// Namespaces take turns, within a namespace its queues do, and within a queue its callers. One
// caller's tasks in a queue keep their order.
class Queues {
 public:
  explicit Queues(const Policy& policy) : policy_(policy) {}

  // The task must stay where it is until it comes out again.
  void Push(Task& task);

  // When Pop will next have something, unless more is pushed or released. It may be in the past,
  // and is Clock::time_point::max() if there is nothing to wait for.
  Clock::time_point NextDue() const;

  // Appends the next batch to `batch`, which is empty, and returns its queue for Release. Dead
  // tasks that it comes across go to `dead`, even if there is no batch.
  std::optional<QueueId> Pop(Clock::time_point now, std::vector<Task*>& batch,
                             std::vector<Task*>& dead);
  // The device has finished the queue's oldest batch, on which its kernels took `device_time`.
  void Release(const QueueId& id, std::chrono::nanoseconds device_time = {});

  // Appends what it removes. At Clock::time_point::max(), that is everything.
  void RemoveDead(Clock::time_point now, std::vector<Task*>& dead);

  void StopDelaying() { policy_.max_delay = {}; }

  int64_t waiting() const { return waiting_; }

 private:
  struct Queue {
    QueueId id;
    std::deque<uint64_t> turns;  // the callers that have something waiting
    absl::flat_hash_map<uint64_t, std::deque<Task*>> by_caller;
    int64_t requests = 0;
    int64_t bytes = 0;
    int64_t scan_queries = 0;
    Clock::time_point oldest;  // kept up only while there is a delay

    const Task& next() const { return *by_caller.at(turns.front()).front(); }
  };

  bool Blocked(const QueueId& id) const;
  Clock::time_point ScanDue(const Queue& queue) const;
  Clock::time_point Due(const Queue& queue) const;
  std::list<Queue>::iterator Next(Clock::time_point now);
  int64_t ScanWidth(const Queue& queue) const;
  void Fill(Queue& queue, Clock::time_point now, std::vector<Task*>& batch,
            std::vector<Task*>& dead);
  // A `sign` of 1 counts the task in, and -1 out.
  void Count(Queue& queue, const Task& task, int sign);
  // After removals: erases the queue if it is empty, and finds its oldest task if not.
  void Tidy(std::list<Queue>::iterator queue);

  Policy policy_;
  std::list<Queue> queues_;  // the one served longest ago first
  std::vector<QueueId> running_;
  Turns spaces_;

  // Of the tensor that was scanned last. Scans of several tensors overlap each other anyway.
  struct {
    QueueId id;
    Clock::time_point began;
    std::chrono::nanoseconds device_time{0};  // 0: not known yet
  } last_scan_;
  int64_t waiting_ = 0;
};

}  // namespace vecreduce::batch
