// Tokens, TLS and the health port.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "grpcpp/create_channel.h"
#include "tests/support/certificates.h"
#include "tests/support/grpc_calls.h"
#include "tests/support/server_process.h"
#include "tests/support/tensors.h"

namespace vecreduce::test::access_test {
namespace {

using enum absl::StatusCode;
using testing::HasSubstr;
using testing::Not;

struct Bearer : Context {
  explicit Bearer(const std::string& token) { AddMetadata("authorization", "Bearer " + token); }
  grpc::ClientContext* get() { return this; }
};

class Tokens : public testing::Test {
 protected:
  void TearDown() override { EXPECT_THAT(server_.output(), Not(HasSubstr("secret"))); }

  const TempFolder folder_;
  const ServerProcess server_{
      {"--log_level=debug",
       "--token_file=" + folder_.Write("tokens", "r-secret read\r\nw-secret write\r\n")}};
  const Channel channel_ = Connect(server_.address());
};

TEST_F(Tokens, EveryMethodNeedsOne) {
  int methods = 0;
  for (const auto* file : {v1::Tensor::descriptor()->file(), v1::Along::descriptor()->file()}) {
    const auto& service = *file->service(0);
    for (int i = 0; i < service.method_count(); ++i, ++methods) {
      const std::string path =
          "/" + std::string(service.full_name()) + "/" + std::string(service.method(i)->name());
      EXPECT_TRUE(Fails(CallWithBytes(channel_, path, ""), kUnauthenticated, {"Bearer"})) << path;
    }
  }
  EXPECT_EQ(server_.Metric("vecreduce_rejected_total", "unauthenticated"), methods);
  EXPECT_TRUE(Fails(CallThreeFour(channel_, *Bearer("x-secret").get()), kUnauthenticated));
  EXPECT_TRUE(IsOk(CallThreeFour(channel_, *Bearer("r-secret").get())));
  EXPECT_EQ(HealthOf(channel_), "SERVING");
}

TEST_F(Tokens, WritingNeedsAWriteToken) {
  v1::PutRequest put;
  put.set_name("x");
  *put.mutable_rows() = Floats({1, 2});
  v1::NormalizeRequest store = ThreeFour();
  (*store.mutable_output()->mutable_store())["norms"] = "y";
  v1::DeleteRequest remove;
  remove.set_name("x");
  const auto reduction = v1::ReductionService::NewStub(channel_);
  const auto tensors = v1::TensorService::NewStub(channel_);
  const auto expect_writes = [&](const std::string& token, absl::StatusCode code, int left) {
    v1::NormalizeResponse stored;
    v1::DeleteResponse removed;
    v1::ListResponse list;
    EXPECT_EQ(PutOne(channel_, *Bearer(token).get(), put).code(), code);
    EXPECT_EQ(ToAbsl(reduction->Normalize(Bearer(token).get(), store, &stored)).code(), code);
    TestStream stream(channel_, token);
    stream.Send(1, store);
    EXPECT_EQ(ErrorIn(stream.Receive()).code(), code);
    EXPECT_EQ(ToAbsl(tensors->Delete(Bearer(token).get(), remove, &removed)).code(), code);
    EXPECT_TRUE(tensors->List(Bearer(token).get(), {}, &list).ok());
    EXPECT_EQ(list.tensors_size(), left);
  };
  expect_writes("r-secret", kPermissionDenied, 0);
  EXPECT_EQ(server_.Metric("vecreduce_rejected_total", "permission_denied"), 4);
  expect_writes("w-secret", kOk, 1);
}

class Tls : public testing::Test {
 protected:
  // Writes the server's files, or replaces them, and returns the flags that name them.
  std::vector<std::string> Install(const Certificate& own) {
    return {"--tls_cert=" + folder_.Write("cert", own.cert),
            "--tls_key=" + folder_.Write("key", own.key), "--health_listen=127.0.0.1:0"};
  }

  static Channel Secure(const ServerProcess& server, const Certificate& trusted,
                        const Certificate& own = {}) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    return grpc::CreateCustomChannel(
        server.address(), grpc::SslCredentials({trusted.cert, own.key, own.cert}), arguments);
  }

  const TempFolder folder_;
  const Certificate first_ = NewAuthority("first");
  const Certificate second_ = NewAuthority("second");
};

TEST_F(Tls, ReplacesPlaintextButForHealthOnItsOwnPort) {
  const ServerProcess server(Install(Issue(first_)));
  EXPECT_TRUE(IsOk(CallThreeFour(Secure(server, first_))));
  EXPECT_TRUE(Fails(CallThreeFour(Connect(server.address())), kUnavailable));

  const Channel health = Connect(server.address("health_listen"));
  EXPECT_EQ(HealthOf(health), "SERVING");
  EXPECT_TRUE(Fails(CallThreeFour(health), kUnimplemented));
  EXPECT_TRUE(Fails(
      CallWithBytes(health, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", ""),
      kUnimplemented));
}

TEST_F(Tls, ANewCertificateIsUsedWithoutARestart) {
  const ServerProcess server(Install(Issue(first_)));
  const Channel old = Secure(server, first_);
  ASSERT_TRUE(IsOk(CallThreeFour(old)));
  EXPECT_TRUE(Fails(CallThreeFour(Secure(server, second_)), kUnavailable));
  Install(Issue(second_));
  EXPECT_TRUE(Eventually([&] {
    usleep(200'000);  // the client logs every failed handshake
    return CallThreeFour(Secure(server, second_)).ok();
  }));
  EXPECT_TRUE(IsOk(CallThreeFour(old)));
}

TEST_F(Tls, MutualTlsNeedsACertificateFromTheCurrentAuthority) {
  std::vector<std::string> flags = Install(Issue(first_));
  flags.push_back("--tls_client_ca=" + folder_.Write("ca", first_.cert));
  const ServerProcess server(flags);
  EXPECT_TRUE(IsOk(CallThreeFour(Secure(server, first_, Issue(first_)))));
  EXPECT_TRUE(Fails(CallThreeFour(Secure(server, first_)), kUnavailable));
  EXPECT_TRUE(Fails(CallThreeFour(Secure(server, first_, Issue(second_))), kUnavailable));
  folder_.Write("ca", second_.cert);
  EXPECT_TRUE(Eventually([&] {
    usleep(200'000);
    return CallThreeFour(Secure(server, first_, Issue(second_))).ok();
  }));
  EXPECT_TRUE(Fails(CallThreeFour(Secure(server, first_, Issue(first_))), kUnavailable));
}

}  // namespace
}  // namespace vecreduce::test::access_test
