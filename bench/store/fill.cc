// Each append is one block of random rows over and over, and then a row of its own. Searching for
// that row must find it, and then the first two copies of the block's closest row.
#include <cmath>
#include <future>
#include <span>

#include "absl/strings/str_format.h"
#include "bench/store/bench.h"
#include "server/engine/engine.h"
#include "server/metrics/metrics.h"
#include "server/ops/similarity/similarity.h"

namespace vecreduce::bench {
namespace {

constexpr int64_t kBlockRows = 4096;
constexpr int64_t kAppends = 60;
constexpr const char* kName = "fill";

struct Match {
  int64_t row;
  double score;
};

class Searcher final : public engine::Receiver {
 public:
  explicit Searcher(const Setup& setup)
      : setup_(setup),
        metrics_(setup.device, "bench"),
        admission_(setup.device.memory_bytes() / 6),
        engine_(setup.device, setup.store, metrics_, {}) {}

  // The k best cosines of each query.
  std::vector<Match> Search(std::span<const Float16> queries, int64_t k) {
    const store::Pin corpus = setup_.store.Find(kName);
    ops::SimilarityJob job;
    job.queries = {.field = "queries",
                   .dtype = DType::kFloat16,
                   .shape = {std::ssize(queries) / setup_.width, setup_.width},
                   .sent = std::as_bytes(queries)};
    job.corpus = {
        .field = "corpus", .dtype = corpus->dtype, .shape = corpus->shape, .resident = corpus};
    job.top_k = k;
    job.pins = {corpus};
    job.output.max_reply_bytes = 1 << 20;
    job.demand = job.Describe();
    job.bytes = job.demand.scratch_bytes + job.queries.bytes() + job.output.max_reply_bytes;
    batch::Ticket ticket = admission_.Admit(0, job.bytes).value();
    std::promise<void> finished;
    engine_.Submit(job, ticket, *this, &finished);
    finished.get_future().wait();
    Check(job.status);

    std::vector<Match> matches(job.query_count() * k);
    for (const ops::Result& result : job.results) {
      for (size_t i = 0; i < matches.size(); ++i) {
        if (result.field == "indices") {
          matches[i].row = reinterpret_cast<const int64_t*>(result.host.get())[i];
        } else {
          matches[i].score = reinterpret_cast<const float*>(result.host.get())[i];
        }
      }
    }
    return matches;
  }

  void Finished(std::span<void* const> tags) override {
    for (void* tag : tags) static_cast<std::promise<void>*>(tag)->set_value();
  }

 private:
  const Setup& setup_;
  metrics::Metrics metrics_;
  batch::Admission admission_;
  engine::Engine engine_;
};

Match Closest(std::span<const Float16> query, const std::vector<Float16>& block) {
  Match best{-1, -2};
  for (int64_t row = 0; row < kBlockRows; ++row) {
    double dot = 0;
    double query_squares = 0;
    double row_squares = 0;
    for (size_t i = 0; i < query.size(); ++i) {
      const auto q = Cast<double>(query[i]);
      const auto c = Cast<double>(block[row * query.size() + i]);
      dot += q * c;
      query_squares += q * q;
      row_squares += c * c;
    }
    const double score = dot / std::sqrt(query_squares * row_squares);
    if (score > best.score) best = {row, score};
  }
  return best;
}

void Expect(const Match& found, const Match& expected) {
  if (found.row == expected.row && std::abs(found.score - expected.score) < 1e-5) return;
  throw std::runtime_error(absl::StrFormat("found row %d at %g instead of row %d at %g", found.row,
                                           found.score, expected.row, expected.score));
}

}  // namespace

Json FillAndSearch(const Setup& setup, int64_t bytes) {
  std::mt19937_64 random(1);
  const int64_t width = setup.width;
  const std::vector<Float16> block = RandomRows(kBlockRows, width, random);
  const int64_t repeated_rows =
      std::max(2 * kBlockRows, bytes / kAppends / (width * SizeOf(DType::kFloat16)));
  std::vector<Float16> own_rows;
  std::vector<double> seconds;
  for (int64_t i = 0; i < kAppends; ++i) {
    const std::vector<Float16> own = RandomRows(1, width, random);
    own_rows.insert(own_rows.end(), own.begin(), own.end());
    seconds.push_back(Seconds([&] {
      const auto writer = store::Writer::Open(setup.store, {.name = kName, .append = true}).value();
      AddRepeated(*writer, block, repeated_rows, width);
      AddRepeated(*writer, own, 1, width);
      Check(writer->Commit(false).status());
    }));
  }
  Json report = {{"rows", setup.store.Find(kName)->shape[0]},
                 {"resident_bytes", setup.store.resident_bytes()},
                 {"appends", kAppends},
                 {"second_append_ms", seconds[1] * 1e3},
                 {"last_append_ms", seconds.back() * 1e3}};

  Searcher searcher(setup);
  const std::vector<Match> matches = searcher.Search(own_rows, 3);
  for (int64_t i = 0; i < kAppends; ++i) {
    const Match closest = Closest(std::span(own_rows).subspan(i * width, width), block);
    Expect(matches[3 * i], {(i + 1) * (repeated_rows + 1) - 1, 1});
    Expect(matches[3 * i + 1], closest);
    Expect(matches[3 * i + 2], {closest.row + kBlockRows, closest.score});
  }
  report["queries_checked"] = kAppends;

  double fastest = INFINITY;
  for (int repeat = 0; repeat < 3; ++repeat) {
    fastest =
        std::min(fastest, Seconds([&] {
                   Expect(searcher.Search(std::span(own_rows).first(width), 1)[0], matches[0]);
                 }));
  }
  report["one_query_ms"] = fastest * 1e3;
  Check(setup.store.Delete(kName));
  return report;
}

}  // namespace vecreduce::bench
