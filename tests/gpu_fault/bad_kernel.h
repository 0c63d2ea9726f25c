#pragma once

#include <cstdint>

#include "kernels/core/context.h"

namespace vecreduce::test {

// A kernel family that goes wrong on purpose.
enum class BadKernel : uint8_t {
  kWriteToNull,
  kOverstay,  // runs for two seconds
  kTooManyThreads,
};

void Launch(BadKernel kernel, kernels::cuda::Context& context);

}  // namespace vecreduce::test
