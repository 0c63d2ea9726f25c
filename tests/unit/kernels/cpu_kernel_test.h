// A fixture that runs the CPU kernels directly, once for each instruction set that this processor
// supports. A server uses only the best one.
#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <random>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "gtest/gtest.h"
#include "kernels/core/cpu/context.h"
#include "kernels/core/cpu/simd_targets.h"

// After simd_targets.h.
#include "hwy/targets.h"

namespace vecreduce::test {

class CpuKernelTest : public testing::TestWithParam<int64_t>, private kernels::Runner {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  // Returns the number of launches.
  template <typename Args>
  int Run(const Args& args, int threads = 1) {
    kernels::cpu::ThreadPool pool(threads);
    kernels::cpu::Context context{*this, pool};
    launches_ = 0;
    Launch(args, context);
    return launches_;
  }

  // Memory for as long as the test lasts, of the exact size so that a sanitizer sees overruns.
  template <typename T>
  T* Allocate(int64_t count) {
    return Scratch<T>(count);
  }

  // `values` rounded to `dtype`, which also rounds them in place.
  const std::byte* Store(std::vector<double>& values, DType dtype) {
    return VisitDType(dtype, [&]<typename T>(T) {
      T* stored = Allocate<T>(std::ssize(values));
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = Cast<double>(stored[i] = Cast<T>(values[i]));
      }
      return reinterpret_cast<const std::byte*>(stored);
    });
  }

  static double Load(const void* elements, DType dtype, int64_t i) {
    return VisitDType(
        dtype, [&]<typename T>(T) { return Cast<double>(static_cast<const T*>(elements)[i]); });
  }

  std::vector<double> Gaussian(int64_t count, double mean = 0, double deviation = 1) {
    std::normal_distribution<double> normal(mean, deviation);
    std::vector<double> values(count);
    for (double& value : values) value = normal(random_);
    return values;
  }

 private:
  static constexpr std::align_val_t kAlignment{256};  // as a Runner promises
  struct Free {
    void operator()(std::byte* memory) const { operator delete(memory, kAlignment); }
  };

  std::byte* ScratchBytes(size_t bytes) override {
    std::byte* memory =
        memory_.emplace_back(static_cast<std::byte*>(operator new(bytes, kAlignment))).get();
    Fill(memory, 0xa5, bytes);
    return memory;
  }
  const std::byte* UploadBytes(std::span<const std::byte> bytes) override {
    std::byte* copy = ScratchBytes(bytes.size());
    std::ranges::copy(bytes, copy);
    return copy;
  }
  void Fill(void* device, uint8_t value, size_t bytes) override {
    std::memset(device, value, bytes);
  }
  void BeginLaunch() override { ++launches_; }

  std::mt19937 random_{7};
  std::vector<std::unique_ptr<std::byte, Free>> memory_;
  int launches_ = 0;
};

#define VR_TEST_ON_EACH_SIMD_TARGET(suite)                                                      \
  INSTANTIATE_TEST_SUITE_P(Simd, suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& info) { return hwy::TargetName(info.param); })

}  // namespace vecreduce::test
