// Reads sent operands on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/dtype.h"
#include "server/plan/inputs.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

// Writes the elements of `operand`, which must be a sent one, to `out`: row-major, in `dtype`. A
// value that `dtype` cannot hold is INVALID_ARGUMENT, and leaves `out` partly written.
absl::Status CopyRowMajor(const Operand& operand, DType dtype, std::byte* out);

// The same for integers that must obey `rule`.
absl::Status CopyIndices(const Operand& operand, IndexRule rule, int64_t* out);
absl::StatusOr<std::vector<int64_t>> ReadIndices(const Operand& operand, IndexRule rule);

// The errors above, for faults found elsewhere. `value` is the element at `position`.
absl::Status IndexError(absl::string_view field, IndexRule rule, int64_t position, int64_t count,
                        int64_t value);
absl::Status ConversionError(absl::string_view field, int64_t position, const std::byte* value,
                             const kernels::MaterializeTask& task);

}  // namespace vecreduce::ops
