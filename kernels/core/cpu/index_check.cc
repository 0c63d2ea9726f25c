#include "kernels/core/index_check.h"
#include "kernels/core/cpu/for_each.h"

namespace vecreduce::kernels {

template void Launch(const IndexCheck&, cpu::Context&);

}  // namespace vecreduce::kernels
