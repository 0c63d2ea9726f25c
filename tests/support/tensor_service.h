// Builds TensorService's requests.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tests/support/test_server.h"
#include "vecreduce/v1/tensor.pb.h"

namespace vecreduce::test {

v1::PutRequest PutOf(const std::string& name, const v1::Tensor& rows);
v1::PutRequest AppendOf(const std::string& name, const v1::Tensor& rows);
v1::PutRequest OverwriteOf(const std::string& name, const std::vector<int64_t>& at_rows,
                           const v1::Tensor& rows);
v1::GetRequest GetOf(const std::string& name, bool raw = true);
v1::DeleteRequest DeleteOf(const std::string& name);

// The blocks of a raw Get, joined.
absl::StatusOr<v1::Tensor> GetWhole(TestServer& server, const std::string& name);

std::optional<v1::TensorInfo> Listed(TestServer& server, const std::string& name);

}  // namespace vecreduce::test
