#pragma once

#include <cstdint>

#include "kernels/group/segments.h"

namespace vecreduce::kernels::cpu {

inline constexpr int kBlockColumns = 256;

// Up to kBlockColumns neighbouring cells of one group.
struct Cells {
  int64_t first_column;
  int columns;
  int64_t first;  // among all cells
};

// Sets `tallies`, one of the task's own kind for each cell, to what the portion's rows add up to.
void TallyWithSimd(const SegmentsTask& task, const Portion& portion, const Cells& cells,
                   void* tallies);

}  // namespace vecreduce::kernels::cpu
