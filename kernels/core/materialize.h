// Gathers, converts and transposes, so that other kernels read only plain row-major elements.
// Any number of tasks take one launch, or two if some transpose and some do not.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "kernels/core/context.h"
#include "kernels/core/first_fault.h"

namespace vecreduce::kernels {

// Writes `elements` elements to `to`. A task may gather or transpose, not both, and may convert
// besides. Both addresses need only be aligned to their elements.
struct MaterializeTask {
  const void* from = nullptr;
  DType from_dtype = DType::kFloat32;
  void* to = nullptr;
  DType to_dtype = DType::kFloat32;
  int64_t elements = 0;

  // To gather: row r of `to` is row take[r] of `from`, or zeros if there is no such row.
  const int64_t* take = nullptr;
  int64_t row_elements = 1;
  int64_t from_rows = 0;

  // To transpose, a rank of 2 or more: `from` is column-major in this shape, and `to` row-major.
  int rank = 0;
  std::array<int64_t, 8> shape = {};

  // If set, lowered to the first position in `from` of a value that `to_dtype` cannot hold.
  uint64_t* first_fault = nullptr;
};

// No task may read what another writes.
struct Materialize {
  std::span<const MaterializeTask> tasks;
};

void Launch(const Materialize& args, cpu::Context& context);
void Launch(const Materialize& args, cuda::Context& context);

// One task on host memory, in the calling thread.
void MaterializeOnHost(const MaterializeTask& task);

}  // namespace vecreduce::kernels
