// Gathers and scatters rows of bytes.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/core/context.h"

namespace vecreduce::kernels {

// Copies row `from_rows[i]` of `from` to row `to_rows[i]` of `to`, for each i below `rows`. A null
// list stands for i itself. The numbers must be in range, and `to_rows` distinct. Takes no memory.
struct CopyRowsArgs {
  const std::byte* from;
  const int64_t* from_rows = nullptr;
  std::byte* to;
  const int64_t* to_rows = nullptr;
  int64_t rows;
  int64_t row_bytes;
};

void Launch(const CopyRowsArgs& args, cpu::Context& context);
void Launch(const CopyRowsArgs& args, cuda::Context& context);

}  // namespace vecreduce::kernels
