// Typed calls of a Service of its own.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/shape.h"
#include "server/service/options.h"
#include "server/service/service.h"

namespace vecreduce::bench {

// Every method throws on failure.
class BenchClient {
 public:
  explicit BenchClient(const device::DeviceOptions& options)
      : service_(
            service::Service::Open({.device = options, .limits = {.max_queue_bytes = kMaxElements}})
                .value()) {}

  const std::string& device_name() const { return service_->info().device(); }

  // Makes `elements` resident, and returns a tensor that names them.
  template <typename T>
  v1::Tensor Put(const std::string& name, DType dtype, const Shape& shape,
                 const std::vector<T>& elements) {
    v1::PutRequest request;
    request.set_name(name);
    v1::Tensor& rows = *request.mutable_rows();
    rows.set_dtype(static_cast<v1::DataType>(dtype));
    rows.mutable_shape()->Assign(shape.begin(), shape.end());
    rows.set_data(elements.data(), elements.size() * sizeof(T));
    Call(request);
    v1::Tensor tensor;
    tensor.set_name(name);
    return tensor;
  }

  template <typename T>
  std::vector<T> Get(const std::string& name) {
    v1::GetRequest request;
    request.set_name(name);
    request.set_raw(true);
    const service::Caller caller;
    const auto session = service_->OpenSession(service_->MethodFor(request), caller);
    Require(session->Take(request));
    std::vector<T> elements;
    for (bool more = true; more;) {
      v1::GetResponse block;
      more = session->Reply(block).value();
      const auto* first = reinterpret_cast<const T*>(block.rows().data().data());
      elements.insert(elements.end(), first, first + block.rows().data().size() / sizeof(T));
    }
    return elements;
  }

  // Drops the reply: the benchmarks store their results.
  void Call(const google::protobuf::Message& request) {
    const std::unique_ptr<google::protobuf::Message> response(
        service_->MethodFor(request).response_type->New());
    Require(service_->Call(request, *response));
  }

 private:
  static void Require(const absl::Status& status) {
    if (!status.ok()) throw std::runtime_error(status.ToString());
  }

  const std::unique_ptr<service::Service> service_;
};

}  // namespace vecreduce::bench
