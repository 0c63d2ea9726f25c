#include "server/grpc/call.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "server/device/device.h"
#include "server/grpc/wire.h"

namespace vecreduce::rpc {
namespace {

using batch::Clock;
using metrics::Rejection;

constexpr absl::string_view kTurnedAway = "vecreduce/turned-away";

bool IsTurnedAway(const absl::Status& status) { return status.GetPayload(kTurnedAway).has_value(); }

Clock::time_point DeadlineOf(const grpc::ServerContext& context, Clock::time_point now) {
  const auto left = context.deadline() - std::chrono::system_clock::now();
  return left > std::chrono::years(10) ? Clock::time_point::max() : now + left;
}

Access AccessOf(const grpc::ServerContext& context, const Tokens& tokens) {
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end()) return Access::kNone;
  return tokens.Check({header->second.data(), header->second.size()});
}

// Spread out, so that callers who were turned away together do not come back together.
std::string PushbackMilliseconds() {
  thread_local unsigned turn = 0;
  return absl::StrCat(20 + (turn += 37) % 81);
}

}  // namespace

absl::Status NotServing(Phase phase) {
  return absl::UnavailableError(phase == Phase::kDraining
                                    ? "the server is shutting down; retry"
                                    : "the server has lost its device and will exit; retry");
}

absl::Status TurnedAway(absl::Status status) {
  if (absl::IsUnavailable(status)) status.SetPayload(kTurnedAway, {});
  return status;
}

absl::Status Resize(batch::Ticket& ticket, int64_t bytes) {
  if (bytes > ticket.bytes()) return TurnedAway(ticket.Grow(bytes - ticket.bytes()));
  if (ticket.bytes() - bytes > 8 * kCallBytes) ticket.ShrinkTo(bytes);
  return absl::OkStatus();
}

Lane::Lane(Shared& shared, std::unique_ptr<grpc::ServerCompletionQueue> queue)
    : shared_(shared),
      loop_(
          std::move(queue), [this] { EndStalledCalls(); },
          std::clamp<Clock::duration>(shared.services.stall_timeout / 4,
                                      std::chrono::milliseconds(10), std::chrono::seconds(1))) {}

void Lane::Finished(std::span<void* const> tags) {
  static const bool has_core_to_spare = device::HostCores() >= 4;
  if (loop_.IsCurrent() && has_core_to_spare) loop_.Linger();  // the job ran inside Submit
  loop_.Post(tags);
}

// Neither walk can delete a call: an unfinished one is held by its done event.
void Lane::Drain() {
  loop_.PostOnce([this] {
    for (Call* call : calls_) {
      if (!call->finished_) call->OnDrain();
    }
  });
}

void Lane::EndStalledCalls() {
  const auto now = Clock::now();
  for (Call* call : calls_) call->EndIfStalled(now);
}

Call::Call(Lane& lane) : lane_(lane) { ++lane_.shared().call_objects; }

Call::~Call() = default;

void Call::Release() {
  if (--holds_ > 0) return;
  Shared& shared = lane_.shared();
  if (accepted_) {
    lane_.calls_.erase(this);
    --shared.accepted_calls;
  }
  delete this;
  --shared.call_objects;
}

void* Call::Await(Event& event) {
  Hold();
  return &event;
}

void* Call::AwaitWrite() {
  write_due_ = Clock::now() + services().stall_timeout;
  return Await(write_);
}

void Call::Listen(const Method& method) {
  method_ = &method;
  context_.AsyncNotifyWhenDone(&done_);
  Hold();
  method.request(lane_, context_, stream_, arrival_);
}

void Call::HandleArrival(bool ok) {
  if (!ok) return;  // the server has shut down, and the done event will never come
  Hold();           // for the done event
  method_->replace(lane_);
  method_->metrics->Started();
  started_ = Clock::now();
  if (const absl::Status status = Accept(); !status.ok()) return Finish(status);
  OnStart();
}

absl::Status Call::Accept() {
  if (services().tokens) access_ = AccessOf(context_, *services().tokens);
  if (access_ == Access::kNone) {
    return Counted(absl::UnauthenticatedError(
        "no valid token; send one of the server's as `authorization: Bearer TOKEN`"));
  }
  if (access_ < method_->needs) {
    return Counted(absl::PermissionDeniedError("this call needs a write token, not a read token"));
  }
  if (const Phase phase = lane_.shared().phase; phase != Phase::kServing) {
    services().metrics.CountRejected(phase == Phase::kDraining ? Rejection::kDraining
                                                               : Rejection::kDeviceLost);
    return TurnedAway(NotServing(phase));
  }
  caller_ = std::hash<std::string>()(context_.peer());
  auto ticket = services().admission.Admit(caller_, kCallBytes);
  if (!ticket.ok()) return Counted(TurnedAway(ticket.status()));
  ticket_ = *std::move(ticket);
  deadline_ = DeadlineOf(context_, started_);
  accepted_ = true;
  ++lane_.shared().accepted_calls;
  lane_.calls_.insert(this);
  return absl::OkStatus();
}

absl::Status Call::Wanted() const {
  if (cancelled_.load(std::memory_order_relaxed)) return absl::CancelledError("cancelled");
  if (deadline_ != kNever && Clock::now() >= deadline_) {
    return absl::DeadlineExceededError("the deadline has passed");
  }
  return absl::OkStatus();
}

absl::Status Call::Counted(absl::Status status) const {
  metrics::Metrics& metrics = services().metrics;
  if (IsTurnedAway(status)) metrics.CountRejected(Rejection::kQueueFull);
  if (absl::IsResourceExhausted(status)) metrics.CountRejected(Rejection::kTooLarge);
  if (absl::IsUnauthenticated(status)) metrics.CountRejected(Rejection::kUnauthenticated);
  if (absl::IsPermissionDenied(status)) metrics.CountRejected(Rejection::kPermissionDenied);
  return status;
}

absl::Status Call::MissingRequest() const {
  if (read_stalled_) {
    return absl::DeadlineExceededError(
        absl::StrCat("no whole message came within --stall_timeout, which is ",
                     absl::FormatDuration(absl::FromChrono(services().stall_timeout))));
  }
  // The status is lost unless the client is still there, and then it has sent nothing.
  return absl::CancelledError("the call ended without a request");
}

void Call::Offload(WorkerPool& pool, std::function<void()> work, std::function<void()> then) {
  Hold();
  pool.Run([this, work = std::move(work), then = std::move(then)]() mutable {
    work();
    lane_.loop().PostOnce([this, then = std::move(then)] {
      then();
      Release();
    });
  });
}

void Call::Read(Patience patience) {
  if (patience == Patience::kStallTimeout) read_due_ = Clock::now() + services().stall_timeout;
  stream_.Read(&received_, Await(read_));
}

void Call::HandleRead(bool ok) {
  read_due_ = kNever;
  grpc::ByteBuffer message;
  message.Swap(&received_);
  if (!finished_ && !read_stalled_) OnRead(ok ? &message : nullptr);
}

void Call::Write(const grpc::ByteBuffer& message, bool more_follow) {
  grpc::WriteOptions options;
  if (more_follow) options.set_buffer_hint();
  stream_.Write(message, options, AwaitWrite());
}

void Call::WriteHeaders() { stream_.SendInitialMetadata(AwaitWrite()); }

void Call::HandleWrite(bool ok) {
  write_due_ = kNever;
  if (!finished_) OnWritten(ok);
}

void Call::Finish(const absl::Status& status) {
  RecordEnd(status.code());
  if (IsTurnedAway(status)) {
    context_.AddTrailingMetadata("grpc-retry-pushback-ms", PushbackMilliseconds());
  }
  stream_.Finish({static_cast<grpc::StatusCode>(status.code()), Presentable(status.message())},
                 AwaitWrite());
}

void Call::Finish(const grpc::ByteBuffer& reply) {
  RecordEnd(absl::StatusCode::kOk);
  stream_.WriteAndFinish(reply, grpc::WriteOptions(), grpc::Status::OK, AwaitWrite());
}

void Call::RecordEnd(absl::StatusCode code) {
  finished_ = true;
  const auto now = Clock::now();
  if (cancelled_ || code == absl::StatusCode::kCancelled) {
    // A client cancels at its own deadline, which is earlier than ours by the request's journey.
    constexpr auto kJourney = std::chrono::milliseconds(10);
    code = now + kJourney >= deadline_ ? absl::StatusCode::kDeadlineExceeded
                                       : absl::StatusCode::kCancelled;
  }
  method_->metrics->Handled(code, now - started_);
}

// IsCancelled may be asked only after this event.
void Call::HandleDone(bool /*ok*/) {
  if (finished_ || !context_.IsCancelled()) return;
  cancelled_ = true;
  OnCancelled();
}

void Call::EndIfStalled(Clock::time_point now) {
  if (now >= write_due_) {
    write_due_ = kNever;
    context_.TryCancel();  // a status could not get past the unread replies
  } else if (now >= read_due_ && !finished_) {
    read_due_ = kNever;
    read_stalled_ = true;
    OnRead(nullptr);
  }
}

}  // namespace vecreduce::rpc
