#include "kernels/core/cuda/for_each.cuh"
#include "kernels/group/key_codes.h"
#include "kernels/group/lists.h"
#include "kernels/group/partial.h"
#include "kernels/group/table.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<ListGroupsTask>&, cuda::Context&);
template void Launch(const ForEach<CountRowsTask>&, cuda::Context&);
template void Launch(const ForEach<LocateRowsTask>&, cuda::Context&);
template void Launch(const ForEach<ExactSumsTask>&, cuda::Context&);
template void Launch(const ForEach<FindGroupsTask>&, cuda::Context&);
template void Launch(const ForEach<JoinKeysTask>&, cuda::Context&);
template void Launch(const ForEach<SplitKeysTask>&, cuda::Context&);
template void Launch(const ForEach<ClearKeySetTask>&, cuda::Context&);
template void Launch(const ForEach<CollectKeysTask>&, cuda::Context&);
template void Launch(const ForEach<RankKeySetTask>&, cuda::Context&);
template void Launch(const ForEach<RankKeysTask>&, cuda::Context&);

}  // namespace vecreduce::kernels
