#include "server/api/names.h"

#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::api {
namespace {

using google::protobuf::Message;

void Walk(const Message& message, absl::string_view field, TensorVisitor visit_tensor,
          absl::FunctionRef<void(const v1::Output&)> visit_output) {
  const google::protobuf::Descriptor* type = message.GetDescriptor();
  if (type == v1::Output::descriptor())
    return visit_output(static_cast<const v1::Output&>(message));
  if (type == v1::Tensor::descriptor()) {
    const auto& tensor = static_cast<const v1::Tensor&>(message);
    visit_tensor(tensor, field);
    if (tensor.has_take()) Walk(tensor.take(), field, visit_tensor, visit_output);
    return;
  }
  if (type == v1::Condition::descriptor()) return;  // its tensors are lists of values, not inputs
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  for (int i = 0; i < type->field_count(); ++i) {
    const google::protobuf::FieldDescriptor* part = type->field(i);
    if (part->message_type() == nullptr) continue;
    const bool list = part->is_repeated();
    const int count =
        list ? reflection.FieldSize(message, part) : int{reflection.HasField(message, part)};
    for (int j = 0; j < count; ++j) {
      Walk(list ? reflection.GetRepeatedMessage(message, part, j)
                : reflection.GetMessage(message, part),
           part->name(), visit_tensor, visit_output);
    }
  }
}

}  // namespace

void ForEachTensor(const Message& request, TensorVisitor visit) {
  Walk(request, "", visit, [](const v1::Output& /*output*/) {});
}

bool NamesAny(const Message& request, absl::FunctionRef<bool(const std::string&)> matches) {
  bool found = false;
  Walk(
      request, "",
      [&](const v1::Tensor& tensor, absl::string_view /*field*/) {
        const std::string& name = tensor.name().empty() ? tensor.table() : tensor.name();
        found = found || (!name.empty() && matches(name));
      },
      [&](const v1::Output& output) {
        for (const auto& entry : output.store()) found = found || matches(entry.second);
      });
  return found;
}

}  // namespace vecreduce::api
