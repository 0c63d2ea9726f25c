// The server without gRPC: requests are decoded, batched and run as they would be in it.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "server/api/decode.h"
#include "server/device/device.h"
#include "server/engine/engine.h"
#include "server/engine/limits.h"
#include "server/metrics/metrics.h"
#include "server/store/store.h"

namespace vecreduce::bench {

// Every method throws on failure.
class LocalService {
 public:
  explicit LocalService(const device::DeviceOptions& options);

  const std::string& device_name() const { return device_->name(); }

  // Makes `elements` resident, and returns a tensor that names them.
  template <typename T>
  v1::Tensor Put(const std::string& name, DType dtype, const Shape& shape,
                 const std::vector<T>& elements) {
    return PutBytes(name, dtype, shape, std::as_bytes(std::span(elements)));
  }

  template <typename T>
  std::vector<T> Get(const std::string& name) {
    std::vector<T> elements;
    ReadBytes(name, [&](std::span<const std::byte> bytes) {
      const auto* first = reinterpret_cast<const T*>(bytes.data());
      elements.assign(first, first + bytes.size() / sizeof(T));
    });
    return elements;
  }

  // Returns when the request's results are stored.
  template <typename Request>
  void Call(const Request& request) {
    Run(rpc::Decode(request, {*store_, limits_, limits_.max_message_bytes}));
  }

 private:
  v1::Tensor PutBytes(const std::string& name, DType dtype, const Shape& shape,
                      std::span<const std::byte> bytes);
  void ReadBytes(const std::string& name, absl::FunctionRef<void(std::span<const std::byte>)> use);
  void Run(rpc::Decoded decoded);

  Limits limits_;
  std::unique_ptr<device::Device> device_;
  std::unique_ptr<store::Store> store_;
  metrics::Metrics metrics_;
  engine::Engine engine_;
};

}  // namespace vecreduce::bench
