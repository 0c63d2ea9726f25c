// This family's tasks for for_each.h.
#include "kernels/core/broadcast.h"
#include "kernels/core/cuda/for_each.cuh"
#include "kernels/core/index_check.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<BroadcastTask>&, cuda::Context&);
template void Launch(const IndexCheck&, cuda::Context&);

}  // namespace vecreduce::kernels
