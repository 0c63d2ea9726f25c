#include "server/rpc/transport/computation.h"

#include <algorithm>
#include <array>
#include <utility>

#include "server/rpc/transport/wire.h"
#include "server/status_macros.h"

namespace vecreduce::rpc {
namespace {

using batch::Clock;

// Copying this much takes about as long as a round trip to a worker.
constexpr int64_t kLargeBytes = 256 << 10;

// The memory that a result takes while it is being encoded: itself, and the message with its bytes.
int64_t EncodingBytes(DType dtype, int64_t elements, bool raw) {
  const int64_t size = SizeOf(dtype);
  if (raw) return elements * 2 * size;
  constexpr int64_t kListedIntegerBytes = 8 + 10;  // in the list, and as the longest varint
  return elements *
         (size + (IsFloat(dtype) ? 2 * std::max<int64_t>(size, 4) : kListedIntegerBytes));
}

// As far as it is known before the job has run.
int64_t PlannedEncodingBytes(const ops::Job& job) {
  int64_t bytes = 0;
  for (const ops::Field& field : job.ReplyFields()) {
    const bool stored = std::ranges::any_of(
        job.output.store, [&](const auto& entry) { return entry.first == field.name; });
    if (!stored) bytes += EncodingBytes(field.dtype, field.elements, job.output.raw);
  }
  return bytes;
}

int64_t ActualEncodingBytes(const ops::Job& job) {
  int64_t bytes = 0;
  for (const ops::Result& result : job.results) {
    if (!result.stored_as.empty()) continue;
    bytes += EncodingBytes(result.dtype, ElementsOf(result.shape), job.output.raw);
  }
  return bytes;
}

}  // namespace

const Operation& OperationFor(batch::Operation id) {
  using enum batch::Operation;
  static const std::array operations = {
      Operation::Of<v1::NormalizeRequest, v1::NormalizeResponse>(kNormalize),
      Operation::Of<v1::ReduceByKeyRequest, v1::ReduceByKeyResponse>(kReduceByKey),
      Operation::Of<v1::ArgMaxRequest, v1::ArgMaxResponse>(kArgMax),
      Operation::Of<v1::SimilarityRequest, v1::SimilarityResponse>(kSimilarity),
      Operation::Of<v1::ReduceRequest, v1::ReduceResponse>(kReduce),
      Operation::Of<v1::ClusterRequest, v1::ClusterResponse>(kCluster),
      Operation::Of<v1::ScoreFeaturesRequest, v1::ScoreFeaturesResponse>(kScoreFeatures),
  };
  return *std::ranges::find(operations, id, &Operation::id);
}

void Computation::Do(bool large, Step step, Next next) {
  if (large) {
    call_.Offload(
        call_.lane().shared().codec_workers, [this, step] { status_ = (this->*step)(); },
        [this, next] { (this->*next)(); });
    return;
  }
  status_ = (this->*step)();
  (this->*next)();
}

void Computation::Parse(grpc::ByteBuffer& bytes, const google::protobuf::Message& type) {
  bytes_.Swap(&bytes);
  request_.reset(type.New());
  const auto wire_bytes = static_cast<int64_t>(bytes_.Length());
  large_request_ = wire_bytes >= kLargeBytes;
  if (large_request_) {  // count it while it waits for a worker
    status_ = call_.Counted(Resize(ticket_, kCallBytes + wire_bytes));
    if (!status_.ok()) return Parsed();
  }
  Do(large_request_, &Computation::ParseStep, &Computation::Parsed);
}

absl::Status Computation::ParseStep() {
  VR_RETURN_IF_ERROR(call_.Wanted());
  const auto start = Clock::now();
  request_bytes_ = ParsedBytesBound(bytes_, *request_->GetDescriptor());
  const auto wire_bytes = static_cast<int64_t>(bytes_.Length());
  VR_RETURN_IF_ERROR(call_.Counted(Resize(ticket_, kCallBytes + wire_bytes + request_bytes_)));
  VR_RETURN_IF_ERROR(rpc::Parse(bytes_, *request_));
  bytes_.Clear();
  decode_time_ = Clock::now() - start;
  return absl::OkStatus();
}

void Computation::Run(Plan plan) {
  plan_ = std::move(plan);
  Do(large_request_, &Computation::DecodeStep, &Computation::Submit);
}

absl::Status Computation::DecodeStep() {
  VR_RETURN_IF_ERROR(call_.Wanted());
  const Services& services = call_.services();
  const auto start = Clock::now();
  Decoded decoded = plan_.operation->decode(
      *plan_.request, {services.store, services.limits, plan_.max_reply_bytes, call_.may_write()});
  services.metrics.Observe(plan_.operation->id, metrics::Stage::kDecode,
                           decode_time_ + (Clock::now() - start));
  if (!decoded.ok()) return call_.Counted(decoded.status());

  // The request and the job's memory are given up before the reply is encoded.
  const ops::Job& job = **decoded;
  const int64_t peak = std::max(request_bytes_ + job.bytes, PlannedEncodingBytes(job));
  VR_RETURN_IF_ERROR(call_.Counted(Resize(ticket_, kCallBytes + peak)));
  job_ = *std::move(decoded);
  job_->caller = call_.caller();
  job_->deadline = call_.deadline();
  return absl::OkStatus();
}

void Computation::Submit() {
  if (!status_.ok()) return Computed();
  OnDecoded(*job_);
  if (call_.cancelled()) engine::Engine::Cancel(*job_);
  in_engine_ = true;
  call_.Hold();
  call_.services().engine.Submit(*job_, ticket_, call_.lane(), &returned_);
}

void Computation::Cancel() {
  if (in_engine_) engine::Engine::Cancel(*job_);
}

void Computation::Forget() {
  request_.reset();
  ticket_.ShrinkTo(kCallBytes);
}

void Computation::Returned() {
  in_engine_ = false;
  Call& call = call_;  // the hook may destroy this
  Do(large_request_ || ActualEncodingBytes(*job_) >= 2 * kLargeBytes, &Computation::EncodeStep,
     &Computation::Computed);
  call.Release();
}

// The job goes as soon as it can: its pins hold up writers, and its results a whole batch's buffer.
absl::Status Computation::EncodeStep() {
  request_.reset();
  const auto start = Clock::now();
  absl::Status status = EncodeJob();
  job_.reset();
  if (status.ok()) {
    status = call_.Counted(Serialize(std::exchange(plan_.reply, nullptr), plan_.max_reply_bytes,
                                     plan_.limit_name, bytes_));
    call_.services().metrics.Observe(plan_.operation->id, metrics::Stage::kEncode,
                                     Clock::now() - start);
  }
  VR_RETURN_IF_ERROR(status);
  const auto reply_bytes = static_cast<int64_t>(bytes_.Length());
  return Resize(ticket_, std::min(ticket_.bytes(), kCallBytes + reply_bytes));
}

absl::Status Computation::EncodeJob() {
  VR_RETURN_IF_ERROR(job_->status);
  VR_RETURN_IF_ERROR(call_.Wanted());
  if (const int64_t more = kCallBytes + ActualEncodingBytes(*job_) - ticket_.bytes(); more > 0) {
    VR_RETURN_IF_ERROR(call_.Counted(ticket_.Grow(more)));
  }
  Encode(*job_, *plan_.response);
  return absl::OkStatus();
}

}  // namespace vecreduce::rpc
