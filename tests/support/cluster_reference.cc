#include "tests/support/cluster_reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "tests/support/similarity_check.h"
#include "tests/support/tensors.h"

namespace vecreduce::test {
namespace {

using Real = long double;
using Vector = std::vector<Real>;

Real Distance(v1::Metric metric, const Vector& a, const Vector& b) {
  Real dot = 0;
  Real aa = 0;
  Real bb = 0;
  Real squares = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    dot += a[i] * b[i];
    aa += a[i] * a[i];
    bb += b[i] * b[i];
    squares += (a[i] - b[i]) * (a[i] - b[i]);
  }
  if (squares == 0) return 0;
  if (metric == v1::METRIC_COSINE) return aa == 0 || bb == 0 ? 1 : 1 - dot / std::sqrt(aa * bb);
  return metric == v1::METRIC_EUCLIDEAN ? std::sqrt(squares) : squares;
}

// The clusters that are left, by their numbers in the linkage matrix.
class Clusters {
 public:
  explicit Clusters(const v1::ClusterRequest& request)
      : linkage_(request.linkage()), metric_(request.metric()) {
    if (metric_ == v1::METRIC_UNSPECIFIED) {
      metric_ = linkage_ == v1::LINKAGE_WARD ? v1::METRIC_EUCLIDEAN : v1::METRIC_COSINE;
    }
    Vector elements = ToLongDoubles(request.input());
    const Shape shape = ShapeOf(request.input());
    // Centroids of large integers would round, so the first row becomes the origin.
    if (!IsFloat(DTypeOf(request.input())) && !cosines()) {
      for (int64_t i = std::ssize(elements) - 1; i >= 0; --i) elements[i] -= elements[i % shape[1]];
    }
    for (int64_t i = 0; i < shape[0]; ++i) {
      const Vector row(elements.begin() + i * shape[1], elements.begin() + (i + 1) * shape[1]);
      Add(1, row, [&](int64_t j) { return Distance(metric_, row, centroids_[j]); });
    }
  }

  bool cosines() const { return metric_ == v1::METRIC_COSINE; }
  bool Has(int64_t number) const { return std::ranges::binary_search(left_, number); }
  Real SizeOf(int64_t number) const { return sizes_[number]; }
  Real Between(int64_t a, int64_t b) const { return distances_[std::max(a, b)][std::min(a, b)]; }

  Real Closest() const {
    Real closest = std::numeric_limits<Real>::infinity();
    for (const int64_t number : left_) closest = std::min(closest, least_[number]);
    return closest;
  }

  void Merge(int64_t a, int64_t b) {
    std::erase_if(left_, [&](int64_t number) { return number == a || number == b; });
    for (const int64_t number : left_) {
      if (least_[number] == Between(number, a) || least_[number] == Between(number, b)) {
        least_[number] = LeastBelow(number);
      }
    }
    const Real size = sizes_[a] + sizes_[b];
    const auto mean = [&](Real of_a, Real of_b) {
      return (sizes_[a] * of_a + sizes_[b] * of_b) / size;
    };
    Vector centroid = centroids_[a];
    std::ranges::transform(centroid, centroids_[b], centroid.begin(), mean);
    Add(size, centroid, [&](int64_t j) {
      if (linkage_ == v1::LINKAGE_SINGLE) return std::min(Between(a, j), Between(b, j));
      if (linkage_ == v1::LINKAGE_COMPLETE) return std::max(Between(a, j), Between(b, j));
      if (linkage_ != v1::LINKAGE_WARD) return mean(Between(a, j), Between(b, j));
      return std::sqrt(2 * size * sizes_[j] / (size + sizes_[j])) *
             Distance(metric_, centroid, centroids_[j]);
    });
  }

 private:
  template <typename DistanceTo>
  void Add(Real size, const Vector& centroid, DistanceTo distance_to) {
    const int64_t number = std::ssize(sizes_);
    Vector distances(number + 1);
    for (const int64_t other : left_) distances[other] = distance_to(other);
    distances_.push_back(distances);
    sizes_.push_back(size);
    centroids_.push_back(centroid);
    least_.push_back(LeastBelow(number));
    left_.push_back(number);
  }

  Real LeastBelow(int64_t number) const {
    Real least = std::numeric_limits<Real>::infinity();
    for (const int64_t other : left_) {
      if (other < number) least = std::min(least, Between(number, other));
    }
    return least;
  }

  v1::Linkage linkage_;
  v1::Metric metric_;
  std::vector<int64_t> left_;  // ascending
  Vector sizes_;
  std::vector<Vector> centroids_;
  std::vector<Vector> distances_;  // to clusters of lower numbers
  Vector least_;                   // of those, to the ones that are left
};

}  // namespace

testing::AssertionResult IsLinkageOf(const v1::Tensor& merges, const v1::ClusterRequest& request,
                                     double tolerance) {
  const int64_t leaves = ShapeOf(request.input())[0];
  if (DTypeOf(merges) != DType::kFloat64 || ShapeOf(merges) != Shape{leaves - 1, 4}) {
    return testing::AssertionFailure() << "merges is " << Describe(merges);
  }
  Clusters clusters(request);
  const std::vector<double> matrix = ToDoubles(merges);
  for (int64_t i = 0; i < leaves - 1; ++i) {
    const auto a = static_cast<int64_t>(matrix[4 * i]);
    const auto b = static_cast<int64_t>(matrix[4 * i + 1]);
    const double height = matrix[4 * i + 2];
    const double size = matrix[4 * i + 3];
    const auto failure = [&] {
      return testing::AssertionFailure() << "merge " << i << " of " << leaves - 1 << ", [" << a
                                         << ", " << b << ", " << height << ", " << size << "], ";
    };
    if (a >= b || !clusters.Has(a) || !clusters.Has(b)) return failure() << "names wrong clusters";
    if (size != clusters.SizeOf(a) + clusters.SizeOf(b)) return failure() << "has a wrong size";
    if (!(height >= (i == 0 ? 0 : matrix[4 * i - 2]))) return failure() << "is out of order";
    const Real distance = clusters.Between(a, b);
    const Real slack = tolerance * (clusters.cosines() ? 1 : distance);
    if (std::abs(height - distance) > slack) return failure() << "should be at " << distance;
    if (distance > clusters.Closest() + slack) {
      return failure() << "passes over a pair at " << clusters.Closest();
    }
    clusters.Merge(a, b);
  }
  return testing::AssertionSuccess();
}

}  // namespace vecreduce::test
