#include "kernels/search/steps.h"

#include "kernels/core/cuda/for_each.cuh"
#include "kernels/search/allowed.h"
#include "kernels/search/centre.h"
#include "kernels/search/resolve_in_memory.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<MaskBitsTask>&, cuda::Context&);
template void Launch(const ForEach<CandidateBitsTask>&, cuda::Context&);
template void Launch(const ForEach<DistinctCandidatesTask>&, cuda::Context&);
template void Launch(const ForEach<PointAtQueriesTask>&, cuda::Context&);
template void Launch(const ForEach<SiftTask>&, cuda::Context&);
template void Launch(const ForEach<DeliverTask>&, cuda::Context&);
template void Launch(const ForEach<OffsetsTask>&, cuda::Context&);
template void Launch(const ForEach<ChooseQueriesTask>&, cuda::Context&);
template void Launch(const ForEach<ListSeedsTask>&, cuda::Context&);
template void Launch(const ForEach<ListSurvivorsTask>&, cuda::Context&);
template void Launch(const ForEach<DeclineTask>&, cuda::Context&);

void Launch(const FindCentre& args, cuda::Context& context) { LaunchFindCentre(args, context); }

}  // namespace vecreduce::kernels
