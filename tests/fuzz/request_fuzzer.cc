// Request bytes through decoding, tables, the engine, the CPU kernels and encoding.
//
// An input is three bytes and a request. The first picks the method. Bit i of the second makes the
// tensor in field i + 1 resident first. If the third is odd, the request is the JSON body of an
// HTTP request. Each input finds the table of table_calls.h as it is there.
//
// Beside what the sanitizers find, it is a failure if a call ends in INTERNAL, if the same call
// made twice in one batch gets other bits than it does alone, if a condition and its negation do
// not match every row once, if a write that failed changed a table, or if a reply to JSON is not
// JSON.
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/json_util.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "server/api/parse_cost.h"
#include "server/api/tensor_codec.h"
#include "server/http/exchange.h"
#include "server/service/options.h"
#include "server/service/service.h"
#include "tests/fuzz/mutate_message.h"
#include "tests/fuzz/table_calls.h"
#include "tests/support/random_calls.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace vecreduce::test {
namespace {

using google::protobuf::Message;

constexpr size_t kHeaderBytes = 3;
// Small, so that whatever is admitted runs quickly.
constexpr Limits kLimits = {.max_message_bytes = 1 << 20,
                            .max_queue_bytes = 64 << 20,
                            .max_resident_bytes = 8 << 20,
                            .max_k = 5000,
                            .max_cluster_rows = 300};

template <typename Request>
void FillAtRandom(Message& request, uint64_t seed) {
  request.CopyFrom(RandomCalls(seed, {.max_length = 64}).Next<Request>());
}

struct Fuzzed {
  absl::string_view method;
  void (*fill)(Message& request, uint64_t seed) = nullptr;  // with tensors that it carries
};

constexpr std::array<Fuzzed, 13> kFuzzed = {{
    {"Normalize", FillAtRandom<v1::NormalizeRequest>},
    {"ReduceByKey", FillAtRandom<v1::ReduceByKeyRequest>},
    {"ArgMax", FillAtRandom<v1::ArgMaxRequest>},
    {"Similarity", FillAtRandom<v1::SimilarityRequest>},
    {"Reduce", FillAtRandom<v1::ReduceRequest>},
    {"Cluster", FillAtRandom<v1::ClusterRequest>},
    {"ScoreFeatures", FillAtRandom<v1::ScoreFeaturesRequest>},
    {"Upsert"},
    {"Update"},
    {"DeleteRows"},
    {"GetRows"},
    {"CountRows"},
    {"ListTables"},
}};

const Fuzzed& FuzzedBy(uint8_t byte) { return kFuzzed[byte % kFuzzed.size()]; }

// Null if the request's type has no such field.
template <typename Field>
Field* FieldOf(Message& request, const std::string& name) {
  const auto* field = request.GetDescriptor()->FindFieldByName(name);
  if (field == nullptr) return nullptr;
  return static_cast<Field*>(request.GetReflection()->MutableMessage(&request, field));
}

// With maps in one order.
std::string BytesOf(const Message& message) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream stream(&bytes);
    google::protobuf::io::CodedOutputStream out(&stream);
    out.SetSerializationDeterministic(true);
    message.SerializeToCodedStream(&out);
  }
  return bytes;
}

void Require(bool holds, const std::string& what, const Message& request) {
  if (holds) return;
  std::cout << what << "\n" << request.GetTypeName() << "\n" << request.DebugString() << std::flush;
  std::abort();
}

void Merge(absl::string_view text, Message& message) {
  Require(google::protobuf::TextFormat::MergeFromString(std::string(text), &message),
          std::string(text), message);
}

class Target final : public ops::Receiver {
 public:
  static Target& Get() {
    static Target target;
    return target;
  }

  Target() {
    Merge(kTableRows, rows_);
    Reset();
  }

  const service::Method& MethodOf(const Fuzzed& fuzzed) const {
    return *std::ranges::find_if(service_->methods(), [&](const service::Method& method) {
      return method.descriptor->name() == fuzzed.method;
    });
  }

  void Run(const service::Method& method, Message& request, uint8_t resident_fields) {
    const auto* where = request.GetDescriptor()->FindFieldByName("where");
    if (where != nullptr && request.GetReflection()->HasField(request, where)) {
      CheckNegation(*FieldOf<v1::Condition>(request, "where"));
    }
    if (method.decode == nullptr) {
      const std::unique_ptr<Message> response(method.response_type->New());
      const absl::Status status = service_->Call(request, *response);
      Require(!absl::IsInternal(status), status.ToString(), request);
      Require(status.ok() || BytesOf(Tables()) == tables_, "a failure changed a table", request);
    } else {
      for (int bit = 0; bit < 8; ++bit) {
        if (((resident_fields >> bit) & 1) != 0) MakeResident(request, bit + 1);
      }
      const std::vector<std::string> alone = Answers(method, request, 1);
      if (!alone.empty() && FieldOf<v1::Output>(request, "output")->store().empty()) {
        for (const std::string& reply : Answers(method, request, 2)) {
          Require(reply == alone.front(), "batching changed the reply", request);
        }
      }
    }
    Reset();
  }

  void RunJson(const service::Method& method, absl::string_view body) {
    const std::string path = absl::StrCat("/", method.descriptor->service()->full_name(), "/",
                                          method.descriptor->name());
    http::Exchange exchange(*service_,
                            {.path = path, .headers = {{"content-type", "application/json"}}});
    exchange.Take(body);
    exchange.Answer();
    const http::Reply& reply = exchange.reply();
    Require(reply.status != 500 && nlohmann::json::accept(reply.body),
            absl::StrCat(body, "\n", reply.body), *method.request_type);
    Reset();
  }

  // Answers waits by draining the engine.
  void Finished(std::span<void* const> /*tags*/) override {}

 private:
  template <typename Response>
  Response Must(const Message& request) {
    Response response;
    const absl::Status status = service_->Call(request, response);
    Require(status.ok(), status.ToString(), request);
    return response;
  }

  v1::ListTablesResponse Tables() { return Must<v1::ListTablesResponse>(v1::ListTablesRequest()); }

  // Leaves no tensor, and only the one table.
  void Reset() {
    const auto list = Must<v1::ListResponse>(v1::ListRequest());
    for (const v1::TensorInfo& tensor : list.tensors()) {
      v1::DeleteRequest erase;
      erase.set_name(tensor.name());
      Must<v1::DeleteResponse>(erase);
    }
    const v1::ListTablesResponse tables = Tables();
    if (tables.tables_size() == 1 && BytesOf(tables) == tables_) return;
    for (const v1::TableInfo& table : tables.tables()) {
      v1::GetRowsRequest read;  // whatever was written can be read
      read.set_table(table.name());
      read.set_limit(1);
      Must<v1::GetRowsResponse>(read);
      v1::DropTableRequest drop;
      drop.set_table(table.name());
      Must<v1::DropTableResponse>(drop);
    }
    table_rows_ = Must<v1::UpsertResponse>(rows_).info().rows();
    tables_ = BytesOf(Tables());
  }

  void CheckNegation(const v1::Condition& condition) {
    v1::CountRowsRequest request;
    request.set_table(rows_.table());
    v1::CountRowsResponse matching;
    v1::CountRowsResponse others;
    *request.mutable_where() = condition;
    absl::Status status = service_->Call(request, matching);
    request.clear_where();
    *request.mutable_where()->mutable_none()->add_of() = condition;
    status.Update(service_->Call(request, others));
    Require(!absl::IsInternal(status), status.ToString(), request);
    Require(!status.ok() || matching.count() + others.count() == table_rows_,
            "a condition and its negation do not match every row once", request);
  }

  // The tensor gets the field's number as its name, so that other fields can name it too.
  void MakeResident(Message& request, int number) {
    const auto* field = request.GetDescriptor()->FindFieldByNumber(number);
    if (field == nullptr || field->is_repeated() ||
        field->message_type() != v1::Tensor::descriptor() ||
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
  std::vector<std::string> Answers(const service::Method& method, const Message& request,
                                   int copies) {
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
      const std::unique_ptr<Message> response(method.response_type->New());
      const absl::Status status = service::Service::Encode(*jobs[i], caller, *response);
      Require(!absl::IsInternal(status), status.ToString(), request);
      if (status.ok()) replies.push_back(BytesOf(*response));
    }
    return replies;
  }

  const std::unique_ptr<service::Service> service_ =
      service::Service::Open(
          {.device = {.backend = device::Backend::kCpu, .cpu_threads = 1, .poison = true},
           .engine = {.slots = 1},
           .limits = kLimits})
          .value();
  v1::UpsertRequest rows_;
  int64_t table_rows_ = 0;
  std::string tables_;  // as ListTables gives them after a Reset
};

void MakeValid(const Fuzzed& fuzzed, Message& request, std::mt19937_64& random) {
  std::vector<TableCall> calls;
  for (const TableCall& call : kTableCalls) {
    if (call.method == fuzzed.method) calls.push_back(call);
  }
  if (calls.empty() || (fuzzed.fill != nullptr && random() % 2 == 0)) {
    return fuzzed.fill(request, random());
  }
  request.Clear();
  Merge(calls[random() % calls.size()].request, request);
  auto* where = random() % 4 != 0 ? FieldOf<v1::Condition>(request, "where") : nullptr;
  if (where == nullptr) return;
  where->Clear();
  Merge(RandomCondition(random), *where);
}

// A new valid request, or the old one with a few fields changed.
std::string Mutated(const Fuzzed& fuzzed, bool json, const std::string& old,
                    std::mt19937_64& random) {
  namespace util = google::protobuf::util;
  const service::Method& method = Target::Get().MethodOf(fuzzed);
  const std::unique_ptr<Message> request(method.request_type->New());
  const bool parsed =
      json ? util::JsonStringToMessage(old, request.get()).ok() : request->ParseFromString(old);
  if (random() % 16 == 0 || old.empty() || !parsed) MakeValid(fuzzed, *request, random);
  if (method.decode != nullptr && random() % 32 == 0) {
    const auto* reply = method.descriptor->output_type();
    const std::string field(
        reply->field(static_cast<int>(random() % reply->field_count()))->name());
    (*FieldOf<v1::Output>(*request, "output")->mutable_store())[field] =
        std::to_string(random() % 9);
  }
  for (uint64_t changes = random() % 3; changes > 0; --changes) MutateOneField(*request, random);
  if (!json) return request->SerializeAsString();
  std::string text;
  return util::MessageToJsonString(*request, &text).ok() ? text : old;
}

}  // namespace
}  // namespace vecreduce::test

using vecreduce::test::kHeaderBytes;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  vecreduce::test::Target& target = vecreduce::test::Target::Get();
  if (size < kHeaderBytes) return 0;
  const auto& method = target.MethodOf(vecreduce::test::FuzzedBy(data[0]));
  const auto length = static_cast<int>(size - kHeaderBytes);
  if (data[2] % 2 == 1) {
    target.RunJson(method,
                   {reinterpret_cast<const char*>(data + kHeaderBytes), size - kHeaderBytes});
    return 0;
  }
  const std::unique_ptr<google::protobuf::Message> request(method.request_type->New());
  google::protobuf::io::CodedInputStream in(data + kHeaderBytes, length);
  const auto cost = vecreduce::api::ParseCostOf(in, *request->GetDescriptor());
  if (!request->ParseFromArray(data + kHeaderBytes, length)) return 0;
  const bool known = vecreduce::api::CheckKnown(*request).ok();
  vecreduce::test::Require(known || !cost.known, "ParseCostOf missed something", *request);
  if (known) target.Run(method, *request, data[1]);
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::mt19937_64 random(seed);
  if (size < kHeaderBytes || random() % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);
  if (random() % 32 == 0) data[0] = static_cast<uint8_t>(random());
  if (random() % 8 == 0) data[1] ^= 1U << (random() % 8);
  if (random() % 32 == 0) data[2] = random() % 3 == 0 ? 1 : 0;
  const std::string bytes =
      vecreduce::test::Mutated(vecreduce::test::FuzzedBy(data[0]), data[2] % 2 == 1,
                               {data + kHeaderBytes, data + size}, random);
  if (kHeaderBytes + bytes.size() > max_size) return size;
  std::ranges::copy(bytes, data + kHeaderBytes);
  return kHeaderBytes + bytes.size();
}
