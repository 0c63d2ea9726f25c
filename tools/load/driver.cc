#include "tools/load/driver.h"

#ifdef __linux__
#include <sys/prctl.h>
#endif

#include <condition_variable>
#include <mutex>
#include <numeric>
#include <thread>

#include "base/status_macros.h"
#include "tools/load/link.h"

namespace vecreduce::load {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// How soon an idle worker notices the end of the run.
constexpr auto kTick = std::chrono::milliseconds(20);

}  // namespace

// One connection and the thread that polls it. At a fixed rate a second thread sends, because
// gRPC's own timers are only good to a millisecond.
class Driver::Worker final : public Link::Listener {
 public:
  Worker(const DriverOptions& options, const Workload& workload, const std::atomic<Phase>& phase,
         int index)
      : options_(options),
        workload_(workload),
        phase_(phase),
        index_(index),
        calls_((options.in_flight + options.connections - 1 - index) / options.connections),
        next_request_(index * workload.requests.size() / options.connections) {}

  absl::Status Connect(Link::Options options) {
    options.slots = static_cast<int>(calls_.size());
    VR_ASSIGN_OR_RETURN(link_, Link::Open(options, workload_, *this));
    return absl::OkStatus();
  }

  void Start(Clock::time_point start) {
    poller_ = std::jthread([this, start] { Run(start); });
  }

  void Join() {
    if (poller_.joinable()) poller_.join();
  }

  void AddTo(Tally& total) const {
    const std::scoped_lock lock(mutex_);
    total.Merge(tally_);
  }

  void OnAnswer(int slot, const absl::Status& status, int64_t reply_bytes) override {
    const Clock::time_point now = Clock::now();
    const Phase phase = phase_;
    {
      const std::scoped_lock lock(mutex_);
      if (phase != Phase::kWarmUp) Record(calls_[slot], status, reply_bytes, now, phase);
      if (Paced()) {
        if (free_.empty()) freed_.notify_one();
        free_.push_back(slot);
      }
    }
    if (!Paced() && phase != Phase::kDraining) Send(slot, now);
  }

 private:
  struct Call {
    Clock::time_point due;
    size_t request = 0;
  };

  bool Paced() const { return options_.rate > 0; }

  void Send(int slot, Clock::time_point due) {
    next_request_ = (next_request_ + 1) % workload_.requests.size();
    calls_[slot] = {due, next_request_};
    link_->Send(slot, next_request_);
  }

  void Record(const Call& call, const absl::Status& status, int64_t reply_bytes,
              Clock::time_point now, Phase phase) {
    if (!status.ok()) {
      Tally::Failures& failures = tally_.failures[status.code()];
      if (failures.count++ == 0) failures.example = std::string(status.message());
      return;
    }
    tally_.latency.Add(now - call.due);
    if (phase != Phase::kMeasuring) return;
    ++tally_.calls;
    tally_.bytes_sent += std::ssize(workload_.requests[call.request]);
    tally_.bytes_received += reply_bytes;
  }

  void Run(Clock::time_point start) {
    std::jthread pacer;
    if (Paced()) {
      pacer = std::jthread([this, start](const std::stop_token& stop) { Pace(start, stop); });
    } else {
      for (int slot = 0; slot < std::ssize(calls_); ++slot) Send(slot, Clock::now());
    }
    while (phase_ != Phase::kDraining) link_->Poll(kTick);
    pacer = {};

    link_->Close();
    const auto deadline = Clock::now() + absl::ToChronoNanoseconds(options_.grace);
    while (!link_->Finished() && Clock::now() < deadline) link_->Poll(kTick);
    link_->Cancel();
    while (!link_->Finished()) link_->Poll(kTick);
  }

  // The workers take turns: this one sends every `connections`-th call of the schedule.
  void Pace(Clock::time_point start, const std::stop_token& stop) {
#ifdef __linux__
    prctl(PR_SET_TIMERSLACK, 1);  // by default, each wake-up may be 50 µs late
#endif
    std::unique_lock lock(mutex_);
    free_.resize(calls_.size());
    std::iota(free_.begin(), free_.end(), 0);
    for (int64_t turn = index_; true; turn += options_.connections) {
      const Seconds offset(static_cast<double>(turn) / options_.rate);
      const auto due = start + std::chrono::duration_cast<Clock::duration>(offset);
      if (Clock::now() < due) freed_.wait_until(lock, stop, due, [] { return false; });
      freed_.wait(lock, stop, [this] { return !free_.empty(); });
      if (stop.stop_requested()) {
        const double overdue = Seconds(Clock::now() - due).count();
        tally_.unsent =
            static_cast<int64_t>(std::max(overdue, 0.0) * options_.rate) / options_.connections;
        return;
      }
      const int slot = free_.back();
      free_.pop_back();
      lock.unlock();
      Send(slot, due);
      lock.lock();
    }
  }

  const DriverOptions options_;
  const Workload& workload_;
  const std::atomic<Phase>& phase_;
  const int index_;
  std::vector<Call> calls_;  // by slot
  size_t next_request_;
  std::unique_ptr<Link> link_;

  mutable std::mutex mutex_;
  std::condition_variable_any freed_;
  std::vector<int> free_;  // guarded by mutex_
  Tally tally_;            // guarded by mutex_

  std::jthread poller_;  // last, so that it ends first
};

Driver::Driver() = default;

Driver::~Driver() { phase_ = Phase::kDraining; }

absl::StatusOr<std::unique_ptr<Driver>> Driver::Start(const DriverOptions& options,
                                                      const Workload& workload) {
  const Link::Options link = {options.address, options.client, options.streamed};
  VR_RETURN_IF_ERROR(Link::Probe(link, workload));
  std::unique_ptr<Driver> driver(new Driver());
  for (int i = 0; i < options.connections; ++i) {
    driver->workers_.push_back(std::make_unique<Worker>(options, workload, driver->phase_, i));
    VR_RETURN_IF_ERROR(driver->workers_.back()->Connect(link));
  }
  const Clock::time_point start = Clock::now();
  for (const auto& worker : driver->workers_) worker->Start(start);
  return driver;
}

void Driver::BeginMeasuring() {
  began_ = Clock::now();
  phase_ = Phase::kMeasuring;
}

double Driver::EndMeasuring() {
  phase_ = Phase::kDraining;
  return Seconds(Clock::now() - began_).count();
}

Tally Driver::Peek() const {
  Tally total;
  for (const auto& worker : workers_) worker->AddTo(total);
  return total;
}

Tally Driver::Finish() {
  for (const auto& worker : workers_) worker->Join();
  return Peek();
}

}  // namespace vecreduce::load
