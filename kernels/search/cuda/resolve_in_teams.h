#pragma once

#include "kernels/search/resolve.h"

namespace vecreduce::kernels::cuda {

// Launches Resolve with several queries to a warp. False if they are better off with a block each.
bool ResolveInTeams(const Resolve& args, Context& context);

}  // namespace vecreduce::kernels::cuda
