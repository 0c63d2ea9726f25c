#pragma once

#include <cstdint>

#include "kernels/core/context.h"

namespace vecreduce::kernels {

// Counts the set bits of a bitmap, and lists the first `room` of their numbers, rising.
struct ListRows {
  const uint64_t* bits;
  int64_t words;
  int64_t* count;
  int64_t* rows = nullptr;
  int64_t room = 0;
};

void Launch(const ListRows& args, cpu::Context& context);
void Launch(const ListRows& args, cuda::Context& context);

}  // namespace vecreduce::kernels
