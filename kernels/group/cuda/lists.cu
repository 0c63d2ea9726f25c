#include "kernels/core/cuda/for_each.cuh"
#include "kernels/group/lists.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<ListGroupsTask>&, cuda::Context&);
template void Launch(const ForEach<CountRowsTask>&, cuda::Context&);

}  // namespace vecreduce::kernels
