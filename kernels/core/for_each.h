// Small steps whose items are independent, written once for both backends. Any number of tasks of
// one kind take one launch. A task is a plain struct with
//
//   int64_t items() const;
//   VR_HOST_DEVICE void Do(int64_t item) const;
//
// Its family instantiates Launch for it, from cpu/for_each.h and cuda/for_each.cuh.
#pragma once

#include <span>

#include "kernels/core/context.h"

namespace vecreduce::kernels {

template <typename Task>
struct ForEach {
  std::span<const Task> tasks;
};

template <typename Task>
void Launch(const ForEach<Task>& args, cpu::Context& context);
template <typename Task>
void Launch(const ForEach<Task>& args, cuda::Context& context);

}  // namespace vecreduce::kernels
