// Threads scan parts of the corpus and offer what they find to one heap for each query. Ranking is
// a total order, so the result does not depend on who offers what when.
#include "kernels/search/search.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <limits>
#include <mutex>
#include <vector>

#include "kernels/core/cpu/context.h"
#include "kernels/core/rank.h"
#include "kernels/score/cpu/scorer.h"

namespace vecreduce::kernels {
namespace {

using cpu::kPanelVectors;

// A query's closest matches so far. It negates distances, so that a higher merit is always better.
template <typename T>
class Closest {
 public:
  struct Match {
    T merit;
    int64_t row;
  };

  static int64_t Capacity(const Scan& scan, const SearchQuery& query) {
    return std::min(query.k, scan.window.end);
  }

  // Takes over from earlier windows. `memory` holds Capacity matches.
  Closest(const Scan& scan, const SearchQuery& query, Match* memory)
      : query_(query),
        metric_(scan.metric),
        sign_(TraitsOf(scan.metric).less_is_closer ? -1 : 1),
        heap_(memory),
        capacity_(Capacity(scan, query)),
        bar_(query.has_threshold ? sign_ * static_cast<T>(query.threshold)
                                 : -std::numeric_limits<T>::infinity()) {
    if (scan.window.begin == 0) return;
    if (query.matches) matches_ = *query.matches;
    for (; size_ < capacity_ && query.indices[size_] >= 0; ++size_) {
      heap_[size_] = {sign_ * static_cast<const T*>(query.scores)[size_], query.indices[size_]};
    }
    std::reverse(heap_, heap_ + size_);  // worst first, which makes a heap
    RaiseBar();
  }

  // Any thread may call this.
  void Offer(const T* scores, const int64_t* rows, int count) {
    const T bar = bar_.load(std::memory_order_relaxed);
    int hopeful = 0;
    for (int i = 0; i < count; ++i) hopeful += sign_ * scores[i] >= bar ? 1 : 0;
    if (hopeful == 0) return;
    const std::lock_guard lock(mutex_);
    for (int i = 0; i < count; ++i) {
      const T merit = sign_ * scores[i];
      if (merit >= bar && query_.Accepts(metric_, scores[i]) && query_.Allows(rows[i])) {
        Keep({merit, rows[i]});
      }
    }
    RaiseBar();
  }

  // Once every offer has been made.
  void Write() {
    std::sort(heap_, heap_ + size_, Better());
    T* scores = static_cast<T*>(query_.scores);
    for (int64_t i = 0; i < query_.k; ++i) {
      scores[i] = i < size_ ? sign_ * heap_[i].merit : PaddingScore<T>();
      query_.indices[i] = i < size_ ? heap_[i].row : -1;
    }
    if (query_.matches) *query_.matches = matches_;
  }

 private:
  // The order of kernels/core/rank.h, for scores that are not NaN.
  struct Better {
    bool operator()(const Match& a, const Match& b) const {
      return a.merit != b.merit ? a.merit > b.merit : a.row < b.row;
    }
  };

  void Keep(const Match& match) {
    ++matches_;
    if (size_ == capacity_) {
      if (!Better()(match, heap_[0])) return;
      std::pop_heap(heap_, heap_ + size_--, Better());
    }
    heap_[size_++] = match;
    std::push_heap(heap_, heap_ + size_, Better());
  }

  // A query that counts its matches must see them all.
  void RaiseBar() {
    if (size_ == query_.k && !query_.matches) bar_.store(heap_[0].merit, std::memory_order_relaxed);
  }

  const SearchQuery& query_;
  const Metric metric_;
  const T sign_;

  std::mutex mutex_;
  Match* heap_;  // the worst on top
  const int64_t capacity_;
  int64_t size_ = 0;
  int64_t matches_ = 0;
  std::atomic<T> bar_;  // nothing below it can matter; it may be read without the mutex
};

// Queries of one scan that are scored together.
struct Group {
  const Scan* scan;
  std::span<const SearchQuery> queries;
  int64_t first_query;  // among all the launch's
  int64_t first_turn;
  int64_t columns_per_turn;
  int64_t turns_left;  // atomically. The thread that ends the last writes the results

  // One even if there is nothing to scan.
  int64_t turns() const {
    return std::max<int64_t>(CeilDiv(scan->window.size(), columns_per_turn), 1);
  }
};

template <typename T>
void ScanColumns(const Group& group, Interval columns, std::deque<Closest<T>>& closest) {
  const Scan& scan = *group.scan;
  cpu::Scorer<T> scorer(scan.metric, scan.corpus.width);
  for (const SearchQuery& query : group.queries) scorer.queries().Add({query.vector, query.dtype});
  scorer.QueriesAdded();
  int64_t rows[kPanelVectors];
  // A tile takes its rows from far apart: a core reads a few long streams faster than one.
  const int64_t stream = CeilDiv(columns.size(), cpu::kTileRows);
  for (int64_t i = 0, end = stream * cpu::kTileRows; i < end;) {
    cpu::Panel<T>& panel = scorer.rows();
    panel.Clear();
    for (; i < end && panel.count() < kPanelVectors; ++i) {
      const int64_t column = columns.begin + i % cpu::kTileRows * stream + i / cpu::kTileRows;
      if (column >= columns.end) continue;
      const int64_t row = scan.listed ? group.queries[0].candidates[column] : column;
      // A row that only one query would see, and may not, is not even read.
      if (row < 0 || (group.queries.size() == 1 && !group.queries[0].Allows(row))) continue;
      rows[panel.count()] = row;
      panel.Add(scan.corpus, row);
    }
    if (panel.count() == 0) return;
    scorer.Score();
    for (int q = 0; q < scorer.queries().count(); ++q) {
      closest[group.first_query + q].Offer(scorer.scores(q), rows, panel.count());
    }
  }
}

std::vector<Group> GroupQueries(std::span<const Scan> scans) {
  std::vector<Group> groups;
  int64_t queries = 0;
  int64_t turns = 0;
  for (const Scan& scan : scans) {
    for (std::span rest = scan.queries; !rest.empty();) {
      // Groups of even size, so that none reads the corpus for a handful of queries.
      const int64_t left = std::ssize(rest);
      const int64_t size = scan.listed ? 1 : CeilDiv(left, CeilDiv(left, kPanelVectors));
      Group group{&scan, rest.first(size), queries, turns,
                  cpu::RowsPerTurn(size, scan.corpus.width)};
      group.turns_left = group.turns();
      groups.push_back(group);
      queries += size;
      turns += group.turns();
      rest = rest.subspan(size);
    }
  }
  return groups;
}

template <typename T>
void RunSearch(std::span<const Scan> scans, cpu::Context& context) {
  std::vector<Group> groups = GroupQueries(scans);
  if (groups.empty()) return;
  int64_t capacity = 0;
  for (const Scan& scan : scans) {
    for (const SearchQuery& query : scan.queries) capacity += Closest<T>::Capacity(scan, query);
  }
  auto* memory = context.runner.Scratch<typename Closest<T>::Match>(capacity);
  std::deque<Closest<T>> closest;
  for (const Scan& scan : scans) {
    for (const SearchQuery& query : scan.queries) {
      closest.emplace_back(scan, query, memory);
      memory += Closest<T>::Capacity(scan, query);
    }
  }

  context.Start(groups.back().first_turn + groups.back().turns(), [&](int64_t turn, int) {
    Group& group = *(std::ranges::upper_bound(groups, turn, {}, &Group::first_turn) - 1);
    const Interval window = group.scan->window;
    const int64_t begin = window.begin + (turn - group.first_turn) * group.columns_per_turn;
    ScanColumns(group, {begin, std::min(begin + group.columns_per_turn, window.end)}, closest);
    if (--std::atomic_ref(group.turns_left) > 0) return;
    for (size_t q = 0; q < group.queries.size(); ++q) closest[group.first_query + q].Write();
  });
}

}  // namespace

void Launch(const Search& args, cpu::Context& context) {
  if (args.score_dtype == DType::kFloat64) return RunSearch<double>(args.scans, context);
  RunSearch<float>(args.scans, context);
}

}  // namespace vecreduce::kernels
