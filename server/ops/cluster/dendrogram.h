// From the merges that the kernels made to the tree and the labels of a reply.
#pragma once

#include <cstdint>
#include <vector>

namespace vecreduce::ops {

class Dendrogram {
 public:
  // Joins two clusters, each named by its first member. `first` is less than `second`.
  struct Merge {
    int32_t first;
    int32_t second;
    double height;
  };

  // All the merges of a tree. Each comes after those that made its clusters, and is no lower.
  explicit Dendrogram(std::vector<Merge> merges);

  int64_t leaves() const { return std::ssize(merges_) + 1; }

  // SciPy's linkage matrix, [leaves - 1, 4]: by ascending height, the two clusters' numbers, the
  // height and the size. Leaves are numbered from 0, and the cluster of row i is leaves + i.
  std::vector<double> LinkageMatrix() const;

  // How many clusters are left after every merge at most this high.
  int64_t ClustersAt(double height) const;

  // For each leaf, its cluster when `clusters` are left, numbered in order of first appearance.
  std::vector<int64_t> Labels(int64_t clusters) const;

 private:
  std::vector<Merge> merges_;  // by ascending height
};

}  // namespace vecreduce::ops
