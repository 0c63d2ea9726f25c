#pragma once

#include <span>

#include "kernels/core/cuda/context.h"
#include "kernels/select/select_parts.h"

namespace vecreduce::kernels::select {

// Selects for tasks whose k is too large to keep in shared memory. They need not be cut yet.
template <typename T, typename Word>
void SelectByRadix(std::span<const CutTask> tasks, cuda::Context& context);

}  // namespace vecreduce::kernels::select
