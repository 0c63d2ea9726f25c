// Request bytes through decoding, the engine, the CPU kernels and encoding.
//
// An input is one byte that picks the operation, one whose bit i makes the tensor in field i + 1
// resident first, and the request. Beside what the sanitizers find, it is a failure if a call ends
// in INTERNAL, or if the same call made twice in one batch gets other bits than it does alone.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "server/api/parse_cost.h"
#include "server/api/tensor_codec.h"
#include "server/service/options.h"
#include "server/service/service.h"
#include "tests/fuzz/mutate_message.h"
#include "tests/support/random_calls.h"
#include "tests/support/test_server.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace vecreduce::test {
namespace {

constexpr size_t kHeaderBytes = 2;
// Small, so that whatever is admitted runs quickly.
constexpr Limits kLimits = {.max_message_bytes = 1 << 20,
                            .max_queue_bytes = 64 << 20,
                            .max_resident_bytes = 8 << 20,
                            .max_k = 5000,
                            .max_cluster_rows = 300};

template <typename Visitor>
auto WithRequest(uint8_t operation, Visitor visit) {
  switch (operation % 7) {
    case 0:
      return visit(v1::NormalizeRequest());
    case 1:
      return visit(v1::ReduceByKeyRequest());
    case 2:
      return visit(v1::ArgMaxRequest());
    case 3:
      return visit(v1::SimilarityRequest());
    case 4:
      return visit(v1::ReduceRequest());
    case 5:
      return visit(v1::ClusterRequest());
    default:
      return visit(v1::ScoreFeaturesRequest());
  }
}

void Require(bool holds, const std::string& what, const google::protobuf::Message& request) {
  if (holds) return;
  std::cout << what << "\n" << request.GetTypeName() << "\n" << request.DebugString() << std::flush;
  std::abort();
}

class Target final : public ops::Receiver {
 public:
  template <typename Request>
  void Run(Request& request, uint8_t resident_fields) {
    for (int bit = 0; bit < 8; ++bit) {
      if (((resident_fields >> bit) & 1) != 0) MakeResident(request, bit + 1);
    }
    const std::vector<std::string> alone = Answers(request, 1);
    if (!alone.empty() && request.output().store().empty()) {
      for (const std::string& reply : Answers(request, 2)) {
        Require(reply == alone.front(), "batching changed the reply", request);
      }
    }
    v1::ListResponse list;
    Require(service_->Call(v1::ListRequest(), list).ok(), "List failed", request);
    for (const v1::TensorInfo& tensor : list.tensors()) {
      v1::DeleteRequest erase;
      erase.set_name(tensor.name());
      v1::DeleteResponse erased;
      Require(service_->Call(erase, erased).ok(), "Delete failed", request);
    }
  }

  // Answers waits by draining the engine.
  void Finished(std::span<void* const> /*tags*/) override {}

 private:
  // The tensor gets the field's number as its name, so that other fields can name it too.
  void MakeResident(google::protobuf::Message& request, int number) {
    const auto* field = request.GetDescriptor()->FindFieldByNumber(number);
    if (field == nullptr || field->message_type() != v1::Tensor::descriptor() ||
        !request.GetReflection()->HasField(request, field)) {
      return;
    }
    auto& tensor =
        static_cast<v1::Tensor&>(*request.GetReflection()->MutableMessage(&request, field));
    v1::Tensor named;
    named.set_name(std::to_string(number));
    named.set_allocated_take(tensor.release_take());
    if (Keep(named.name(), tensor)) tensor = named;
  }

  bool Keep(const std::string& name, const v1::Tensor& tensor) {
    v1::PutRequest put;
    put.set_name(name);
    *put.mutable_rows() = tensor;
    v1::PutResponse response;
    const absl::Status status = service_->Call(put, response);
    Require(!absl::IsInternal(status), status.ToString(), put);
    return status.ok();
  }

  // The replies of those copies of the call that succeed.
  template <typename Request>
  std::vector<std::string> Answers(const Request& request, int copies) {
    const service::Method& method = service_->MethodFor(request);
    const service::Caller caller;
    std::vector<std::unique_ptr<ops::Job>> jobs;
    std::vector<batch::Ticket> tickets;
    for (int i = 0; i < copies; ++i) {
      absl::StatusOr<batch::Ticket> ticket = service_->Admit(method, caller);
      if (!ticket.ok()) break;
      api::Decoded job =
          service_->Decode(method, request, {}, kLimits.max_message_bytes, caller, *ticket);
      Require(!absl::IsInternal(job.status()), job.status().ToString(), request);
      if (!job.ok()) break;
      Require((*job)->bytes >= 0 && (*job)->demand.work_bytes >= 0, "a negative size", request);
      jobs.push_back(*std::move(job));
      tickets.push_back(*std::move(ticket));
    }
    engine::Engine& engine = service_->engine();
    if (copies > 1) engine.Pause();
    for (size_t i = 0; i < jobs.size(); ++i) {
      engine.Submit(*jobs[i], {method.operation, &tickets[i], this});
    }
    engine.Resume();
    Require(engine.Drain(batch::Clock::now() + std::chrono::seconds(20)), "too slow", request);

    std::vector<std::string> replies;
    for (size_t i = 0; i < jobs.size(); ++i) {
      ResponseOf<Request> response;
      const absl::Status status = service::Service::Encode(*jobs[i], caller, response);
      Require(!absl::IsInternal(status), status.ToString(), request);
      if (status.ok()) replies.push_back(response.SerializeAsString());
    }
    return replies;
  }

  const std::unique_ptr<service::Service> service_ =
      service::Service::Open(
          {.device = {.backend = device::Backend::kCpu, .cpu_threads = 1, .poison = true},
           .engine = {.slots = 1},
           .limits = kLimits})
          .value();
};

// A new valid request, or the old one with a few fields changed.
template <typename Request>
std::string Mutated(Request request, std::span<const uint8_t> bytes, std::mt19937_64& random) {
  if (random() % 16 == 0 || bytes.empty() ||
      !request.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    request = RandomCalls(random(), {.max_length = 64}).Next<Request>();
  }
  if (random() % 32 == 0) {
    const auto* reply = ResponseOf<Request>::descriptor();
    const std::string field(
        reply->field(static_cast<int>(random() % reply->field_count()))->name());
    (*request.mutable_output()->mutable_store())[field] = std::to_string(random() % 9);
  }
  for (uint64_t changes = random() % 3; changes > 0; --changes) MutateOneField(request, random);
  return request.SerializeAsString();
}

}  // namespace
}  // namespace vecreduce::test

using vecreduce::test::kHeaderBytes;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static vecreduce::test::Target target;
  if (size < kHeaderBytes) return 0;
  vecreduce::test::WithRequest(data[0], [&](auto request) {
    const auto length = static_cast<int>(size - kHeaderBytes);
    google::protobuf::io::CodedInputStream in(data + kHeaderBytes, length);
    const auto cost = vecreduce::api::ParseCostOf(in, *request.GetDescriptor());
    if (!request.ParseFromArray(data + kHeaderBytes, length)) return;
    const bool known = vecreduce::api::CheckKnown(request).ok();
    vecreduce::test::Require(known || !cost.known, "ParseCostOf missed something", request);
    if (known) target.Run(request, data[1]);
  });
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::mt19937_64 random(seed);
  if (size < kHeaderBytes || random() % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);
  if (random() % 32 == 0) data[0] = static_cast<uint8_t>(random());
  if (random() % 8 == 0) data[1] ^= 1U << (random() % 8);
  const std::string bytes = vecreduce::test::WithRequest(data[0], [&](auto request) {
    return vecreduce::test::Mutated(std::move(request), {data + kHeaderBytes, size - kHeaderBytes},
                                    random);
  });
  if (kHeaderBytes + bytes.size() > max_size) return size;
  std::ranges::copy(bytes, data + kHeaderBytes);
  return kHeaderBytes + bytes.size();
}
