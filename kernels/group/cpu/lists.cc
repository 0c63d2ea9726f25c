#include "kernels/group/lists.h"
#include "kernels/core/cpu/for_each.h"
#include "kernels/group/key_codes.h"
#include "kernels/group/partial.h"
#include "kernels/group/table.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<ListGroupsTask>&, cpu::Context&);
template void Launch(const ForEach<CountRowsTask>&, cpu::Context&);
template void Launch(const ForEach<LocateRowsTask>&, cpu::Context&);
template void Launch(const ForEach<ExactSumsTask>&, cpu::Context&);
template void Launch(const ForEach<FindGroupsTask>&, cpu::Context&);
template void Launch(const ForEach<JoinKeysTask>&, cpu::Context&);
template void Launch(const ForEach<SplitKeysTask>&, cpu::Context&);
template void Launch(const ForEach<ClearKeySetTask>&, cpu::Context&);
template void Launch(const ForEach<CollectKeysTask>&, cpu::Context&);
template void Launch(const ForEach<RankKeySetTask>&, cpu::Context&);
template void Launch(const ForEach<RankKeysTask>&, cpu::Context&);

}  // namespace vecreduce::kernels
