#include "kernels/search/steps.h"

#include "kernels/core/cuda/for_each.cuh"
#include "kernels/search/allowed.h"
#include "kernels/search/centre.h"
#include "kernels/search/matches.h"
#include "kernels/search/order_matches.h"
#include "kernels/search/resolve_in_memory.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<MaskBitsTask>&, cuda::Context&);
template void Launch(const ForEach<CandidateBitsTask>&, cuda::Context&);
template void Launch(const ForEach<DistinctCandidatesTask>&, cuda::Context&);
template void Launch(const ForEach<PointAtQueriesTask>&, cuda::Context&);
template void Launch(const ForEach<SampleTask>&, cuda::Context&);
template void Launch(const ForEach<SiftTask>&, cuda::Context&);
template void Launch(const ForEach<DeliverTask>&, cuda::Context&);
template void Launch(const ForEach<CountMarksTask>&, cuda::Context&);
template void Launch(const ForEach<CollectTask>&, cuda::Context&);
template void Launch(const ForEach<TallyMatchesTask>&, cuda::Context&);
template void Launch(const ForEach<LayOutMatchesTask>&, cuda::Context&);
template void Launch(const ForEach<PlaceMatchesTask>&, cuda::Context&);
template void Launch(const ForEach<ListSeedsTask>&, cuda::Context&);
template void Launch(const ForEach<ListSurvivorsTask>&, cuda::Context&);
template void Launch(const ForEach<DeclineTask>&, cuda::Context&);

void Launch(const FindCentre& args, cuda::Context& context) { LaunchFindCentre(args, context); }

}  // namespace vecreduce::kernels
