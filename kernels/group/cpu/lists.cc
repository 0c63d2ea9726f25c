#include "kernels/group/lists.h"
#include "kernels/core/cpu/for_each.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<ListGroupsTask>&, cpu::Context&);
template void Launch(const ForEach<CountRowsTask>&, cpu::Context&);

}  // namespace vecreduce::kernels
