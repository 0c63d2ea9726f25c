#pragma once

#include <cstdint>

#include "kernels/core/cuda/context.h"

namespace vecreduce::kernels::cuda {

struct Pairs {
  uint32_t* keys;
  uint32_t* payloads;
};

// Sorts `pairs` stably by the lowest `bits` bits of their keys. It overwrites `spare`, and may
// swap the two. It counts as one launch.
void SortPairs(Pairs& pairs, Pairs& spare, uint32_t count, int bits, Context& context);

}  // namespace vecreduce::kernels::cuda
