// vecreduce-demo: finds the most alike paragraphs of some text, and shows how the calls went.
#include <algorithm>
#include <clocale>
#include <cstdio>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "examples/demo/alike.h"
#include "examples/demo/paragraphs.h"
#include "tools/load/scrape.h"

ABSL_FLAG(std::string, server, "127.0.0.1:50051", "The server's HOST:PORT");
ABSL_FLAG(std::string, metrics, "127.0.0.1:9464", "HOST:PORT of its /metrics");
ABSL_FLAG(int32_t, pairs, 5, "How many pairs to show");

namespace vecreduce::demo {
namespace {

constexpr const char* kDefaultText = "/usr/share/common-licenses";
constexpr size_t kExcerptLength = 88;
constexpr size_t kWordsOfContext = 5;
constexpr int kMaxPairs = 1'000;

std::string Excerpt(const Paragraph& paragraph, size_t word) {
  const size_t begin = word == 0 ? 0 : paragraph.starts[word];
  const bool cut = paragraph.text.size() - begin > kExcerptLength;
  return (begin > 0 ? "..." : "") + ToUtf8(paragraph.text.substr(begin, kExcerptLength)) +
         (cut ? "..." : "");
}

// Alike paragraphs often begin alike, so each is shown from just before they part.
void PrintPair(const Library& library, const Pair& pair) {
  const Paragraph& first = library.paragraphs[pair.first];
  const Paragraph& second = library.paragraphs[pair.second];
  const size_t same = std::ranges::mismatch(first.words, second.words).in1 - first.words.begin();
  std::vector<std::string> words(pair.telling_words.size());
  std::ranges::transform(pair.telling_words, words.begin(),
                         [&](int32_t word) { return ToUtf8(library.vocabulary[word]); });
  absl::PrintF("\ncosine %.4f, most of all from: %s\n", pair.cosine, absl::StrJoin(words, ", "));
  for (const Paragraph* paragraph : {&first, &second}) {
    absl::PrintF("  %s\n      %s\n", paragraph->place,
                 Excerpt(*paragraph, same - std::min(same, kWordsOfContext)));
  }
}

void PrintFindings(const Library& library, const Findings& findings) {
  if (findings.shared_words > kMaxColumns) {
    absl::PrintF("Of %d shared words the commonest %d count, so true cosines may be higher.\n",
                 findings.shared_words, kMaxColumns);
  }
  if (findings.pairs.empty()) absl::PrintF("\nNo two paragraphs have a word in common.\n");
  for (const Pair& pair : findings.pairs) PrintPair(library, pair);
}

void PrintCalls(const Findings& findings, const load::Scrape& metrics) {
  absl::PrintF("\n%-12s %17s   %s\n", "", "seen by the caller", "from /metrics (times are means)");
  absl::PrintF("%-12s %8s %9s %7s %8s %11s %9s %10s\n", "RPC", "p50 ms", "p99 ms", "calls",
               "batches", "mean batch", "queue ms", "kernel ms");
  for (const auto& [rpc, latency] : findings.latencies) {
    const std::string label = load::OperationLabel(rpc);
    absl::PrintF("%-12s %8.2f %9.2f %7.0f %8.0f %11.1f %9.3f %10.3f\n", rpc,
                 latency.QuantileSeconds(0.5) * 1e3, latency.QuantileSeconds(0.99) * 1e3,
                 metrics.Sum("vecreduce_batch_requests_sum", {label}),
                 metrics.Sum("vecreduce_batch_requests_count", {label}),
                 metrics.MeanBatch(rpc).value_or(0),
                 metrics.MeanStageSeconds(rpc, "queue").value_or(0) * 1e3,
                 metrics.MeanStageSeconds(rpc, "kernel").value_or(0) * 1e3);
  }
}

absl::Status Run(std::vector<std::string> paths) {
  const int pairs = absl::GetFlag(FLAGS_pairs);
  if (pairs < 1 || pairs > kMaxPairs) {
    return absl::InvalidArgumentError(
        absl::StrFormat("--pairs is %d; choose a value from 1 to %d", pairs, kMaxPairs));
  }
  if (paths.empty()) paths = {kDefaultText};
  VR_ASSIGN_OR_RETURN(const Library library, ReadLibrary(paths));

  const std::string address = absl::GetFlag(FLAGS_server);
  VR_ASSIGN_OR_RETURN(const auto client,
                      client::Client::Connect(address, {.timeout = absl::Minutes(5)}));
  const absl::StatusOr<v1::GetInfoResponse> info = client.GetInfo({.timeout = absl::Seconds(10)});
  if (!info.ok()) {
    return absl::UnavailableError(
        absl::StrFormat("cannot use the server at %s: %s", address, info.status().message()));
  }
  absl::PrintF("Comparing %d paragraphs from %d files on %s (%s); %d exact repeats left out.\n",
               library.paragraphs.size(), library.files, info->backend(), info->device(),
               library.repeats);

  VR_ASSIGN_OR_RETURN(const auto before, load::Scrape::Fetch(absl::GetFlag(FLAGS_metrics)));
  VR_ASSIGN_OR_RETURN(const Findings findings, FindAlike(client, library, pairs));
  PrintFindings(library, findings);
  VR_ASSIGN_OR_RETURN(const auto after, load::Scrape::Fetch(absl::GetFlag(FLAGS_metrics)));
  PrintCalls(findings, after.Since(before));
  return absl::OkStatus();
}

}  // namespace
}  // namespace vecreduce::demo

int main(int argc, char** argv) {
  absl::SetProgramUsageMessage(
      "finds the most alike paragraphs of UTF-8 text files, by default the system's licences.\n\n"
      "  vecreduce-demo [flags] [FILE or FOLDER]...");
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](auto file) { return absl::EndsWith(file, "demo/main.cc"); };
  absl::SetFlagsUsageConfig(usage);
  const std::vector<char*> arguments = absl::ParseCommandLine(argc, argv);
  (void)std::setlocale(LC_CTYPE, "C.UTF-8");  // NOLINT(concurrency-mt-unsafe): no thread yet

  const absl::Status status = vecreduce::demo::Run({arguments.begin() + 1, arguments.end()});
  if (!status.ok()) absl::FPrintF(stderr, "vecreduce-demo: %s\n", status.message());
  return status.ok() ? 0 : 1;
}
