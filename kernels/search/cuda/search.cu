// One window of the exact scan: score it, blank out what does not match, select the best of the
// rest, and merge them into each query's results so far.
#include <algorithm>
#include <limits>
#include <vector>

#include "kernels/core/cuda/context.h"
#include "kernels/core/work_list.h"
#include "kernels/search/search.h"
#include "kernels/select/select.h"

namespace vecreduce::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kElementsPerBlock = 16 * kThreads;
constexpr int kMaxBlocksPerQuery = 256;

// Sorted closest first, and padded with NaN.
template <typename T>
struct Ranking {
  T* scores = nullptr;
  int64_t* indices = nullptr;
  int64_t size = 0;

  // How many of these rank before `score`. If `ties_first`, equal ones do.
  __device__ int64_t Before(T score, bool smallest, bool ties_first) const {
    return CountWhile(size, [&](int64_t i) {
      const T other = scores[i];
      if (other == score || (isnan(other) && isnan(score))) return ties_first;
      return isnan(score) || (smallest ? other < score : other > score);
    });
  }
};

// A query's part of the window.
template <typename T>
struct Step {
  const SearchQuery* query;
  Metric metric;
  bool listed;
  Interval window;
  T* scores;
  Ranking<T> earlier;  // a copy of the results so far; empty in the first window
  Ranking<T> best;     // of this window, with columns for indices
};

template <typename T>
__global__ void __launch_bounds__(kThreads)
    SiftKernel(const Step<T>* steps, unsigned long long* matches) {
  const Step<T> step = steps[blockIdx.x];
  const SearchQuery query = *step.query;
  const int64_t first = blockIdx.y * kThreads + threadIdx.x;
  const int64_t stride = gridDim.y * kThreads;
  for (int64_t i = first; i < step.earlier.size; i += stride) {
    step.earlier.scores[i] = static_cast<const T*>(query.scores)[i];
    step.earlier.indices[i] = query.indices[i];
  }
  if (query.mask == nullptr && query.skipped_row < 0 && !query.has_threshold &&
      query.matches == nullptr) {
    return;
  }

  unsigned count = 0;
  for (int64_t i = first; i < step.window.size(); i += stride) {
    const int64_t column = step.window.begin + i;
    // An unused candidate scores NaN, so its row is never looked up.
    if (query.Accepts(step.metric, step.scores[i]) &&
        query.Allows(step.listed ? query.candidates[column] : column)) {
      ++count;
    } else {
      step.scores[i] = std::numeric_limits<T>::quiet_NaN();
    }
  }
  for (int lanes = 16; lanes > 0; lanes /= 2) count += __shfl_xor_sync(~0U, count, lanes);
  if (threadIdx.x % 32 == 0 && count > 0) atomicAdd(&matches[blockIdx.x], count);
}

// Each entry of the two rankings finds its own place. Earlier windows hold lower rows, so they
// win ties.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    MergeKernel(const Step<T>* steps, const unsigned long long* matches) {
  const Step<T> step = steps[blockIdx.x];
  const SearchQuery query = *step.query;
  const bool smallest = TraitsOf(step.metric).less_is_closer;
  const int64_t first = blockIdx.y * kThreads + threadIdx.x;
  const auto put = [&](int64_t place, T score, int64_t index) {
    if (place >= query.k) return;
    static_cast<T*>(query.scores)[place] = score;
    query.indices[place] = index;
  };
  for (int64_t i = first; i < query.k; i += gridDim.y * kThreads) {
    if (i < step.earlier.size) {
      const T score = step.earlier.scores[i];
      put(i + step.best.Before(score, smallest, false), score, step.earlier.indices[i]);
    }
    if (i < step.best.size) {
      const T score = step.best.scores[i];
      const int64_t column = step.best.indices[i];
      put(i + step.earlier.Before(score, smallest, true), score,
          step.listed && column >= 0 ? query.candidates[column] : column);
    } else if (step.earlier.size == 0) {
      put(i, std::numeric_limits<T>::quiet_NaN(), -1);
    }
  }
  if (first == 0 && query.matches != nullptr) {
    *query.matches = (step.window.begin > 0 ? *query.matches : 0) + matches[blockIdx.x];
  }
}

template <typename T>
class WindowPlan {
 public:
  WindowPlan(DType dtype, cuda::Context& context) : dtype_(dtype), context_(context) {}

  void Add(const Scan& scan) {
    const auto count = static_cast<int64_t>(scan.queries.size());
    if (count == 0) return;
    const SearchQuery* queries = context_.runner.Upload(scan.queries);
    std::vector<const std::byte*> vectors;
    for (const SearchQuery& query : scan.queries) vectors.push_back(query.vector);
    PairwiseTask task{.metric = scan.metric,
                      .pairing = scan.listed ? Pairing::kListed : Pairing::kAll,
                      .corpus = scan.corpus,
                      .query_vectors = context_.runner.Upload(vectors),
                      .column_window = scan.window,
                      .scores_hold_window = true};
    T* scores = context_.runner.Scratch<T>(count * scan.window.size());
    for (int64_t begin = 0, end = 1; begin < count; begin = end++) {
      task.queries.dtype = scan.queries[begin].dtype;
      while (end < count && !scan.listed && scan.queries[end].dtype == task.queries.dtype) ++end;
      task.lists.entries = scan.queries[begin].candidates;
      task.query_window = {begin, end};
      task.scores = scores + begin * scan.window.size();
      score_tasks_.push_back(task);
    }
    task.scores = scores;
    for (int64_t begin = 0, end = 0; begin < count; begin = end) {
      while (end < count && scan.queries[end].k == scan.queries[begin].k) ++end;
      AddAlike(task, queries, {begin, end}, scan.queries[begin].k);
    }
  }

  void Launch() {
    if (steps_.empty()) return;
    const Step<T>* steps = context_.runner.Upload(steps_);
    auto* matches = context_.runner.ZeroedScratch<unsigned long long>(steps_.size());
    kernels::Launch(Pairwise{dtype_, score_tasks_}, context_);
    context_.Start(SiftKernel<T>, Grid(longest_window_), kThreads, 0, steps, matches);
    if (!select_tasks_.empty()) kernels::Launch(Select{dtype_, select_tasks_}, context_);
    context_.Start(MergeKernel<T>, Grid(largest_k_), kThreads, 0, steps, matches);
  }

 private:
  // Adds queries of `task` that have one k.
  void AddAlike(const PairwiseTask& task, const SearchQuery* all, Interval queries, int64_t k) {
    const Interval window = task.column_window;
    const Ranking<T> earlier = NewRankings(queries.size(), window.begin > 0 ? k : 0);
    const Ranking<T> best = NewRankings(queries.size(), std::min(k, window.size()));
    T* scores = static_cast<T*>(task.scores) + queries.begin * window.size();
    for (int64_t i = 0; i < queries.size(); ++i) {
      steps_.push_back({all + queries.begin + i, task.metric, task.pairing == Pairing::kListed,
                        window, scores + i * window.size(), Nth(earlier, i), Nth(best, i)});
    }
    longest_window_ = std::max(longest_window_, window.size());
    largest_k_ = std::max(largest_k_, k);
    if (best.size == 0) return;
    select_tasks_.push_back({.input = scores,
                             .elements = queries.size() * window.size(),
                             .vectors = queries.size(),
                             .length = window.size(),
                             .index_base = window.begin,
                             .k = best.size,
                             .smallest = TraitsOf(task.metric).less_is_closer,
                             .skip_nan = true,
                             .values = best.scores,
                             .indices = best.indices});
  }

  // The first of `count` rankings that follow each other in memory.
  Ranking<T> NewRankings(int64_t count, int64_t size) {
    if (size == 0) return {};
    return {context_.runner.Scratch<T>(count * size),
            context_.runner.Scratch<int64_t>(count * size), size};
  }

  static Ranking<T> Nth(const Ranking<T>& first, int64_t n) {
    return {first.scores + n * first.size, first.indices + n * first.size, first.size};
  }

  dim3 Grid(int64_t elements_per_query) const {
    const int64_t blocks = CeilDiv(elements_per_query, kElementsPerBlock);
    return dim3(steps_.size(), std::clamp<int64_t>(blocks, 1, kMaxBlocksPerQuery));
  }

  const DType dtype_;
  cuda::Context& context_;
  std::vector<PairwiseTask> score_tasks_;
  std::vector<SelectTask> select_tasks_;
  std::vector<Step<T>> steps_;
  int64_t longest_window_ = 0;
  int64_t largest_k_ = 0;
};

template <typename T>
void LaunchWindows(const Search& args, cuda::Context& context) {
  WindowPlan<T> plan(args.score_dtype, context);
  for (const Scan& scan : args.scans) plan.Add(scan);
  plan.Launch();
}

}  // namespace

void Launch(const Search& args, cuda::Context& context) {
  if (args.score_dtype == DType::kFloat64) {
    LaunchWindows<double>(args, context);
  } else {
    LaunchWindows<float>(args, context);
  }
}

}  // namespace vecreduce::kernels
