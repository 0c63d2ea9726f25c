#include "server/service/methods.h"

#include <string>
#include <utility>

#include "base/status_macros.h"
#include "server/api/tensor_calls.h"
#include "server/api/tensor_codec.h"
#include "server/service/service.h"
#include "server/store/store.h"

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

// The session of a method with one request and one reply.
template <typename Request, auto kAnswer>
class Unary final : public Session {
 public:
  Unary(Service& service, const Caller& caller) : service_(service), caller_(caller) {}

  absl::Status Take(const Message& request) override {
    VR_ASSIGN_OR_RETURN(response_,
                        kAnswer(static_cast<const Request&>(request), service_, caller_));
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Reply(Message& response) override {
    static_cast<Response&>(response) = std::move(response_);
    return false;
  }

 private:
  using Response =
      typename std::invoke_result_t<decltype(kAnswer), Request, Service&, Caller>::value_type;

  Service& service_;
  const Caller& caller_;
  Response response_;
};

absl::StatusOr<v1::GetInfoResponse> GetInfo(const v1::GetInfoRequest& request, Service& service,
                                            const Caller& /*caller*/) {
  VR_RETURN_IF_ERROR(api::CheckKnown(request));
  return service.info();
}

absl::StatusOr<v1::ListResponse> List(const v1::ListRequest& request, Service& service,
                                      const Caller& /*caller*/) {
  return api::ListTensors(request, service.store());
}

absl::StatusOr<v1::DeleteResponse> Delete(const v1::DeleteRequest& request, Service& service,
                                          const Caller& caller) {
  return api::DeleteTensor(request, service.store(), caller.cancelled);
}

class Put final : public Session {
 public:
  Put(Service& service, const Caller& caller)
      : put_(service.store(), service.limits()), caller_(caller) {}

  absl::Status Take(const Message& request) override {
    return put_.Add(static_cast<const v1::PutRequest&>(request));
  }

  absl::StatusOr<bool> Reply(Message& response) override {
    VR_ASSIGN_OR_RETURN(static_cast<v1::PutResponse&>(response), put_.Commit(caller_.cancelled));
    return false;
  }

 private:
  api::PutCall put_;
  const Caller& caller_;
};

class Get final : public Session {
 public:
  Get(Service& service, const Caller& /*caller*/) : get_(service.store(), service.limits()) {}

  absl::Status Take(const Message& request) override {
    return get_.Start(static_cast<const v1::GetRequest&>(request));
  }

  absl::StatusOr<bool> Reply(Message& response) override {
    VR_ASSIGN_OR_RETURN(static_cast<v1::GetResponse&>(response), get_.Next());
    return !get_.done();
  }

 private:
  api::GetCall get_;
};

// Completes `method` from the proto, where only one method takes `request`.
Method Taking(const Message& request, Method method = {}) {
  const Descriptor* type = request.GetDescriptor();
  for (int i = 0; i < type->file()->service_count(); ++i) {
    const auto& service = *type->file()->service(i);
    for (int j = 0; j < service.method_count(); ++j) {
      if (service.method(j)->input_type() == type) method.descriptor = service.method(j);
    }
  }
  method.request_type = &request;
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
  return Taking(Request::default_instance(), {.decode = api::DecodeAs<Request>});
}

template <typename Request, typename SomeSession>
Method Sessions(Method method = {}) {
  method.open = [](Service& service, const Caller& caller) -> std::unique_ptr<Session> {
    return std::make_unique<SomeSession>(service, caller);
  };
  return Taking(Request::default_instance(), method);
}

template <typename Request, auto kAnswer>
Method Answered(const Method& method = {}) {
  return Sessions<Request, Unary<Request, kAnswer>>(method);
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
      Taking(v1::StreamRequest::default_instance(),
             {.stream_calls = &metrics.AddStreamCalls("unknown")}),
      Answered<v1::GetInfoRequest, GetInfo>(),
      Sessions<v1::PutRequest, Put>({.writes = true, .blocks = true}),
      Sessions<v1::GetRequest, Get>({.blocks = true}),
      Answered<v1::ListRequest, List>(),
      Answered<v1::DeleteRequest, Delete>({.writes = true, .blocks = true}),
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
