// Apart from tensors.cc, which the fuzzer links without a server.
#include <atomic>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test {

v1::Tensor Resident(const v1::Tensor& tensor) {
  static std::atomic<int> count = 0;
  const std::string name = absl::StrCat("resident-", count++);
  EXPECT_TRUE(IsOk(TestServer::Shared().Put(name, tensor))) << Describe(tensor);
  return Named(name);
}

}  // namespace vecreduce::test
