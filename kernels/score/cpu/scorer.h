// Scores a block of queries against a block of rows. Every score of the CPU backend comes from
// here, which is what gives a pair the same bits in a matrix and in a search.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kernels/score/cpu/pairwise_loops.h"
#include "kernels/score/pairwise.h"
#include "kernels/score/second_try.h"

namespace vecreduce::kernels::cpu {

// Scheduling: a block of each fits the second cache. No score depends on it.
inline constexpr int kPanelVectors = 72;

// Up to kPanelVectors vectors of one width, which it presents slice by slice as T. It is large, and
// meant to live on the stack.
template <typename T>
class Panel {
 public:
  // Vectors that are read many times are worth copying to aligned memory even if they are T.
  // The arrays are written before they are read: clearing them would cost more than a small task.
  Panel(int64_t width, bool reused) : width_(width), reused_(reused) {}

  int count() const { return count_; }
  // Its last vector is repeated to fill a tile.
  int padded_count() const { return static_cast<int>(RoundUp(count_, kTileRows)); }

  void Clear() { count_ = 0; }
  void Add(VectorRef vector, const RowStats* stats = nullptr) {
    sources_[count_++] = {vector, stats};
    presented_ = -1;
  }
  void Add(const Rows& rows, int64_t row) { Add(rows[row], rows.StatsOf(row)); }
  VectorRef vector(int i) const { return sources_[i].vector; }

  // Finds the norms.
  void Measure();
  double norm(int i) const { return norms_[i]; }
  // These two are as in second_try.h.
  const double* inverse_norms() const { return inverse_norms_; }
  bool HasExtremes(int i) {
    if (!sources_[i].extreme) sources_[i].extreme = kernels::HasExtremes<T>(vector(i), width_);
    return *sources_[i].extreme;
  }

  // Elements from `begin` on, padded with zeros to whole registers.
  Slices<T> Slice(int64_t begin);

 private:
  struct Source {
    VectorRef vector;
    const RowStats* stats;
    std::optional<bool> extreme;
  };

  const PairwiseLoops<T>& loops_ = std::get<PairwiseLoops<T>>(ChoosePairwiseLoops());
  const int64_t width_;
  const bool reused_;
  int count_ = 0;
  int64_t presented_ = -1;  // where the slice in `slices_` begins
  int64_t upcoming_ = 0;

  Source sources_[kPanelVectors];
  double norms_[kPanelVectors];
  double inverse_norms_[kPanelVectors];
  const T* slices_[kPanelVectors];
  alignas(64) T copies_[kPanelVectors * kMaxSliceBytes / sizeof(T)];
};

// Add the queries and call QueriesAdded; then, for each block of rows, add them and call Score.
template <typename T>
class Scorer {
 public:
  Scorer(Metric metric, int64_t width)
      : metric_(metric),
        width_(width),
        queries_(width, /*reused=*/true),
        rows_(width, /*reused=*/false) {}

  Panel<T>& queries() { return queries_; }
  Panel<T>& rows() { return rows_; }

  void QueriesAdded() {
    if (TraitsOf(metric_).needs_norms) queries_.Measure();
  }
  // Neither panel may be empty.
  void Score();
  // One for each row.
  const T* scores(int query) const { return scores_ + query * rows_.padded_count(); }

 private:
  // Turns a query's sums into its scores.
  void Finish(int query);

  const Metric metric_;
  const int64_t width_;
  Panel<T> queries_;
  Panel<T> rows_;
  alignas(64) T scores_[kPanelVectors * kPanelVectors];
};

// Rows for one thread's turn against this many queries: whole panels, and enough to make up for
// copying the queries.
int64_t RowsPerTurn(int64_t queries, int64_t width);

}  // namespace vecreduce::kernels::cpu
