// The answers that a Reduce or a ReduceByKey asks for.
#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/string_view.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "server/engine/job.h"
#include "server/plan/folding.h"

namespace vecreduce::ops {

struct Aggregate {
  absl::string_view field;  // "values", or with a list of operators the operator's name
  Folding folding;

  kernels::FoldKind kind() const { return kernels::TraitsOf(folding.fold)->kind; }
  DType dtype() const {
    return kind() == kernels::FoldKind::kRanking ? DType::kInt64 : folding.result();
  }
};

struct Aggregates {
  absl::InlinedVector<Aggregate, 1> list;  // one or more, with different folds
  std::vector<double> quantiles;           // for Fold::kQuantile

  // `shape` has an element for each vector.
  Shape ShapeOf(const Aggregate& aggregate, Shape shape) const {
    if (aggregate.folding.fold == kernels::Fold::kQuantile) shape.push_back(std::ssize(quantiles));
    return shape;
  }

  Fields ReplyFields(int64_t vectors) const {
    Fields fields;
    for (const Aggregate& aggregate : list) {
      const int64_t each = ElementsOf(ShapeOf(aggregate, {1}));
      fields.push_back({aggregate.field, aggregate.dtype(), CappedProduct(vectors, each)});
    }
    return fields;
  }
};

}  // namespace vecreduce::ops
