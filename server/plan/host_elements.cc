#include "server/plan/host_elements.h"

#include <algorithm>
#include <cstring>
#include <string>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace vecreduce::ops {

absl::Status CopyRowMajor(const Operand& operand, DType dtype, std::byte* out) {
  const std::byte* from = operand.sent.data();
  uint64_t fault = kernels::kNoFault;
  kernels::MaterializeTask task = {.from = from,
                                   .from_dtype = operand.dtype,
                                   .to = out,
                                   .to_dtype = dtype,
                                   .elements = operand.elements(),
                                   .first_fault = &fault};
  if (operand.column_major) {
    task.rank = operand.rank();
    std::copy(operand.shape.begin(), operand.shape.end(), task.shape.begin());
  }
  kernels::MaterializeOnHost(task);
  if (fault == kernels::kNoFault) return absl::OkStatus();
  return ConversionError(operand.field, fault, from + fault * SizeOf(operand.dtype), task);
}

absl::Status CopyIndices(const Operand& operand, IndexRule rule, int64_t* out) {
  VR_RETURN_IF_ERROR(CopyRowMajor(operand, DType::kInt64, reinterpret_cast<std::byte*>(out)));
  if (rule.kind == IndexRule::Kind::kAny) return absl::OkStatus();
  const kernels::IndexCheckTask check = rule.CheckOf(out, operand.elements());
  for (int64_t i = 0; i < check.count; ++i) {
    if (!check.Obeys(i)) return IndexError(operand.field, rule, i, check.count, out[i]);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int64_t>> ReadIndices(const Operand& operand, IndexRule rule) {
  std::vector<int64_t> indices(operand.elements());
  VR_RETURN_IF_ERROR(CopyIndices(operand, rule, indices.data()));
  return indices;
}

absl::Status IndexError(absl::string_view field, IndexRule rule, int64_t position, int64_t count,
                        int64_t value) {
  std::string remedy;
  if (rule.kind == IndexRule::Kind::kRange) {
    remedy = rule.low < rule.high
                 ? absl::StrCat("it must be from ", rule.low, " to ", rule.high - 1)
                 : "there is nothing for it to refer to";
  } else if (position == 0 && value != 0) {
    remedy = "offsets must start at 0";
  } else if (position == count - 1 || value > rule.high) {
    remedy = absl::StrCat("offsets must end at ", rule.high, ", the length of what they divide");
  } else {
    remedy = "offsets must never fall, and the one before it is greater";
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s[%d] is %d; %s", field, position, value, remedy));
}

absl::Status ConversionError(absl::string_view field, int64_t position, const std::byte* value,
                             const kernels::MaterializeTask& task) {
  const DType to = task.to_dtype;
  const std::string text = VisitDType(task.from_dtype, [&]<typename T>(T element) {
    std::memcpy(&element, value, sizeof(T));
    if constexpr (std::is_integral_v<T>) {
      return absl::StrCat(int64_t{element});
    } else {
      return absl::StrFormat("%.*g", sizeof(T) == 8 ? 15 : 8, Cast<double>(element));
    }
  });
  return absl::InvalidArgumentError(absl::StrFormat(
      "element %d of %s is %s, which %s cannot hold; use %s that it can, or a wider dtype",
      position, field, text, NameOf(to), IsFloat(to) ? "magnitudes" : "whole numbers"));
}

}  // namespace vecreduce::ops
