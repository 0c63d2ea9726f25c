#include "kernels/search/steps.h"

#include "kernels/core/cpu/for_each.h"
#include "kernels/search/allowed.h"
#include "kernels/search/centre.h"
#include "kernels/search/resolve_in_memory.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<MaskBitsTask>&, cpu::Context&);
template void Launch(const ForEach<CandidateBitsTask>&, cpu::Context&);
template void Launch(const ForEach<ListBitsTask>&, cpu::Context&);
template void Launch(const ForEach<DistinctCandidatesTask>&, cpu::Context&);
template void Launch(const ForEach<PointAtQueriesTask>&, cpu::Context&);
template void Launch(const ForEach<SiftTask>&, cpu::Context&);
template void Launch(const ForEach<DeliverTask>&, cpu::Context&);
template void Launch(const ForEach<OffsetsTask>&, cpu::Context&);
template void Launch(const ForEach<ChooseQueriesTask>&, cpu::Context&);
template void Launch(const ForEach<ListSeedsTask>&, cpu::Context&);
template void Launch(const ForEach<ListSurvivorsTask>&, cpu::Context&);
template void Launch(const ForEach<DeclineTask>&, cpu::Context&);

void Launch(const FindCentre& args, cpu::Context& context) { LaunchFindCentre(args, context); }

void Launch(const Resolve& args, cpu::Context& context) { ResolveInMemory(args, context); }

}  // namespace vecreduce::kernels
