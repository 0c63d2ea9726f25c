#include "server/shard/scatter.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace vecreduce::shard {
namespace {

using batch::Clock;

constexpr auto kWatchPeriod = std::chrono::milliseconds(20);
// Well within the time for which table::Tables keeps a version.
constexpr auto kRemindPeriod = std::chrono::seconds(2);
// An answer is held as bytes, as a message, as cells, and in the reply.
constexpr int64_t kMemoryPerAnswerByte = 5;

}  // namespace

Cluster::Cluster(service::Service& service, Options options)
    : service_(service),
      options_(std::move(options)),
      counts_(std::make_shared<Counts>(std::vector<std::atomic<int64_t>>(shards()))),
      parts_(service),
      links_(options_, service.info().store_id(), service.limits().max_message_bytes),
      watcher_([this] { Watch(); }) {
  pthread_setname_np(watcher_.native_handle(), "shard-watch");
  for (int shard = 0; shard < shards(); ++shard) {
    if (std::cmp_equal(shard, options_.index)) continue;
    service.metrics().AddCounter(
        "vecreduce_peer_failures_total", "Calls that failed since a shard could not be asked.",
        {{"shard", absl::StrCat(shard)}},
        [counts = counts_, shard] { return counts->failures[shard].load(); });
  }
  service.metrics().AddCounter("vecreduce_shard_restarts_total",
                               "Calls that began again since a shard lacked their version.", {},
                               [counts = counts_] { return counts->restarts.load(); });
}

Cluster::~Cluster() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    changed_.notify_one();
  }
  watcher_.join();
}

std::function<void()> Cluster::Ask(int shard, const service::Caller& caller,
                                   std::shared_ptr<const std::string> part, Links::Done done) {
  if (std::cmp_not_equal(shard, options_.index)) {
    return links_.Ask(shard, caller.identity.authorization, caller.deadline, std::move(part),
                      std::move(done));
  }
  const std::weak_ptr<service::PartCall> call =
      parts_.Answer(caller, std::move(part), [done = std::move(done)](service::PartCall& own) {
        own.ticket = {};
        done({own.status, std::move(own.answer)});
      });
  return [call] {
    if (const auto running = call.lock()) running->Cancel();
  };
}

void Cluster::Watch() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    changed_.wait(lock, [this] { return stopping_ || !watched_.empty(); });
    changed_.wait_for(lock, kWatchPeriod, [this] { return stopping_; });
    const auto now = Clock::now();
    for (Scatter* scatter : watched_) scatter->Check(now);
  }
}

// The wait for one round. Once it is over, it leaves its scatter alone: late replies find that
// gone.
class Scatter::Wait : public std::enable_shared_from_this<Wait> {
 public:
  Wait(Scatter& scatter, Round round)
      : scatter_(scatter),
        round_(std::move(round)),
        cancels_(round_.size()),
        answers_(round_.size()) {}

  void Begin() {
    const std::lock_guard lock(mutex_);
    if (over_) return;
    // This shard comes last: its own work may take the core that would send the others theirs.
    for (size_t i = 1; i <= round_.size(); ++i) {
      const auto shard = static_cast<int>((scatter_.cluster_.options_.index + i) % round_.size());
      if (round_[shard] == nullptr) continue;
      ++missing_;
      Ask(shard, /*again=*/false);
    }
    if (missing_ == 0) End(absl::OkStatus());
  }

  void Fail(const absl::Status& why) {
    const std::lock_guard lock(mutex_);
    if (!over_) End(why);
  }

 private:
  void Ask(int shard, bool again) {
    cancels_[shard] = scatter_.cluster_.Ask(shard, scatter_.caller_, round_[shard],
                                            [self = shared_from_this(), shard, again](Reply reply) {
                                              self->Take(shard, again, std::move(reply));
                                            });
  }

  void Take(int shard, bool again, Reply reply) {
    const std::lock_guard lock(mutex_);
    if (over_) return;
    cancels_[shard] = nullptr;
    if (reply.status.ok()) {
      answers_[shard] = std::move(reply.answer);
      if (--missing_ == 0) End(absl::OkStatus());
      return;
    }
    // A new link may reach another replica, or the same one after its restart.
    if (reply.link_lost && !again) return Ask(shard, /*again=*/true);
    const Cluster& cluster = scatter_.cluster_;
    if (reply.link_lost) ++cluster.counts_->failures[shard];
    // A mistake in the request is the same on every shard.
    if (absl::IsInvalidArgument(reply.status) || absl::IsOutOfRange(reply.status) ||
        std::cmp_equal(shard, cluster.options_.index)) {
      return End(reply.status);
    }
    End({absl::IsCancelled(reply.status) ? absl::StatusCode::kUnavailable : reply.status.code(),
         absl::StrFormat("shard %d/%d at %s: %s", shard, cluster.shards(),
                         cluster.options_.peers[shard], reply.status.message())});
  }

  void End(const absl::Status& status) {
    over_ = true;
    for (const auto& cancel : std::exchange(cancels_, {})) {
      if (cancel) cancel();
    }
    round_.clear();
    scatter_.Later([&scatter = scatter_, status, answers = std::move(answers_)]() mutable {
      const absl::Status outcome = status.ok() ? scatter.Step(std::move(answers)) : status;
      if (!outcome.ok()) scatter.End(outcome);
    });
  }

  Scatter& scatter_;
  std::mutex mutex_;  // guards all below
  Round round_;
  std::vector<std::function<void()>> cancels_;
  std::vector<std::string> answers_;
  int missing_ = 0;
  bool over_ = false;
};

Scatter::Scatter(Cluster& cluster, const service::Caller& caller,
                 const std::atomic<bool>& cancelled, batch::Ticket& ticket)
    : cluster_(cluster),
      caller_{.identity = caller.identity,
              .connection = caller.connection,
              .deadline = caller.deadline},
      cancelled_(cancelled),
      ticket_(ticket) {
  const std::lock_guard lock(cluster_.mutex_);
  cluster_.watched_.insert(this);
  if (cluster_.watched_.size() == 1) cluster_.changed_.notify_one();
}

Scatter::~Scatter() {
  const std::lock_guard lock(cluster_.mutex_);
  cluster_.watched_.erase(this);
}

void Scatter::Later(std::function<void()> work) {
  cluster_.parts_.workers().Run(caller_.identity.space, std::move(work));
}

void Scatter::Run(Merge& merge, Done done) {
  merge_ = &merge;
  done_ = std::move(done);
  v1::Part reminder;
  if (leases_) reminder.set_lease(true);
  {
    const std::lock_guard lock(mutex_);
    reminder_ = merge.ToAll(reminder);
    remind_at_ = std::min(remind_at_, Clock::now() + kRemindPeriod);
  }
  Later([this] {
    if (const absl::Status status = Step({}); !status.ok()) End(status);
  });
}

absl::Status Scatter::Step(std::vector<std::string> answers) {
  if (cancelled_) return absl::CancelledError("cancelled");
  VR_RETURN_IF_ERROR(caller_.Wanted());
  // The merge may keep something of each round.
  int64_t bytes = 0;
  for (const std::string& answer : answers) bytes += kMemoryPerAnswerByte * std::ssize(answer);
  VR_RETURN_IF_ERROR(cluster_.service_.Counted(service::Resize(ticket_, ticket_.bytes() + bytes)));
  Answers parsed(answers.size());
  for (size_t i = 0; i < answers.size(); ++i) {
    if (!parsed[i].ParseFromString(std::exchange(answers[i], {}))) return Garbled();
  }
  VR_ASSIGN_OR_RETURN(Round round, merge_->Next(std::move(parsed)));
  if (round.empty()) {
    End(absl::OkStatus());
    return absl::OkStatus();
  }
  ticket_.ShrinkTo(ticket_.bytes() - bytes / 2);
  for (const auto& part : round) {
    if (part == nullptr || std::ssize(*part) <= cluster_.max_part_bytes()) continue;
    return absl::ResourceExhaustedError(
        absl::StrCat("what a shard must be asked takes ", part->size(),
                     " bytes, which --max_message_bytes has no room for; ask for less at a time"));
  }
  const auto wait = std::make_shared<Wait>(*this, std::move(round));
  {
    const std::lock_guard lock(mutex_);
    wait_ = wait;
  }
  wait->Begin();
  return absl::OkStatus();
}

void Scatter::End(const absl::Status& status) { std::exchange(done_, nullptr)(status); }

void Scatter::Check(Clock::time_point now) {
  const std::lock_guard lock(mutex_);
  const absl::Status wanted = cancelled_ ? absl::CancelledError("cancelled") : caller_.Wanted();
  if (!wanted.ok()) {
    if (wait_ != nullptr) wait_->Fail(wanted);
  } else if (now >= remind_at_) {
    remind_at_ = now + kRemindPeriod;
    for (int shard = 0; shard < std::ssize(reminder_); ++shard) {
      cluster_.Ask(shard, caller_, reminder_[shard], [](const Reply& /*reply*/) {});
    }
  }
}

}  // namespace vecreduce::shard
