#include "tests/fuzz/mutate_message.h"

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

namespace vecreduce::test {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

// Small, or next to a power of two.
int64_t EdgeInteger(std::mt19937_64& random) {
  if (random() % 3 != 0) return static_cast<int64_t>(random() % 11) - 2;
  return static_cast<int64_t>((uint64_t{1} << (random() % 64)) + (random() % 3) - 1);
}

template <typename Float>
Float EdgeFloat(std::mt19937_64& random) {
  using Limits = std::numeric_limits<Float>;
  const std::array<Float, 6> edges = {
      Limits::quiet_NaN(),  Limits::infinity(),      Limits::max(),
      Limits::denorm_min(), static_cast<Float>(0.5), static_cast<Float>(EdgeInteger(random))};
  return edges[random() % edges.size()] * (random() % 2 == 0 ? 1 : -1);
}

// The name of a tensor, a table or a column if it is short, and otherwise the same length with a
// run of equal bytes.
std::string MutatedString(std::string text, std::mt19937_64& random) {
  if (text.size() < 2) return std::to_string(random() % 9);
  const size_t start = random() % text.size();
  const size_t count = 1 + (random() % (text.size() - start));
  return text.replace(start, count, count, "\x00\x7f\xff\x80\x01"[random() % 5]);
}

void MutateSingle(Message& message, const FieldDescriptor* field, std::mt19937_64& random) {
  const Reflection& access = *message.GetReflection();
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return access.SetInt32(&message, field, static_cast<int32_t>(EdgeInteger(random)));
    case FieldDescriptor::CPPTYPE_INT64:
      return access.SetInt64(&message, field, EdgeInteger(random));
    case FieldDescriptor::CPPTYPE_UINT64:
      return access.SetUInt64(&message, field, EdgeInteger(random));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return access.SetDouble(&message, field, EdgeFloat<double>(random));
    case FieldDescriptor::CPPTYPE_BOOL:
      return access.SetBool(&message, field, !access.GetBool(message, field));
    case FieldDescriptor::CPPTYPE_ENUM:
      return access.SetEnumValue(&message, field, static_cast<int>(random() % 10));
    case FieldDescriptor::CPPTYPE_STRING:
      if (field->type() != FieldDescriptor::TYPE_BYTES) access.ClearField(&message, field);
      return access.SetString(&message, field,
                              MutatedString(access.GetString(message, field), random));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      return MutateOneField(*access.MutableMessage(&message, field), random);
    default:
      return;
  }
}

// Adds an element, or swaps a new one in for an old one. In a list of messages, it changes one.
void MutateList(Message& message, const FieldDescriptor* field, std::mt19937_64& random) {
  const Reflection& access = *message.GetReflection();
  const int size = access.FieldSize(message, field);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64) {
    access.AddInt64(&message, field, EdgeInteger(random));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_FLOAT) {
    access.AddFloat(&message, field, EdgeFloat<float>(random));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
    access.AddDouble(&message, field, EdgeFloat<double>(random));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    access.AddBool(&message, field, random() % 2 == 0);
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_ENUM) {
    access.AddEnumValue(&message, field, static_cast<int>(random() % 16));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
    access.AddString(&message, field, MutatedString("", random));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
    const auto index = static_cast<int>(random() % (size + 1));
    return MutateOneField(index < size ? *access.MutableRepeatedMessage(&message, field, index)
                                       : *access.AddMessage(&message, field),
                          random);
  } else {
    return;
  }
  if (size == 0 || random() % 4 == 0) return;
  access.SwapElements(&message, field, static_cast<int>(random() % size), size);
  access.RemoveLast(&message, field);
}

}  // namespace

void MutateOneField(Message& message, std::mt19937_64& random) {
  std::vector<const FieldDescriptor*> present;
  message.GetReflection()->ListFields(message, &present);
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  const FieldDescriptor* field = present.empty() || random() % 3 == 0
                                     ? type.field(static_cast<int>(random() % type.field_count()))
                                     : present[random() % present.size()];
  if (random() % 12 == 0) {
    message.GetReflection()->ClearField(&message, field);
  } else if (field->is_repeated()) {
    MutateList(message, field, random);
  } else {
    MutateSingle(message, field, random);
  }
}

}  // namespace vecreduce::test
