#include "bench/keys/local_service.h"

#include <chrono>
#include <future>
#include <stdexcept>
#include <utility>

#include "server/batch/admission.h"
#include "server/device/workspace.h"

namespace vecreduce::bench {
namespace {

void Require(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <typename T>
T Require(absl::StatusOr<T> result) {
  Require(result.status());
  return *std::move(result);
}

// Each tag is a promise to keep, and then to delete.
class Waker final : public engine::Receiver {
  void Finished(std::span<void* const> tags) override {
    for (void* tag : tags) {
      std::unique_ptr<std::promise<void>>(static_cast<std::promise<void>*>(tag))->set_value();
    }
  }
};

}  // namespace

LocalService::LocalService(const device::DeviceOptions& options)
    : device_(Require(device::Device::Open(options))),
      store_(Require(store::Store::Open({device_->memory_bytes() / 2}, *device_))),
      metrics_(*device_, "bench"),
      engine_(*device_, *store_, metrics_, {}) {}

v1::Tensor LocalService::PutBytes(const std::string& name, DType dtype, const Shape& shape,
                                  std::span<const std::byte> bytes) {
  store::PendingTensor pending = Require(store_->Reserve(name, dtype, shape));
  device::Workspace workspace(*device_);
  workspace.Copy(pending.data(), workspace.Borrow(bytes), bytes.size());
  pending.Seal(workspace);
  workspace.Wait();
  Require(store_->Commit({&pending, 1}, std::chrono::hours(1)));
  v1::Tensor tensor;
  tensor.set_name(name);
  return tensor;
}

void LocalService::ReadBytes(const std::string& name,
                             absl::FunctionRef<void(std::span<const std::byte>)> use) {
  const store::Pin pin = store_->Find(name);
  if (pin == nullptr) throw std::runtime_error("nothing was stored as " + name);
  const size_t size = ElementsOf(pin->shape) * SizeOf(pin->dtype);
  device::Workspace workspace(*device_);
  const std::byte* bytes = workspace.ReadBytes(pin->data, size);
  workspace.Wait();
  use({bytes, size});
}

void LocalService::Run(rpc::Decoded decoded) {
  static Waker waker;
  const std::unique_ptr<ops::Job> job = Require(std::move(decoded));
  batch::Ticket ticket;
  auto promise = std::make_unique<std::promise<void>>();
  const std::future<void> finished = promise->get_future();
  engine_.Submit(*job, ticket, waker, promise.release());
  finished.wait();
  Require(job->status);
}

}  // namespace vecreduce::bench
