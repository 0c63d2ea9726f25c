// Takes a Merge through its rounds: asks every shard, this one too, and waits with no thread.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "server/shard/links.h"
#include "server/shard/merge.h"
#include "server/shard/parts.h"

namespace vecreduce::shard {

class Scatter;

// All shards, as this one reaches them.
class Cluster {
 public:
  Cluster(service::Service& service, Options options);
  ~Cluster();

  service::Service& service() const { return service_; }
  const Options& options() const { return options_; }
  int shards() const { return static_cast<int>(options_.peers.size()); }
  Parts& parts() { return parts_; }
  int64_t max_part_bytes() const { return links_.max_part_bytes(); }
  void CountRestart() { ++counts_->restarts; }

 private:
  friend class Scatter;
  // Scrapes may outlast this.
  struct Counts {
    std::vector<std::atomic<int64_t>> failures;  // by shard
    std::atomic<int64_t> restarts = 0;
  };

  // As Links::Ask.
  std::function<void()> Ask(int shard, const service::Caller& caller,
                            std::shared_ptr<const std::string> part, Links::Done done);
  void Watch();

  service::Service& service_;
  const Options options_;
  const std::shared_ptr<Counts> counts_;
  Parts parts_;
  Links links_;

  std::mutex mutex_;  // guards the next two
  absl::flat_hash_set<Scatter*> watched_;
  bool stopping_ = false;
  std::condition_variable changed_;
  std::thread watcher_;
};

// One call's dealings with the shards. For as long as it lives, they keep the version of the table
// that it asked about last, however slow one of them or the call's client is.
class Scatter {
 public:
  using Done = std::function<void(const absl::Status&)>;

  // It copies `caller`, but for `cancelled`. That and `ticket`, which grows by the answers, must
  // outlive it.
  Scatter(Cluster& cluster, const service::Caller& caller, const std::atomic<bool>& cancelled,
          batch::Ticket& ticket);
  // Not during a Run.
  ~Scatter();

  // Calls `done` once, on another thread, which may destroy this. ABORTED says that a shard no
  // longer has the version. The first failure ends the run, and cancels the other shards' work.
  void Run(Merge& merge, Done done);

  // For a download: the shards keep the version even from compaction.
  void TakeLeases() { leases_ = true; }

  const service::Caller& caller() const { return caller_; }

 private:
  friend class Cluster;
  class Wait;

  void Later(std::function<void()> work);
  // Fails, or starts a round, or ends the run.
  absl::Status Step(std::vector<std::string> answers);
  void End(const absl::Status& status);
  void Check(batch::Clock::time_point now);

  Cluster& cluster_;
  const service::Caller caller_;
  const std::atomic<bool>& cancelled_;
  batch::Ticket& ticket_;
  Merge* merge_ = nullptr;
  Done done_;
  bool leases_ = false;

  std::mutex mutex_;  // guards all below, which the cluster's watcher reads
  std::shared_ptr<Wait> wait_;
  Round reminder_;
  batch::Clock::time_point remind_at_ = batch::Clock::time_point::max();
};

}  // namespace vecreduce::shard
