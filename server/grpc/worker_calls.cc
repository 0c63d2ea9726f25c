// The calls that workers answer: TensorService's, and GetInfo.
#include <algorithm>
#include <functional>
#include <memory>
#include <utility>

#include "base/status_macros.h"
#include "server/api/tensor_calls.h"
#include "server/api/tensor_codec.h"
#include "server/grpc/calls.h"
#include "server/grpc/wire.h"

namespace vecreduce::rpc {
namespace {

// A call that goes back and forth between its loop and a worker, and is never on both.
class WorkerCall : public Call {
 public:
  WorkerCall(Lane& lane, WorkerPool& pool) : Call(lane), pool_(pool) {}

 protected:
  void OnStart() override { Read(); }

  // Runs `step` on a worker, and then `next` on the loop; or, if the step failed, ends the call.
  void Do(std::function<absl::Status()> step, std::function<void()> next) {
    Offload(
        pool_,
        [this, step = std::move(step)] {
          status_ = Wanted();
          if (status_.ok()) status_ = Counted(step());
          if (!status_.ok()) Abandon();
        },
        [this, next = std::move(next)] { status_.ok() ? next() : Finish(status_); });
  }

  void Fail(const absl::Status& status) {
    Do([status] { return status; }, {});
  }

  // Like Do, with the step given the parsed message.
  template <typename Request>
  void DoWith(grpc::ByteBuffer& message, std::function<absl::Status(const Request&)> step,
              std::function<void()> next) {
    const auto wire_bytes = static_cast<int64_t>(message.Length());
    if (absl::Status status = Claim(wire_bytes); !status.ok()) return Fail(status);
    bytes_.Swap(&message);
    Do(
        [this, wire_bytes, step = std::move(step)] {
          grpc::ByteBuffer bytes;
          bytes.Swap(&bytes_);
          const Survey survey = SurveyMessage(bytes, *Request::descriptor());
          VR_RETURN_IF_ERROR(Claim(wire_bytes + survey.parsed_bytes));
          Request request;
          VR_RETURN_IF_ERROR(Parse(bytes, request));
          bytes.Clear();
          return step(request);
        },
        std::move(next));
  }

  // For a step: makes `response` the reply().
  template <typename Response>
  absl::Status SetReply(absl::StatusOr<Response> response) {
    VR_RETURN_IF_ERROR(response.status());
    VR_RETURN_IF_ERROR(Serialize(std::make_shared<Response>(*std::move(response)),
                                 services().limits.max_message_bytes, "--max_message_bytes",
                                 bytes_));
    return Claim(static_cast<int64_t>(bytes_.Length()));
  }
  grpc::ByteBuffer& reply() { return bytes_; }

  // Runs on a worker after a failure, to destroy whatever may block in its destructor.
  virtual void Abandon() {}

 private:
  // The claim never shrinks, so a transfer that has begun is not turned away half done.
  absl::Status Claim(int64_t bytes) {
    return Resize(ticket(), std::max(ticket().bytes(), kCallBytes + bytes));
  }

  WorkerPool& pool_;
  grpc::ByteBuffer bytes_;
  absl::Status status_;
};

template <typename Request, typename Response>
class SimpleCall final : public WorkerCall {
 public:
  using Handler = absl::StatusOr<Response> (*)(const Request&, const Call&);

  SimpleCall(Lane& lane, WorkerPool& pool, Handler handler)
      : WorkerCall(lane, pool), handler_(handler) {}

 private:
  void OnRead(grpc::ByteBuffer* message) override {
    if (message == nullptr) return Finish(MissingRequest());
    DoWith<Request>(
        *message, [this](const Request& request) { return SetReply(handler_(request, *this)); },
        [this] { Finish(reply()); });
  }

  const Handler handler_;
};

class PutStream final : public WorkerCall {
 public:
  explicit PutStream(Lane& lane) : WorkerCall(lane, lane.shared().storage_workers) {}

 private:
  void OnRead(grpc::ByteBuffer* message) override {
    if (message != nullptr) {
      DoWith<v1::PutRequest>(
          *message, [this](const v1::PutRequest& request) { return Put().Add(request); },
          [this] { Read(); });
    } else if (read_stalled()) {
      Fail(MissingRequest());
    } else {
      // A read fails in the same way whether the client has finished or has gone, and the done
      // event may come later. Only in the first case can headers still be sent.
      WriteHeaders();
    }
  }

  void OnWritten(bool ok) override {
    if (!ok) return Fail(absl::CancelledError("cancelled"));
    Do(
        [this] {
          absl::StatusOr<v1::PutResponse> response = Put().Commit(cancelled());
          put_.reset();
          return SetReply(std::move(response));
        },
        [this] { Finish(reply()); });
  }

  void Abandon() override { put_.reset(); }

  PutCall& Put() {
    if (!put_) put_ = std::make_unique<PutCall>(services().store, services().limits);
    return *put_;
  }

  std::unique_ptr<PutCall> put_;
};

// Fetches a block only when the last has been sent, so a slow reader holds one.
class GetStream final : public WorkerCall {
 public:
  explicit GetStream(Lane& lane) : WorkerCall(lane, lane.shared().storage_workers) {}

 private:
  void OnRead(grpc::ByteBuffer* message) override {
    if (message == nullptr) return Finish(MissingRequest());
    DoWith<v1::GetRequest>(
        *message,
        [this](const v1::GetRequest& request) {
          get_ = std::make_unique<GetCall>(services().store, services().limits);
          VR_RETURN_IF_ERROR(get_->Start(request));
          return Fetch();
        },
        [this] { Send(); });
  }

  void OnWritten(bool ok) override {
    if (!ok) return Fail(absl::CancelledError("cancelled"));
    if (!get_) return Finish(absl::OkStatus());
    Do([this] { return Fetch(); }, [this] { Send(); });
  }

  absl::Status Fetch() {
    VR_RETURN_IF_ERROR(SetReply(get_->Next()));
    if (get_->done()) get_.reset();
    return absl::OkStatus();
  }

  void Send() {
    Write(reply());
    reply().Clear();
  }

  void Abandon() override { get_.reset(); }

  std::unique_ptr<GetCall> get_;
};

absl::StatusOr<v1::GetInfoResponse> GetInfo(const v1::GetInfoRequest& request, const Call& call) {
  VR_RETURN_IF_ERROR(CheckKnown(request));
  return call.services().info;
}

absl::StatusOr<v1::ListResponse> List(const v1::ListRequest& request, const Call& call) {
  return ListTensors(request, call.services().store);
}

absl::StatusOr<v1::DeleteResponse> Delete(const v1::DeleteRequest& request, const Call& call) {
  return DeleteTensor(request, call.services().store, call.cancelled());
}

}  // namespace

Call* NewGetInfoCall(Lane& lane) {
  return new SimpleCall(lane, lane.shared().codec_workers, &GetInfo);
}

Call* NewListCall(Lane& lane) { return new SimpleCall(lane, lane.shared().codec_workers, &List); }

Call* NewDeleteCall(Lane& lane) {
  return new SimpleCall(lane, lane.shared().storage_workers, &Delete);
}

Call* NewPutCall(Lane& lane) { return new PutStream(lane); }

Call* NewGetCall(Lane& lane) { return new GetStream(lane); }

}  // namespace vecreduce::rpc
