#include "server/grpc/serialization.h"

#include <array>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "vecreduce/v1/tensor.pb.h"

namespace vecreduce::rpc {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

// Anything shorter is quicker to copy than to send from where it lies.
constexpr size_t kLongBytes = 32 << 10;

// `size` is what ByteSizeLong has just returned.
grpc::Slice SerializeSized(const Message& message, size_t size) {
  grpc::Slice slice(size);
  std::ignore = message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  return slice;
}

using Slices = std::vector<grpc::Slice>;

void AppendField(int number, const Slices& contents, Slices& message) {
  using google::protobuf::io::CodedOutputStream;
  size_t length = 0;
  for (const grpc::Slice& slice : contents) length += slice.size();
  std::array<uint8_t, 16> head{};
  uint8_t* end = WireFormatLite::WriteTagToArray(number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED,
                                                 head.data());
  end = CodedOutputStream::WriteVarint64ToArray(length, end);
  message.emplace_back(head.data(), end - head.data());
  message.insert(message.end(), contents.begin(), contents.end());
}

// Each field is written once and whole: not every client merges a message that comes in parts.
// `name` is that of the field that holds `message`.
Slices Splice(Message& message, absl::string_view name, const TensorData& outside) {
  Slices slices;
  if (message.GetDescriptor() == v1::Tensor::descriptor()) {
    auto& tensor = static_cast<v1::Tensor&>(message);
    if (const auto found = outside.find(name); found != outside.end()) {
      AppendField(v1::Tensor::kDataFieldNumber, {found->second}, slices);
    } else if (tensor.data().size() >= kLongBytes) {
      std::string* data = tensor.release_data();
      const auto destroy = [](void* owner) { delete static_cast<std::string*>(owner); };
      AppendField(v1::Tensor::kDataFieldNumber,
                  {grpc::Slice(data->data(), data->size(), destroy, data)}, slices);
    }
  }
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr || field->is_repeated()) continue;
    Message& part = *reflection.MutableMessage(&message, field);
    AppendField(field->number(), Splice(part, field->name(), outside), slices);
    reflection.ClearField(&message, field);
  }
  if (const size_t size = message.ByteSizeLong(); size > 0) {
    slices.insert(slices.begin(), SerializeSized(message, size));
  }
  return slices;
}

}  // namespace

api::ParseCost ParseCostOf(grpc::ByteBuffer& bytes, const Descriptor& type) {
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream in(&reader);
  std::ignore = in.PushLimit(static_cast<int>(bytes.Length()));
  return api::ParseCostOf(in, type);
}

uint64_t PeekVarint(grpc::ByteBuffer& bytes, int field_number) {
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream in(&reader);
  while (const uint32_t tag = in.ReadTag()) {
    if (tag == WireFormatLite::MakeTag(field_number, WireFormatLite::WIRETYPE_VARINT)) {
      uint64_t value = 0;
      return in.ReadVarint64(&value) ? value : 0;
    }
    if (!WireFormatLite::SkipField(&in, tag)) break;
  }
  return 0;
}

absl::Status Parse(grpc::ByteBuffer& bytes, Message& message) {
  grpc::ProtoBufferReader reader(&bytes);
  if (reader.status().ok() && message.ParseFromZeroCopyStream(&reader)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrFormat("the request's %d bytes are not a %s in protobuf's binary form, with "
                      "strings in UTF-8 and messages nested at most 100 deep",
                      bytes.Length(), message.GetDescriptor()->full_name()));
}

void Serialize(Message& message, grpc::ByteBuffer& bytes, const TensorData& outside) {
  if (outside.empty()) {
    if (const size_t size = message.ByteSizeLong(); size < kLongBytes) {
      const grpc::Slice slice = SerializeSized(message, size);
      return grpc::ByteBuffer(&slice, 1).Swap(&bytes);
    }
  }
  const Slices slices = Splice(message, "", outside);
  grpc::ByteBuffer(slices.data(), slices.size()).Swap(&bytes);
}

absl::Status CheckReplySize(const grpc::ByteBuffer& reply, int64_t limit,
                            absl::string_view limit_name) {
  if (std::cmp_less_equal(reply.Length(), limit)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the reply takes %d bytes, and %s is %d; ask for less at a time, or use output.store",
      reply.Length(), limit_name, limit));
}

}  // namespace vecreduce::rpc
