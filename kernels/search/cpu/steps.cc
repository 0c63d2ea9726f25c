#include "kernels/search/steps.h"

#include <bit>

#include "kernels/core/cpu/for_each.h"
#include "kernels/search/allowed.h"
#include "kernels/search/centre.h"
#include "kernels/search/list_rows.h"
#include "kernels/search/matches.h"
#include "kernels/search/order_matches.h"
#include "kernels/search/resolve_in_memory.h"

namespace vecreduce::kernels {

template void Launch(const ForEach<MaskBitsTask>&, cpu::Context&);
template void Launch(const ForEach<CandidateBitsTask>&, cpu::Context&);
template void Launch(const ForEach<DistinctCandidatesTask>&, cpu::Context&);
template void Launch(const ForEach<PointAtQueriesTask>&, cpu::Context&);
template void Launch(const ForEach<SampleTask>&, cpu::Context&);
template void Launch(const ForEach<SiftTask>&, cpu::Context&);
template void Launch(const ForEach<DeliverTask>&, cpu::Context&);
template void Launch(const ForEach<CountMarksTask>&, cpu::Context&);
template void Launch(const ForEach<CollectTask>&, cpu::Context&);
template void Launch(const ForEach<TallyMatchesTask>&, cpu::Context&);
template void Launch(const ForEach<LayOutMatchesTask>&, cpu::Context&);
template void Launch(const ForEach<PlaceMatchesTask>&, cpu::Context&);
template void Launch(const ForEach<ListSeedsTask>&, cpu::Context&);
template void Launch(const ForEach<ListSurvivorsTask>&, cpu::Context&);
template void Launch(const ForEach<DeclineTask>&, cpu::Context&);

void Launch(const FindCentre& args, cpu::Context& context) { LaunchFindCentre(args, context); }

void Launch(const ListRows& args, cpu::Context& context) {
  context.runner.BeginLaunch();
  int64_t listed = 0;
  for (int64_t word = 0; word < args.words; ++word) {
    uint64_t bits = args.bits[word];
    for (; bits != 0 && listed < args.room; bits &= bits - 1) {
      args.rows[listed++] = word * 64 + std::countr_zero(bits);
    }
    listed += std::popcount(bits);
  }
  *args.count = listed;
}

void Launch(const Resolve& args, cpu::Context& context) { ResolveInMemory(args, context); }

}  // namespace vecreduce::kernels
