#include "server/service/methods.h"

#include <string>
#include <utility>

#include "base/status_macros.h"
#include "server/api/join_blocks.h"
#include "server/api/table_calls.h"
#include "server/store/store.h"
#include "vecreduce/v1/admin.pb.h"
#include "vecreduce/v1/peer.pb.h"

namespace vecreduce::api {

// Reaches the overload in the operation's own folder, which no header then has to list.
template <typename Request>
Decoded DecodeAs(const google::protobuf::Message& request, const DecodeContext& context) {
  Decoded Decode(const Request&, const DecodeContext&);
  const auto& typed = static_cast<const Request&>(request);
  Decoded job = Decode(typed, context);
  // A repeat may be refused only because of what its first attempt did.
  if (!job.ok() && context.may_write) {
    VR_RETURN_IF_ERROR(context.store.CheckNotApplied(typed.output().write_id()));
  }
  return job;
}

}  // namespace vecreduce::api

namespace vecreduce::service {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

template <typename Request, typename Response>
using Answer = absl::StatusOr<Response> (*)(const Request&, const api::SessionContext&);

// The session of a method with one request and one reply.
template <typename Request, typename Response>
class Unary final : public api::Session {
 public:
  Unary(Answer<Request, Response> answer, const api::SessionContext& context)
      : answer_(answer), context_(context) {}

  absl::Status Take(const Message& request) override {
    VR_ASSIGN_OR_RETURN(response_, answer_(static_cast<const Request&>(request), context_));
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Reply(Message& response) override {
    static_cast<Response&>(response) = std::move(response_);
    return false;
  }

 private:
  const Answer<Request, Response> answer_;
  const api::SessionContext context_;
  Response response_;
};

absl::StatusOr<v1::GetInfoResponse> GetInfo(const v1::GetInfoRequest& /*request*/,
                                            const api::SessionContext& context) {
  v1::GetInfoResponse info = context.info;
  info.set_store_id(context.store.id());
  const int64_t quota = context.store.quota();
  if (quota != store::kUnlimited) (*info.mutable_limits())["max_bytes"] = quota;
  return info;
}

// Completes `method` from the proto, where only one method takes a Request.
template <typename Request>
Method Taking(Method method) {
  const Descriptor* type = Request::descriptor();
  for (int i = 0; i < type->file()->service_count(); ++i) {
    const auto& service = *type->file()->service(i);
    for (int j = 0; j < service.method_count(); ++j) {
      if (service.method(j)->input_type() == type) method.descriptor = service.method(j);
    }
  }
  method.request_type = &Request::default_instance();
  method.join = api::JoinBlocksFor(*method.descriptor->output_type());
  method.response_type = google::protobuf::MessageFactory::generated_factory()->GetPrototype(
      method.descriptor->output_type());
  return method;
}

const FieldDescriptor* FieldOfType(const Descriptor& message, const Descriptor* type) {
  for (int i = 0; i < message.field_count(); ++i) {
    if (message.field(i)->message_type() == type) return message.field(i);
  }
  return nullptr;
}

template <typename Request>
Method Operation() {
  return Taking<Request>({.decode = api::DecodeAs<Request>});
}

template <typename Request, typename Response>
Method Answered(Answer<Request, Response> answer, Method method = {}) {
  method.open = [answer](const api::SessionContext& context) {
    return std::make_unique<Unary<Request, Response>>(answer, context);
  };
  return Taking<Request>(std::move(method));
}

const char* TypeLabel(const google::protobuf::MethodDescriptor& method) {
  if (method.client_streaming()) return method.server_streaming() ? "bidi_stream" : "client_stream";
  return method.server_streaming() ? "server_stream" : "unary";
}

}  // namespace

std::vector<Method> AllMethods(metrics::Metrics& metrics) {
  std::vector<Method> methods = {
      Operation<v1::NormalizeRequest>(),
      Operation<v1::ReduceByKeyRequest>(),
      Operation<v1::ArgMaxRequest>(),
      Operation<v1::SimilarityRequest>(),
      Operation<v1::ReduceRequest>(),
      Operation<v1::ClusterRequest>(),
      Operation<v1::ScoreFeaturesRequest>(),
      Taking<v1::StreamRequest>({.stream_calls = &metrics.AddStreamCalls("unknown")}),
      Taking<v1::PutRequest>({.writes = true, .open = api::OpenPut, .blocks = true}),
      Taking<v1::GetRequest>({.open = api::OpenGet, .blocks = true}),
      Answered(api::List),
      Answered(api::Delete, {.writes = true, .blocks = true}),
      Answered(GetInfo, {.stored = false}),
      Taking<v1::UpsertRequest>({.writes = true, .open = api::OpenUpsert, .blocks = true}),
      Taking<v1::UpdateRequest>({.writes = true, .open = api::OpenUpdate, .blocks = true}),
      Answered(api::DeleteRows, {.writes = true, .blocks = true}),
      Taking<v1::GetRowsRequest>({.open = api::OpenGetRows, .blocks = true}),
      Answered(api::CountRows, {.blocks = true}),
      Answered(api::ListTables),
      Answered(api::DropTable, {.writes = true, .blocks = true}),
      Taking<v1::BackupRequest>(
          {.administers = true, .stored = false, .open = api::OpenBackup, .blocks = true}),
      Taking<v1::AskRequest>({.stream_calls = &metrics.AddStreamCalls("Part")}),
  };
  for (Method& method : methods) {
    const google::protobuf::MethodDescriptor& rpc = *method.descriptor;
    const std::string name(rpc.name());
    method.calls =
        &metrics.AddMethod(TypeLabel(rpc), std::string(rpc.service()->full_name()), name);
    if (method.decode == nullptr) continue;
    method.operation = &metrics.AddOperation(name);
    method.stream_request = FieldOfType(*v1::StreamRequest::descriptor(), rpc.input_type());
    method.stream_response = FieldOfType(*v1::StreamResponse::descriptor(), rpc.output_type());
    if (method.stream_request != nullptr) method.stream_calls = &metrics.AddStreamCalls(name);
  }
  return methods;
}

}  // namespace vecreduce::service
