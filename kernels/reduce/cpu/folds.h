// What each fold computes from a piece of a vector, how pieces join, and what is written.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/reduce/cpu/block.h"
#include "kernels/reduce/segmented.h"

namespace vecreduce::kernels::cpu {

// What is known of some consecutive terms of a vector.
template <typename W>
struct Partial {
  W value;  // for a variance: sum(w (x - center)^2)
  // Means and variances: sum(w). Extremes: the position. L1 and L2 norms: the terms' scale.
  W extra;
  W center;    // variances: near the mean
  W residual;  // variances: sum(w (x - center))
};

// The dtype that a task's terms are folded in.
DType WorkingDType(const SegmentedTask& task, DType accumulator);

// Whether Summarize reads the input as it lies, so that no buffer limits its blocks.
bool FoldsInPlace(const SegmentedTask& task, DType accumulator);

// Folds blocks of one task in T, its WorkingDType. Meant to live on the stack.
template <typename T>
class BlockFolder {
 public:
  using W = Wide<T>;

  BlockFolder(const SegmentedTask& task, DType accumulator);

  // These set the partial results that the other methods use.
  void Summarize(const Block& block);
  void Set(int vector, const Partial<W>& partial);

  Partial<W> Get(int vector) const;

  // Joins all the pieces of one vector, overwriting them.
  Partial<W> Join(std::span<Partial<W>> pieces) const;

  // Writes `values` and `indices` of whole vectors, from result number `first` on.
  void Finish(int vectors, int64_t first);

  // Writes the block's part of `normalized`, given the partial results of its whole vectors.
  void Normalize(const Block& block);

 private:
  void SummarizeMean(const Block& block);
  void SummarizeVariance(const Block& block);
  void SummarizeNorm(const Block& block);
  void FoldScaled(const Block& block, const T* scales);
  template <typename Function>
  void WriteValues(int vectors, int64_t first, Function value_of);

  const SegmentedTask& task_;
  const DType accumulator_;
  const Op op_;
  BlockReader<T> reader_;

  // The fields of Partial, for each vector.
  W value_[kBlockVectors];
  W extra_[kBlockVectors];
  W center_[kBlockVectors];
  W residual_[kBlockVectors];
};

}  // namespace vecreduce::kernels::cpu
