#include "server/grpc/call.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/status_macros.h"
#include "server/service/presentable.h"

namespace vecreduce::rpc {
namespace {

using batch::Clock;

Clock::time_point DeadlineOf(const grpc::ServerContext& context, Clock::time_point now) {
  const auto left = context.deadline() - std::chrono::system_clock::now();
  return left > std::chrono::years(10) ? Clock::time_point::max() : now + left;
}

absl::string_view HeaderOf(const grpc::ServerContext& context, const char* name) {
  const auto header = context.client_metadata().find(name);
  if (header == context.client_metadata().end()) return {};
  return {header->second.data(), header->second.size()};
}

// Spread out, so that callers who were turned away together do not come back together.
std::string PushbackMilliseconds() {
  thread_local unsigned turn = 0;
  return absl::StrCat(20 + (turn += 37) % 81);
}

}  // namespace

CallLoop::CallLoop(Shared& shared, std::unique_ptr<grpc::ServerCompletionQueue> queue)
    : shared_(shared),
      events_(
          std::move(queue), [this] { EndStalledCalls(); },
          std::clamp<Clock::duration>(shared.stall_timeout / 4, std::chrono::milliseconds(10),
                                      std::chrono::seconds(1))) {}

void CallLoop::Finished(std::span<void* const> tags) {
  if (events_.IsCurrent() && shared_.spare_core) events_.Linger();  // the job ran inside Submit
  events_.Post(tags);
}

// Neither walk can delete a call: an unfinished one is held by its done event.
void CallLoop::Drain() {
  events_.PostOnce([this] {
    for (Call* call : calls_) {
      if (!call->finished_) call->OnDrain();
    }
  });
}

void CallLoop::EndStalledCalls() {
  const auto now = Clock::now();
  for (Call* call : calls_) {
    call->EndIfRevoked();
    call->EndIfStalled(now);
  }
}

Call::Call(CallLoop& loop) : loop_(loop) { ++loop_.shared().call_objects; }

void Call::Release() {
  if (--holds_ > 0) return;
  Shared& shared = loop_.shared();
  if (accepted_) {
    loop_.calls_.erase(this);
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
  write_due_ = Clock::now() + loop_.shared().stall_timeout;
  return Await(write_);
}

void Call::Listen(const Route& route, CallLoop& loop) {
  Call& call =
      *(route.method.decode != nullptr ? NewOperationCall(loop)
        : route.method.open != nullptr ? NewSessionCall(loop)
        : route.method.request_type == &v1::StreamRequest::default_instance() ? NewStreamCall(loop)
                                                                              : NewPeerCall(loop));
  call.route_ = &route;
  call.context_.AsyncNotifyWhenDone(&call.done_);
  route.service.Request(route.index, call.context_, call.stream_, loop.events().queue(),
                        call.Await(call.arrival_));
}

void Call::HandleArrival(bool ok) {
  if (!ok) return;  // the server has shut down, and the done event will never come
  Hold();           // for the done event
  Listen(*route_, method().decode != nullptr ? loop_ : *loop_.next);
  method().calls->started.Add();
  started_ = Clock::now();
  if (const absl::Status status = Accept(); !status.ok()) return Finish(status);
  OnStart();
}

absl::Status Call::Accept() {
  caller_.identity =
      service().Identify(HeaderOf(context_, "authorization"), HeaderOf(context_, "traceparent"));
  caller_.address = context_.peer();
  caller_.connection = std::hash<std::string>()(caller_.address);
  caller_.deadline = DeadlineOf(context_, started_);
  VR_ASSIGN_OR_RETURN(ticket_, service().Admit(method(), caller_));
  accepted_ = true;
  ++loop_.shared().accepted_calls;
  loop_.calls_.insert(this);
  return absl::OkStatus();
}

absl::Status Call::MissingRequest() const {
  if (revoked_) return service::Revoked();
  if (read_stalled_) {
    return absl::DeadlineExceededError(
        absl::StrCat("no whole message came within --stall_timeout, which is ",
                     absl::FormatDuration(absl::FromChrono(loop_.shared().stall_timeout))));
  }
  // The status is lost unless the client is still there, and then it has sent nothing.
  return absl::CancelledError("the call ended without a request");
}

void Call::Offload(WorkerPool& pool, std::function<absl::Status()> work,
                   std::function<void(const absl::Status&)> then) {
  Hold();
  pool.Run(caller_.identity.space,
           [this, work = std::move(work), then = std::move(then)]() mutable {
             loop_.events().PostOnce([this, status = work(), then = std::move(then)] {
               then(status);
               Release();
             });
           });
}

void Call::CatchUp(std::function<void(const absl::Status&)> then) {
  Hold();
  service().CatchUp([this, then = std::move(then)](const absl::Status& status) mutable {
    loop_.events().PostOnce([this, status, then = std::move(then)] {
      then(status);
      Release();
    });
  });
}

void Call::Read(Patience patience) {
  if (patience == Patience::kStallTimeout) read_due_ = Clock::now() + loop_.shared().stall_timeout;
  Hold();  // the read takes it over
  loop_.events().TakeTurn(caller_.identity.space,
                          [this] { finished_ ? Release() : stream_.Read(&received_, &read_); });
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
  // From the pushback, clients know that even a write is safe to send again.
  if (service::IsTurnedAway(status)) {
    context_.AddTrailingMetadata("grpc-retry-pushback-ms", PushbackMilliseconds());
  }
  stream_.Finish(
      {static_cast<grpc::StatusCode>(status.code()), service::Presentable(status.message())},
      AwaitWrite());
}

void Call::Finish(const grpc::ByteBuffer& reply) {
  RecordEnd(absl::StatusCode::kOk);
  stream_.WriteAndFinish(reply, grpc::WriteOptions(), grpc::Status::OK, AwaitWrite());
}

void Call::RecordEnd(absl::StatusCode code) {
  finished_ = true;
  const auto now = Clock::now();
  if (caller_.cancelled || code == absl::StatusCode::kCancelled) {
    // A client cancels at its own deadline, which is earlier than ours by the request's journey.
    constexpr auto kJourney = std::chrono::milliseconds(10);
    code = now + kJourney >= caller_.deadline ? absl::StatusCode::kDeadlineExceeded
                                              : absl::StatusCode::kCancelled;
  }
  service().Record(method(), caller_, subject_, code, now - started_);
}

// IsCancelled may be asked only after this event.
void Call::HandleDone(bool /*ok*/) {
  if (finished_ || !context_.IsCancelled()) return;
  caller_.cancelled = true;
  OnCancelled();
}

void Call::EndIfRevoked() {
  if (finished_ || revoked_ || caller_.identity.StillValid().ok()) return;
  revoked_ = true;
  if (read_due_ != kNever) read_due_ = Clock::time_point::min();
  OnRevoked();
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
