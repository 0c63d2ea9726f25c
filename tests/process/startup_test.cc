// Flags, failures to start, logs and the probe.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <sstream>

#include "hwy/targets.h"
#include "nlohmann/json.hpp"
#include "server/program/server.h"
#include "tests/support/certificates.h"
#include "tests/support/grpc_calls.h"
#include "tests/support/server_process.h"
#include "tests/support/tensors.h"
#include "tests/support/test_server.h"
#include "vecreduce/v1/reduction.grpc.pb.h"

namespace vecreduce::test::startup_test {
namespace {

using testing::HasSubstr;
using testing::Not;

int LinesIn(const std::string& text) { return static_cast<int>(std::ranges::count(text, '\n')); }

// Sets a variable of the environment, for the servers that are started meanwhile.
class ScopedVariable {
 public:
  ScopedVariable(std::string name, const std::string& value) : name_(std::move(name)) {
    if (const char* old = std::getenv(name_.c_str())) old_ = old;
    setenv(name_.c_str(), value.c_str(), /*replace=*/1);
  }
  ~ScopedVariable() { old_ ? setenv(name_.c_str(), old_->c_str(), 1) : unsetenv(name_.c_str()); }

 private:
  std::string name_;
  std::optional<std::string> old_;
};

void ExpectRefusal(const std::vector<std::string>& flags, const std::vector<std::string>& words) {
  SCOPED_TRACE(flags.back());
  ServerProcess server(flags);
  ASSERT_EQ(server.address(), "");
  EXPECT_EQ(server.Wait(), 1);
  EXPECT_EQ(LinesIn(server.output()), 1);
  for (const std::string& word : words) EXPECT_THAT(server.output(), HasSubstr(word));
}

TEST(Startup, HelpAndVersionSucceed) {
  ServerProcess help({"--help"});
  EXPECT_EQ(help.Wait(), 0);
  EXPECT_THAT(help.output(), HasSubstr("--max_message_bytes=256MiB\n"));
  ServerProcess version({"--version"});
  EXPECT_EQ(version.Wait(), 0);
  EXPECT_EQ(version.output(), std::string("vecreduce-server ") + service::Version() + "\n");
}

TEST(Startup, ABadFlagGivesOneLine) {
  ExpectRefusal({"--lisen=:1"}, {"lisen"});
  ExpectRefusal({"serve"}, {"serve", "--help"});
  ExpectRefusal({"--backend=gpu"}, {"--backend=gpu", "cuda"});
  ExpectRefusal({"--listen=50051"}, {"--listen=50051", "HOST:PORT"});
  ExpectRefusal({"--health_listen=127.0.0.1:70000"}, {"--health_listen", "HOST:PORT"});
  ExpectRefusal({"--max_batch_requests=0"}, {"--max_batch_requests=0", "from 1"});
  ExpectRefusal({"--max_batch_delay=2"}, {"max_batch_delay", "2ms"});
  ExpectRefusal({"--max_batch_delay=-2ms"}, {"--max_batch_delay=-2ms"});
  ExpectRefusal({"--max_message_bytes=2GiB"}, {"--max_message_bytes", "2147483647"});
  ExpectRefusal({"--log_format=xml"}, {"log_format", "json"});
  for (const std::string bytes : {"lots", "-1", "1,5GiB", "0.5", "nan", "5i", ""}) {
    ExpectRefusal({"--max_queue_bytes=" + bytes}, {"max_queue_bytes", "256MiB"});
  }
}

TEST(Startup, SizesTakeUnits) {
  for (const auto& [text, bytes] : {std::pair{"1048576", 1 << 20},
                                    {"1.5GiB", 3 << 29},
                                    {"64Mi", 64 << 20},
                                    {"2 mb", 2'000'000},
                                    {"2.68435456e+08", 1 << 28}}) {
    const ServerProcess server({std::string("--max_queue_bytes=") + text});
    EXPECT_EQ(server.Metric("vecreduce_limit_bytes", "max_queue_bytes"), bytes) << text;
  }
}

TEST(Startup, ATakenPortGivesOneLine) {
  const ServerProcess first;
  for (const std::string flag : {"--listen=", "--metrics_listen=", "--health_listen="}) {
    ExpectRefusal({flag + first.address()}, {flag + first.address(), "taken"});
  }
  EXPECT_TRUE(IsOk(CallThreeFour(Connect(first.address()))));
}

TEST(Startup, AnUnusableFileGivesOneLine) {
  const TempFolder folder;
  const Certificate authority = NewAuthority("authority");
  const std::string cert = "--tls_cert=" + folder.Write("cert", authority.cert);
  const std::string key = "--tls_key=" + folder.Write("key", authority.key);
  const std::string text = folder.Write("text", "hello\n");
  const std::string missing = folder.PathOf("missing");
  ExpectRefusal({"--token_file=" + missing}, {"--token_file=" + missing, "No such file"});
  ExpectRefusal({"--token_file=" + folder.PathOf("")}, {"--token_file", "directory"});
  ExpectRefusal({"--token_file=" + folder.PathOf("two\nlines")}, {"two\\x0alines"});
  ExpectRefusal({"--preload_dir=" + missing}, {missing});
  ExpectRefusal({"--data_dir=" + text}, {text});
  ExpectRefusal({cert}, {"--tls_key"});
  ExpectRefusal({cert, "--tls_key=" + missing}, {"--tls_key=" + missing, "No such file"});
  ExpectRefusal({cert, "--tls_key=" + text}, {"--tls_key", "PEM"});
  ExpectRefusal({key, "--tls_cert=" + text}, {"--tls_cert", "PEM"});
  ExpectRefusal({cert, key, "--tls_client_ca=" + text}, {"--tls_client_ca", "PEM"});
  ExpectRefusal({cert, "--tls_key=" + folder.Write("other", Issue(authority).key)},
                {"not the key of --tls_cert"});
}

TEST(Startup, AnEmptyPathIsRefusedHoweverItIsGiven) {
  const TempFolder folder;
  for (const std::string name :
       {"token_file", "tls_cert", "tls_key", "tls_client_ca", "data_dir", "preload_dir", "probe"}) {
    const std::string flag = "--" + name;
    const std::vector<std::string> words = {flag + " has an empty value"};
    ExpectRefusal({flag + "="}, words);
    ExpectRefusal({flag, ""}, words);
    ExpectRefusal({flag, "--max_k=5"}, words);
    ExpectRefusal({"--flagfile=" + folder.Write("flags", flag + "=\n")}, words);
    const ScopedVariable variable("FLAGS_" + name, "");
    ExpectRefusal({"--fromenv=" + name}, words);
  }
  ExpectRefusal({"--flagfile="}, {"--flagfile has an empty value"});
}

TEST(Startup, TheDefaultDataFolderIsNamedForThePort) {
  const TempFolder home;
  const TempFolder data;
  const std::string address = ServerProcess().address();  // free again
  const std::string port = address.substr(address.rfind(':') + 1);
  const auto expect_folder = [&](const std::string& folder) {
    const ServerProcess server({"--noin_memory", "--listen=" + address});
    EXPECT_THAT(server.output(), HasSubstr("kept in " + folder + "\n"));
    EXPECT_TRUE(std::filesystem::exists(folder + "/tensors.db"));
  };
  const ScopedVariable home_variable("HOME", home.path());
  {
    const ScopedVariable data_variable("XDG_DATA_HOME", data.path());
    EXPECT_THAT(ServerProcess({"--listen=" + address}).output(), HasSubstr("--in_memory is set"));
    EXPECT_THAT(ServerProcess({"--noin_memory"}).output(), HasSubstr("only a fixed port has"));
    EXPECT_NE(ServerProcess({"--data_dir=" + data.PathOf("x"), "--in_memory"}).address(), "");
    EXPECT_TRUE(std::filesystem::is_empty(data.path()));
    expect_folder(data.PathOf("vecreduce/" + port));
  }
  const ScopedVariable no_data("XDG_DATA_HOME", "");
  expect_folder(home.PathOf(".local/share/vecreduce/" + port));
  const ScopedVariable no_home("HOME", "");
  ExpectRefusal({"--noin_memory", "--listen=" + address}, {"--data_dir or --in_memory"});
}

TEST(Startup, CallsThatDoNotWriteLeaveNothingInTheLog) {
  ServerProcess server;
  const std::string before = server.output();
  EXPECT_EQ(LinesIn(before), 2);
  const Channel channel = Connect(server.address());
  EXPECT_TRUE(IsOk(CallThreeFour(channel)));
  EXPECT_FALSE(CallWithBytes(channel, "/no/such", "").ok());
  EXPECT_EQ(server.output(), before);
}

TEST(Startup, LogsCanBeJson) {
  const auto records = [](const ServerProcess& server) {
    std::vector<nlohmann::json> all;
    std::istringstream lines(server.output());
    for (std::string line; std::getline(lines, line);) all.push_back(nlohmann::json::parse(line));
    return all;
  };
  ServerProcess server({"--log_format=json"});
  EXPECT_EQ(server.Stop(), 0);
  EXPECT_EQ(records(server).at(0)["level"], "info");
  EXPECT_EQ(records(server).back()["message"], "stopped");

  ServerProcess failed({"--log_format=json", "--token_file=\"a\\\n\xff"});
  failed.Wait();
  ASSERT_EQ(records(failed).size(), 1);
  EXPECT_THAT(records(failed)[0]["message"].get<std::string>(), HasSubstr(R"("a\\x0a\xff)"));
}

TEST(Startup, WarnsWhenOpenBeyondLoopback) {
  const TempFolder folder;
  const std::string everywhere = "--listen=0.0.0.0:0";
  const std::string tokens = "--token_file=" + folder.Write("tokens", "secret write");
  const Certificate own = NewAuthority("own");
  EXPECT_THAT(ServerProcess({everywhere}).output(), HasSubstr("anyone who can reach it"));
  EXPECT_THAT(ServerProcess({everywhere, tokens}).output(), HasSubstr("plaintext"));
  EXPECT_THAT(ServerProcess({everywhere, tokens, "--tls_cert=" + folder.Write("cert", own.cert),
                             "--tls_key=" + folder.Write("key", own.key)})
                  .output(),
              Not(HasSubstr("warning")));
  EXPECT_THAT(ServerProcess({"--listen=localhost:0"}).output(), Not(HasSubstr("warning")));
}

TEST(Startup, WithoutAvx512TheBitsAreThoseOfAvx2) {
  if ((hwy::SupportedTargets() & HWY_AVX3) == 0) GTEST_SKIP() << "needs a CPU with AVX-512";
  v1::SimilarityRequest request;
  *request.mutable_queries() = Random(DType::kFloat32, {20, 300}, 1);
  const auto scores_with = [&](const std::string& flag) {
    const ServerProcess server({"--backend=cpu", flag});
    Context context;
    v1::SimilarityResponse reply;
    const auto stub = v1::ReductionService::NewStub(Connect(server.address()));
    EXPECT_TRUE(stub->Similarity(&context, request, &reply).ok());
    return reply.scores();
  };
  ServerOptions options = TestServer::DefaultOptions();
  options.backend = "cpu";
  hwy::SetSupportedTargetsForTest(HWY_AVX2);
  const v1::Tensor expected = TestServer(options).Call(request).value().scores();
  hwy::SetSupportedTargetsForTest(0);
  EXPECT_TRUE(SameBits(scores_with("--cpu_avx512=false"), expected));
  EXPECT_FALSE(SameBits(scores_with("--cpu_avx512=true"), expected));
}

TEST(Startup, TheProbeExitsZeroOnlyWhileServing) {
  ServerProcess server({"--shutdown_delay=1m"});
  const std::string probe = "--probe=" + server.address();
  EXPECT_EQ(ServerProcess({probe}).Wait(), 0);

  server.Signal(SIGTERM);
  ASSERT_TRUE(Eventually([&] { return HealthOf(Connect(server.address())) == "NOT_SERVING"; }));
  ServerProcess draining({probe});
  EXPECT_EQ(draining.Wait(), 1);
  EXPECT_EQ(draining.output(), "NOT_SERVING\n");

  EXPECT_EQ(server.Stop(), 1);  // a second signal does not wait
  EXPECT_EQ(ServerProcess({probe}).Wait(), 1);
}

}  // namespace
}  // namespace vecreduce::test::startup_test
