#include "tests/support/tensor_service.h"

#include "base/status_macros.h"
#include "tests/support/tensors.h"

namespace vecreduce::test {

v1::PutRequest PutOf(const std::string& name, const v1::Tensor& rows) {
  v1::PutRequest request;
  request.set_name(name);
  *request.mutable_rows() = rows;
  return request;
}

v1::PutRequest AppendOf(const std::string& name, const v1::Tensor& rows) {
  v1::PutRequest request = PutOf(name, rows);
  request.set_append(true);
  return request;
}

v1::PutRequest OverwriteOf(const std::string& name, const std::vector<int64_t>& at_rows,
                           const v1::Tensor& rows) {
  v1::PutRequest request = PutOf(name, rows);
  *request.mutable_at_rows() = Ints(at_rows);
  return request;
}

v1::GetRequest GetOf(const std::string& name, bool raw) {
  v1::GetRequest request;
  request.set_name(name);
  request.set_raw(raw);
  return request;
}

v1::DeleteRequest DeleteOf(const std::string& name) {
  v1::DeleteRequest request;
  request.set_name(name);
  return request;
}

absl::StatusOr<v1::Tensor> GetWhole(TestServer& server, const std::string& name) {
  VR_ASSIGN_OR_RETURN(const std::vector<v1::GetResponse> blocks, server.Get(GetOf(name)));
  v1::Tensor whole = blocks.at(0).rows();
  for (size_t i = 1; i < blocks.size(); ++i) {
    whole.set_shape(0, whole.shape(0) + blocks[i].rows().shape(0));
    whole.mutable_data()->append(blocks[i].rows().data());
  }
  return whole;
}

std::optional<v1::TensorInfo> Listed(TestServer& server, const std::string& name) {
  const v1::ListResponse list = server.Call(v1::ListRequest()).value();
  for (const v1::TensorInfo& tensor : list.tensors()) {
    if (tensor.name() == name) return tensor;
  }
  return std::nullopt;
}

}  // namespace vecreduce::test
