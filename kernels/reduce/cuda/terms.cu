#include "kernels/core/cuda/for_each.cuh"
#include "kernels/reduce/terms.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<WriteTermsTask>&, cuda::Context&);
template void Launch(const ForEach<ReadTermsTask>&, cuda::Context&);

}  // namespace vecreduce::kernels
