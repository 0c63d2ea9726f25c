#include "server/grpc/computation.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/status_macros.h"
#include "server/api/tensor_codec.h"
#include "server/grpc/wire.h"

namespace vecreduce::rpc {
namespace {

using batch::Clock;

// Copying this much takes about as long as a round trip to a worker.
constexpr int64_t kLargeBytes = 256 << 10;
// At worst, slices keep so many times their size alive.
constexpr int64_t kQueueBytesPerByteInPlace = 16;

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

// A slice that owns `host`. gRPC may keep it after its call has gone, and drop it on any thread.
grpc::Slice Lend(std::shared_ptr<const std::byte> host, int64_t bytes, Shared& shared) {
  struct Loan {
    std::shared_ptr<const std::byte> host;
    Shared& shared;
  };
  const auto give_back = [](void* pointer) {
    auto* loan = static_cast<Loan*>(pointer);
    Shared& lender = loan->shared;
    lender.codec_workers.Run([loan] { delete loan; });  // a full pool frees it, which is slow
    --lender.lent_results;
  };
  ++shared.lent_results;
  auto* data = const_cast<std::byte*>(host.get());
  return {data, static_cast<size_t>(bytes), give_back, new Loan{std::move(host), shared}};
}

// Takes the elements of the large raw results out of the job, to be sent from where they lie.
// Small ones are copied, since they share their memory with the rest of their batch.
TensorData LendLargeResults(ops::Job& job, Shared& shared) {
  TensorData lent;
  for (ops::Result& result : job.results) {
    const int64_t bytes = ElementsOf(result.shape) * SizeOf(result.dtype);
    if (!job.output.raw || result.host == nullptr || bytes < kLargeBytes) continue;
    lent.emplace(result.field, Lend(std::move(result.host), bytes, shared));
  }
  return lent;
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
  survey_ = SurveyMessage(bytes_, *request_->GetDescriptor());
  const auto wire_bytes = static_cast<int64_t>(bytes_.Length());
  VR_RETURN_IF_ERROR(
      call_.Counted(Resize(ticket_, kCallBytes + wire_bytes + survey_.parsed_bytes)));
  if (large_request_) {
    in_place_ = std::make_unique<DataLeftInPlace>(
        call_.lane().shared().bytes_in_place,
        call_.services().limits.max_queue_bytes / kQueueBytesPerByteInPlace);
  }
  VR_RETURN_IF_ERROR(in_place_ ? in_place_->Parse(bytes_, *request_)
                               : rpc::Parse(bytes_, *request_));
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
  if (!survey_.known) VR_RETURN_IF_ERROR(CheckKnown(*plan_.request));
  const Services& services = call_.services();
  const auto start = Clock::now();
  Decoded decoded = plan_.operation->decode(
      *plan_.request, {services.store, services.limits, plan_.max_reply_bytes, call_.may_write(),
                       in_place_ ? &in_place_->data() : nullptr});
  services.metrics.Observe(plan_.operation->id, metrics::Stage::kDecode,
                           decode_time_ + (Clock::now() - start));
  if (!decoded.ok()) return call_.Counted(decoded.status());

  // The request and the job's memory are given up before the reply is encoded.
  const ops::Job& job = **decoded;
  const int64_t peak = std::max(survey_.parsed_bytes + job.bytes, PlannedEncodingBytes(job));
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
  in_place_.reset();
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
  in_place_.reset();
  std::unique_ptr<ops::Job> job = std::move(job_);
  VR_RETURN_IF_ERROR(job->status);
  VR_RETURN_IF_ERROR(call_.Wanted());
  if (const int64_t more = kCallBytes + ActualEncodingBytes(*job) - ticket_.bytes(); more > 0) {
    VR_RETURN_IF_ERROR(call_.Counted(ticket_.Grow(more)));
  }

  const auto start = Clock::now();
  const TensorData lent = LendLargeResults(*job, call_.lane().shared());
  Encode(*job, *plan_.response);
  job.reset();
  const std::shared_ptr<google::protobuf::Message> reply = std::move(plan_.reply);
  const absl::Status status =
      lent.empty() ? Serialize(reply, plan_.max_reply_bytes, plan_.limit_name, bytes_)
                   : Serialize(*reply, lent, plan_.max_reply_bytes, plan_.limit_name, bytes_);
  call_.services().metrics.Observe(plan_.operation->id, metrics::Stage::kEncode,
                                   Clock::now() - start);
  VR_RETURN_IF_ERROR(call_.Counted(status));

  // A lent result may lie in a pool's block of twice its size.
  const auto reply_bytes = static_cast<int64_t>(bytes_.Length()) * (lent.empty() ? 1 : 2);
  return Resize(ticket_, std::min(ticket_.bytes(), kCallBytes + reply_bytes));
}

}  // namespace vecreduce::rpc
