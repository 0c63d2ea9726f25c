#include "server/grpc/listeners.h"

#include <gtest/gtest.h>

#include <filesystem>

#include "tests/support/grpc_calls.h"
#include "tests/support/temp_folder.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test::listeners_test {
namespace {

TEST(StopListening, RefusesNewConnectionsToThatServerAlone) {
  const TempFolder folder;
  const std::string other = TestServer::Shared().address();
  for (const bool by_port : {true, false}) {
    ServerOptions options = TestServer::DefaultOptions();
    if (!by_port) options.listen = "unix:" + folder.path() + "/socket";
    const TestServer server(options);
    const std::string address = server.address();
    ASSERT_TRUE(IsOk(CallThreeFour(server.channel())));

    rpc::StopListening(address, by_port ? std::stoi(address.substr(address.rfind(':') + 1)) : 1);
    EXPECT_EQ(CallThreeFour(Connect(address)).code(), absl::StatusCode::kUnavailable) << address;
    EXPECT_TRUE(IsOk(CallThreeFour(server.channel())));
    EXPECT_TRUE(IsOk(CallThreeFour(Connect(other))));
    EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  }
}

}  // namespace
}  // namespace vecreduce::test::listeners_test
