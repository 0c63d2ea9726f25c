// The tensors of a request, and the stored data that it names.
#pragma once

#include <string>

#include "absl/functional/function_ref.h"
#include "absl/strings/string_view.h"
#include "google/protobuf/message.h"
#include "vecreduce/v1/tensor.pb.h"

namespace vecreduce::api {

using TensorVisitor = absl::FunctionRef<void(const v1::Tensor&, absl::string_view field)>;

// Visits each input of a computing call. A `take` comes after its tensor, with the same field.
void ForEachTensor(const google::protobuf::Message& request, TensorVisitor visit);

// Whether the call reads or stores a tensor or a table with such a name.
bool NamesAny(const google::protobuf::Message& request,
              absl::FunctionRef<bool(const std::string&)> matches);

}  // namespace vecreduce::api
