// Brings the operands of Put and Get, which run outside any batch, to where they are needed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/device/workspace.h"
#include "server/plan/inputs.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

// Writes `operand`, sent or resident, to the device address `to`: row-major, in `dtype`. Returns
// once it is there. The thread must hold no ReadLease. May throw device::Error.
absl::Status Transfer(device::Workspace& workspace, const Operand& operand, DType dtype,
                      std::byte* to);

// The integers of `operand` on the host, if they obey `rule`. The same conditions hold.
absl::StatusOr<std::vector<int64_t>> FetchIndices(device::Workspace& workspace,
                                                  const Operand& operand, IndexRule rule);

}  // namespace vecreduce::ops
