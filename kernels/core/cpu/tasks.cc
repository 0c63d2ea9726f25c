// This family's tasks for for_each.h.
#include "kernels/core/broadcast.h"
#include "kernels/core/cpu/for_each.h"
#include "kernels/core/index_check.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<BroadcastTask>&, cpu::Context&);
template void Launch(const IndexCheck&, cpu::Context&);

}  // namespace vecreduce::kernels
