// The metrics, each written once for both backends. A score is a sum over the two vectors'
// elements, and a metric is a struct that gives:
//
//   Traits()        what the rest of the server asks about it
//   Add(a, b, sum)  `sum` plus the term of two elements; two zeros must add nothing
//   Finish(sum)     the score
//
// The two functions are compiled for floats, for SIMD registers and for the numbers of core/wide.h,
// so they use only +, -, Abs and MulAdd, and in Finish also < and Sqrt.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>

#include "base/portable.h"

namespace vecreduce::kernels {

// Numbered as in reduction.proto.
enum class Metric : uint8_t { kCosine = 1, kDot = 2, kEuclidean = 3, kSquaredEuclidean = 4 };

// How the score of q and c follows from q·c and the two norms, which is what lets a search drop
// rows by a bound on that product. A search by a metric with no such form scores every row.
enum class DotForm : uint8_t {
  kNone,
  kProduct,          // q·c
  kCosine,           // q·c / (|q| |c|)
  kSquaredDistance,  // |q|^2 + |c|^2 - 2 q·c
  kDistance,         // the root of that
};

// The distance that Cluster makes of a score.
enum class AsDistance : uint8_t { kNone, kScore, kOneMinusScore };

struct MetricTraits {
  Metric metric;
  Metric adds_as;  // the metric whose Add it inherits, or itself
  bool less_is_closer = false;
  bool needs_norms = false;  // whether the sum is divided by both L2 norms before Finish
  int degree = 1;            // doubling both vectors multiplies the score by 2^degree
  DotForm dot_form = DotForm::kNone;
  AsDistance as_distance = AsDistance::kNone;
};

template <std::floating_point T>
VR_HOST_DEVICE T MulAdd(T a, T b, T sum) {
  return std::fma(a, b, sum);
}

template <std::floating_point T>
VR_HOST_DEVICE T Abs(T x) {
  return std::abs(x);
}

template <std::floating_point T>
VR_HOST_DEVICE T Sqrt(T x) {
  return std::sqrt(x);
}

namespace metrics {

struct Dot {
  VR_HOST_DEVICE static constexpr MetricTraits Traits() {
    return {.metric = Metric::kDot,
            .adds_as = Metric::kDot,
            .degree = 2,
            .dot_form = DotForm::kProduct};
  }
  template <typename Element, typename Sum>
  VR_HOST_DEVICE static Sum Add(const Element& a, const Element& b, const Sum& sum) {
    return MulAdd(a, b, sum);
  }
  template <typename Sum>
  VR_HOST_DEVICE static Sum Finish(Sum sum) {
    return sum;
  }
};

// Within [-1, 1]. NaN if either vector holds a NaN or an infinity, and otherwise 0 if either is
// zero.
struct Cosine : Dot {
  VR_HOST_DEVICE static constexpr MetricTraits Traits() {
    return {.metric = Metric::kCosine,
            .adds_as = Metric::kDot,
            .needs_norms = true,
            .degree = 0,
            .dot_form = DotForm::kCosine,
            .as_distance = AsDistance::kOneMinusScore};
  }
  // Identical vectors give three equal sums. Dividing one by the roots of the others takes
  // roundings worth at most 6 / 2^53, so whatever comes that close to 1 is 1.
  template <typename Sum>
  VR_HOST_DEVICE static Sum Finish(Sum cosine) {
    constexpr double kNearlyOne = 1 - 0x1p-50;
    if (static_cast<Sum>(kNearlyOne) < cosine) return static_cast<Sum>(1);
    return cosine < static_cast<Sum>(-kNearlyOne) ? static_cast<Sum>(-1) : cosine;
  }
};

struct SquaredEuclidean {
  VR_HOST_DEVICE static constexpr MetricTraits Traits() {
    return {.metric = Metric::kSquaredEuclidean,
            .adds_as = Metric::kSquaredEuclidean,
            .less_is_closer = true,
            .degree = 2,
            .dot_form = DotForm::kSquaredDistance,
            .as_distance = AsDistance::kScore};
  }
  template <typename Element, typename Sum>
  VR_HOST_DEVICE static Sum Add(const Element& a, const Element& b, const Sum& sum) {
    const Sum difference = a - b;
    return MulAdd(difference, difference, sum);
  }
  template <typename Sum>
  VR_HOST_DEVICE static Sum Finish(Sum sum) {
    return sum;
  }
};

struct Euclidean : SquaredEuclidean {
  VR_HOST_DEVICE static constexpr MetricTraits Traits() {
    return {.metric = Metric::kEuclidean,
            .adds_as = Metric::kSquaredEuclidean,
            .less_is_closer = true,
            .dot_form = DotForm::kDistance,
            .as_distance = AsDistance::kScore};
  }
  template <typename Sum>
  VR_HOST_DEVICE static Sum Finish(Sum sum) {
    return Sqrt(sum);
  }
};

}  // namespace metrics

// Calls `visit` with each metric's struct.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Visitor>
VR_HOST_DEVICE constexpr void ForEachMetric(const Visitor& visit) {
  visit(metrics::Cosine{});
  visit(metrics::Dot{});
  visit(metrics::Euclidean{});
  visit(metrics::SquaredEuclidean{});
}

VR_HOST_DEVICE constexpr MetricTraits TraitsOf(Metric metric) {
  MetricTraits traits{};
  ForEachMetric([&]<typename M>(M) {
    if (M::Traits().metric == metric) traits = M::Traits();
  });
  return traits;
}

// Calls `visit` with the struct of `metric`.
template <typename Visitor>
VR_HOST_DEVICE void VisitMetric(Metric metric, const Visitor& visit) {
  ForEachMetric([&]<typename M>(M each) {
    if (M::Traits().metric == metric) visit(each);
  });
}

// The same for a `visit` that calls only Add, and so is compiled once for metrics that share it.
template <typename Visitor>
VR_HOST_DEVICE void VisitTerm(Metric metric, const Visitor& visit) {
  ForEachMetric([&]<typename M>(M each) {
    if constexpr (M::Traits().adds_as == M::Traits().metric) {
      if (M::Traits().metric == TraitsOf(metric).adds_as) visit(each);
    }
  });
}

}  // namespace vecreduce::kernels
