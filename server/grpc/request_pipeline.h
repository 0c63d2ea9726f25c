// One request's way from bytes to a job, through the engine, and back to bytes.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/grpc/call.h"

namespace vecreduce::rpc {

// Each step claims its memory on the ticket before taking it. Small messages are handled on the
// call's loop, with no change of thread; large ones on a worker, so that the loop's other calls
// are not held up. Methods and hooks run on the loop, and a hook may run inside the method.
class RequestPipeline {
 public:
  struct Target {
    const service::Method* method;
    const google::protobuf::Message* request;  // within request()
    google::protobuf::Message* response;       // within `reply`
    std::unique_ptr<google::protobuf::Message> reply;
    int64_t max_reply_bytes;
  };

  RequestPipeline(Call& call, batch::Ticket& ticket) : call_(call), ticket_(ticket) {}
  virtual ~RequestPipeline() = default;

  // Takes the contents of `bytes`. Ends in OnParsed.
  void Parse(grpc::ByteBuffer& bytes, const google::protobuf::Message& type);
  // After a parse that succeeded. Ends in OnComputed.
  void Run(Target target);
  // Asks the engine to give the job back early.
  void Cancel() {
    if (in_engine_) job_->cancelled = true;
  }

 protected:
  // On failure bytes() is still the request.
  virtual void OnParsed(const absl::Status& status) = 0;
  // The job is about to go to the engine.
  virtual void OnDecoded(const ops::Job& /*job*/) {}
  // On success bytes() is the reply, and the ticket covers that alone.
  virtual void OnComputed(const absl::Status& status) = 0;

  const google::protobuf::Message& request() const { return *request_; }
  const api::ParseCost& parse_cost() const { return parse_cost_; }
  grpc::ByteBuffer& bytes() { return bytes_; }
  // After a failure: frees the request, and the ticket's claim for it.
  void Forget();

 private:
  // Runs `step`, on a worker if `large`, and gives its status to `next` on the loop.
  void Do(bool large, absl::Status (RequestPipeline::*step)(),
          void (RequestPipeline::*next)(const absl::Status&));
  absl::Status Claim(int64_t bytes);
  absl::Status ParseStep();
  absl::Status DecodeStep();
  absl::Status EncodeStep();
  void Submit(const absl::Status& decoded);
  void Returned();

  Call& call_;
  batch::Ticket& ticket_;
  grpc::ByteBuffer bytes_;
  std::unique_ptr<google::protobuf::Message> request_;
  api::ParseCost parse_cost_;
  bool large_request_ = false;
  bool may_block_ = false;  // whether it is decoded on a worker that may wait for the device
  Target target_{};
  std::unique_ptr<ops::Job> job_;
  bool in_engine_ = false;
  batch::Clock::duration parse_time_{};
  Event returned_ = [this](bool) { Returned(); };
};

}  // namespace vecreduce::rpc
