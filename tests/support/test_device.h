// The device that tests run on. It needs no gRPC, so unit tests can include it.
#pragma once

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "server/device/device.h"
#include "server/device/workspace.h"

#ifdef VECREDUCE_WITH_CUDA
#include "kernels/core/cuda/context.h"
#endif
#include "kernels/core/cpu/context.h"

namespace vecreduce::test {

// The backend that VECREDUCE_TEST_BACKEND names (default cpu), with poisoned pools unless
// VECREDUCE_TEST_POISON is 0: poison would hide uninitialized reads from compute-sanitizer.
inline device::DeviceOptions TestDeviceOptions() {
  device::DeviceOptions options{.backend = device::Backend::kCpu};
  std::string error;
  const char* backend = std::getenv("VECREDUCE_TEST_BACKEND");
  if (backend != nullptr && !AbslParseFlag(backend, &options.backend, &error)) {
    throw std::invalid_argument("VECREDUCE_TEST_BACKEND: " + error);
  }
  const char* poison = std::getenv("VECREDUCE_TEST_POISON");
  options.poison = poison == nullptr || std::string(poison) != "0";
  return options;
}

// Fails the test, by throwing, if the backend is not there.
inline std::unique_ptr<device::Device> OpenTestDevice(
    const device::DeviceOptions& options = TestDeviceOptions()) {
  auto device = device::Device::Open(options);
  if (!device.ok()) throw std::runtime_error(std::string(device.status().message()));
  return *std::move(device);
}

// A kernel family that counts as one launch and does nothing.
struct EmptyKernel {};

template <typename Context>
void Launch(const EmptyKernel& /*args*/, Context& context) {
  context.runner.BeginLaunch();
}

}  // namespace vecreduce::test
