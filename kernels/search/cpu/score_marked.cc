// A thread goes through some words of marks, and scores a panel of one query's columns at a time.
#include <algorithm>
#include <bit>

#include "kernels/core/cpu/context.h"
#include "kernels/score/cpu/scorer.h"
#include "kernels/search/matches.h"

namespace vecreduce::kernels {
namespace {

template <typename T>
class MarkScorer {
 public:
  explicit MarkScorer(const ScoreMarked& args)
      : args_(args), scorer_(args.metric, args.corpus.width) {}

  // For these words of the query's line.
  void Score(int64_t number, Interval words) {
    const Query query = args_.queries[number];
    const uint64_t* line = args_.marks.Of(number);
    scorer_.queries().Clear();
    for (int64_t word = words.begin; word < words.end; ++word) {
      for (uint64_t bits = line[word]; bits != 0; bits &= bits - 1) {
        const int64_t row = args_.columns[64 * word + std::countr_zero(bits)];
        if (!query.Allows(row)) continue;
        rows_[scorer_.rows().count()] = row;
        scorer_.rows().Add(args_.corpus, row);
        if (scorer_.rows().count() == cpu::kPanelVectors) Flush(query);
      }
    }
    if (scorer_.rows().count() > 0) Flush(query);
  }

 private:
  void Flush(const Query& query) {
    if (scorer_.queries().count() == 0) {
      scorer_.queries().Add(query.vector());
      scorer_.QueriesAdded();
    }
    scorer_.Score();
    const T* scores = scorer_.scores(0);
    const int count = scorer_.rows().count();
    const auto matches = [&, less_is_closer = TraitsOf(args_.metric).less_is_closer](T score) {
      return Reaches(less_is_closer, score, query.threshold());
    };
    const auto found = static_cast<uint32_t>(std::count_if(scores, scores + count, matches));
    int64_t place = found > 0 ? query.search.matches.Reserve(query.line(), found) : 0;
    for (int i = 0; i < count; ++i) {
      if (matches(scores[i])) query.search.matches.Put(place++, query.line(), rows_[i], scores[i]);
    }
    scorer_.rows().Clear();
  }

  const ScoreMarked& args_;
  cpu::Scorer<T> scorer_;
  int64_t rows_[cpu::kPanelVectors];
};

// `words` are numbered through all the lines.
template <typename T>
void ScoreWords(const ScoreMarked& args, Interval words) {
  MarkScorer<T> scorer(args);
  const int64_t length = args.marks.per_query();
  for (int64_t query = words.begin / length; query * length < words.end; ++query) {
    const int64_t first = query * length;
    scorer.Score(query, Interval{0, length} & Interval{words.begin - first, words.end - first});
  }
}

}  // namespace

void Launch(const ScoreMarked& args, cpu::Context& context) {
  constexpr int64_t kTermsPerTurn = 1 << 19;
  const Interval words = args.PartOf(args.queries.count() * args.marks.per_query());
  const int64_t terms = args.marked / args.parts * (args.corpus.width + 100) + 4 * words.size();
  const int64_t each = CeilDiv(words.size() + 1, terms / kTermsPerTurn + 1);
  const bool narrow = ScoreDTypeFor(args.corpus.dtype) == DType::kFloat32;
  context.Start(CeilDiv(words.size(), each), [&](int64_t turn, int /*worker*/) {
    (narrow ? ScoreWords<float> : ScoreWords<double>)(args, words.Part(turn, each));
  });
}

}  // namespace vecreduce::kernels
