// Each append is one block of random rows over and over, and then a row of its own. Searching for
// that row must find it, and then the first two copies of the block's closest row.
#include <cmath>
#include <span>

#include "absl/strings/str_format.h"
#include "bench/store/bench.h"

namespace vecreduce::bench {
namespace {

constexpr int64_t kBlockRows = 4096;
constexpr int64_t kAppends = 60;
constexpr const char* kName = "fill";

struct Match {
  int64_t row;
  double score;
};

// The k best cosines of each query.
std::vector<Match> Search(const Setup& setup, std::span<const Float16> queries, int k) {
  v1::SimilarityRequest request;
  request.mutable_corpus()->set_name(kName);
  request.set_top_k(k);
  v1::Tensor& sent = *request.mutable_queries();
  sent.set_dtype(v1::DATA_TYPE_FLOAT16);
  sent.add_shape(std::ssize(queries) / setup.width);
  sent.add_shape(setup.width);
  sent.set_data(queries.data(), queries.size_bytes());
  v1::SimilarityResponse found;
  Check(setup.service.Call(request, found));

  std::vector<Match> matches(found.indices().ints_size());
  for (int i = 0; i < std::ssize(matches); ++i) {
    matches[i] = {found.indices().ints(i), found.scores().floats(i)};
  }
  return matches;
}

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
      const auto writer =
          store::Writer::Open(setup.store,
                              {.name = kName, .verb = store::Verb::kAppend, .persist = false})
              .value();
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

  const std::vector<Match> matches = Search(setup, own_rows, 3);
  for (int64_t i = 0; i < kAppends; ++i) {
    const Match closest = Closest(std::span(own_rows).subspan(i * width, width), block);
    Expect(matches[3 * i], {(i + 1) * (repeated_rows + 1) - 1, 1});
    Expect(matches[3 * i + 1], closest);
    Expect(matches[3 * i + 2], {closest.row + kBlockRows, closest.score});
  }
  report["queries_checked"] = kAppends;

  double fastest = INFINITY;
  for (int repeat = 0; repeat < 3; ++repeat) {
    fastest = std::min(fastest, Seconds([&] {
                         Expect(Search(setup, std::span(own_rows).first(width), 1)[0], matches[0]);
                       }));
  }
  report["one_query_ms"] = fastest * 1e3;
  Check(setup.store.Delete(kName));
  return report;
}

}  // namespace vecreduce::bench
