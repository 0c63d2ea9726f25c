// Tensor messages into operands, and elements into Tensor messages.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "server/plan/operand.h"
#include "vecreduce/v1/tensor.pb.h"

namespace vecreduce::api {

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

// UNIMPLEMENTED if `message`, or any message in it, has a field or an enum value that this build
// does not know. Whatever reads a request makes sure of this first, and may then trust every enum.
absl::Status CheckKnown(const google::protobuf::Message& message);

// Where a job's result goes: the field of its name, or if there is none, into `aggregates`.
v1::Tensor& TensorNamed(google::protobuf::Message& response, absl::string_view name);

// A tensor that has no `name`. The operand points into it unless a list had to be converted.
// `if_empty` is its dtype when nothing tells.
absl::StatusOr<ops::Operand> DecodeSent(const v1::Tensor& tensor, absl::string_view field,
                                        DType if_empty);

// What `tensor`'s shape, dtype and order make of `stored`, or of the rows `take` if that is set.
absl::StatusOr<ops::Operand> DecodeView(const v1::Tensor& tensor, absl::string_view field,
                                        store::Pin stored,
                                        std::shared_ptr<const ops::Operand> take);

// Makes a sent operand row-major, in `dtype`.
absl::Status ConvertSent(DType dtype, ops::Operand& operand);

// Requires the shape [n], and turns [n, 1] into it.
absl::Status RequireVector(ops::Operand& operand);

// A positive duration, capped at a century so that adding it to a clock cannot overflow.
absl::StatusOr<std::chrono::nanoseconds> DecodeTtl(const google::protobuf::Duration& ttl,
                                                   absl::string_view field);

// Sets `tensor`'s dtype and shape, and copies row-major host `elements`, unless null, into `data`
// if `raw`, or else into the list for that dtype.
void EncodeTensor(DType dtype, const Shape& shape, const std::byte* elements, bool raw,
                  v1::Tensor& tensor);

}  // namespace vecreduce::api
