#include "server/api/parse_cost.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "google/protobuf/wire_format.h"

namespace vecreduce::api {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using google::protobuf::internal::WireFormat;
using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;

constexpr int64_t kObjectBytes = 256;  // a message, a map entry or an unknown field
constexpr int64_t kElementBytes = 16;  // of a list, with its copy from growing or converting
constexpr int64_t kStringBytes = 80;   // in a list, even if it is empty
// Protobuf reserves a string this long at once, and grows a longer one by doubling.
constexpr int64_t kReservedStringBytes = 50'000'000;

// A message's fields by their numbers. Asking the descriptors would take as long as parsing.
struct Layout {
  struct Field {
    uint32_t tag = 0;  // as protobuf writes it; 0 if there is no such field
    const Layout* message = nullptr;
    const google::protobuf::EnumDescriptor* values = nullptr;
    bool repeated = false;
    FieldDescriptor::Type type{};
  };

  const Field& operator[](size_t number) const {
    return fields[number < fields.size() ? number : 0];
  }

  std::vector<Field> fields{1};
};

// Each thread makes its own, which needs no lock.
const Layout& LayoutOf(const Descriptor& type) {
  thread_local std::unordered_map<const Descriptor*, Layout> layouts;
  const auto [entry, added] = layouts.try_emplace(&type);
  Layout& layout = entry->second;
  for (int i = 0; added && i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    layout.fields.resize(std::max<size_t>(layout.fields.size(), field->number() + 1));
    layout.fields[field->number()] = {
        WireFormat::MakeTag(field),
        field->message_type() != nullptr ? &LayoutOf(*field->message_type()) : nullptr,
        field->enum_type(), field->is_repeated(), field->type()};
  }
  return layout;
}

class Estimator {
 public:
  explicit Estimator(CodedInputStream& in) : in_(in) {}

  const ParseCost& cost() const { return cost_; }

  // Stops at the first malformed field, as the parser will.
  void Message(const Layout& layout) {
    cost_.bytes += kObjectBytes;
    while (const uint32_t tag = in_.ReadTag()) {
      const Layout::Field& field = layout[WireFormatLite::GetTagFieldNumber(tag)];
      if (tag != field.tag) cost_.known = false;
      const auto type = WireFormatLite::GetTagWireType(tag);
      const bool delimited = type == WireFormatLite::WIRETYPE_LENGTH_DELIMITED;
      if (!(delimited ? Delimited(field) : Scalar(field, type))) break;
    }
    if (in_.BytesUntilLimit() != 0) cost_.known = false;
  }

 private:
  // At worst an element of an unpacked list, or an unknown field in a list of those. A group's
  // contents pass as further fields.
  bool Scalar(const Layout::Field& field, WireFormatLite::WireType type) {
    const bool group = type == WireFormatLite::WIRETYPE_START_GROUP;
    cost_.bytes += group ? kObjectBytes : 2 * kElementBytes;
    if (type == WireFormatLite::WIRETYPE_FIXED64) return in_.Skip(8);
    if (type == WireFormatLite::WIRETYPE_FIXED32) return in_.Skip(4);
    if (type != WireFormatLite::WIRETYPE_VARINT) return true;
    uint64_t value = 0;
    if (!in_.ReadVarint64(&value)) return false;
    if (field.values != nullptr &&
        field.values->FindValueByNumber(static_cast<int>(value)) == nullptr) {
      cost_.known = false;
    }
    return true;
  }

  bool Delimited(const Layout::Field& field) {
    int length = 0;
    if (!in_.ReadVarintSizeAsInt(&length)) return false;
    const auto outer = in_.PushLimit(std::min(length, in_.BytesUntilLimit()));
    if (field.message == nullptr) {
      if (field.values != nullptr) cost_.known = false;  // a packed list of an enum
      cost_.bytes += ContentBytes(field);
    } else {
      if (in_.IncrementRecursionDepth()) {
        Message(*field.message);
      } else {
        cost_.known = false;
      }
      in_.DecrementRecursionDepth();
    }
    std::ignore = in_.Skip(in_.BytesUntilLimit());  // the limit lies within the buffer
    in_.PopLimit(outer);
    return true;
  }

  // Of a string or a packed list, which ends at the limit.
  int64_t ContentBytes(const Layout::Field& field) {
    const int64_t length = in_.BytesUntilLimit();
    if (!field.repeated) {
      return kObjectBytes + (length > kReservedStringBytes ? 2 * length : length);
    }
    if (field.type == FieldDescriptor::TYPE_STRING) return kStringBytes + 2 * length;
    // Floats may be converted to a type twice as wide.
    if (field.type == FieldDescriptor::TYPE_FLOAT) return 3 * length;
    if (field.type == FieldDescriptor::TYPE_DOUBLE) return 2 * length;
    return kElementBytes * CountVarints();
  }

  int64_t CountVarints() {
    int64_t count = 0;
    const void* data = nullptr;
    for (int size = 0; in_.Skip(size) && in_.GetDirectBufferPointer(&data, &size);) {
      const auto* bytes = static_cast<const uint8_t*>(data);
      count += std::count_if(bytes, bytes + size, [](uint8_t byte) { return byte < 0x80; });
    }
    return count;
  }

  CodedInputStream& in_;
  ParseCost cost_;
};

}  // namespace

ParseCost ParseCostOf(CodedInputStream& in, const Descriptor& type) {
  Estimator estimator(in);
  estimator.Message(LayoutOf(type));
  return estimator.cost();
}

}  // namespace vecreduce::api
