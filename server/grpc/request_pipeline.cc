#include "server/grpc/request_pipeline.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/status_macros.h"
#include "server/grpc/serialization.h"

namespace vecreduce::rpc {
namespace {

using batch::Clock;
using service::kCallBytes;

// Copying this much takes about as long as a round trip to a worker.
constexpr int64_t kLargeBytes = 256 << 10;

int64_t BytesOf(const ops::Result& result) {
  return ElementsOf(result.shape) * SizeOf(result.dtype);
}
bool IsLarge(const ops::Result& result) { return result.host && BytesOf(result) >= kLargeBytes; }

// A slice that owns `host`. gRPC may keep it after its call has gone, and drop it on any thread.
grpc::Slice Lend(std::shared_ptr<const std::byte> host, int64_t bytes, uint32_t space,
                 Shared& shared) {
  struct Loan {
    std::shared_ptr<const std::byte> host;
    uint32_t space;
    Shared& shared;
  };
  const auto give_back = [](void* pointer) {
    auto* loan = static_cast<Loan*>(pointer);
    Shared& lender = loan->shared;
    lender.codec_workers.Run(loan->space,
                             [loan] { delete loan; });  // a full pool frees it, which is slow
    --lender.lent_results;
  };
  ++shared.lent_results;
  auto* data = const_cast<std::byte*>(host.get());
  return {data, static_cast<size_t>(bytes), give_back, new Loan{std::move(host), space, shared}};
}

// Takes the elements of the large raw results out of the job, to be sent from where they lie.
// Small ones are copied, since they share their memory with the rest of their batch, and so are
// those that go into a map.
TensorData LendLargeResults(ops::Job& job, const google::protobuf::Message& response,
                            Shared& shared) {
  TensorData lent;
  for (ops::Result& result : job.results) {
    if (!job.output.raw || !IsLarge(result)) continue;
    if (response.GetDescriptor()->FindFieldByName(std::string(result.field)) == nullptr) continue;
    lent.emplace(result.field, Lend(std::move(result.host), BytesOf(result), job.space, shared));
  }
  return lent;
}

// A unary call of an operation.
class OperationCall final : public Call, private RequestPipeline {
 public:
  explicit OperationCall(CallLoop& loop) : Call(loop), RequestPipeline(*this, ticket()) {}

 private:
  void OnStart() override { Read(); }

  void OnRead(grpc::ByteBuffer* message) override {
    if (message == nullptr) return Finish(MissingRequest());
    Parse(*message, *method().request_type);
  }

  void OnParsed(const absl::Status& status) override {
    if (!status.ok()) return OnComputed(status);
    service().NoteSubject(request(), subject());
    std::unique_ptr<google::protobuf::Message> reply(method().response_type->New());
    Run({&method(), &request(), reply.get(), std::move(reply),
         service().limits().max_message_bytes});
  }

  void OnComputed(const absl::Status& status) override {
    if (!status.ok()) Forget();
    status.ok() ? Finish(bytes()) : Finish(status);
    bytes().Clear();
  }

  void OnCancelled() override { Cancel(); }
  void OnRevoked() override { Cancel(); }
};

}  // namespace

Call* NewOperationCall(CallLoop& loop) { return new OperationCall(loop); }

absl::Status RequestPipeline::Claim(int64_t bytes) {
  return call_.service().Counted(service::Resize(ticket_, kCallBytes + bytes));
}

void RequestPipeline::Do(bool large, absl::Status (RequestPipeline::*step)(),
                         void (RequestPipeline::*next)(const absl::Status&)) {
  if (!large) return (this->*next)((this->*step)());
  call_.Offload(call_.loop().shared().codec_workers, std::bind_front(step, this),
                std::bind_front(next, this));
}

void RequestPipeline::Parse(grpc::ByteBuffer& bytes, const google::protobuf::Message& type) {
  bytes_.Swap(&bytes);
  request_.reset(type.New());
  const auto message_bytes = static_cast<int64_t>(bytes_.Length());
  large_request_ = message_bytes >= kLargeBytes;
  if (large_request_) {  // count it while it waits for a worker
    if (const absl::Status status = Claim(message_bytes); !status.ok()) return OnParsed(status);
  }
  Do(large_request_, &RequestPipeline::ParseStep, &RequestPipeline::OnParsed);
}

absl::Status RequestPipeline::ParseStep() {
  VR_RETURN_IF_ERROR(call_.caller().Wanted());
  const auto start = Clock::now();
  parse_cost_ = ParseCostOf(bytes_, *request_->GetDescriptor());
  VR_RETURN_IF_ERROR(Claim(static_cast<int64_t>(bytes_.Length()) + parse_cost_.bytes));
  VR_RETURN_IF_ERROR(rpc::Parse(bytes_, *request_));
  bytes_.Clear();
  parse_time_ = Clock::now() - start;
  return absl::OkStatus();
}

void RequestPipeline::Run(Target target) {
  target_ = std::move(target);
  const auto decode = [this](const absl::Status& fresh) {
    if (!fresh.ok()) return OnComputed(fresh);
    Do(large_request_, &RequestPipeline::DecodeStep, &RequestPipeline::Submit);
  };
  const bool waits = call_.service().MustCatchUp(*target_.method, target_.request);
  waits ? call_.CatchUp(decode) : decode(absl::OkStatus());
}

absl::Status RequestPipeline::DecodeStep() {
  const auto start = Clock::now();
  api::Decoded decoded =
      call_.service().Decode(*target_.method, *target_.request, parse_cost_,
                             target_.max_reply_bytes, call_.caller(), ticket_, may_block_);
  if (!decoded.ok() && decoded.status() == api::WouldBlock()) return decoded.status();
  target_.method->operation->decode.Observe(parse_time_ + (Clock::now() - start));
  VR_ASSIGN_OR_RETURN(job_, std::move(decoded));
  return absl::OkStatus();
}

void RequestPipeline::Submit(const absl::Status& decoded) {
  if (!decoded.ok() && decoded == api::WouldBlock() && !std::exchange(may_block_, true)) {
    return call_.Offload(call_.loop().shared().storage_workers,
                         std::bind_front(&RequestPipeline::DecodeStep, this),
                         std::bind_front(&RequestPipeline::Submit, this));
  }
  if (!decoded.ok()) return OnComputed(decoded);
  OnDecoded(*job_);
  in_engine_ = true;
  if (call_.caller().cancelled) Cancel();
  call_.Hold();
  call_.service().Submit(*job_, {target_.method->operation, &ticket_, &call_.loop(), &returned_});
}

void RequestPipeline::Forget() {
  request_.reset();
  ticket_.ShrinkTo(kCallBytes);
}

void RequestPipeline::Returned() {
  in_engine_ = false;
  Call& call = call_;  // the hook may destroy this
  const bool large = large_request_ || job_->lookup_bytes >= kLargeBytes / 8 ||
                     std::ranges::any_of(job_->results, IsLarge);
  Do(large, &RequestPipeline::EncodeStep, &RequestPipeline::OnComputed);
  call.Release();
}

// The job goes as soon as it can: its pins hold up writers, and its results a whole batch's buffer.
absl::Status RequestPipeline::EncodeStep() {
  request_.reset();
  std::unique_ptr<ops::Job> job = std::move(job_);
  service::Service& service = call_.service();
  const auto start = Clock::now();
  const TensorData lent = LendLargeResults(*job, *target_.response, call_.loop().shared());
  VR_RETURN_IF_ERROR(
      call_.caller().identity.StillValid());  // that may be why the job was cancelled
  VR_RETURN_IF_ERROR(service::Service::Encode(*job, call_.caller(), *target_.response));
  job.reset();
  Serialize(*std::exchange(target_.reply, nullptr), bytes_, lent);
  target_.method->operation->encode.Observe(Clock::now() - start);
  const bool own_limit = target_.max_reply_bytes < service.limits().max_message_bytes;
  VR_RETURN_IF_ERROR(service.Counted(CheckReplySize(
      bytes_, target_.max_reply_bytes, own_limit ? "max_reply_bytes" : "--max_message_bytes")));

  // A lent result may lie in a pool's block of twice its size.
  const auto reply_bytes = static_cast<int64_t>(bytes_.Length()) * (lent.empty() ? 1 : 2);
  return service::Resize(ticket_, std::min(ticket_.bytes(), kCallBytes + reply_bytes));
}

}  // namespace vecreduce::rpc
