#include "kernels/reduce/cpu/stage.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "kernels/core/cpu/convert.h"

namespace vecreduce::kernels::cpu {
namespace {

constexpr int kPrefetchRows = 8;  // ahead of a gather

template <typename T>
T Times(T a, T b) {
  return Merge(Op::kProduct, a, b);
}

}  // namespace

// The buffers are written before they are read, and clearing them would cost more than a small
// task does.
template <typename T>  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init)
Stager<T>::Stager(const SegmentedTask& task, DType accumulator)
    : task_(task), accumulator_(accumulator) {}

template <typename T>
const T* Stager<T>::Stage(const Patch& patch, Op op, Quantity quantity, const T* parameters) {
  Gather(patch, task_.input, task_.dtype, terms_);
  if (quantity != Quantity::kTerm || task_.weights || task_.skip_nan) {
    GatherWeights(patch);
    if (parameters) Spread(patch, parameters, parameters_);
    Transform(patch, op, quantity);
  }
  std::fill_n(terms_ + patch.size(), kLanes, T{0});
  return terms_;
}

template <typename T>
void Stager<T>::Transform(const Patch& patch, Op op, Quantity quantity) {
  const int size = patch.size();
  const T identity = IdentityOf<T>(op);
  const auto apply = [&, skip_nan = task_.skip_nan](auto of) {
    for (int i = 0; i < size; ++i) {
      const T term = Times(terms_[i], weights_[i]);
      const T value = of(term, i);
      terms_[i] = skip_nan && IsNan(term) ? identity : value;
    }
  };
  // Only floats have deviations.
  const auto deviation = [&](int i) { return terms_[i] - parameters_[i]; };
  switch (quantity) {
    case Quantity::kTerm:
      return apply([](T term, int) { return term; });
    case Quantity::kWeight:
      return apply([&](T, int i) { return weights_[i]; });
    case Quantity::kNonzero:
      return apply([](T term, int) { return term != 0 ? T{1} : T{0}; });
    case Quantity::kNotNan:
      return apply([](T term, int) { return IsNan(term) ? T{0} : T{1}; });
    case Quantity::kScaledTerm:
      return apply([&](T term, int i) { return term * parameters_[i]; });
    case Quantity::kDeviation:
      return apply([&](T, int i) { return weights_[i] * deviation(i); });
    case Quantity::kSquaredDeviation:
      return apply([&](T, int i) { return weights_[i] * deviation(i) * deviation(i); });
    case Quantity::kPositionOfMatch:
      break;
  }
  const int first = patch.begin * patch.width();
  static_assert(kPieceTerms * kBufferedColumns <= 1 << std::numeric_limits<float>::digits);
  for (int i = 0; i < size; ++i) {
    const bool matches = Times(terms_[i], weights_[i]) == parameters_[i];
    const int place = first + i;
    terms_[i] = matches ? static_cast<T>(place) : identity;
  }
}

template <typename T>
void Stager<T>::Gather(const Patch& patch, const void* matrix, DType dtype, T* out) const {
  const int64_t first_row = patch.block.first_row + patch.begin;
  if (patch.width() == task_.inner && !task_.order) {
    return ReadAs(matrix, dtype, first_row * task_.inner, patch.size(), out);
  }
  const auto start_of = [&](int64_t row) {
    return SourceRow(row) * task_.inner + patch.block.first_column;
  };
  for (int64_t row = first_row; row < first_row + patch.rows; ++row, out += patch.width()) {
    const int64_t upcoming = start_of(std::min(row + kPrefetchRows, task_.rows - 1));
    __builtin_prefetch(static_cast<const std::byte*>(matrix) + upcoming * SizeOf(dtype));
    ReadAs(matrix, dtype, start_of(row), patch.width(), out);
  }
}

template <typename T>
void Stager<T>::GatherWeights(const Patch& patch) {
  using Weights = SegmentedTask::Weights;
  if (!task_.weights) {
    std::fill_n(weights_, patch.size(), T{1});
    return;
  }
  if (task_.weights_layout == Weights::kPerElement) {
    return Gather(patch, task_.weights, accumulator_, weights_);
  }
  // One weight for each row, read in runs of consecutive ones.
  const int64_t period = task_.weights_layout == Weights::kPerRow ? task_.rows : task_.length;
  for (int64_t row = 0; row < patch.rows;) {
    const int64_t first = SourceRow(patch.block.first_row + patch.begin + row) % period;
    const int64_t run = task_.order ? 1 : std::min(patch.rows - row, period - first);
    ReadAs(task_.weights, accumulator_, first, run, weights_ + row);
    row += run;
  }
  if (patch.width() == 1) return;
  for (int row = patch.rows - 1; row >= 0; --row) {
    std::fill_n(weights_ + row * patch.width(), patch.width(), T{weights_[row]});
  }
}

template <typename T>
void Stager<T>::Spread(const Patch& patch, const T* parameters, T* out) {
  if (patch.begin > 0) return;
  const Block& block = patch.block;
  const int width = block.width;
  for (int s = 0; s < block.segments; ++s, parameters += width) {
    T* const begin = out + block.bounds[s] * width;
    T* const end = out + std::min(block.bounds[s + 1], patch.rows) * width;
    if (width == 1) {
      std::fill(begin, end, *parameters);
    } else if (width < kLanes) {
      // A copy of a fixed size needs no call, and the next row overwrites what it spills.
      constexpr size_t kBytes = sizeof(T) * kLanes;
      for (T* row = begin; row != end; row += width) std::memcpy(row, parameters, kBytes);
    } else {
      for (T* row = begin; row != end; row += width) std::copy_n(parameters, width, row);
    }
  }
}

template class Stager<float>;
template class Stager<double>;
template class Stager<int64_t>;

}  // namespace vecreduce::kernels::cpu
