// Unary calls. Blocking and asynchronous ones are the same state machine on different queues.
#include "vecreduce/client.h"

#include <grpcpp/alarm.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <condition_variable>
#include <limits>
#include <mutex>
#include <random>
#include <thread>
#include <unordered_map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "client/cpp/connection.h"

namespace vecreduce::client {
namespace internal {
namespace {

using Codec = grpc::SerializationTraits<google::protobuf::Message>;

// One call, through all of its attempts. It has one event at a time on `queue`, tagged `this`.
class UnaryCall {
 public:
  UnaryCall(const Connection& connection, const Exchange& exchange, const CallOptions& options,
            grpc::CompletionQueue& queue)
      : stub_(connection.channel()),
        attempts_(connection, options),
        exchange_(exchange),
        queue_(queue),
        status_(Encode()),
        on_stop_(options.stop, [this] { Cancel(); }) {}

  void Start() {
    const std::scoped_lock lock(mutex_);
    // A call that cannot be sent also ends through the queue, so that it has one way to end.
    if (!status_.ok()) return Wait(absl::ZeroDuration());
    Send();
  }

  // Handles the call's event. Returns whether the call is over.
  bool Proceed() {
    const std::scoped_lock lock(mutex_);
    if (alarm_ == nullptr) return OnReply();
    alarm_.reset();
    if (status_.ok() && cancelled_) status_ = absl::CancelledError("the call was cancelled");
    if (!status_.ok()) return true;
    Send();
    return false;
  }

  void Cancel() {
    const std::scoped_lock lock(mutex_);
    cancelled_ = true;
    if (context_ != nullptr) context_->TryCancel();
    if (alarm_ != nullptr) alarm_->Cancel();
  }

  const absl::Status& status() const { return status_; }

 private:
  absl::Status Encode() {
    VR_RETURN_IF_ERROR(attempts_.Check(exchange_.writes));
    const size_t bytes = exchange_.request->ByteSizeLong() + exchange_.addendum.size();
    if (bytes > std::numeric_limits<int>::max()) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "the request is ", bytes, " bytes, and a message holds 2 GiB; upload with Client::Put"));
    }
    bool owned = false;
    VR_RETURN_IF_ERROR(FromGrpc(Codec::Serialize(*exchange_.request, &request_, &owned)));
    if (exchange_.addendum.empty()) return absl::OkStatus();
    std::vector<grpc::Slice> slices;
    VR_RETURN_IF_ERROR(FromGrpc(request_.Dump(&slices)));
    slices.emplace_back(exchange_.addendum);
    request_ = grpc::ByteBuffer(slices.data(), slices.size());
    return absl::OkStatus();
  }

  void Send() {
    if (cancelled_) return Wait(absl::ZeroDuration());
    reader_.reset();  // it lives in the old context
    context_ = std::make_unique<grpc::ClientContext>();
    attempts_.Prepare(*context_);
    reader_ = stub_.PrepareUnaryCall(context_.get(), exchange_.method, request_, &queue_);
    reader_->StartCall();
    reader_->Finish(&reply_, &reply_status_, this);
  }

  void Wait(absl::Duration delay) {
    alarm_ = std::make_unique<grpc::Alarm>();
    alarm_->Set(&queue_, absl::ToChronoTime(absl::Now() + delay), this);
  }

  bool OnReply() {
    const absl::Status status = FromGrpc(reply_status_);
    if (const auto delay = attempts_.NextDelay(status, *context_)) {
      Wait(cancelled_ ? absl::ZeroDuration() : *delay);
      return false;
    }
    status_ = status.ok() ? FromGrpc(Codec::Deserialize(&reply_, exchange_.response)) : status;
    return true;
  }

  grpc::GenericStub stub_;
  Attempts attempts_;
  const Exchange exchange_;
  grpc::CompletionQueue& queue_;
  grpc::ByteBuffer request_;

  std::mutex mutex_;  // guards the rest
  absl::Status status_;
  bool cancelled_ = false;
  std::unique_ptr<grpc::ClientContext> context_;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader_;
  std::unique_ptr<grpc::Alarm> alarm_;  // set between attempts
  grpc::ByteBuffer reply_;
  grpc::Status reply_status_;

  std::stop_callback<std::function<void()>> on_stop_;  // last, since it may run at once
};

}  // namespace

// Straight from the system, since a seeded generator would repeat itself in a forked process.
std::string NewWriteId() {
  thread_local std::random_device random;
  std::string id;
  for (int i = 0; i < 4; ++i) absl::StrAppend(&id, absl::Hex(random(), absl::kZeroPad8));
  return id;
}

// The thread that drives a client's asynchronous calls. It starts with the first of them.
class Poller {
 public:
  using Done = std::function<void(const absl::Status&)>;

  explicit Poller(std::shared_ptr<const Connection> connection)
      : connection_(std::move(connection)) {}

  ~Poller() {
    CancelAll();
    queue_.Shutdown();
    if (thread_.joinable()) thread_.join();
  }

  void Start(const Exchange& exchange, const CallOptions& options, Done done) {
    auto owned = std::make_unique<UnaryCall>(*connection_, exchange, options, queue_);
    UnaryCall* call = owned.get();
    {
      const std::scoped_lock lock(mutex_);
      if (!thread_.joinable()) thread_ = std::thread([this] { Poll(); });
      if (closing_) call->Cancel();
      calls_.emplace(call, Pending{std::move(owned), std::move(done)});
      ++unfinished_;
    }
    call->Start();
  }

  // Returns once every callback has run, those of calls that callbacks start included.
  void CancelAll() {
    std::unique_lock lock(mutex_);
    closing_ = true;
    for (const auto& [call, pending] : calls_) call->Cancel();
    idle_.wait(lock, [this] { return unfinished_ == 0; });
  }

 private:
  struct Pending {
    std::unique_ptr<UnaryCall> call;
    Done done;
  };

  void Poll() {
    void* tag = nullptr;
    bool ok = false;
    while (queue_.Next(&tag, &ok)) {
      auto* call = static_cast<UnaryCall*>(tag);
      if (!call->Proceed()) continue;
      Finish(call);
      const std::scoped_lock lock(mutex_);
      if (--unfinished_ == 0) idle_.notify_all();
    }
  }

  void Finish(UnaryCall* call) {
    std::unique_lock lock(mutex_);
    const auto node = calls_.extract(call);
    lock.unlock();
    node.mapped().done(call->status());
  }

  const std::shared_ptr<const Connection> connection_;
  grpc::CompletionQueue queue_;

  std::mutex mutex_;  // guards the rest
  std::condition_variable idle_;
  std::unordered_map<UnaryCall*, Pending> calls_;
  int64_t unfinished_ = 0;  // `calls_`, and one whose callback is running
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace internal

absl::StatusOr<Client> Client::Connect(const std::string& address, ClientOptions options) {
  VR_ASSIGN_OR_RETURN(auto connection, internal::Connection::Open(address, std::move(options)));
  return Client(std::move(connection));
}

Client::Client(std::shared_ptr<const internal::Connection> connection)
    : connection_(std::move(connection)),
      poller_(std::make_unique<internal::Poller>(connection_)) {}

Client::Client(Client&& other) noexcept = default;
Client& Client::operator=(Client&& other) noexcept = default;

Client::~Client() {
  if (poller_ != nullptr) poller_->CancelAll();  // while callbacks can still use this client
}

absl::Status Client::Run(const internal::Exchange& exchange, const CallOptions& options) const {
  grpc::CompletionQueue queue;  // polled by the caller, which spares a hop between threads
  internal::UnaryCall call(*connection_, exchange, options, queue);
  call.Start();
  void* tag = nullptr;
  bool ok = false;
  while (queue.Next(&tag, &ok)) {
    if (call.Proceed()) queue.Shutdown();
  }
  return call.status();
}

void Client::Start(const internal::Exchange& exchange, const CallOptions& options,
                   std::function<void(const absl::Status&)> done) const {
  poller_->Start(exchange, options, std::move(done));
}

absl::StatusOr<v1::SimilarityResponse> Client::Search(v1::Tensor queries, v1::Tensor corpus, int k,
                                                      v1::Metric metric,
                                                      const CallOptions& options) const {
  return Search(std::move(queries), std::move(corpus), k, v1::Condition(), metric, options);
}

absl::StatusOr<v1::SimilarityResponse> Client::Search(v1::Tensor queries, v1::Tensor corpus, int k,
                                                      v1::Condition where, v1::Metric metric,
                                                      const CallOptions& options) const {
  v1::SimilarityRequest request;
  if (where.ByteSizeLong() > 0) *request.mutable_where() = std::move(where);
  *request.mutable_queries() = std::move(queries);
  *request.mutable_corpus() = std::move(corpus);
  request.set_top_k(k);
  request.set_metric(metric);
  return Call(request, options);
}

absl::StatusOr<v1::GetInfoResponse> Client::GetInfo(const CallOptions& options) const {
  return Call(v1::GetInfoRequest(), options);
}

absl::StatusOr<std::vector<v1::TensorInfo>> Client::List(const CallOptions& options) const {
  VR_ASSIGN_OR_RETURN(const v1::ListResponse reply, Call(v1::ListRequest(), options));
  return std::vector(reply.tensors().begin(), reply.tensors().end());
}

absl::Status Client::Delete(const std::string& name, const CallOptions& options) const {
  v1::DeleteRequest request;
  request.set_name(name);
  return Call(request, options).status();
}

absl::StatusOr<int64_t> Client::DeleteRows(const std::string& table, v1::Column ids,
                                           const CallOptions& options) const {
  v1::DeleteRowsRequest request;
  request.set_table(table);
  *request.mutable_ids() = std::move(ids);
  VR_ASSIGN_OR_RETURN(const v1::DeleteRowsResponse reply, Call(request, options));
  return reply.deleted();
}

absl::StatusOr<int64_t> Client::DeleteRows(const std::string& table, v1::Condition where,
                                           const CallOptions& options) const {
  v1::DeleteRowsRequest request;
  request.set_table(table);
  *request.mutable_where() = std::move(where);
  VR_ASSIGN_OR_RETURN(const v1::DeleteRowsResponse reply, Call(request, options));
  return reply.deleted();
}

absl::StatusOr<int64_t> Client::CountRows(const std::string& table, v1::Condition where,
                                          const CallOptions& options) const {
  v1::CountRowsRequest request;
  request.set_table(table);
  *request.mutable_where() = std::move(where);
  VR_ASSIGN_OR_RETURN(const v1::CountRowsResponse reply, Call(request, options));
  return reply.count();
}

absl::StatusOr<std::vector<v1::TableInfo>> Client::ListTables(const CallOptions& options) const {
  VR_ASSIGN_OR_RETURN(const v1::ListTablesResponse reply, Call(v1::ListTablesRequest(), options));
  return std::vector(reply.tables().begin(), reply.tables().end());
}

absl::Status Client::DropTable(const std::string& table, const CallOptions& options) const {
  v1::DropTableRequest request;
  request.set_table(table);
  return Call(request, options).status();
}

}  // namespace vecreduce::client
