// vecreduce-load and vecreduce-demo as users run them, and the C++ client on a protected server.
#include <gmock/gmock.h>
#include <sys/wait.h>

#include <cmath>
#include <cstdio>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "tests/support/certificates.h"
#include "tests/support/server_process.h"
#include "tests/support/temp_folder.h"
#include "tests/support/tensors.h"
#include "vecreduce/client.h"

namespace vecreduce::test::client_programs_test {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using testing::Not;

struct Ran {
  int status;
  std::string output;  // with standard error
};

// `program` lies beside the test program. `rest` is read by the shell.
Ran Execute(const std::string& program, const ServerProcess& server, const std::string& rest) {
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  const std::string command =
      absl::StrFormat("exec 2>&1; '%s' --server=%s --metrics=%s %s", (folder / program).string(),
                      server.address(), server.address("metrics_listen"), rest);
  FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  std::string output;
  for (int c = 0; (c = std::fgetc(pipe)) != EOF;) output += static_cast<char>(c);
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

Ran Load(const ServerProcess& server, const std::string& flags) {
  return Execute("vecreduce-load", server,
                 "--warmup=0 --duration=150ms --in_flight=4 --connections=2 --dim=16 "
                 "--corpus_rows=99 --features=9 --noprogress " +
                     flags);
}

json LoadReport(const ServerProcess& server, const std::string& flags, int status = 0) {
  const Ran ran = Load(server, "--json " + flags);
  EXPECT_EQ(ran.status, status) << ran.output;
  return json::parse(ran.output);
}

void ExpectServed(const ServerProcess& server, const std::string& rpc, const std::string& flags) {
  SCOPED_TRACE(flags);
  const std::string label = "operation=\"" + rpc + "\"";
  const double before = server.Metric("vecreduce_batch_requests_sum", label);
  const json report = LoadReport(server, flags);
  const double served = server.Metric("vecreduce_batch_requests_sum", label) - before;
  EXPECT_EQ(report.at("operation"), rpc);
  EXPECT_GT(report.at("calls"), 0);
  EXPECT_LT(report.at("calls"), served);  // which also counts the probe
  EXPECT_GE(report.at("mean_batch"), 1);
  EXPECT_LE(report.at("latency_ms").at("p50"), report.at("latency_ms").at("p99.9"));
  EXPECT_EQ(server.Metric("vecreduce_resident_bytes"), 0);
}

TEST(LoadProgramTest, DrivesEveryReduction) {
  const ServerProcess server;
  for (const std::string form : {"", " --stream --input=resident"}) {
    ExpectServed(server, "Normalize", "--op=normalize --dtype=bfloat16" + form);
    ExpectServed(server, "Reduce", "--op=reduce --dtype=int8 --noraw" + form);
    ExpectServed(server, "ReduceByKey", "--op=reduce_by_key --rows=50" + form);
    ExpectServed(server, "ArgMax", "--op=argmax --k=3" + form);
    ExpectServed(server, "Similarity", "--op=similarity --dtype=float16" + form);
  }
}

TEST(LoadProgramTest, DrivesTheLongCalls) {
  const ServerProcess server;
  ExpectServed(server, "Cluster", "--op=cluster --rows=20");
  ExpectServed(server, "ScoreFeatures", "--op=score_features --rows=20 --input=resident");
}

TEST(LoadProgramTest, TimesCallsFromWhenTheyWereDue) {
  // One caller gets 20 answers a second of the 100 that are due, and falls ever further behind.
  const ServerProcess server({"--max_batch_delay=50ms"});
  for (const std::string form : {"", " --stream"}) {
    const json report = LoadReport(server, "--rate=100 --in_flight=1 --duration=500ms" + form);
    EXPECT_GT(report.at("latency_ms").at("max"), 300);
    EXPECT_GT(report.at("unsent"), 30);
  }
}

TEST(LoadProgramTest, SendsNoMoreThanTheRate) {
  const json report = LoadReport(ServerProcess(), "--rate=100 --duration=300ms");
  EXPECT_GT(report.at("calls"), 0);
  EXPECT_LE(report.at("calls"), (100 * report.at("seconds").get<double>()) + 5);
}

TEST(LoadProgramTest, CountsErrorsAndEndsOnTimeWhenTheServerDoesNotAnswer) {
  const ServerProcess server({"--max_batch_delay=1s"});
  const json late = LoadReport(server, "--timeout=20ms", /*status=*/2);
  EXPECT_GT(late.at("errors_by_code").at("DEADLINE_EXCEEDED"), 0);
  EXPECT_TRUE(late.at("latency_ms").at("p50").is_null());
  EXPECT_EQ(LoadReport(server, "--stream --grace=0", 2).at("errors_by_code").at("CANCELLED"), 4);
}

TEST(LoadProgramTest, NamesTheCauseWhenItCannotStart) {
  ServerProcess server;
  const auto refusal = [&](const std::string& flags) {
    const Ran ran = Load(server, flags);
    EXPECT_EQ(ran.status, 1) << flags;
    return ran.output;
  };
  EXPECT_THAT(Load(server, "").output, testing::ContainsRegex("p99.9 +[0-9.]+ ms"));
  EXPECT_THAT(refusal("--op=sort"), HasSubstr("--op is \"sort\""));
  EXPECT_THAT(refusal("--op=cluster --stream"), HasSubstr("cannot be streamed"));
  EXPECT_THAT(refusal("--rows=99999999"), HasSubstr("--input=resident"));
  EXPECT_THAT(refusal("--duration=inf"), HasSubstr("--duration"));
  EXPECT_THAT(refusal("--tensor=absent"), HasSubstr("absent"));
  server.Stop();
  EXPECT_THAT(refusal(""), HasSubstr("cannot reach"));
}

TEST(ProtectedClientTest, NeedsTheCertificatesAndTheToken) {
  const TempFolder folder;
  const auto file = [&](const std::string& name, const std::string& text) {
    folder.Write(name, text);
    return folder.PathOf(name);
  };
  const Certificate authority = NewAuthority("ours");
  const Certificate issued = Issue(authority);
  const client::TlsOptions tls = {file("ca", authority.cert), file("cert", issued.cert),
                                  file("key", issued.key)};
  const std::string token = "a-token-that-may-write";
  const ServerProcess server({"--tls_cert=" + tls.cert_file, "--tls_key=" + tls.key_file,
                              "--tls_client_ca=" + tls.ca_file,
                              "--token_file=" + file("tokens", token + " write\n")});
  const auto put = [&](const client::TlsOptions& tls, const std::string& token) {
    return client::Client::Connect(server.address(), {.tls = tls, .token = token, .retry = {1}})
        ->Put("x", client::MakeTensor({1}));
  };
  EXPECT_TRUE(IsOk(put(tls, token)));
  EXPECT_TRUE(Fails(put(tls, "another"), absl::StatusCode::kUnauthenticated));
  EXPECT_TRUE(Fails(put({tls.ca_file}, token), absl::StatusCode::kUnavailable));
  client::TlsOptions changed = tls;
  changed.server_name = "elsewhere.invalid";
  EXPECT_TRUE(Fails(put(changed, token), absl::StatusCode::kUnavailable));

  const std::string flags = absl::StrFormat("--tls_ca=%s --tls_cert=%s --tls_key=%s", tls.ca_file,
                                            tls.cert_file, tls.key_file);
  EXPECT_EQ(Load(server, flags).status, 1);
  EXPECT_GT(LoadReport(server, flags + " --stream --input=resident --token=" + token).at("calls"),
            0);
}

// The first and third paragraphs differ in one word, and the fourth repeats the second.
constexpr const char* kText =
    "Über seven hills the grey heron flies\nhome at dusk.\n\n"
    "Bread needs flour, water, salt and some patience.\n\nA heading\n\n"
    "über seven hills the grey heron flies home at dawn.\n\n"
    "BREAD needs flour, water,\nsalt and some patience!\n";

std::string DemoFindings(const ServerProcess& server, const std::string& paths) {
  const Ran ran = Execute("vecreduce-demo", server, paths);
  EXPECT_EQ(ran.status, 0) << ran.output;
  return ran.output.substr(0, ran.output.find("seen by the caller"));
}

TEST(DemoTest, FindsTheAlikePairHoweverTheFileWasSaved) {
  const ServerProcess server;
  const TempFolder folder;
  folder.Write("text", kText);
  const std::string found = DemoFindings(server, folder.path());
  // Nine words are in two of the three paragraphs, and one is in one.
  const double shared = 9 * std::pow(1 + std::log(4.0 / 3), 2);
  const double cosine = shared / (shared + std::pow(1 + std::log(4.0 / 2), 2));
  EXPECT_THAT(found, HasSubstr(absl::StrFormat("cosine %.4f, most of all from: über,", cosine)));
  EXPECT_THAT(found, HasSubstr("/text:1\n      ...grey heron flies home at dusk.\n"));
  EXPECT_THAT(found, HasSubstr("/text:8\n"));
  EXPECT_THAT(found, HasSubstr("3 paragraphs"));
  EXPECT_THAT(found, Not(HasSubstr("Bread")));

  std::filesystem::create_symlink("text", folder.PathOf("a-link"));
  for (const char* ending : {"\r\n", "\r", " \t\n"}) {
    folder.Write("text", "\ufeff" + absl::StrReplaceAll(kText, {{"\n", ending}}));
    EXPECT_EQ(DemoFindings(server, folder.path()), found);
  }
}

TEST(DemoTest, UsesAllFourCallsOnTheSystemsLicences) {
  if (!std::filesystem::exists("/usr/share/common-licenses/GPL-3")) GTEST_SKIP() << "no licences";
  const ServerProcess server;
  const Ran ran = Execute("vecreduce-demo", server, "");
  ASSERT_EQ(ran.status, 0) << ran.output;
  EXPECT_THAT(ran.output, HasSubstr("cosine 0.9"));
  for (const std::string rpc : {"Normalize", "ReduceByKey", "ArgMax", "Similarity"}) {
    const double calls = server.Metric("vecreduce_batch_requests_sum", "operation=\"" + rpc + "\"");
    EXPECT_GT(calls, 0);
    EXPECT_THAT(ran.output,
                testing::ContainsRegex(absl::StrCat(rpc, " +[0-9.]+ +[0-9.]+ +", calls, " ")));
  }
  EXPECT_EQ(server.Metric("vecreduce_resident_bytes"), 0);
}

TEST(DemoTest, NamesTheFileThatItCannotUse) {
  const ServerProcess server;
  const TempFolder folder;
  folder.Write("empty", "");
  folder.Write("latin", "fine\ncaf\xe9 au lait\n");
  const auto refusal = [&](const std::string& name) {
    const Ran ran = Execute("vecreduce-demo", server, folder.PathOf(name));
    EXPECT_EQ(ran.status, 1) << name;
    return ran.output;
  };
  EXPECT_THAT(refusal("absent"), HasSubstr("/absent: No such file"));
  EXPECT_THAT(refusal("empty"), HasSubstr("found 0 distinct paragraphs"));
  EXPECT_THAT(refusal("latin"), HasSubstr("/latin:2 is not UTF-8"));
}

}  // namespace
}  // namespace vecreduce::test::client_programs_test
