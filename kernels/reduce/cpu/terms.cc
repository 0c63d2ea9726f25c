#include "kernels/reduce/terms.h"
#include "kernels/core/cpu/for_each.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<WriteTermsTask>&, cpu::Context&);
template void Launch(const ForEach<ReadTermsTask>&, cpu::Context&);

}  // namespace vecreduce::kernels
