#pragma once

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"

namespace vecreduce::kernels::cpu {

// Threads shared by every batch in flight.
class ThreadPool {
 public:
  // `threads` counts the caller of For, so one means no extra thread.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const;

  // Calls `body(tile, worker)` for each tile in [0, tiles) and returns when all are done. The
  // caller works too, so a small loop never waits behind a large one. Tiles begin in ascending
  // order. `worker` is below threads(), and no two running tiles of one loop share it. Several
  // threads may call this at once. `body` must not throw.
  void For(int64_t tiles, absl::FunctionRef<void(int64_t, int)> body);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace vecreduce::kernels::cpu
