// Times searches of a resident corpus on the GPU, and prints a line of JSON for each case.
// `seconds` is device time from the first launch to the end of the last, as for the peer.
// `call_seconds` runs from handing the engine queries in host memory to having the results there.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <fstream>
#include <iostream>
#include <iterator>
#include <regex>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_cat.h"
#include "bench/search/corpus.h"
#include "kernels/core/cuda/context.h"
#include "nlohmann/json.hpp"
#include "server/store/npy.h"
#include "tests/support/search_rig.h"

ABSL_FLAG(std::string, cases, "", "Run the cases whose names contain this regular expression");
ABSL_FLAG(std::string, embeddings, "", "A file from embed_text.py, for the cases on real rows");
ABSL_FLAG(int, repeats, 21, "Timed runs of each case, of which the median counts");

namespace vecreduce::bench {
namespace {

using kernels::Metric;
using ops::SearchPath;
using test::ResultOf;
using test::SearchJob;

constexpr int64_t kMillion = 1'000'000;

struct Case {
  int64_t queries;
  std::string variant;  // how it differs from one call for the top 10 by cosine
  SearchPath path = SearchPath::kAuto;
  Metric metric = Metric::kCosine;
  int64_t k = 10;
  bool separate_calls = false;
};

struct Corpus {
  std::string kind;
  DType dtype;
  int64_t rows;
  RowSource source;
  std::vector<Case> cases;
};

std::vector<Corpus> Corpora(const RowSource& real) {
  const std::vector<Case> usual = {{1}, {64}, {256}, {1024}};
  std::vector<Case> varied = usual;
  for (const int64_t queries : {16, 32, 128}) varied.push_back({queries});
  for (const int64_t queries : {64, 256}) {
    varied.push_back({.queries = queries, .variant = "/calls", .separate_calls = true});
  }
  for (const int64_t queries : {1, 64, 256}) {
    varied.push_back({queries, "/portable", SearchPath::kPortableFilter});
    varied.push_back({queries, "/exact", SearchPath::kExact});
  }
  for (const int64_t k : {100, 1000}) {
    varied.push_back({.queries = 64, .variant = absl::StrCat("/k", k), .k = k});
  }
  std::vector<Case> distances = usual;
  for (Case& each : distances) each = {each.queries, "/euclidean", each.path, Metric::kEuclidean};

  std::vector<Corpus> corpora = {
      {"random", DType::kFloat16, kMillion, {}, varied},
      {"random", DType::kBFloat16, kMillion, {}, usual},
      {"random", DType::kFloat32, kMillion, {}, usual},
      {"random", DType::kFloat16, kMillion, {.width = 769}, {{1}, {64}}},
      {"mean10", DType::kFloat16, kMillion, {.mean = 10}, distances},
      {"mean10", DType::kFloat32, kMillion, {.mean = 10}, {distances[1]}},
      {"random", DType::kFloat16, 10 * kMillion, {}, {{1}, {64}, {256}}}};
  if (real.samples != nullptr) {
    corpora.push_back({"minilm", DType::kFloat16, real.sample_count, real, usual});
    corpora.push_back({"minilm-blends", DType::kFloat16, kMillion, real, usual});
  }
  return corpora;
}

template <typename Measure>
double Median(Measure measure) {
  std::vector<double> values(std::max(absl::GetFlag(FLAGS_repeats), 1));
  std::ranges::generate(values, measure);
  std::ranges::sort(values);
  return values[values.size() / 2];
}

class Bench {
 public:
  Bench(test::SearchRig& rig, const Corpus& corpus) : rig_(rig), corpus_(corpus) {
    const Shape shape = {corpus.rows, width()};
    stored_ = rig.Put(corpus.dtype, shape, [&](device::Workspace& workspace, std::byte* to) {
      RowSource source = corpus.source;
      if (source.samples != nullptr) {
        source.samples = workspace.Upload(std::span(source.samples, source.sample_count * width()));
        workspace.Wait();
      }
      FillRows(to, corpus.dtype, corpus.rows, source, workspace.cuda_context().stream);
      return absl::OkStatus();
    });
  }

  void Time(const std::string& name, const Case& spec) {
    queries_.resize(spec.queries * width());
    for (int64_t i = 0; i < std::ssize(queries_); ++i) {
      queries_[i] = corpus_.source.Element(corpus_.rows + i / width(), i % width());
    }
    std::vector<SearchJob> jobs;
    const int64_t each = spec.separate_calls ? 1 : spec.queries;
    for (int64_t i = 0; i < spec.queries; i += each) jobs.push_back(NewJob(spec, i, each));
    rig_.Run(jobs);
    Check(name, spec, *jobs.back(), spec.queries - each);

    const double call_seconds = Median([&] {
      const auto start = std::chrono::steady_clock::now();
      rig_.Run(jobs);
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    });
    const double seconds = Median([&] {
      const double before = rig_.KernelSeconds();
      rig_.Run(jobs);
      return rig_.KernelSeconds() - before;
    });
    const ops::SearchReport& report = jobs.back()->report;
    const int64_t filtered = std::max<int64_t>(report.filtered, 1);
    std::cout << nlohmann::ordered_json{{"case", name},
                                        {"who", "vecreduce"},
                                        {"seconds", seconds},
                                        {"call_seconds", call_seconds},
                                        {"candidates_per_query", report.candidates / filtered},
                                        {"survivors_per_query", report.survivors / filtered},
                                        {"retried", report.retried},
                                        {"fell_back", report.fell_back}}
              << '\n'
              << std::flush;
  }

 private:
  int64_t width() const { return corpus_.source.width; }

  SearchJob NewJob(const Case& spec, int64_t first, int64_t count) const {
    auto job = std::make_unique<ops::SimilarityJob>();
    job->queries = test::SentOperand(DType::kFloat32, {count, width()}, &queries_[first * width()]);
    job->corpus = stored_;
    job->metric = spec.metric;
    job->top_k = spec.k;
    job->path = spec.path;
    return job;
  }

  // The job's last few queries must get the bits of the exact scan, and its first the scores of a
  // plain loop.
  void Check(const std::string& name, const Case& spec, const ops::Job& job, int64_t first) {
    const int64_t count = std::min<int64_t>(spec.queries - first, 64);
    const SearchJob exact = NewJob(spec, spec.queries - count, count);
    exact->path = SearchPath::kExact;
    rig_.Run({&exact, 1});
    const auto scores = ResultOf<float>(job, "scores");
    const auto indices = ResultOf<int64_t>(job, "indices");
    bool right =
        std::ranges::equal(scores.last(count * spec.k), ResultOf<float>(*exact, "scores")) &&
        std::ranges::equal(indices.last(count * spec.k), ResultOf<int64_t>(*exact, "indices"));
    for (int64_t i = 0; right && i < spec.k; ++i) {
      const double expected = PlainScore(spec.metric, first, indices[i]);
      right = std::abs(scores[i] - expected) <= 1e-5 * std::max(1.0, expected);
    }
    if (!right) throw std::runtime_error(name + " gave a wrong answer");
  }

  double PlainScore(Metric metric, int64_t query, int64_t row) const {
    double product = 0;
    double query_squares = 0;
    double row_squares = 0;
    for (int64_t i = 0; i < width(); ++i) {
      const double a = queries_[query * width() + i];
      const double b = VisitDType(corpus_.dtype, [&]<typename T>(T) {
        return Cast<double>(Cast<T>(corpus_.source.Element(row, i)));
      });
      product += a * b;
      query_squares += a * a;
      row_squares += b * b;
    }
    return metric == Metric::kCosine ? product / std::sqrt(query_squares * row_squares)
                                     : std::sqrt(query_squares + row_squares - 2 * product);
  }

  test::SearchRig& rig_;
  const Corpus& corpus_;
  ops::Operand stored_;
  std::vector<float> queries_;
};

// Points into `file`.
RowSource RealRows(const std::string& file) {
  const auto array = store::ParseNpy(std::as_bytes(std::span(file)));
  if (!array.ok() || array->dtype != DType::kFloat16 || array->shape.size() != 2) {
    throw std::runtime_error("--embeddings must be a FLOAT16 matrix from embed_text.py");
  }
  return {.width = array->shape[1],
          .samples = reinterpret_cast<const Float16*>(array->elements.data()),
          .sample_count = array->shape[0]};
}

void Main() {
  const std::string path = absl::GetFlag(FLAGS_embeddings);
  std::ifstream stream(path, std::ios::binary);
  const std::string file(std::istreambuf_iterator<char>(stream), {});
  const std::regex wanted(absl::GetFlag(FLAGS_cases));
  test::SearchRig rig({.backend = device::Backend::kCuda});
  for (const Corpus& corpus : Corpora(path.empty() ? RowSource() : RealRows(file))) {
    std::optional<Bench> bench;
    for (const Case& spec : corpus.cases) {
      const std::string name =
          absl::StrCat("search/", corpus.kind, "/", NameOf(corpus.dtype), "/", corpus.rows, "x",
                       corpus.source.width, "/", spec.queries, spec.variant);
      if (!std::regex_search(name, wanted)) continue;
      if (!bench) bench.emplace(rig, corpus);
      bench->Time(name, spec);
    }
  }
}

}  // namespace
}  // namespace vecreduce::bench

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  try {
    vecreduce::bench::Main();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
