#include "vecreduce/stream.h"

#include <condition_variable>
#include <deque>
#include <limits>
#include <map>
#include <mutex>
#include <thread>

#include "base/status_macros.h"
#include "client/cpp/connection.h"
#include "vecreduce/client.h"
#include "vecreduce/v1/reduction.grpc.pb.h"

namespace vecreduce::client {
namespace {

// Senders wait once this much is queued and not yet written.
constexpr size_t kMaxQueuedBytes = size_t{8} << 20;

absl::StatusOr<v1::StreamResponse> Unwrap(v1::StreamResponse reply) {
  if (!reply.has_error()) return reply;
  const auto code = static_cast<absl::StatusCode>(reply.error().code());
  return absl::Status(code == absl::StatusCode::kOk ? absl::StatusCode::kUnknown : code,
                      reply.error().message());
}

}  // namespace

// Reading and writing each have a thread. The server stops reading from a caller who leaves replies
// unread, so a write that held up reading would never end.
class Stream::Impl {
 public:
  Impl(const internal::Connection& connection, const internal::Attempts& attempts,
       const std::stop_token& stop)
      : stub_(v1::ReductionService::NewStub(connection.channel())),
        on_stop_(stop, [this] { context_.TryCancel(); }) {
    attempts.Prepare(context_);
    stream_ = stub_->Stream(&context_);
    const std::scoped_lock lock(mutex_);
    reader_ = std::thread([this] { Read(); });
  }

  ~Impl() {
    Cancel();
    reader_.join();
  }

  void Send(v1::StreamRequest message, Done done) {
    message.set_max_reply_bytes(std::numeric_limits<int>::max());
    const size_t bytes = message.ByteSizeLong();
    std::unique_lock lock(mutex_);
    if (std::this_thread::get_id() != reader_.get_id()) {
      room_.wait(lock, [this] { return queued_bytes_ < kMaxQueuedBytes || closing_ || broken_; });
    }
    if (closing_ || status_) {
      const absl::Status status = status_.value_or(absl::OkStatus());
      lock.unlock();
      return done(status.ok() ? absl::FailedPreconditionError("the stream is closed") : status);
    }
    message.set_id(++last_id_);
    unanswered_.emplace(last_id_, std::move(done));
    queued_bytes_ += bytes;
    queue_.push_back({std::move(message), bytes});
    work_.notify_one();
  }

  absl::Status Close() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    work_.notify_one();
    room_.notify_all();
    return Await(lock);
  }

  void Cancel() {
    context_.TryCancel();
    std::unique_lock lock(mutex_);
    Await(lock).IgnoreError();
  }

 private:
  struct Queued {
    v1::StreamRequest message;
    size_t bytes;
  };

  absl::Status Await(std::unique_lock<std::mutex>& lock) {
    ended_.wait(lock, [this] { return all_answered_; });
    return status_.value_or(absl::OkStatus());
  }

  void Write() {
    while (true) {
      std::unique_lock lock(mutex_);
      work_.wait(lock, [this] { return !queue_.empty() || closing_ || broken_; });
      if (broken_) return;
      if (queue_.empty()) break;
      const Queued next = std::move(queue_.front());
      queue_.pop_front();
      queued_bytes_ -= next.bytes;
      grpc::WriteOptions options;
      if (!queue_.empty()) options.set_buffer_hint();  // share a system call with the next
      lock.unlock();
      room_.notify_all();
      if (!stream_->Write(next.message, options)) return;
    }
    stream_->WritesDone();
  }

  void Read() {
    std::thread writer([this] { Write(); });
    for (v1::StreamResponse reply; stream_->Read(&reply);) {
      std::unique_lock lock(mutex_);
      const auto call = unanswered_.extract(reply.id());
      lock.unlock();
      if (call) call.mapped()(Unwrap(std::exchange(reply, {})));
    }
    {
      const std::scoped_lock lock(mutex_);
      broken_ = true;
    }
    work_.notify_one();
    room_.notify_all();
    writer.join();
    End(internal::FromGrpc(stream_->Finish()));
  }

  void End(absl::Status status) {
    std::unique_lock lock(mutex_);
    const std::map<uint64_t, Done> unanswered = std::exchange(unanswered_, {});
    if (status.ok() && (!closing_ || !unanswered.empty())) {
      status = absl::UnavailableError("the server ended the stream");
    }
    status_ = status;
    lock.unlock();
    for (const auto& [id, done] : unanswered) done(status);
    lock.lock();
    all_answered_ = true;
    ended_.notify_all();
  }

  const std::unique_ptr<v1::ReductionService::Stub> stub_;
  grpc::ClientContext context_;
  std::stop_callback<std::function<void()>> on_stop_;
  std::unique_ptr<grpc::ClientReaderWriter<v1::StreamRequest, v1::StreamResponse>> stream_;
  std::thread reader_;

  std::mutex mutex_;  // guards the rest
  std::condition_variable work_;
  std::condition_variable room_;
  std::condition_variable ended_;
  std::deque<Queued> queue_;
  size_t queued_bytes_ = 0;
  std::map<uint64_t, Done> unanswered_;
  uint64_t last_id_ = 0;
  bool closing_ = false;                // by the caller
  bool broken_ = false;                 // no more replies will come
  std::optional<absl::Status> status_;  // of the stream, once it has ended
  bool all_answered_ = false;
};

Stream::Stream(std::unique_ptr<Impl> impl, absl::Status may_write)
    : impl_(std::move(impl)), may_write_(std::move(may_write)) {}
Stream::Stream(Stream&& other) noexcept = default;
Stream& Stream::operator=(Stream&& other) noexcept = default;

Stream::~Stream() {
  if (impl_ != nullptr) impl_->Cancel();  // while callbacks can still use this stream
}

void Stream::Send(v1::StreamRequest message, Done done) {
  impl_->Send(std::move(message), std::move(done));
}

absl::Status Stream::Close() { return impl_->Close(); }

absl::StatusOr<Stream> Client::OpenStream(const CallOptions& options) const {
  CallOptions whole = options;
  whole.timeout = options.timeout.value_or(absl::InfiniteDuration());
  const internal::Attempts attempts(*connection_, whole);
  VR_RETURN_IF_ERROR(attempts.Check(/*writes=*/false));
  return Stream(std::make_unique<Stream::Impl>(*connection_, attempts, options.stop),
                attempts.Check(/*writes=*/true));
}

}  // namespace vecreduce::client
