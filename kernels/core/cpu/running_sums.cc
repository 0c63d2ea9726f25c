#include "kernels/core/running_sums.h"

#include <numeric>

#include "kernels/core/cpu/context.h"

namespace vecreduce::kernels {

void Launch(const RunningSums& args, cpu::Context& context) {
  context.Start(1, [&](int64_t /*tile*/, int /*worker*/) {
    std::partial_sum(args.values, args.values + args.count, args.values);
  });
}

}  // namespace vecreduce::kernels
