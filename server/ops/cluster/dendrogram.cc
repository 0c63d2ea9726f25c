#include "server/ops/cluster/dendrogram.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace vecreduce::ops {

Dendrogram::Dendrogram(std::vector<Merge> merges) : merges_(std::move(merges)) {
  // Stable, so that among equal heights a cluster is still made before it is merged.
  std::stable_sort(merges_.begin(), merges_.end(),
                   [](const Merge& a, const Merge& b) { return a.height < b.height; });
}

std::vector<double> Dendrogram::LinkageMatrix() const {
  std::vector<double> numbers(leaves());  // of the cluster that each leaf is the first of
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<double> sizes(leaves(), 1);
  std::vector<double> matrix;
  matrix.reserve(4 * merges_.size());
  auto next_number = static_cast<double>(leaves());
  for (const auto& [first, second, height] : merges_) {
    sizes[first] += sizes[second];
    const auto [low, high] = std::minmax(numbers[first], numbers[second]);
    matrix.insert(matrix.end(), {low, high, height, sizes[first]});
    numbers[first] = next_number++;
  }
  return matrix;
}

int64_t Dendrogram::ClustersAt(double height) const {
  return 1 + (merges_.end() - std::ranges::upper_bound(merges_, height, {}, &Merge::height));
}

std::vector<int64_t> Dendrogram::Labels(int64_t clusters) const {
  // Each leaf first points to an earlier one of its cluster, or to itself.
  std::vector<int64_t> labels(leaves());
  std::iota(labels.begin(), labels.end(), 0);
  for (int64_t i = 0; i < leaves() - clusters; ++i) labels[merges_[i].second] = merges_[i].first;
  int64_t next_label = 0;
  for (int64_t leaf = 0; leaf < leaves(); ++leaf) {
    labels[leaf] = labels[leaf] == leaf ? next_label++ : labels[labels[leaf]];
  }
  return labels;
}

}  // namespace vecreduce::ops
