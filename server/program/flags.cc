#include "server/program/flags.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <span>
#include <type_traits>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "server/grpc/listeners.h"
#include "server/service/byte_count.h"
#include "server/service/service.h"

namespace vecreduce {
namespace {

const ServerOptions& Defaults() {
  static const auto* const options = new ServerOptions;
  return *options;
}

}  // namespace

struct ByteCount {
  int64_t bytes;
  auto operator<=>(const ByteCount&) const = default;
};

bool AbslParseFlag(absl::string_view text, ByteCount* count, std::string* error) {
  const std::optional<int64_t> bytes = service::ParseByteCount(text);
  if (!bytes) *error = "write a number of bytes, with a unit if you like: 1048576, 256MiB, 2GB";
  count->bytes = bytes.value_or(0);
  return bytes.has_value();
}

std::string AbslUnparseFlag(ByteCount count) {
  constexpr int64_t kMiB = 1 << 20;
  return count.bytes != 0 && count.bytes % kMiB == 0 ? absl::StrCat(count.bytes / kMiB, "MiB")
                                                     : absl::StrCat(count.bytes);
}

// absl::Duration as a flag would refuse "5" without saying that it lacks a unit.
struct Interval {
  std::chrono::nanoseconds length;
  auto operator<=>(const Interval&) const = default;
};

bool AbslParseFlag(absl::string_view text, Interval* interval, std::string* error) {
  absl::Duration duration;
  if (!absl::ParseDuration(std::string(text), &duration) ||
      absl::AbsDuration(duration) > absl::Hours(1'000'000)) {
    *error = "write a duration with its unit: 500us, 2ms, 30s, 5m";
    return false;
  }
  interval->length = absl::ToChronoNanoseconds(duration);
  return true;
}

std::string AbslUnparseFlag(Interval interval) {
  return absl::FormatDuration(absl::FromChrono(interval.length));
}

// A file, a folder or an address. Unlike a string, it tells an empty value from a missing flag.
struct Path {
  std::string text;
  bool given = false;
};

bool AbslParseFlag(absl::string_view text, Path* path, std::string* /*error*/) {
  *path = {std::string(text), /*given=*/true};
  return true;
}

std::string AbslUnparseFlag(const Path& path) { return path.text; }

}  // namespace vecreduce

using vecreduce::ByteCount;
using vecreduce::Defaults;
using vecreduce::Interval;
using vecreduce::Path;

ABSL_FLAG(std::string, listen, Defaults().listen,
          "HOST:PORT or unix:PATH for gRPC. Port 0 picks a free one.");
ABSL_FLAG(std::string, metrics_listen, Defaults().metrics_listen,
          "HOST:PORT for Prometheus, at /metrics. Empty turns it off.");
ABSL_FLAG(std::string, health_listen, "", "HOST:PORT for gRPC health alone, in plaintext.");
ABSL_FLAG(std::string, http_listen, "", "HOST:PORT for the same calls over HTTP, with JSON.");

ABSL_FLAG(std::string, backend, Defaults().backend,
          "cuda, cpu, or auto for a GPU if there is one. cuda fails without.");
ABSL_FLAG(int, max_batch_requests, Defaults().max_batch_requests,
          "Calls in one batch. 1 turns batching off.");
ABSL_FLAG(Interval, max_batch_delay, {Defaults().max_batch_delay},
          "How long a call may wait for company, such as 2ms.");
ABSL_FLAG(int, rpc_threads, 0, "Threads that serve gRPC. 0: half the cores, up to 16.");
ABSL_FLAG(int, cpu_threads, 0, "Threads for the CPU backend's kernels. 0: all cores.");
ABSL_FLAG(bool, cpu_avx512, true,
          "false keeps the CPU backend to AVX2, to match processors without AVX-512.");

ABSL_FLAG(ByteCount, max_message_bytes, {Defaults().limits.max_message_bytes},
          "The largest request, and the largest reply.");
ABSL_FLAG(ByteCount, max_queue_bytes, {0},
          "Memory for all calls under way. 0: from the machine's memory.");
ABSL_FLAG(ByteCount, max_resident_bytes, {0},
          "Memory for resident tensors. 0: 80% of the GPU's, or half the host's.");
ABSL_FLAG(int64_t, max_k, Defaults().limits.max_k, "The largest k and top_k.");
ABSL_FLAG(int64_t, max_cluster_rows, Defaults().limits.max_cluster_rows,
          "The most rows that Cluster takes.");

ABSL_FLAG(Path, data_dir, {},
          "The folder that keeps uploads. Omitted: $XDG_DATA_HOME/vecreduce/PORT.");
ABSL_FLAG(bool, in_memory, false, "Keep nothing on disk, even if --data_dir is set.");
ABSL_FLAG(Path, preload_dir, {}, "A folder of .npy files to serve as read-only tensors.");
ABSL_FLAG(
    Path, database, {},
    "postgresql://USER@HOST/NAME: keep uploads there, with other servers, not in --data_dir.");
ABSL_FLAG(Interval, max_staleness, {},
          "With --database: how old a state reads may see, also while the database is away.");
ABSL_FLAG(Path, copy_from, {}, "Do not serve: copy this data folder into an empty --database.");

ABSL_FLAG(Path, shard, {}, "I/N, from 0/N: hold only this share of the tables of --database.");
ABSL_FLAG(Path, peers, {}, "HOST:PORT of each of the N shards, in order and joined by commas.");
ABSL_FLAG(Path, peer_ca, {},
          "With TLS: the authorities of peers' certificates, if not the system's.");
ABSL_FLAG(Path, peer_name, {},
          "With TLS: the name in peers' certificates, if not each one's host.");

ABSL_FLAG(Path, tls_cert, {}, "The server's certificate chain, in PEM. Reloaded on change.");
ABSL_FLAG(Path, tls_key, {}, "Its private key, in PEM. Reloaded on change.");
ABSL_FLAG(Path, tls_client_ca, {}, "Require client certificates from these authorities.");
ABSL_FLAG(Path, token_file, {},
          "Require a token: lines of `TOKEN read|write|admin [namespace=NAME] [max_bytes=2GiB]`. "
          "Reloaded on change.");

ABSL_FLAG(Interval, stall_timeout, {Defaults().stall_timeout},
          "End a call when one of its messages takes this long to send or to read.");
ABSL_FLAG(Interval, launch_timeout, {Defaults().launch_timeout},
          "Give the device up for lost, and exit, after waiting this long for it.");
ABSL_FLAG(Interval, shutdown_delay, {Defaults().shutdown_delay},
          "After SIGTERM, report not serving but take calls for this long.");
ABSL_FLAG(Interval, shutdown_grace, {Defaults().shutdown_grace},
          "Then give the accepted calls this long to finish.");

ABSL_FLAG(std::string, log_format, "text", "text or json.");
ABSL_FLAG(std::string, log_level, "info", "debug, info, warning or error.");
ABSL_FLAG(bool, stop_with_stdin, false,
          "Stop when standard input ends, as a pipe does when the parent process dies.");
ABSL_FLAG(bool, access_log, false, "Log every call, and not only writes and refusals of access.");
ABSL_FLAG(Path, probe, {},
          "Do not serve: ask the plaintext HOST:PORT for its health, and exit 0 if it is serving.");

namespace vecreduce {
namespace {

constexpr absl::string_view kIntroduction = R"(Usage: vecreduce-server [flags]

Serves vector reductions and exact similarity search over gRPC, batched across callers, on a GPU
or the CPU. It stops cleanly on SIGTERM or Ctrl-C.

  vecreduce-server
  vecreduce-server --backend=cuda --data_dir=/var/lib/vecreduce --max_resident_bytes=40GiB
  vecreduce-server --listen=0.0.0.0:50051 --tls_cert=tls.crt --tls_key=tls.key --token_file=tokens
)";

// Abseil's own help sorts by source file and name, and exits with 1.
void PrintHelp() {
  constexpr std::array<std::pair<const char*, const char*>, 8> kSections = {{
      {"Addresses", "listen http_listen metrics_listen health_listen"},
      {"Computing",
       "backend max_batch_requests max_batch_delay rpc_threads cpu_threads cpu_avx512"},
      {"Limits", "max_message_bytes max_queue_bytes max_resident_bytes max_k max_cluster_rows"},
      {"Tensors", "data_dir in_memory preload_dir database max_staleness copy_from"},
      {"Shards", "shard peers peer_ca peer_name"},
      {"Access", "tls_cert tls_key tls_client_ca token_file"},
      {"Timeouts", "stall_timeout launch_timeout shutdown_delay shutdown_grace"},
      {"Other", "log_format log_level access_log stop_with_stdin probe"},
  }};
  std::cout << kIntroduction;
  for (const auto& [title, names] : kSections) {
    std::cout << '\n' << title << '\n';
    for (const absl::string_view name : absl::StrSplit(names, ' ')) {
      const absl::CommandLineFlag& flag = *absl::FindCommandLineFlag(name);
      std::cout << "  --" << name << '=' << flag.DefaultValue() << "\n      " << flag.Help()
                << '\n';
    }
  }
  std::cout << "  --flagfile=\n      Read more flags from this file, one on each line.\n"
               "  --help, --version\n";
}

void PrintVersion() { std::cout << "vecreduce-server " << service::Version() << '\n'; }

template <typename... Parts>
[[noreturn]] void Refuse(const Parts&... parts) {
  std::cerr << absl::StrCat("ERROR: ", parts..., "\n");
  std::exit(EXIT_FAILURE);
}

template <typename T>
[[noreturn]] void RefuseValue(const absl::Flag<T>& flag, const std::string& choices) {
  const absl::CommandLineFlag& given = absl::GetFlagReflectionHandle(flag);
  Refuse("--", given.Name(), "=", absl::CHexEscape(given.CurrentValue()), ": choose ", choices);
}

// A flag's default is always allowed: for some, 0 leaves the choice to the server.
template <typename T>
T Within(const absl::Flag<T>& flag, std::type_identity_t<T> low, std::type_identity_t<T> high) {
  const T value = absl::GetFlag(flag);
  const bool is_default =
      absl::UnparseFlag(value) == absl::GetFlagReflectionHandle(flag).DefaultValue();
  if (is_default || (value >= low && value <= high)) return value;
  RefuseValue(
      flag, absl::StrCat("a value from ", absl::UnparseFlag(low), " to ", absl::UnparseFlag(high)));
}

std::string OneOf(const absl::Flag<std::string>& flag, const std::vector<std::string>& names) {
  if (std::ranges::count(names, absl::GetFlag(flag)) > 0) return absl::GetFlag(flag);
  RefuseValue(flag, "one of " + absl::StrJoin(names, ", "));
}

// An unset shell variable must not turn a protection off.
[[noreturn]] void RefuseEmpty(absl::string_view flag) {
  Refuse("--", flag, " has an empty value; give it one, or leave the flag out");
}

std::string PathOf(const absl::Flag<Path>& flag) {
  const Path path = absl::GetFlag(flag);
  // In `--data_dir $UNSET --next`, the next flag becomes the value.
  if (path.given && (path.text.empty() || path.text.starts_with("--"))) {
    RefuseEmpty(absl::GetFlagReflectionHandle(flag).Name());
  }
  return path.text;
}

bool MayHoldPassword(absl::string_view text) {
  return absl::StrContains(text, "://") || absl::StrContains(text, "password=");
}

std::string Database() {
  std::string url = PathOf(FLAGS_database);
  if (!url.empty() && absl::GetFlag(FLAGS_in_memory)) {
    Refuse("--database and --in_memory are both set; choose one");
  }
  if (url.empty() && absl::GetFlag(FLAGS_copy_from).given) Refuse("--copy_from needs --database");
  return url;
}

struct Sharding {
  uint32_t index = 0;
  std::vector<std::string> peers;
};

// Peers are not looked up, since a shard starts without them.
Sharding ShardingFromFlags() {
  const std::string shard = PathOf(FLAGS_shard);
  const std::string peers = PathOf(FLAGS_peers);
  for (const auto* flag : {&FLAGS_peer_ca, &FLAGS_peer_name}) {
    if (PathOf(*flag).empty() || !(shard.empty() || PathOf(FLAGS_tls_cert).empty())) continue;
    Refuse("--", absl::GetFlagReflectionHandle(*flag).Name(), " needs --shard and --tls_cert");
  }
  if (shard.empty() && peers.empty()) return {};
  if (shard.empty()) Refuse("--peers needs --shard");
  Sharding sharding = {.peers = absl::StrSplit(peers, ',', absl::SkipWhitespace())};
  const std::pair<std::string, std::string> parts = absl::StrSplit(shard, absl::MaxSplits('/', 1));
  uint32_t count = 0;
  if (!absl::SimpleAtoi(parts.first, &sharding.index) || !absl::SimpleAtoi(parts.second, &count) ||
      sharding.index >= count) {
    RefuseValue(FLAGS_shard, "I/N with I from 0 to N - 1, such as 0/2 or 1/2");
  }
  if (PathOf(FLAGS_database).empty()) Refuse("--shard needs --database");
  if (sharding.peers.size() != count) {
    Refuse("--shard=", shard, " needs ", count,
           " addresses in --peers, this server's own among them");
  }
  for (std::string& peer : sharding.peers) absl::StripAsciiWhitespace(&peer);
  for (const std::string& peer : sharding.peers) {
    const size_t colon = peer.rfind(':');
    int port = 0;
    if (colon == 0 || colon == std::string::npos || absl::StrContains(peer, '/') ||
        !absl::SimpleAtoi(peer.substr(colon + 1), &port) || port < 1 || port > 65'535) {
      RefuseValue(FLAGS_peers, "HOST:PORT for each shard, joined by commas");
    }
    if (std::ranges::count(sharding.peers, peer) > 1) Refuse("--peers has ", peer, " twice");
  }
  return sharding;
}

// As the XDG Base Directory Specification has it.
std::string DataHome() {
  const char* data = std::getenv("XDG_DATA_HOME");
  if (data != nullptr && data[0] == '/') return data;
  const char* home = std::getenv("HOME");
  if (home != nullptr && home[0] == '/') return absl::StrCat(home, "/.local/share");
  Refuse("neither XDG_DATA_HOME nor HOME names a folder; set --data_dir or --in_memory");
}

// Empty for none. Port 0 is another port at every start, so no folder could be found again by it.
std::string DataFolder() {
  std::string given = PathOf(FLAGS_data_dir);
  if (MayHoldPassword(given)) Refuse("--data_dir takes a folder; give a database as --database");
  if (absl::GetFlag(FLAGS_in_memory) || !PathOf(FLAGS_database).empty()) return "";
  const std::string listen = absl::GetFlag(FLAGS_listen);
  int port = 0;
  if (!given.empty() || rpc::UnixPathOf(listen) ||
      !absl::SimpleAtoi(listen.substr(listen.rfind(':') + 1), &port) || port == 0) {
    return given;
  }
  return absl::StrCat(DataHome(), "/vecreduce/", port);
}

ServerOptions OptionsFromFlags() {
  using absl::GetFlag;
  using namespace std::chrono_literals;
  constexpr int64_t kMaxInt = std::numeric_limits<int32_t>::max();
  constexpr ByteCount kMaxBytes = {int64_t{1} << 50};
  const Sharding sharding = ShardingFromFlags();
  return {.listen = GetFlag(FLAGS_listen),
          .metrics_listen = GetFlag(FLAGS_metrics_listen),
          .health_listen = GetFlag(FLAGS_health_listen),
          .http_listen = GetFlag(FLAGS_http_listen),
          .backend = GetFlag(FLAGS_backend),
          .max_batch_requests = Within(FLAGS_max_batch_requests, 1, 65'536),
          .max_batch_delay = Within(FLAGS_max_batch_delay, {}, {24h}).length,
          .limits = {.max_message_bytes = Within(FLAGS_max_message_bytes, {1024}, {kMaxInt}).bytes,
                     .max_queue_bytes = Within(FLAGS_max_queue_bytes, {64 << 10}, kMaxBytes).bytes,
                     .max_resident_bytes = Within(FLAGS_max_resident_bytes, {0}, kMaxBytes).bytes,
                     .max_k = Within(FLAGS_max_k, 1, kMaxInt),
                     .max_cluster_rows = Within(FLAGS_max_cluster_rows, 1, 1 << 22)},
          .data_dir = DataFolder(),
          .in_memory = GetFlag(FLAGS_in_memory),
          .preload_dir = PathOf(FLAGS_preload_dir),
          .database = Database(),
          .max_staleness = Within(FLAGS_max_staleness, {}, {24h * 365}).length,
          .shard = sharding.index,
          .peers = sharding.peers,
          .peer_ca = PathOf(FLAGS_peer_ca),
          .peer_name = PathOf(FLAGS_peer_name),
          .tls_cert = PathOf(FLAGS_tls_cert),
          .tls_key = PathOf(FLAGS_tls_key),
          .tls_client_ca = PathOf(FLAGS_tls_client_ca),
          .token_file = PathOf(FLAGS_token_file),
          .access_log = absl::GetFlag(FLAGS_access_log),
          .rpc_threads = Within(FLAGS_rpc_threads, 0, 256),
          .cpu_threads = Within(FLAGS_cpu_threads, 0, 1024),
          .stall_timeout = Within(FLAGS_stall_timeout, {10ms}, {24h}).length,
          .launch_timeout = Within(FLAGS_launch_timeout, {10ms}, {24h}).length,
          .shutdown_delay = Within(FLAGS_shutdown_delay, {}, {24h}).length,
          .shutdown_grace = Within(FLAGS_shutdown_grace, {}, {24h}).length,
          .log_calls = true};
}

}  // namespace

CommandLine ParseCommandLine(int argc, char** argv) {
  for (const absl::string_view argument : std::span(argv, argc).subspan(1)) {
    const bool help = argument == "--help" || argument == "-help" || argument == "-h";
    if (help || argument == "--version" || argument == "-version") {
      help ? PrintHelp() : PrintVersion();
      std::exit(EXIT_SUCCESS);
    }
    if (argument == "--flagfile=" || argument == "-flagfile=") RefuseEmpty("flagfile");
  }
  const std::vector<char*> others = absl::ParseCommandLine(argc, argv);
  if (others.size() > 1 && MayHoldPassword(others[1])) {
    Refuse("an argument is not a flag, and may hold a password; write --database='URL'");
  }
  if (others.size() > 1) Refuse("'", others[1], "' is not a flag; see --help");
  const std::string probe = PathOf(FLAGS_probe);
  return {probe.empty() ? OptionsFromFlags() : ServerOptions(),
          OneOf(FLAGS_log_format, {"text", "json"}) == "json",
          OneOf(FLAGS_log_level, {"debug", "info", "warning", "error"}),
          probe,
          absl::GetFlag(FLAGS_stop_with_stdin),
          PathOf(FLAGS_copy_from),
          absl::GetFlag(FLAGS_cpu_avx512)};
}

}  // namespace vecreduce
