#include "examples/demo/alike.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <mutex>
#include <random>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace vecreduce::demo {
namespace {

using client::MakeTensor;
using client::Resident;
using client::ToVector;

constexpr int kCallers = 64;
constexpr int kTellingWords = 3;
constexpr int64_t kBlockRows = 128;

// A paragraph's distinct words, each with a value.
struct Bag {
  std::vector<int64_t> words;
  std::vector<float> values;
};

class Finder {
 public:
  Finder(const client::Client& client, const Library& library)
      : client_(client), library_(library), rows_(std::ssize(library.paragraphs)) {}

  absl::StatusOr<Findings> Run(int count) && {
    VR_RETURN_IF_ERROR(CountWords());
    VR_ASSIGN_OR_RETURN(const std::vector<float> spread, CountParagraphs());
    VR_RETURN_IF_ERROR(Weigh(spread));
    ChooseColumns(spread);
    if (!columns_.empty()) {
      VR_RETURN_IF_ERROR(Upload());
      const absl::Cleanup remove = [this] { client_.Delete(corpus_).IgnoreError(); };
      VR_RETURN_IF_ERROR(Search(count));
      VR_RETURN_IF_ERROR(Explain());
    }
    return std::move(findings_);
  }

 private:
  // Makes `count` calls, kCallers of them at a time, and returns their replies in order.
  template <typename Make, typename Request = std::invoke_result_t<Make, int64_t>,
            typename Response = typename client::Rpc<Request>::Response>
  absl::StatusOr<std::vector<Response>> CallEach(const char* rpc, int64_t count, Make make) {
    load::Histogram& latencies = findings_.latencies[rpc];
    std::vector<Response> replies(count);
    std::mutex mutex;
    std::condition_variable answered;
    int unanswered = 0;
    absl::Status status;
    for (int64_t i = 0; i < count; ++i) {
      const Request request = make(i);
      {
        std::unique_lock lock(mutex);
        answered.wait(lock, [&] { return unanswered < kCallers; });
        if (!status.ok()) break;
        ++unanswered;
      }
      const auto start = std::chrono::steady_clock::now();
      client_.Async(request, [&, i, start](absl::StatusOr<Response> reply) {
        const std::scoped_lock lock(mutex);
        latencies.Add(std::chrono::steady_clock::now() - start);
        status.Update(reply.status());
        if (reply.ok()) replies[i] = *std::move(reply);
        --unanswered;
        answered.notify_one();
      });
    }
    std::unique_lock lock(mutex);
    answered.wait(lock, [&] { return unanswered == 0; });
    if (!status.ok()) return status;
    return replies;
  }

  template <typename Key>
  static v1::ReduceByKeyRequest Count(const std::vector<Key>& keys) {
    v1::ReduceByKeyRequest request;
    *request.mutable_values() = MakeTensor(std::vector(keys.size(), 1.0F));
    *request.mutable_keys() = MakeTensor(keys);
    return request;
  }

  // ReduceByKey: how often each word occurs in each paragraph.
  absl::Status CountWords() {
    const auto make = [&](int64_t i) { return Count(library_.paragraphs[i].words); };
    VR_ASSIGN_OR_RETURN(const auto replies, CallEach("ReduceByKey", rows_, make));
    for (const v1::ReduceByKeyResponse& reply : replies) {
      Bag& bag = bags_.emplace_back();
      VR_ASSIGN_OR_RETURN(bag.words, ToVector<int64_t>(reply.keys()));
      VR_ASSIGN_OR_RETURN(bag.values, ToVector<float>(reply.values()));
    }
    return absl::OkStatus();
  }

  // ReduceByKey: in how many paragraphs each word of the vocabulary occurs.
  absl::StatusOr<std::vector<float>> CountParagraphs() {
    std::vector<int64_t> words;
    for (const Bag& bag : bags_) words.insert(words.end(), bag.words.begin(), bag.words.end());
    const auto make = [&](int64_t) {
      v1::ReduceByKeyRequest request = Count(words);
      request.set_num_groups(std::ssize(library_.vocabulary));
      return request;
    };
    VR_ASSIGN_OR_RETURN(const auto replies, CallEach("ReduceByKey", 1, make));
    return ToVector<float>(replies[0].values());
  }

  // Normalize: counts times IDFs, scaled to unit length. Every vector has a length of its own.
  absl::Status Weigh(const std::vector<float>& spread) {
    const auto make = [&](int64_t i) {
      std::vector<float> idfs;
      for (const int64_t word : bags_[i].words) {
        idfs.push_back(1 + std::log(static_cast<float>(1 + rows_) / (1 + spread[word])));
      }
      v1::NormalizeRequest request;
      *request.mutable_input() = MakeTensor(bags_[i].values);
      *request.mutable_weights() = MakeTensor(idfs);
      return request;
    };
    VR_ASSIGN_OR_RETURN(const auto replies, CallEach("Normalize", rows_, make));
    for (int64_t i = 0; i < rows_; ++i) {
      VR_ASSIGN_OR_RETURN(bags_[i].values, ToVector<float>(replies[i].normalized()));
    }
    return absl::OkStatus();
  }

  void ChooseColumns(const std::vector<float>& spread) {
    for (int32_t word = 0; word < std::ssize(spread); ++word) {
      if (spread[word] >= 2) columns_.push_back(word);
    }
    findings_.shared_words = columns_.size();
    std::ranges::stable_sort(columns_, [&](int32_t a, int32_t b) { return spread[a] > spread[b]; });
    columns_.resize(std::min(columns_.size(), kMaxColumns));
    column_of_.assign(spread.size(), -1);
    for (int32_t i = 0; i < std::ssize(columns_); ++i) column_of_[columns_[i]] = i;
  }

  v1::Tensor DenseRows(int64_t begin, int64_t end) const {
    const int64_t width = std::ssize(columns_);
    std::vector<float> dense((end - begin) * width);
    for (int64_t row = begin; row < end; ++row) {
      const Bag& bag = bags_[row];
      for (size_t i = 0; i < bag.words.size(); ++i) {
        const int32_t column = column_of_[bag.words[i]];
        if (column >= 0) dense[((row - begin) * width) + column] = bag.values[i];
      }
    }
    return MakeTensor(dense, {end - begin, width});
  }

  absl::Status Upload() {
    const auto block = [&](int64_t i) {
      return DenseRows(i * kBlockRows, std::min(rows_, (i + 1) * kBlockRows));
    };
    const int64_t blocks = (rows_ + kBlockRows - 1) / kBlockRows;
    return client_.PutBlocks(corpus_, blocks, block, {.ttl = absl::Minutes(10)}).status();
  }

  // Similarity: each paragraph's neighbours. These calls share scans of the resident corpus.
  absl::Status Search(int count) {
    const auto make = [&](int64_t i) {
      v1::SimilarityRequest request;
      *request.mutable_queries() = DenseRows(i, i + 1);
      *request.mutable_corpus() = Resident(corpus_);
      request.set_metric(v1::METRIC_DOT);  // they had unit length with all of their words
      request.set_top_k(count + 1);        // one may be the paragraph itself
      return request;
    };
    VR_ASSIGN_OR_RETURN(const auto replies, CallEach("Similarity", rows_, make));
    std::vector<Pair> pairs;
    for (int64_t i = 0; i < rows_; ++i) {
      VR_ASSIGN_OR_RETURN(const auto rows, ToVector<int64_t>(replies[i].indices()));
      VR_ASSIGN_OR_RETURN(const auto scores, ToVector<float>(replies[i].scores()));
      for (size_t j = 0; j < rows.size(); ++j) {
        if (rows[j] > i && scores[j] > 0) pairs.push_back({i, rows[j], scores[j]});
      }
    }
    return pairs.empty() ? absl::OkStatus() : KeepBest(pairs, count);
  }

  // ArgMax: the best pairs of all.
  absl::Status KeepBest(const std::vector<Pair>& pairs, int count) {
    const auto make = [&](int64_t) {
      std::vector<float> cosines(pairs.size());
      std::ranges::transform(pairs, cosines.begin(), &Pair::cosine);
      v1::ArgMaxRequest request;
      *request.mutable_input() = MakeTensor(cosines);
      request.set_k(count);
      return request;
    };
    VR_ASSIGN_OR_RETURN(const auto replies, CallEach("ArgMax", 1, make));
    VR_ASSIGN_OR_RETURN(const auto best, ToVector<int64_t>(replies[0].indices()));
    for (const int64_t index : best) {
      if (index >= 0) findings_.pairs.push_back(pairs[index]);
    }
    return absl::OkStatus();
  }

  // ArgMax: the largest terms of each pair's dot product, from rows that are already on the server.
  absl::Status Explain() {
    std::vector<Pair>& pairs = findings_.pairs;
    const auto make = [&](int64_t i) {
      v1::ArgMaxRequest request;
      *request.mutable_input() = Resident(corpus_, {&pairs[i].first, 1});
      *request.mutable_weights() = Resident(corpus_, {&pairs[i].second, 1});
      request.set_k(kTellingWords);
      return request;
    };
    VR_ASSIGN_OR_RETURN(const auto replies, CallEach("ArgMax", std::ssize(pairs), make));
    for (size_t i = 0; i < pairs.size(); ++i) {
      VR_ASSIGN_OR_RETURN(const auto columns, ToVector<int64_t>(replies[i].indices()));
      VR_ASSIGN_OR_RETURN(const auto terms, ToVector<float>(replies[i].values()));
      for (size_t j = 0; j < columns.size(); ++j) {
        if (terms[j] > 0) pairs[i].telling_words.push_back(columns_[columns[j]]);
      }
    }
    return absl::OkStatus();
  }

  const client::Client& client_;
  const Library& library_;
  const int64_t rows_;
  const std::string corpus_ = absl::StrCat("demo-", std::random_device()());
  std::vector<Bag> bags_;
  std::vector<int32_t> columns_;    // the word of each
  std::vector<int32_t> column_of_;  // each word's, or -1
  Findings findings_;
};

}  // namespace

absl::StatusOr<Findings> FindAlike(const client::Client& client, const Library& library,
                                   int count) {
  return Finder(client, library).Run(count);
}

}  // namespace vecreduce::demo
