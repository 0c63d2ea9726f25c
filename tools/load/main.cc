// vecreduce-load: puts a server under load for a set time, and reports throughput and latency.
#include <unistd.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <algorithm>
#include <atomic>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stop_token>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "tools/load/driver.h"
#include "tools/load/report.h"
#include "tools/load/scrape.h"
#include "tools/load/workload.h"

namespace {
constexpr const char* kDefaultServer = "127.0.0.1:50051";
constexpr const char* kDefaultMetrics = "127.0.0.1:9464";
}  // namespace

ABSL_FLAG(std::string, server, kDefaultServer, "The server's HOST:PORT");
ABSL_FLAG(std::string, metrics, "",
          "HOST:PORT of its /metrics, for batch sizes and stage times; by default 127.0.0.1:9464 "
          "if --server is the default");
ABSL_FLAG(bool, tls, false, "Use TLS; implied by the other --tls flags");
ABSL_FLAG(std::string, tls_ca, "", "PEM file of the roots to trust, instead of the system's");
ABSL_FLAG(std::string, tls_cert, "", "PEM certificate for mutual TLS");
ABSL_FLAG(std::string, tls_key, "", "PEM key for mutual TLS");
ABSL_FLAG(std::string, tls_server_name, "",
          "The name in the server's certificate, if not its host");
ABSL_FLAG(std::string, token, "", "Bearer token; $VECREDUCE_TOKEN keeps it out of process lists");
ABSL_FLAG(std::string, route, "", "Routing key, sent as x-vecreduce-route");
ABSL_FLAG(bool, round_robin, false, "Spread calls over every address that --server resolves to");

ABSL_FLAG(std::string, op, "normalize",
          "normalize, reduce, reduce_by_key, argmax, similarity, cluster or score_features");
ABSL_FLAG(int64_t, rows, 1, "Rows of each call's input; for similarity, its queries");
ABSL_FLAG(int64_t, dim, 768, "Elements in a row");
ABSL_FLAG(std::string, dtype, "float32", "Of the input; for similarity, of the corpus");
ABSL_FLAG(int64_t, corpus_rows, 10'000, "similarity: rows of the corpus");
ABSL_FLAG(std::string, metric, "cosine",
          "similarity, cluster: cosine, dot, euclidean or squared_euclidean");
ABSL_FLAG(int32_t, k, 0, "similarity, argmax: how many to keep; 0 is 10 rows, or the one best");
ABSL_FLAG(int64_t, groups, 16, "reduce_by_key: distinct keys");
ABSL_FLAG(int64_t, features, 1'000, "score_features: features, of 5 + 5 columns each");
ABSL_FLAG(std::string, input, "auto",
          "The input or corpus is `sent` with each call, or `resident`: uploaded first and deleted "
          "at the end. `auto` is resident for similarity alone");
ABSL_FLAG(std::string, tensor, "", "Use this tensor on the server as the input or corpus");
ABSL_FLAG(std::string, table, "", "Use a column of this table on the server instead");
ABSL_FLAG(std::string, column, "embedding", "With --table: that column");
ABSL_FLAG(std::string, where_file, "",
          "With --table: a file with a Condition in JSON on each line, which calls take in turn");
ABSL_FLAG(std::string, group_by, "", "similarity, with --table: the column to group matches by");
ABSL_FLAG(bool, raw, true, "Ask for replies in bytes rather than lists");

ABSL_FLAG(bool, stream, false, "Send calls on one Stream for each connection");
ABSL_FLAG(double, rate, 0,
          "Calls a second, each timed from when it was due; 0 sends a call for each answer");
ABSL_FLAG(int32_t, in_flight, 0, "Calls under way at once; 0 is 64, or at most 4096 with --rate");
ABSL_FLAG(int32_t, connections, 0, "Each has its own thread; 0 is half the cores, up to 8");
ABSL_FLAG(absl::Duration, duration, absl::Seconds(10), "How long to measure");
ABSL_FLAG(absl::Duration, warmup, absl::Seconds(1), "How long to send before that");
ABSL_FLAG(absl::Duration, timeout, absl::InfiniteDuration(), "Deadline of each unary call");
ABSL_FLAG(absl::Duration, grace, absl::Seconds(5), "How long to wait for the last answers");

ABSL_FLAG(bool, json, false, "Report as one line of JSON instead of a table");
ABSL_FLAG(bool, progress, true, "Show progress on standard error");

namespace vecreduce::load {
namespace {

constexpr const char* kUsage = R"(puts a vecreduce server under load.

  vecreduce-load --op=normalize --in_flight=1
  vecreduce-load --op=similarity --corpus_rows=1000000 --dtype=float16 --in_flight=256 --stream
  vecreduce-load --op=similarity --tensor=docs --dim=384 --rate=5000 --duration=1m --json
  vecreduce-load --op=similarity --table=docs --where_file=tenants.jsonl --in_flight=256

Exits with 0 if every call succeeded, 2 if some failed, and 1 if the run could not start.)";

constexpr absl::Duration kLongestRun = absl::Hours(24 * 365);

std::atomic<bool> interrupted = false;

WorkloadOptions ReadWorkloadFlags() {
  return {.op = absl::GetFlag(FLAGS_op),
          .rows = absl::GetFlag(FLAGS_rows),
          .dim = absl::GetFlag(FLAGS_dim),
          .dtype = absl::GetFlag(FLAGS_dtype),
          .corpus_rows = absl::GetFlag(FLAGS_corpus_rows),
          .metric = absl::GetFlag(FLAGS_metric),
          .k = absl::GetFlag(FLAGS_k),
          .groups = absl::GetFlag(FLAGS_groups),
          .features = absl::GetFlag(FLAGS_features),
          .input = absl::GetFlag(FLAGS_input),
          .tensor = absl::GetFlag(FLAGS_tensor),
          .table = absl::GetFlag(FLAGS_table),
          .column = absl::GetFlag(FLAGS_column),
          .where_file = absl::GetFlag(FLAGS_where_file),
          .group_by = absl::GetFlag(FLAGS_group_by),
          .raw = absl::GetFlag(FLAGS_raw)};
}

client::ClientOptions ReadClientFlags() {
  client::ClientOptions options = {.token = absl::GetFlag(FLAGS_token),
                                   .route = absl::GetFlag(FLAGS_route),
                                   .round_robin = absl::GetFlag(FLAGS_round_robin),
                                   .timeout = absl::GetFlag(FLAGS_timeout)};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has started
  const char* token = std::getenv("VECREDUCE_TOKEN");
  if (options.token.empty() && token != nullptr) options.token = token;
  const client::TlsOptions tls = {absl::GetFlag(FLAGS_tls_ca), absl::GetFlag(FLAGS_tls_cert),
                                  absl::GetFlag(FLAGS_tls_key),
                                  absl::GetFlag(FLAGS_tls_server_name)};
  const bool implied = !(tls.ca_file + tls.cert_file + tls.key_file + tls.server_name).empty();
  if (implied || absl::GetFlag(FLAGS_tls)) options.tls = tls;
  return options;
}

absl::Status CheckDuration(const char* flag, absl::Duration value, absl::Duration least) {
  if (value >= least && value <= kLongestRun) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat("--%s is %s; choose a time from %s to a year",
                                                    flag, absl::FormatDuration(value),
                                                    absl::FormatDuration(least)));
}

absl::Status CheckRange(const char* flag, double value, double least, double most) {
  if (value == 0 || (value >= least && value <= most)) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "--%s is %.10g; choose 0, or a value from %.10g to %.10g", flag, value, least, most));
}

absl::StatusOr<DriverOptions> ReadDriverFlags() {
  DriverOptions options = {.address = absl::GetFlag(FLAGS_server),
                           .client = ReadClientFlags(),
                           .streamed = absl::GetFlag(FLAGS_stream),
                           .rate = absl::GetFlag(FLAGS_rate),
                           .in_flight = absl::GetFlag(FLAGS_in_flight),
                           .connections = absl::GetFlag(FLAGS_connections),
                           .grace = absl::GetFlag(FLAGS_grace)};
  VR_RETURN_IF_ERROR(CheckRange("rate", options.rate, 0.001, 1e8));
  VR_RETURN_IF_ERROR(CheckRange("in_flight", options.in_flight, 1, 1e6));
  VR_RETURN_IF_ERROR(CheckRange("connections", options.connections, 1, 1024));
  VR_RETURN_IF_ERROR(
      CheckDuration("duration", absl::GetFlag(FLAGS_duration), absl::Milliseconds(1)));
  VR_RETURN_IF_ERROR(CheckDuration("warmup", absl::GetFlag(FLAGS_warmup), absl::ZeroDuration()));
  VR_RETURN_IF_ERROR(CheckDuration("grace", options.grace, absl::ZeroDuration()));
  if (options.streamed && options.client.timeout != absl::InfiniteDuration()) {
    return absl::InvalidArgumentError("streamed calls have no deadline; leave out --timeout");
  }
  if (options.in_flight == 0) options.in_flight = options.rate > 0 ? 4096 : 64;
  if (options.connections == 0) {
    options.connections =
        std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 1, 8);
  }
  options.connections = std::min(options.connections, options.in_flight);
  return options;
}

// Metrics are an extra: the run goes on without them.
std::optional<Scrape> ReadMetrics() {
  std::string address = absl::GetFlag(FLAGS_metrics);
  if (address.empty() && absl::GetFlag(FLAGS_server) == kDefaultServer) address = kDefaultMetrics;
  if (address.empty()) return std::nullopt;
  absl::StatusOr<Scrape> scrape = Scrape::Fetch(address);
  if (scrape.ok()) return *std::move(scrape);
  absl::FPrintF(stderr, "vecreduce-load: no batch sizes: %s\n", scrape.status().message());
  return std::nullopt;
}

// Sleeps until `end`, or a signal. Returns whether it slept to the end.
bool SleepUntil(absl::Time end, const std::stop_token& stop = {}) {
  while (!interrupted && !stop.stop_requested() && absl::Now() < end) {
    absl::SleepFor(std::min(end - absl::Now(), absl::Milliseconds(50)));
  }
  return !interrupted;
}

// Waits out the measured time, with a line each second that a terminal shows in place.
void Watch(const Driver& driver, absl::Duration duration) {
  const bool shown = absl::GetFlag(FLAGS_progress);
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const absl::Time start = absl::Now();
  int64_t calls = 0;
  for (absl::Duration passed = absl::Seconds(1); shown && passed < duration;
       passed += absl::Seconds(1)) {
    if (!SleepUntil(start + passed)) break;
    const Tally tally = driver.Peek();
    absl::FPrintF(stderr, "%s of %s: %d calls/s, p99 so far %.3f ms, %d errors%s",
                  absl::FormatDuration(passed), absl::FormatDuration(duration), tally.calls - calls,
                  tally.latency.QuantileSeconds(0.99) * 1e3, tally.Errors(),
                  terminal ? "\x1b[K\r" : "\n");
    calls = tally.calls;
  }
  SleepUntil(start + duration);
  if (shown && terminal) absl::FPrintF(stderr, "\x1b[K");
}

absl::StatusOr<Report> Measure(const DriverOptions& options, const Workload& workload) {
  VR_ASSIGN_OR_RETURN(const auto driver, Driver::Start(options, workload));
  SleepUntil(absl::Now() + absl::GetFlag(FLAGS_warmup));
  Report report = {.operation = workload.operation, .options = options};
  const std::optional<Scrape> before = ReadMetrics();
  driver->BeginMeasuring();
  Watch(*driver, absl::GetFlag(FLAGS_duration));
  report.seconds = driver->EndMeasuring();
  report.tally = driver->Finish();
  if (before) {
    if (const std::optional<Scrape> after = ReadMetrics()) report.server = after->Since(*before);
  }
  return report;
}

absl::Status UploadUnlessInterrupted(const WorkloadOptions& options, const Workload& workload,
                                     const client::Client& client) {
  if (absl::GetFlag(FLAGS_progress)) absl::FPrintF(stderr, "uploading %s\n", workload.upload);
  std::stop_source cancel;  // NOLINT(misc-const-correctness): newer libraries need it mutable
  const std::jthread watcher([&](const std::stop_token& uploaded) {
    if (!SleepUntil(absl::InfiniteFuture(), uploaded)) cancel.request_stop();
  });
  return Upload(options, workload, client, cancel.get_token());
}

absl::StatusOr<Report> Run() {
  VR_ASSIGN_OR_RETURN(const DriverOptions options, ReadDriverFlags());
  const WorkloadOptions shape = ReadWorkloadFlags();
  VR_ASSIGN_OR_RETURN(const Workload workload, MakeWorkload(shape));
  if (options.streamed && workload.stream_field == 0) {
    return absl::InvalidArgumentError(workload.operation +
                                      " cannot be streamed; leave out --stream");
  }
  if (workload.upload.empty()) return Measure(options, workload);

  VR_ASSIGN_OR_RETURN(const auto client, client::Client::Connect(options.address, options.client));
  VR_RETURN_IF_ERROR(UploadUnlessInterrupted(shape, workload, client));
  const absl::Cleanup remove = [&] {
    client.Delete(workload.upload, {.timeout = absl::Seconds(5)}).IgnoreError();  // it expires
  };
  return Measure(options, workload);
}

// The first signal ends the run with a report, and a second ends the program.
void Interrupt(int signal) {
  interrupted = true;
  (void)std::signal(signal, SIG_DFL);
}

// So that the figures are the server's limits and not this program's.
void TuneProcess() {
  // Debian's Abseil leaves this on, and it slows every lock in gRPC.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
#ifdef __GLIBC__
  // Keep the memory of one reply for the next, which would otherwise fault it in page by page.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);   // NOLINT(concurrency-mt-unsafe): no thread yet
  mallopt(M_TRIM_THRESHOLD, 256 << 20);  // NOLINT(concurrency-mt-unsafe)
  mallopt(M_TOP_PAD, 4 << 20);           // NOLINT(concurrency-mt-unsafe)
#endif
}

int Main(int argc, char** argv) {
  absl::SetProgramUsageMessage(kUsage);
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](auto file) { return absl::EndsWith(file, "load/main.cc"); };
  absl::SetFlagsUsageConfig(usage);
  if (const auto rest = absl::ParseCommandLine(argc, argv); rest.size() > 1) {
    absl::FPrintF(stderr, "vecreduce-load: unexpected \"%s\"; see --help\n", rest[1]);
    return 1;
  }
  TuneProcess();
  for (const int signal : {SIGINT, SIGTERM}) (void)std::signal(signal, Interrupt);

  const absl::StatusOr<Report> report = Run();
  if (!report.ok()) {
    absl::FPrintF(stderr, "vecreduce-load: %s\n", report.status().message());
    return 1;
  }
  absl::PrintF("%s", absl::GetFlag(FLAGS_json) ? AsJson(*report) : AsTable(*report));
  return report->tally.failures.empty() ? 0 : 2;
}

}  // namespace
}  // namespace vecreduce::load

int main(int argc, char** argv) { return vecreduce::load::Main(argc, argv); }
