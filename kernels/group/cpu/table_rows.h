#pragma once

#include <cstdint>

#include "kernels/group/table.h"

namespace vecreduce::kernels::cpu {

// Adds the rows from `begin` up to `end` to `words`, which are laid out as the table's own. The
// table's units have been set.
void AddTableRows(const Table& table, int64_t begin, int64_t end, uint64_t* words);

}  // namespace vecreduce::kernels::cpu
