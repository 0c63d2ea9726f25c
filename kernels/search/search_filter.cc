#include "kernels/search/search_filter.h"

#include <algorithm>

#include "kernels/search/filter_state.h"

namespace vecreduce::kernels {

int64_t FilterStateBytes(const Filter& args) { return FilterState(args).bytes; }

void Launch(const Filter& args, cpu::Context& /*context*/) {
  std::fill_n(args.outcomes, args.queries.size(),
              FilterOutcome{FilterOutcome::Kind::kUnsuitable, 0, 0});
}

}  // namespace vecreduce::kernels
