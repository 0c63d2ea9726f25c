// What Similarity's ways of working cost, as the bytes that memory streams in the same time. Costs
// choose between the ways, cut work into slices and tell the batcher a job's weight. No result
// depends on them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/dtype.h"
#include "kernels/score/metric.h"
#include "server/engine/batch.h"

namespace vecreduce::ops {

// About a millisecond on an H100.
inline constexpr double kSliceBytes = 3e9;
// The scratch that a search uses at a time, unless one query needs more.
inline constexpr int64_t kPassBytes = int64_t{256} << 20;

// Beyond this k, a search would slow the others of a scan by more than sharing it saves.
inline constexpr int64_t kSmallK = 256;
// Adding a match to a list, and sorting that.
inline constexpr double kMatchCost = 200;
// The room in a list of matches, unless one query needs more.
constexpr int64_t MostMatches(bool on_gpu) { return on_gpu ? 1 << 24 : 1 << 21; }
// The results that a search with a threshold ranks at a time, unless one query has more.
inline constexpr int64_t kMostRankedMatches = 1 << 21;

// Cuts long work into slices. Between two, other calls get the device and cancelled ones are
// dropped.
class Pacer {
 public:
  explicit Pacer(Batch& batch) : batch_(batch) {}

  bool Fits(double cost) const { return used_ == 0 || used_ + cost <= kSliceBytes; }

  // Comes before work is enqueued, and pauses unless it fits. False once no job is left.
  bool Spend(double cost) {
    if (!Fits(cost)) {
      used_ = 0;
      any_left_ = any_left_ && batch_.Continue();
    }
    used_ += cost;
    return any_left_;
  }

 private:
  Batch& batch_;
  double used_ = 0;
  bool any_left_ = true;
};

// Pairs of `queries` by `columns` vectors.
struct Pairs {
  int64_t queries;
  int64_t columns;
  int64_t width;
  DType dtype;  // of the corpus
  kernels::Metric metric;
  bool shares_rows;  // whether a column is the same row for every query
  // That of the queries, where the pairs are known to be for a GPU.
  std::optional<DType> gpu_query_dtype = {};

  double count() const { return static_cast<double>(queries) * static_cast<double>(columns); }
  double row_bytes() const { return static_cast<double>(width * SizeOf(dtype)); }
};

// Exact scores for all the pairs, and with `k` above 0, the best k of each query.
struct ExactPlan {
  ExactPlan(const Pairs& pairs, int64_t k, bool collects = false);
  // With all the matches of each query instead.
  static ExactPlan Collecting(const Pairs& pairs) { return {pairs, 1, /*collects=*/true}; }

  double pair_cost;
  // A part of the work has this many queries and columns.
  int64_t height;
  int64_t across;
  int64_t scratch_bytes;  // of a part
};

// The cost of a query if a GPU's block scores all its columns and ranks them, in one launch.
// Nothing if it cannot, or if the several launches of an ExactPlan are faster. `alone` says that no
// other scan would share those.
std::optional<double> DirectCost(const Pairs& pairs, int64_t k, bool alone);

// Of a mask's `rows`, this many are listed before it is known how many it keeps.
constexpr int64_t FirstListRoom(int64_t rows) { return std::min(rows, rows / 32 + (1 << 17)); }

// The most of the columns for which blocks that score them directly beat waiting to learn their
// number. 0 if that is hardly worth a launch.
int64_t MostColumnsToRisk(Pairs pairs, int64_t k);

// How well a scan tells rows apart. Each is slower than the one before.
enum class Precision : uint8_t {
  kCoarse,  // one digit, with the queries of kernels/search/cpu/coarse.h
  kPlain,   // one digit
  kFine,    // two digits
};

constexpr Precision Finer(Precision precision) {
  return precision == Precision::kCoarse ? Precision::kPlain : Precision::kFine;
}

// What the plans that scan a sketch have in common.
struct SketchPlan {
  struct Setting {
    bool on_gpu;
    int64_t block_bytes = 227 << 10;  // of shared memory; an H100's, where the card is not known
    bool sketched;                    // whether the sketch is kept from one search to the next
    Precision least = Precision::kPlain;
    Precision most = Precision::kFine;
  };

  Precision precision;
  int64_t height;  // the queries of a pass
  int64_t bytes_per_query;

  // A pass costs the greater of reading its rows and bounding its pairs, and then its queries.
  double row_cost;
  double pair_cost;
  double query_cost;
  double cost;  // of all the passes

  int digits() const { return precision == Precision::kFine ? 2 : 1; }
  double ScanCost(int64_t queries, int64_t columns) const;
};

// Whether it is worth waiting to learn which rows a mask keeps, so as to look at those alone.
bool ShouldListRows(const Pairs& pairs, int64_t k, const SketchPlan::Setting& setting);

// Cells, and exact scores for the survivors among them.
struct PrunePlan : SketchPlan {
  // The cheapest. Nothing if the pairs cannot be pruned, or if exact scores for all are as fast.
  // Above 1, `growth` is that of the survivors over what rows in random directions give. It follows
  // from earlier tries, whose queries have been declined and so may well be again.
  static std::optional<PrunePlan> IfFaster(const Pairs& pairs, int64_t k, const Setting& setting,
                                           int64_t growth = 1);

  int64_t survivors;  // expected for each query, with the neighbours that cells bring along
  bool in_blocks;     // as in kernels::Resolve
  int cell_columns;
};

// Marks, and exact scores for the marked columns.
struct MarkPlan : SketchPlan {
  enum class Next : uint8_t {
    kScore,   // the marked columns
    kRefine,  // mark again, more precisely
    kGiveUp,  // score every column
    kRank,    // so many match that it is better to look for the best k alone
  };

  // As above, for so many `matches` of each query.
  static std::optional<MarkPlan> IfFaster(const Pairs& pairs, int64_t matches,
                                          const Setting& setting);

  // What a pass should do with `marked` of its pairs. It guesses `matches` anew.
  Next Judge(const Pairs& pairs, int64_t k, int64_t marked, Setting setting,
             int64_t& matches) const;

  double marked_cost;
};

// The best k of each query, among all that reach the `rank`-th best of every `apart`-th column.
struct SamplePlan {
  // Nothing unless it is faster than the other ways of ranking.
  static std::optional<SamplePlan> IfFaster(const Pairs& pairs, int64_t k,
                                            const SketchPlan::Setting& setting);

  int64_t apart;
  int64_t rank;
  int64_t height;  // the queries of a pass

  int64_t matches() const { return rank * apart; }  // that a query is likely to have
  int64_t room() const { return height * (matches() + matches() / 2); }
};

}  // namespace vecreduce::ops
