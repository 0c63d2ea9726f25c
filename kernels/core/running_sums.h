#pragma once

#include <cstdint>

#include "kernels/core/context.h"

namespace vecreduce::kernels {

// Replaces each of `count` values with the sum of those up to and including it.
struct RunningSums {
  int64_t* values = nullptr;
  int64_t count = 0;
};

void Launch(const RunningSums& args, cpu::Context& context);
void Launch(const RunningSums& args, cuda::Context& context);

}  // namespace vecreduce::kernels
