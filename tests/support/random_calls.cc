#include "tests/support/random_calls.h"

#include <algorithm>
#include <iterator>
#include <vector>

#include "tests/support/tensors.h"

namespace vecreduce::test {

int64_t RandomCalls::Between(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random_() % static_cast<uint64_t>(high - low + 1));
}

// Short ones are as likely as long ones.
int64_t RandomCalls::Length() {
  return Between(1, std::max<int64_t>(options_.max_length >> Between(0, 7), 4));
}

DType RandomCalls::AnyDType() {
  return Sometimes() ? kAllDTypes[Between(0, std::ssize(kAllDTypes) - 1)] : DType::kFloat32;
}

v1::Tensor RandomCalls::Values(DType dtype, const Shape& shape) {
  v1::Tensor values = Random(dtype, shape, random_());
  if (options_.place && Sometimes()) return options_.place(values);
  if (Sometimes()) return AsColumnMajor(values);
  return Between(0, 3) == 0 ? AsList(values) : values;
}

v1::Tensor RandomCalls::Indices(const Shape& shape, int64_t low, int64_t high) {
  const v1::Tensor indices = RawInts(Coin() ? DType::kInt32 : DType::kInt64, shape,
                                     RandomInts(ElementsOf(shape), low, high + 1, random_()));
  return options_.place && Sometimes() ? options_.place(indices) : indices;
}

v1::Tensor RandomCalls::Offsets(int64_t total) {
  std::vector<int64_t> offsets = RandomInts(Between(1, 9), 0, total + 1, random_());
  offsets.insert(offsets.end(), {0, offsets.front(), total});  // one group is empty
  std::ranges::sort(offsets);
  return Ints(offsets);
}

template <typename Request>
DType RandomCalls::FillVectors(Request& request) {
  Shape shape = {Between(1, 5), Length()};
  if (Between(0, 3) == 0) {
    shape = {shape[1]};
    *request.mutable_along()->mutable_offsets() = Offsets(shape[0]);
  } else if (Sometimes()) {
    std::swap(shape[0], shape[1]);
    request.mutable_along()->set_axis(0);
  } else if (Sometimes()) {
    request.mutable_along()->set_all(true);
  }
  const DType dtype = AnyDType();
  *request.mutable_input() = Values(dtype, shape);
  if (Sometimes()) *request.mutable_weights() = Values(DType::kFloat32, shape);
  return dtype;
}

void RandomCalls::Fill(v1::NormalizeRequest& request) {
  FillVectors(request);
  request.set_norm(static_cast<v1::Norm>(Between(0, v1::Norm_MAX)));
  request.set_norms_only(Between(0, 3) == 0);
}

void RandomCalls::Fill(v1::ReduceRequest& request) {
  const DType dtype = FillVectors(request);
  request.set_op(static_cast<v1::Op>(Between(0, v1::OP_VARIANCE)));
  if (request.op() == v1::OP_PRODUCT && !IsFloat(dtype)) request.clear_op();  // it would overflow
  request.set_skip_nan(Sometimes());
}

void RandomCalls::Fill(v1::ArgMaxRequest& request) {
  FillVectors(request);
  request.set_smallest(Coin());
  request.set_skip_nan(Sometimes());
  if (Sometimes()) request.set_k(static_cast<int32_t>(Between(1, 40)));
}

void RandomCalls::Fill(v1::ReduceByKeyRequest& request) {
  const int64_t rows = Length();
  const Shape shape = Coin() ? Shape{rows} : Shape{rows, Between(1, 6)};
  const DType dtype = AnyDType();
  *request.mutable_values() = Values(dtype, shape);
  request.set_op(
      static_cast<v1::Op>(Between(0, options_.one_launch ? v1::OP_MEAN : v1::OP_MEDIAN)));
  if (request.op() == v1::OP_PRODUCT && !IsFloat(dtype)) request.clear_op();  // it would overflow
  request.set_skip_nan(Sometimes());
  if (Sometimes() && request.op() != v1::OP_MEDIAN) {
    *request.mutable_weights() = Values(DType::kFloat32, {rows});
  }
  if (Sometimes()) {
    *request.mutable_keys() = Indices({rows}, 0, 19);
    if (Coin()) request.set_num_groups(25);
  } else if (Sometimes()) {
    *request.mutable_run_keys() = Indices({rows}, 0, 1);
  } else if (Coin()) {
    *request.mutable_offsets() = Offsets(rows);
  } else {
    request.set_group_size(Between(1, rows));
  }
}

void RandomCalls::Fill(v1::SimilarityRequest& request) {
  const int64_t queries = Between(1, 4);
  const int64_t width = std::min<int64_t>(Length(), 800);
  int64_t rows = Between(1, 24);
  request.set_metric(static_cast<v1::Metric>(Between(0, v1::METRIC_SQUARED_EUCLIDEAN)));
  *request.mutable_queries() = Values(DType::kFloat32, {queries, width});
  if (Sometimes() && Coin()) {
    request.set_pairs(Coin() ? v1::PAIRS_CONDENSED : v1::PAIRS_ALL);
    return;
  }
  if (Sometimes()) {
    request.set_pairs(v1::PAIRS_ROW_BY_ROW);
    rows = queries;
  } else if (!options_.one_launch) {
    FillSelection(request, rows);
  }
  *request.mutable_corpus() = Values(AnyDType(), {rows, width});
}

void RandomCalls::FillSelection(v1::SimilarityRequest& request, int64_t rows) {
  if (Coin()) request.set_top_k(static_cast<int32_t>(Between(1, 30)));
  if (Sometimes()) request.set_threshold(Coin() ? 0.0 : 40.0);
  if ((request.has_top_k() || request.has_threshold()) && Sometimes()) {
    *request.mutable_mask() = Indices({rows}, 0, 1);
  }
  if (Sometimes()) *request.mutable_candidates() = Indices({Between(1, 9)}, -1, rows - 1);
}

void RandomCalls::Fill(v1::ClusterRequest& request) {
  const int64_t rows = Between(1, 40);
  *request.mutable_input() = Values(AnyDType(), {rows, Between(2, 20)});
  request.set_linkage(static_cast<v1::Linkage>(Between(0, v1::LINKAGE_WARD)));
  if (Coin()) request.set_metric(v1::METRIC_EUCLIDEAN);
  if (Coin()) request.set_num_clusters(Between(1, rows));
}

void RandomCalls::Fill(v1::ScoreFeaturesRequest& request) {
  const int64_t samples = Between(1, 100);
  const int64_t width = Between(2, 30);
  const int64_t features = Between(1, 20);
  *request.mutable_samples() = Values(AnyDType(), {samples, width});
  *request.mutable_high() = Indices({features, Between(1, 3)}, 0, width - 1);
  *request.mutable_low() = Indices({features, Between(1, 3)}, 0, width - 1);
  if (Coin()) *request.mutable_labels() = Indices({samples}, 0, 1);
  if (Coin()) *request.mutable_weights() = Values(DType::kFloat32, {samples});
}

}  // namespace vecreduce::test
