// One request's way from bytes to a job, through the engine, and back to bytes.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/api/decode.h"
#include "server/api/parse_cost.h"
#include "server/batch/admission.h"
#include "server/grpc/call.h"
#include "server/grpc/parse_in_place.h"

namespace vecreduce::rpc {

// One of the methods that the engine runs.
struct Operation {
  template <typename Request, typename Response>
  static Operation Of(batch::Operation id) {
    return {id, &Request::default_instance(), &Response::default_instance(),
            [](const google::protobuf::Message& request, const DecodeContext& context) {
              return Decode(static_cast<const Request&>(request), context);
            }};
  }

  batch::Operation id;
  const google::protobuf::Message* request_type;
  const google::protobuf::Message* response_type;
  Decoded (*decode)(const google::protobuf::Message&, const DecodeContext&);
};

const Operation& OperationFor(batch::Operation id);

// Each step claims its memory on the ticket before taking it. Small messages are handled on the
// call's loop, with no change of thread; large ones on a worker, so that the loop's other calls
// are not held up. Methods and hooks run on the loop, and a hook may run inside the method.
class Computation {
 public:
  struct Plan {
    const Operation* operation;
    const google::protobuf::Message* request;  // within request()
    std::shared_ptr<google::protobuf::Message> reply;
    google::protobuf::Message* response;  // within `reply`
    int64_t max_reply_bytes;
    absl::string_view limit_name;
  };

  Computation(Call& call, batch::Ticket& ticket) : call_(call), ticket_(ticket) {}
  virtual ~Computation() = default;

  // Takes the contents of `bytes`. Ends in OnParsed.
  void Parse(grpc::ByteBuffer& bytes, const google::protobuf::Message& type);
  // After a parse that succeeded. Ends in OnComputed.
  void Run(Plan plan);
  // Asks the engine to give the job back early.
  void Cancel();

 protected:
  // On failure bytes() is still the request.
  virtual void OnParsed(const absl::Status& status) = 0;
  // The job is about to go to the engine.
  virtual void OnDecoded(const ops::Job& /*job*/) {}
  // On success bytes() is the reply, and the ticket covers that alone.
  virtual void OnComputed(const absl::Status& status) = 0;

  const google::protobuf::Message& request() const { return *request_; }
  const Survey& survey() const { return survey_; }
  grpc::ByteBuffer& bytes() { return bytes_; }
  // After a failure: frees the request, and the ticket's claim for it.
  void Forget();

 private:
  using Step = absl::Status (Computation::*)();
  using Next = void (Computation::*)();

  void Do(bool large, Step step, Next next);
  absl::Status ParseStep();
  absl::Status DecodeStep();
  absl::Status EncodeStep();
  void Parsed() { OnParsed(absl::Status(status_)); }
  void Submit();
  void Returned();
  void Computed() { OnComputed(absl::Status(status_)); }

  Call& call_;
  batch::Ticket& ticket_;
  grpc::ByteBuffer bytes_;
  std::unique_ptr<google::protobuf::Message> request_;
  std::unique_ptr<DataLeftInPlace> in_place_;  // of a large request
  Survey survey_;
  bool large_request_ = false;
  Plan plan_{};
  std::unique_ptr<ops::Job> job_;
  bool in_engine_ = false;
  absl::Status status_;  // of the last step
  batch::Clock::duration decode_time_{};
  Event returned_ = [this](bool) { Returned(); };
};

}  // namespace vecreduce::rpc
