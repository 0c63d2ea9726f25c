// Finds a sketch's centre, for both backends: in each column, the median of the means of a few
// samples of rows, so that some wild rows do not drag it away from the others.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "base/dtype.h"
#include "kernels/core/for_each.h"
#include "kernels/search/bounds.h"
#include "kernels/search/sketch.h"

namespace vecreduce::kernels {

struct CentreSample {
  static constexpr int kMeans = 9;
  static constexpr int kRowsPerMean = 32;
  static constexpr int kRows = kMeans * kRowsPerMean;

  FindCentre args;
  float* scales;  // [kRows]: what each row is multiplied by, or 0 if it is left out

  template <typename Element>
  VR_HOST_DEVICE const Element* Row(int64_t i) const {
    return reinterpret_cast<const Element*>(args.corpus.row(i * args.corpus.count / kRows));
  }
};

struct ScaleSampleTask : CentreSample {
  int64_t items() const { return kRows; }

  VR_HOST_DEVICE void Do(int64_t i) const {
    float squares = 0;
    VisitDType(args.corpus.dtype, [&]<typename Element>(Element) {
      const Element* row = Row<Element>(i);
      for (int j = 0; j < args.corpus.width; ++j)
        squares += Cast<float>(row[j]) * Cast<float>(row[j]);
    });
    if (args.frame.form == DotForm::kCosine) {
      scales[i] = squares > 0x1p-80F && squares < 0x1p100F ? 1 / std::sqrt(squares) : 0;
    } else {
      scales[i] = squares < 0x1p100F ? 1 : 0;
    }
  }
};

struct MedianOfMeansTask : CentreSample {
  int64_t items() const { return SketchPitch(args.corpus.width); }

  VR_HOST_DEVICE void Do(int64_t column) const {
    float means[kMeans] = {};
    if (column < args.corpus.width) {
      VisitDType(args.corpus.dtype, [&]<typename Element>(Element) {
        for (int m = 0; m < kMeans; ++m) means[m] = Mean<Element>(m, column);
      });
    }
    float median = 0;
    for (int m = 0; m < kMeans; ++m) {
      int before = 0;
      for (int i = 0; i < kMeans; ++i)
        before += means[i] < means[m] || (means[i] == means[m] && i < m);
      if (before == kMeans / 2) median = means[m];
    }
    args.frame.centre[column] = std::abs(median) <= kMaxBoundedElement ? median : 0;
  }

  template <typename Element>
  VR_HOST_DEVICE float Mean(int mean, int64_t column) const {
    float sum = 0;
    float count = 0;
    for (int i = mean; i < kRows; i += kMeans) {
      const float element = Cast<float>(Row<Element>(i)[column]) * scales[i];
      sum += scales[i] > 0 ? element : 0;
      count += scales[i] > 0 ? 1 : 0;
    }
    return count > 0 ? sum / count : 0;
  }
};

template <typename Context>
void LaunchFindCentre(const FindCentre& args, Context& context) {
  const CentreSample sample = {args, context.runner.template Scratch<float>(CentreSample::kRows)};
  const ScaleSampleTask scale = {sample};
  const MedianOfMeansTask median = {sample};
  Launch(ForEach<ScaleSampleTask>{{&scale, 1}}, context);
  Launch(ForEach<MedianOfMeansTask>{{&median, 1}}, context);
}

}  // namespace vecreduce::kernels
