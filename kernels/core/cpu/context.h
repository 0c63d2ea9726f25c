#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "kernels/core/context.h"
#include "kernels/core/cpu/thread_pool.h"

namespace vecreduce::kernels::cpu {

struct Context {
  Runner& runner;
  ThreadPool& pool;

  // One launch: calls `body(tile, worker)` for each tile in [0, tiles). See ThreadPool::For.
  void Start(int64_t tiles, absl::FunctionRef<void(int64_t, int)> body) const {
    runner.BeginLaunch();
    pool.For(tiles, body);
  }
};

}  // namespace vecreduce::kernels::cpu
