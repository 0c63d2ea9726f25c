// Protobuf still parses all but the long fields: the stretches between them are merged into the
// message one after another. A request in any unusual form is left to protobuf whole.
#include "server/grpc/parse_in_place.h"

#include <algorithm>
#include <span>
#include <utility>

#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/coded_stream.h"
#include "google/protobuf/wire_format_lite.h"
#include "grpcpp/support/proto_buffer_reader.h"
#include "server/grpc/wire.h"

namespace vecreduce::rpc {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;
using Slices = std::vector<grpc::Slice>;

constexpr int kLongFieldBytes = 256 << 10;
// A slice keeps all of one read from the socket alive, so tiny ones are not worth holding on to.
constexpr size_t kLeastMeanSliceBytes = 4 << 10;
// StreamRequest, its call, `along`, a tensor and its `take`.
constexpr int kMaxDepth = 5;

Slices Cut(const Slices& slices, size_t begin, size_t end) {
  Slices cut;
  size_t at = 0;
  for (const grpc::Slice& slice : slices) {
    const size_t from = std::max(begin, at);
    const size_t to = std::min(end, at + slice.size());
    if (from < to) cut.push_back(slice.sub(from - at, to - at));
    at += slice.size();
  }
  return cut;
}

// CodedInputStream over slices.
struct Input {
  explicit Input(const Slices& slices) : buffer(slices.data(), slices.size()) {}

  grpc::ByteBuffer buffer;
  grpc::ProtoBufferReader reader{&buffer};
  CodedInputStream in{&reader};
};

bool MergePlainly(const Slices& slices, Message& message) {
  if (slices.empty()) return true;
  Input input(slices);
  return message.MergeFromCodedStream(&input.in) && input.in.ConsumedEntireMessage();
}

bool IsData(const FieldDescriptor& field) {
  return field.containing_type() == v1::Tensor::descriptor() &&
         field.number() == v1::Tensor::kDataFieldNumber;
}

bool MayHoldData(const FieldDescriptor* field) {
  return field != nullptr && !field->is_repeated() &&
         (IsData(*field) || field->message_type() != nullptr);
}

bool Overwrites(const FieldDescriptor* later, const FieldDescriptor* earlier) {
  return later == earlier || (later != nullptr && later->containing_oneof() != nullptr &&
                              later->containing_oneof() == earlier->containing_oneof());
}

}  // namespace

void DataLeftInPlace::Leave(const Slices& data, v1::Tensor& tensor) {
  tensor.mutable_data()->assign(1, '\0');
  std::vector<Fragment>& fragments = data_[&tensor];
  for (const grpc::Slice& slice : data) {
    const grpc::Slice& kept = slices_.emplace_back(slice);
    fragments.push_back(std::as_bytes(std::span(kept.begin(), kept.size())));
  }
}

bool DataLeftInPlace::Merge(const Slices& slices, Message& message, int depth) {
  Input input(slices);
  CodedInputStream& in = input.in;
  const auto size = static_cast<int>(input.buffer.Length());
  std::vector<const FieldDescriptor*> long_fields;
  int merged = 0;
  for (int start = 0; start < size; start = in.CurrentPosition()) {
    const uint32_t tag = in.ReadTag();
    const FieldDescriptor* field =
        message.GetDescriptor()->FindFieldByNumber(WireFormatLite::GetTagFieldNumber(tag));
    const auto overwritten = [&](const auto* earlier) { return Overwrites(field, earlier); };
    if (std::ranges::any_of(long_fields, overwritten)) return false;
    if (WireFormatLite::GetTagWireType(tag) != WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      if (field == nullptr || !WireFormatLite::SkipField(&in, tag)) return false;
      continue;
    }
    int length = 0;
    if (!in.ReadVarintSizeAsInt(&length) || !in.Skip(length)) return false;
    if (length < kLongFieldBytes || depth == kMaxDepth || !MayHoldData(field)) continue;

    const size_t shortest_head =
        CodedOutputStream::VarintSize32(tag) + CodedOutputStream::VarintSize32(length);
    if (std::cmp_not_equal(in.CurrentPosition() - length - start, shortest_head)) return false;
    if (!MergePlainly(Cut(slices, merged, start), message)) return false;
    merged = in.CurrentPosition();
    long_fields.push_back(field);
    const Slices contents = Cut(slices, merged - length, merged);
    if (IsData(*field)) {
      Leave(contents, static_cast<v1::Tensor&>(message));
    } else if (!Merge(contents, *message.GetReflection()->MutableMessage(&message, field),
                      depth + 1)) {
      return false;
    }
  }
  return MergePlainly(Cut(slices, merged, size), message);
}

void DataLeftInPlace::Clear() {
  data_.clear();
  slices_.clear();
  total_ -= std::exchange(counted_, 0);
}

absl::Status DataLeftInPlace::Parse(grpc::ByteBuffer& bytes, Message& message) {
  counted_ = static_cast<int64_t>(bytes.Length());
  Slices slices;
  const bool merged =
      (total_ += counted_) <= limit_ && counted_ >= kLongFieldBytes && bytes.Dump(&slices).ok() &&
      bytes.Length() / slices.size() >= kLeastMeanSliceBytes && Merge(slices, message, 0);
  if (!merged || data_.empty()) Clear();
  return merged ? absl::OkStatus() : rpc::Parse(bytes, message);
}

}  // namespace vecreduce::rpc
