// Answers parts from the rows of this shard, whether a peer asks or this server itself.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "server/batch/worker_pool.h"
#include "server/service/service.h"
#include "server/service/shards.h"

namespace vecreduce::shard {

// A part waits for no peer, for no write's turn, and for no thread or memory that a call which
// waits for one may hold. So shards that are full of calls for each other still answer, or refuse.
class Parts {
 public:
  explicit Parts(service::Service& service) : service_(service) {}
  // Waits for those under way.
  ~Parts();

  // As service::Shards::Answer.
  std::shared_ptr<service::PartCall> Answer(const service::Caller& caller,
                                            std::shared_ptr<const std::string> part,
                                            service::PartCall::Done done);

  // For work that never waits.
  batch::WorkerPool& workers() { return workers_; }

 private:
  class Call;

  service::Service& service_;
  std::atomic<int64_t> under_way_ = 0;
  batch::WorkerPool waiters_{"shard-wait", 8};  // these may wait for the device
  batch::WorkerPool workers_{"shard-work", 4};
};

}  // namespace vecreduce::shard
