#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>

#include <algorithm>

#include "server/api/decode.h"
#include "server/api/tensor_codec.h"

namespace vecreduce::api {
namespace {

// A response has so few fields that this beats a look-up in the descriptor pool.
const google::protobuf::FieldDescriptor* FieldNamed(const google::protobuf::Descriptor& type,
                                                    absl::string_view name) {
  int i = 0;
  while (type.field(i)->name() != name) ++i;
  return type.field(i);
}

// The result itself, and the message with its bytes.
int64_t EncodingBytes(DType dtype, int64_t elements, bool raw) {
  const int64_t size = SizeOf(dtype);
  if (raw) return elements * 2 * size;
  constexpr int64_t kListedIntegerBytes = 8 + 10;  // in the list, and as the longest varint
  return elements *
         (size + (IsFloat(dtype) ? 2 * std::max<int64_t>(size, 4) : kListedIntegerBytes));
}

}  // namespace

int64_t PlannedEncodingBytes(const ops::Job& job) {
  int64_t bytes = 0;
  for (const ops::Field& field : job.ReplyFields()) {
    const bool stored = std::ranges::any_of(
        job.output.store, [&](const auto& entry) { return entry.first == field.name; });
    if (!stored) bytes += EncodingBytes(field.dtype, field.elements, job.output.raw);
  }
  return bytes;
}

int64_t EncodingBytes(const ops::Job& job) {
  int64_t bytes = 0;
  for (const ops::Result& result : job.results) {
    if (!result.stored_as.empty()) continue;
    bytes += EncodingBytes(result.dtype, ElementsOf(result.shape), job.output.raw);
  }
  return bytes;
}

void Encode(const ops::Job& job, google::protobuf::Message& response) {
  const google::protobuf::Descriptor& type = *response.GetDescriptor();
  for (const ops::Result& result : job.results) {
    const auto* field = FieldNamed(type, result.field);
    // Every field of a response that a job answers is a Tensor.
    auto& tensor =
        static_cast<v1::Tensor&>(*response.GetReflection()->MutableMessage(&response, field));
    if (result.host != nullptr) {
      EncodeTensor(result.dtype, result.shape, result.host.get(), job.output.raw, tensor);
    } else {
      tensor.set_name(result.stored_as);
      tensor.set_dtype(static_cast<v1::DataType>(result.dtype));
      tensor.mutable_shape()->Assign(result.shape.begin(), result.shape.end());
    }
  }
}

}  // namespace vecreduce::api
