#include "tools/load/link.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <array>
#include <atomic>
#include <deque>
#include <limits>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "client/cpp/connection.h"

namespace vecreduce::load {
namespace {

using client::internal::Attempts;
using client::internal::Connection;
using client::internal::FromGrpc;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;
using std::chrono::system_clock;

constexpr auto kConnectPatience = std::chrono::seconds(10);

std::string MethodOf(const std::string& name) { return "/vecreduce.v1.ReductionService/" + name; }

// Borrows the bytes, so sending them copies nothing and touches no shared counter.
grpc::Slice Borrow(const std::string& bytes) {
  return {bytes.data(), bytes.size(), grpc::Slice::STATIC_SLICE};
}

class QueueLink : public Link {
 public:
  QueueLink(std::shared_ptr<const Connection> connection, const Workload& workload,
            Listener& listener)
      : connection_(std::move(connection)),
        stub_(connection_->channel()),
        workload_(workload),
        listener_(listener) {}

  ~QueueLink() override {
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  void Poll(std::chrono::milliseconds patience) final {
    void* tag = nullptr;
    bool ok = false;
    const auto next = queue_.AsyncNext(&tag, &ok, system_clock::now() + patience);
    if (next == grpc::CompletionQueue::GOT_EVENT) Handle(tag, ok);
  }

 protected:
  virtual void Handle(void* tag, bool ok) = 0;

  const std::shared_ptr<const Connection> connection_;
  grpc::GenericStub stub_;
  grpc::CompletionQueue queue_;
  const Workload& workload_;
  Listener& listener_;
};

class UnaryLink final : public QueueLink {
 public:
  UnaryLink(std::shared_ptr<const Connection> connection, const Workload& workload,
            Listener& listener, int slots)
      : QueueLink(std::move(connection), workload, listener),
        method_(MethodOf(workload.operation)),
        calls_(slots) {}

  void Send(int slot, size_t request) override {
    ++unanswered_;
    auto& call = calls_[slot];
    call = std::make_unique<Call>();
    call->slot = slot;
    Attempts(*connection_, {}).Prepare(call->context);
    const grpc::Slice bytes = Borrow(workload_.requests[request]);
    call->reader =
        stub_.PrepareUnaryCall(&call->context, method_, grpc::ByteBuffer(&bytes, 1), &queue_);
    call->reader->StartCall();
    call->reader->Finish(&call->reply, &call->status, call.get());
  }

  void Close() override {}

  void Cancel() override {
    for (const auto& call : calls_) {
      if (call != nullptr) call->context.TryCancel();
    }
  }

  bool Finished() override { return unanswered_ == 0; }

 private:
  struct Call {
    int slot = 0;
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader;
    grpc::ByteBuffer reply;
    grpc::Status status;
  };

  void Handle(void* tag, bool /*ok*/) override {
    const std::unique_ptr<Call> call = std::move(calls_[static_cast<Call*>(tag)->slot]);
    --unanswered_;
    listener_.OnAnswer(call->slot, FromGrpc(call->status),
                       static_cast<int64_t>(call->reply.Length()));
  }

  const std::string method_;
  std::vector<std::unique_ptr<Call>> calls_;
  std::atomic<int> unanswered_ = 0;
};

// A StreamRequest around a serialized call.
grpc::ByteBuffer Enclose(uint64_t id, int field, const std::string& call) {
  std::array<uint8_t, 32> head{};
  uint8_t* end =
      WireFormatLite::WriteUInt64ToArray(v1::StreamRequest::kIdFieldNumber, id, head.data());
  end = WireFormatLite::WriteInt64ToArray(v1::StreamRequest::kMaxReplyBytesFieldNumber,
                                          std::numeric_limits<int>::max(), end);
  end = WireFormatLite::WriteTagToArray(field, WireFormatLite::WIRETYPE_LENGTH_DELIMITED, end);
  end = CodedOutputStream::WriteVarint64ToArray(call.size(), end);
  const std::array slices = {grpc::Slice(head.data(), end - head.data()), Borrow(call)};
  return {slices.data(), slices.size()};
}

// The id and the outcome of a StreamResponse. An id of 0 belongs to no call.
std::pair<uint64_t, absl::Status> Skim(grpc::ByteBuffer& reply) {
  grpc::ProtoBufferReader reader(&reply);
  CodedInputStream in(&reader);
  uint64_t id = 0;
  absl::Status status;
  while (const uint32_t tag = in.ReadTag()) {
    const int field = WireFormatLite::GetTagFieldNumber(tag);
    bool read = false;
    if (field == v1::StreamResponse::kIdFieldNumber) {
      read = in.ReadVarint64(&id);
    } else if (field == v1::StreamResponse::kErrorFieldNumber) {
      v1::CallError error;
      read = WireFormatLite::ReadMessage(&in, &error);
      status = absl::Status(static_cast<absl::StatusCode>(error.code()), error.message());
    } else {
      read = WireFormatLite::SkipField(&in, tag);
    }
    if (!read) return {0, status};
  }
  return {id, status};
}

// A call's id is its slot plus one. A stream that ends early is opened again by the next Send.
class StreamLink final : public QueueLink {
 public:
  StreamLink(std::shared_ptr<const Connection> connection, const Workload& workload,
             Listener& listener, int slots)
      : QueueLink(std::move(connection), workload, listener), unanswered_(slots) {}

  void Send(int slot, size_t request) override {
    const std::scoped_lock lock(mutex_);
    if (stream_ == nullptr) Open();
    unanswered_[slot] = true;
    unsent_.push_back(Enclose(slot + 1, workload_.stream_field, workload_.requests[request]));
    Advance();
  }

  void Close() override {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
    if (stream_ != nullptr) Advance();
  }

  void Cancel() override {
    const std::scoped_lock lock(mutex_);
    if (stream_ != nullptr) context_->TryCancel();
  }

  bool Finished() override {
    const std::scoped_lock lock(mutex_);
    return stream_ == nullptr;
  }

 private:
  enum class Writing : uint8_t { kIdle, kBusy, kEnded };

  void Open() {
    context_ = std::make_unique<grpc::ClientContext>();
    Attempts(*connection_, {.timeout = absl::InfiniteDuration()}).Prepare(*context_);
    stream_ = stub_.PrepareCall(context_.get(), MethodOf("Stream"), &queue_);
    writing_ = Writing::kBusy;
    reading_ = true;
    half_closed_ = false;
    stream_->StartCall(&context_);
  }

  // Starts whatever may follow on the sending side. Tags are the addresses of members.
  void Advance() {
    if (writing_ != Writing::kIdle) return;
    if (!reading_) {
      writing_ = Writing::kEnded;
      stream_->Finish(&status_, &status_);
    } else if (half_closed_) {
      return;
    } else if (!unsent_.empty()) {
      writing_ = Writing::kBusy;
      grpc::WriteOptions options;
      if (unsent_.size() > 1) options.set_buffer_hint();  // share a system call with the next
      stream_->Write(unsent_.front(), options, &writing_);
      unsent_.pop_front();
    } else if (closing_) {
      writing_ = Writing::kBusy;
      half_closed_ = true;
      stream_->WritesDone(&writing_);
    }
  }

  void Handle(void* tag, bool ok) override {
    std::unique_lock lock(mutex_);
    if (tag == &status_) return OnEnd(lock);
    if (tag == &reply_ && ok) return OnReply(lock);
    if (tag == &reply_) {
      reading_ = false;
    } else {
      if (tag == &context_) stream_->Read(&reply_, &reply_);
      writing_ = Writing::kIdle;
      half_closed_ = half_closed_ || !ok;
    }
    Advance();
  }

  void OnReply(std::unique_lock<std::mutex>& lock) {
    const auto bytes = static_cast<int64_t>(reply_.Length());
    const auto [id, status] = Skim(reply_);
    reply_.Clear();
    stream_->Read(&reply_, &reply_);
    if (id == 0 || id > unanswered_.size() || !unanswered_[id - 1]) return context_->TryCancel();
    unanswered_[id - 1] = false;
    lock.unlock();
    listener_.OnAnswer(static_cast<int>(id - 1), status, bytes);
  }

  void OnEnd(std::unique_lock<std::mutex>& lock) {
    const absl::Status status =
        status_.ok() ? absl::UnavailableError("the server ended the stream") : FromGrpc(status_);
    const auto failed = std::exchange(unanswered_, std::vector<bool>(unanswered_.size()));
    unsent_.clear();
    stream_.reset();
    lock.unlock();
    for (int slot = 0; slot < std::ssize(failed); ++slot) {
      if (failed[slot]) listener_.OnAnswer(slot, status, 0);
    }
  }

  std::mutex mutex_;  // guards the rest
  std::unique_ptr<grpc::ClientContext> context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  std::vector<bool> unanswered_;
  std::deque<grpc::ByteBuffer> unsent_;
  grpc::ByteBuffer reply_;
  grpc::Status status_;
  Writing writing_ = Writing::kEnded;
  bool reading_ = false;
  bool half_closed_ = false;
  bool closing_ = false;
};

struct LastAnswer : Link::Listener {
  void OnAnswer(int /*slot*/, const absl::Status& answer, int64_t /*reply_bytes*/) override {
    status = answer;
  }
  absl::Status status;
};

}  // namespace

absl::Status Link::Probe(const Options& options, const Workload& workload) {
  VR_ASSIGN_OR_RETURN(const auto connection, Connection::Open(options.address, options.client));
  LastAnswer answer;
  UnaryLink link(connection, workload, answer, 1);
  link.Send(0, 0);
  // A call that is still running after this long has been accepted.
  const auto deadline = system_clock::now() + kConnectPatience;
  while (!link.Finished()) {
    if (system_clock::now() > deadline) link.Cancel();
    link.Poll(std::chrono::milliseconds(100));
  }
  const absl::Status& status = answer.status;
  if (!absl::IsUnavailable(status) && !absl::IsDeadlineExceeded(status) &&
      !absl::IsCancelled(status)) {
    return status;
  }
  if (connection->channel()->GetState(false) == GRPC_CHANNEL_READY) return absl::OkStatus();
  if (absl::IsDeadlineExceeded(status)) return absl::OkStatus();  // Open will find out
  return absl::UnavailableError(
      absl::StrCat("cannot reach ", options.address, ": ", status.message()));
}

absl::StatusOr<std::unique_ptr<Link>> Link::Open(const Options& options, const Workload& workload,
                                                 Listener& listener) {
  VR_ASSIGN_OR_RETURN(auto connection, Connection::Open(options.address, options.client));
  if (!connection->channel()->WaitForConnected(system_clock::now() + kConnectPatience)) {
    return absl::UnavailableError(absl::StrCat("cannot reach ", options.address));
  }
  if (options.streamed) {
    return std::make_unique<StreamLink>(std::move(connection), workload, listener, options.slots);
  }
  return std::make_unique<UnaryLink>(std::move(connection), workload, listener, options.slots);
}

}  // namespace vecreduce::load
