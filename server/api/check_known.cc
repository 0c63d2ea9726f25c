#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>
#include <google/protobuf/unknown_field_set.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "server/api/tensor_codec.h"

namespace vecreduce::api {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// The way down from the request, which costs nothing until an error spells it out.
struct Path {
  const Path* parent;
  const FieldDescriptor* field;
};

std::string ToString(const Path* path) {
  if (path == nullptr) return "the request";
  if (path->parent == nullptr) return std::string(path->field->name());
  return absl::StrCat(ToString(path->parent), ".", path->field->name());
}

absl::Status Unknown(const Path* path, absl::string_view what, int number) {
  return absl::UnimplementedError(
      absl::StrCat(ToString(path), " has ", what, " ", number,
                   ", which this server does not know; leave it out or upgrade the server"));
}

// The API's repeated fields hold only numbers and strings, so this never loops over data.
absl::Status Check(const Message& message, const Path* path) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return Unknown(path, "field number", unknown.field(0).number());
  }
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    if (field->is_repeated()) continue;
    const Path here = {path, field};
    const FieldDescriptor::Type kind = field->type();
    if (kind == FieldDescriptor::TYPE_ENUM) {
      const int value = reflection.GetEnumValue(message, field);
      if (value != 0 && field->enum_type()->FindValueByNumber(value) == nullptr) {
        return Unknown(&here, "the value", value);
      }
    } else if (kind == FieldDescriptor::TYPE_MESSAGE && reflection.HasField(message, field)) {
      absl::Status status = Check(reflection.GetMessage(message, field), &here);
      if (!status.ok()) return status;
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckKnown(const Message& message) { return Check(message, nullptr); }

}  // namespace vecreduce::api
