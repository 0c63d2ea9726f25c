#include "tests/support/similarity_check.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "tests/support/tensors.h"
#include "tests/support/test_server.h"

namespace vecreduce::test {
namespace {

using testing::AssertionResult;

// The score of each query with each row.
struct Table {
  DType dtype;
  int64_t queries;
  int64_t rows;
  std::vector<double> scores;

  double at(int64_t query, int64_t row) const { return row < 0 ? NAN : scores[query * rows + row]; }
};

struct Score {
  long double value;
  long double tolerance;
};

bool IsDistance(v1::Metric metric) { return metric >= v1::METRIC_EUCLIDEAN; }

Score ReferenceScore(v1::Metric metric, const long double* a, const long double* b, int64_t width,
                     DType dtype) {
  const long double accuracy = dtype == DType::kFloat64 ? 1e-14 : 2e-6;
  long double sum = 0;
  long double magnitudes = 0;
  long double squares_a = 0;
  long double squares_b = 0;
  for (int64_t i = 0; i < width; ++i) {
    const long double x = a[i];
    const long double y = b[i];
    const long double term = IsDistance(metric) ? (x - y) * (x - y) : x * y;
    sum += term;
    magnitudes += std::abs(term);
    squares_a += x * x;
    squares_b += y * y;
  }
  if (metric == v1::METRIC_EUCLIDEAN) sum = std::sqrt(sum);
  if (IsDistance(metric)) return {sum, 5 * accuracy * sum};
  if (metric == v1::METRIC_DOT) return {sum, accuracy * magnitudes};
  const long double norms = std::sqrt(squares_a) * std::sqrt(squares_b);
  return {norms == 0 ? 0 : sum / norms, norms == 0 ? 0 : 2 * accuracy};
}

std::vector<long double> AsScored(const v1::Tensor& tensor, DType dtype) {
  std::vector<long double> values = ToLongDoubles(tensor);
  if (DTypeOf(tensor) == DType::kFloat64 && dtype == DType::kFloat32) {
    for (long double& value : values) value = static_cast<float>(value);
  }
  return values;
}

AssertionResult FetchTable(const v1::SimilarityRequest& request, Table& table, bool check = true) {
  const v1::Tensor& corpus = request.has_corpus() ? request.corpus() : request.queries();
  const Shape shape = ShapeOf(request.queries());
  const int64_t width = shape.back();
  table.dtype = ScoreDTypeOf(corpus);
  table.queries = shape.size() == 1 ? 1 : shape[0];
  table.rows = request.has_corpus() ? ShapeOf(corpus)[0] : table.queries;

  v1::SimilarityRequest all = SimilarityOf(request.queries(), corpus, request.metric());
  if (!request.has_corpus()) all.clear_corpus();
  all.mutable_output()->set_raw(true);
  const auto reply = TestServer::Shared().Call(all);
  if (!reply.ok()) return testing::AssertionFailure() << reply.status();
  table.scores = ToDoubles(reply->scores());
  if (!check) return testing::AssertionSuccess();

  const std::vector<long double> queries = AsScored(request.queries(), table.dtype);
  const std::vector<long double> rows = AsScored(corpus, table.dtype);
  std::vector<double> expected;
  std::vector<double> tolerances;
  for (int64_t i = 0; i < table.queries * table.rows; ++i) {
    const Score score = ReferenceScore(request.metric(), queries.data() + i / table.rows * width,
                                       rows.data() + i % table.rows * width, width, table.dtype);
    // A score may overflow, or be rounded to a subnormal.
    const bool single = table.dtype == DType::kFloat32;
    const double step = single ? std::numeric_limits<float>::denorm_min()
                               : std::numeric_limits<double>::denorm_min();
    expected.push_back(single ? static_cast<float>(score.value) : static_cast<double>(score.value));
    const bool exact = !std::isfinite(expected.back()) || score.tolerance == 0;
    tolerances.push_back(exact ? 0 : static_cast<double>(score.tolerance) + step);
  }
  return Within(reply->scores(), expected, tolerances) << " among the scores of all pairs";
}

// The rows that each query is scored against.
std::vector<std::vector<int64_t>> RowsOf(const v1::SimilarityRequest& request, const Table& table) {
  std::vector<std::vector<int64_t>> lists(table.queries);
  const auto listed =
      request.has_candidates() ? ToInts(request.candidates()) : std::vector<int64_t>();
  for (int64_t i = 0; i < table.queries; ++i) {
    if (request.pairs() == v1::PAIRS_ROW_BY_ROW) {
      lists[i] = {i};
    } else if (!request.has_candidates()) {
      const int64_t first = request.pairs() == v1::PAIRS_CONDENSED ? i + 1 : 0;
      lists[i].resize(table.rows - first);
      std::iota(lists[i].begin(), lists[i].end(), first);
    } else if (const Shape shape = ShapeOf(request.candidates());
               shape.size() == 2 && shape[0] == table.queries) {
      lists[i].assign(listed.begin() + i * shape[1], listed.begin() + (i + 1) * shape[1]);
    } else {
      lists[i] = listed;
    }
  }
  return lists;
}

// Turns a query's rows into its results.
void Select(const v1::SimilarityRequest& request, const Table& table,
            const std::vector<double>& mask, int64_t query, std::vector<int64_t>& rows) {
  const double sign = IsDistance(request.metric()) ? -1 : 1;
  std::erase_if(rows, [&](int64_t row) {
    const double score = table.at(query, row);
    return std::isnan(score) || (request.has_mask() && !(std::abs(mask[row]) > 0)) ||
           (!request.has_corpus() && row == query) ||
           (request.has_threshold() && sign * score < sign * request.threshold());
  });
  if (request.has_candidates()) {
    std::ranges::sort(rows);
    rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  }
  const int64_t kept = request.has_top_k() ? request.top_k() : table.rows;
  std::ranges::partial_sort(
      rows, rows.begin() + std::min(kept, std::ssize(rows)), {},
      [&](int64_t row) { return std::pair(-sign * table.at(query, row), row); });
  if (request.has_top_k() && (!request.has_threshold() || std::ssize(rows) > request.top_k())) {
    rows.resize(request.top_k(), -1);
  }
}

v1::SimilarityResponse ExpectedReply(const v1::SimilarityRequest& request, const Table& table) {
  const bool searches = request.has_top_k() || request.has_threshold();
  const auto mask = request.has_mask() ? ToDoubles(request.mask()) : std::vector<double>();
  std::vector<std::vector<int64_t>> lists = RowsOf(request, table);
  std::vector<double> scores;
  std::vector<int64_t> indices;
  std::vector<int64_t> offsets = {0};
  for (int64_t query = 0; query < table.queries; ++query) {
    if (searches) Select(request, table, mask, query, lists[query]);
    for (const int64_t row : lists[query]) {
      scores.push_back(table.at(query, row));
      indices.push_back(row);
    }
    offsets.push_back(std::ssize(indices));
  }

  Shape shape = {std::ssize(scores)};
  if (!request.has_threshold() && request.pairs() <= v1::PAIRS_ALL &&
      ShapeOf(request.queries()).size() == 2) {
    const int64_t without_queries = request.has_top_k() ? request.top_k() : table.rows;
    shape = {table.queries, lists.empty() ? without_queries : std::ssize(lists[0])};
  }
  v1::SimilarityResponse reply;
  *reply.mutable_scores() = Raw(table.dtype, shape, scores);
  if (searches) *reply.mutable_indices() = RawInts(DType::kInt64, shape, indices);
  if (request.has_threshold()) {
    *reply.mutable_offsets() = RawInts(DType::kInt64, {std::ssize(offsets)}, offsets);
  }
  return reply;
}

}  // namespace

DType ScoreDTypeOf(const v1::Tensor& corpus) {
  const DType dtype = DTypeOf(corpus);
  const bool wide = dtype == DType::kFloat64 || dtype == DType::kInt32 || dtype == DType::kInt64;
  return wide ? DType::kFloat64 : DType::kFloat32;
}

std::vector<long double> ToLongDoubles(const v1::Tensor& tensor) {
  const auto widen = [](const auto& all) {
    return std::vector<long double>(all.begin(), all.end());
  };
  return IsFloat(DTypeOf(tensor)) ? widen(ToDoubles(tensor)) : widen(ToInts(tensor));
}

v1::SimilarityRequest SimilarityOf(const v1::Tensor& queries, const v1::Tensor& corpus,
                                   v1::Metric metric) {
  v1::SimilarityRequest request;
  *request.mutable_queries() = queries;
  *request.mutable_corpus() = corpus;
  request.set_metric(metric);
  return request;
}

v1::SimilarityRequest AllResident(v1::SimilarityRequest request) {
  *request.mutable_queries() = Resident(request.queries());
  if (request.has_corpus()) *request.mutable_corpus() = Resident(request.corpus());
  if (request.has_mask()) *request.mutable_mask() = Resident(request.mask());
  if (request.has_candidates()) *request.mutable_candidates() = Resident(request.candidates());
  return request;
}

AssertionResult SameReply(const v1::SimilarityResponse& actual,
                          const v1::SimilarityResponse& expected) {
  if (actual.has_indices() != expected.has_indices() ||
      actual.has_offsets() != expected.has_offsets()) {
    return testing::AssertionFailure() << "the reply has other fields than it should";
  }
  if (expected.has_offsets()) {
    if (auto same = SameBits(actual.offsets(), expected.offsets()); !same)
      return same << " in offsets";
  }
  if (expected.has_indices()) {
    if (auto same = SameBits(actual.indices(), expected.indices()); !same)
      return same << " in indices";
  }
  return SameBits(actual.scores(), expected.scores()) << " in scores";
}

AssertionResult RanksRight(const v1::SimilarityRequest& request, bool resident) {
  Table table;
  if (AssertionResult fetched = FetchTable(request, table, /*check=*/false); !fetched)
    return fetched;
  v1::SimilarityRequest asked = request;
  v1::Tensor& corpus = request.has_corpus() ? *asked.mutable_corpus() : *asked.mutable_queries();
  const std::string about = "; " + v1::Metric_Name(request.metric()) + " of " + Describe(corpus);
  if (resident) corpus = Resident(corpus);
  const auto reply = TestServer::Shared().Call(asked);
  return (reply.ok() ? SameReply(*reply, ExpectedReply(request, table)) : IsOk(reply.status()))
         << about;
}

AssertionResult AnswersRight(const v1::SimilarityRequest& request) {
  const std::string about = "; " + v1::Metric_Name(request.metric()) + " of " +
                            Describe(request.queries()) + " with " +
                            (request.has_corpus() ? Describe(request.corpus()) : "themselves");
  Table table;
  if (AssertionResult accurate = FetchTable(request, table); !accurate) return accurate << about;
  const v1::SimilarityResponse expected = ExpectedReply(request, table);
  for (const bool resident : {false, true}) {
    const auto reply = TestServer::Shared().Call(resident ? AllResident(request) : request);
    AssertionResult same = reply.ok() ? SameReply(*reply, expected) : IsOk(reply.status());
    if (!same) return same << about << (resident ? ", resident" : ", sent");
  }
  return testing::AssertionSuccess();
}

}  // namespace vecreduce::test
