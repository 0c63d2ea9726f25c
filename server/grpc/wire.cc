#include "server/grpc/wire.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/io/zero_copy_stream.h"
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

// Collects a serialized message as slices, of which the long strings stay where they are.
class AliasingWriter final : public google::protobuf::io::ZeroCopyOutputStream {
 public:
  AliasingWriter(std::shared_ptr<const Message> message, size_t size)
      : message_(std::move(message)), size_(size) {}

  bool Next(void** data, int* size) override {
    // Only a few bytes of framing stand before each long string; lists need the large blocks.
    const size_t length = framing_ ? 256 : std::clamp<size_t>(size_ - written_, 256, 1 << 20);
    framing_ = false;
    const grpc::Slice& slice = slices_.emplace_back(length);
    *data = const_cast<uint8_t*>(slice.begin());
    *size = static_cast<int>(length);
    written_ += length;
    return true;
  }

  void BackUp(int count) override {
    if (count == 0) return;
    slices_.back() = slices_.back().sub(0, slices_.back().size() - count);
    written_ -= count;
  }

  int64_t ByteCount() const override { return static_cast<int64_t>(written_); }
  bool AllowsAliasing() const override { return true; }

  bool WriteAliasedRaw(const void* data, int size) override {
    using Owner = std::shared_ptr<const Message>;
    slices_.emplace_back(
        const_cast<void*>(data), size, [](void* owner) { delete static_cast<Owner*>(owner); },
        new Owner(message_));
    written_ += size;
    framing_ = true;
    return true;
  }

  grpc::ByteBuffer Buffer() const { return {slices_.data(), slices_.size()}; }

 private:
  const std::shared_ptr<const Message> message_;
  const size_t size_;
  size_t written_ = 0;
  bool framing_ = true;
  std::vector<grpc::Slice> slices_;
};

// `size` is what ByteSizeLong has just returned.
void SerializeSized(const Message& message, size_t size, grpc::ByteBuffer& bytes) {
  const grpc::Slice slice(size);
  std::ignore = message.SerializeWithCachedSizesToArray(const_cast<uint8_t*>(slice.begin()));
  grpc::ByteBuffer(&slice, 1).Swap(&bytes);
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
Slices Splice(Message& message, const TensorData& data) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  Slices slices;
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr || field->is_repeated()) continue;
    Slices contents = Splice(*reflection.MutableMessage(&message, field), data);
    if (const auto found = data.find(field->name());
        found != data.end() && field->message_type() == v1::Tensor::descriptor()) {
      AppendField(v1::Tensor::kDataFieldNumber, {found->second}, contents);
    }
    AppendField(field->number(), contents, slices);
    reflection.ClearField(&message, field);
  }
  if (message.ByteSizeLong() > 0) slices.emplace(slices.begin(), message.SerializeAsString());
  return slices;
}

absl::Status CheckReplySize(size_t size, int64_t limit, absl::string_view limit_name) {
  if (std::cmp_less_equal(size, limit)) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the reply takes %d bytes, and %s is %d; ask for less at a time, or use output.store", size,
      limit_name, limit));
}

}  // namespace

Survey SurveyMessage(grpc::ByteBuffer& bytes, const Descriptor& type) {
  grpc::ProtoBufferReader reader(&bytes);
  CodedInputStream in(&reader);
  std::ignore = in.PushLimit(static_cast<int>(bytes.Length()));
  return SurveyMessage(in, type);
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
                      "strings in UTF-8",
                      bytes.Length(), message.GetDescriptor()->full_name()));
}

void Serialize(const Message& message, grpc::ByteBuffer& bytes) {
  SerializeSized(message, message.ByteSizeLong(), bytes);
}

absl::Status Serialize(const std::shared_ptr<const Message>& message, int64_t limit,
                       absl::string_view limit_name, grpc::ByteBuffer& bytes) {
  constexpr size_t kCopyBelowBytes = 32 << 10;
  const size_t size = message->ByteSizeLong();
  VR_RETURN_IF_ERROR(CheckReplySize(size, limit, limit_name));
  if (size < kCopyBelowBytes) {
    SerializeSized(*message, size, bytes);
    return absl::OkStatus();
  }
  AliasingWriter writer(message, size);
  {
    google::protobuf::io::CodedOutputStream out(&writer);
    out.EnableAliasing(true);
    message->SerializeWithCachedSizes(&out);
  }
  writer.Buffer().Swap(&bytes);
  return absl::OkStatus();
}

absl::Status Serialize(Message& message, const TensorData& data, int64_t limit,
                       absl::string_view limit_name, grpc::ByteBuffer& bytes) {
  const Slices slices = Splice(message, data);
  grpc::ByteBuffer whole(slices.data(), slices.size());
  VR_RETURN_IF_ERROR(CheckReplySize(whole.Length(), limit, limit_name));
  whole.Swap(&bytes);
  return absl::OkStatus();
}

std::string Presentable(absl::string_view message) {
  constexpr size_t kMaxLength = 2000;
  std::string text;
  for (const unsigned char byte : message) {
    if (text.size() >= kMaxLength) return text + "...";
    if (absl::ascii_isprint(byte)) {
      text.push_back(static_cast<char>(byte));
    } else {
      absl::StrAppendFormat(&text, "\\x%02x", byte);
    }
  }
  return text;
}

}  // namespace vecreduce::rpc
