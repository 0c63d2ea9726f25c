#pragma once

#include <cstdint>

#include "kernels/group/group.h"

namespace vecreduce::kernels::cpu {

// Of the keys from `begin` up to `end`, which are one or more.
KeySummary SummarizeRows(const Keys& keys, int64_t begin, int64_t end);

}  // namespace vecreduce::kernels::cpu
