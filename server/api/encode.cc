#include <google/protobuf/descriptor.h>
#include <google/protobuf/message.h>

#include "server/api/decode.h"
#include "server/api/tensor_codec.h"

namespace vecreduce::rpc {
namespace {

// A response has so few fields that this beats a look-up in the descriptor pool.
const google::protobuf::FieldDescriptor* FieldNamed(const google::protobuf::Descriptor& type,
                                                    absl::string_view name) {
  int i = 0;
  while (type.field(i)->name() != name) ++i;
  return type.field(i);
}

}  // namespace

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

}  // namespace vecreduce::rpc
