// What the CPU's scores want to know about each row of a resident matrix, computed when it is
// written.
#pragma once

#include <cstdint>

#include "base/dtype.h"
#include "kernels/core/context.h"

namespace vecreduce::kernels {

struct RowStats {
  // The L2 norm. It is within 2e-6 relative if it lies in the SafeRange of second_try.h, and NaN if
  // the row holds a NaN. Its bits depend on the row alone.
  double norm;
};

// One launch.
struct ComputeRowStats {
  const void* matrix = nullptr;   // row 0 of a row-major matrix
  DType dtype = DType::kFloat32;  // a float type
  int64_t width = 0;

  // `count` rows: those in `rows` if it is set, and otherwise those from `first_row` on.
  int64_t count = 0;
  int64_t first_row = 0;
  const int64_t* rows = nullptr;

  RowStats* stats = nullptr;  // row r's go to stats[r]

  VR_HOST_DEVICE int64_t Row(int64_t i) const { return rows ? rows[i] : first_row + i; }
};

void Launch(const ComputeRowStats& args, cpu::Context& context);

}  // namespace vecreduce::kernels
