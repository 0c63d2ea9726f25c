#include "kernels/reduce/cpu/folds.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/core/cpu/convert.h"

namespace vecreduce::kernels::cpu {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// A sum of squares below kTiny may have lost terms to underflow. It is taken again with the terms
// times kUp, and a sum above kHuge with the terms times kDown. Either brings it into range, with
// room left to add up the pieces of any vector.
template <typename T>
struct Rescaling {
  static constexpr bool kSingle = std::is_same_v<T, float>;
  static constexpr double kTiny = kSingle ? 0x1p-100 : 0x1p-900;
  static constexpr double kUp = kSingle ? 0x1p95 : 0x1p600;
  static constexpr double kDown = kSingle ? 0x1p-85 : 0x1p-600;
  static constexpr double kDownUnsquared = 0x1p-48;
  static constexpr double kHuge = kSingle ? 0x1p90 : 0x1p980;

  static T For(Op op, T total) {
    const T down = op == Op::kSumSquares ? kDown : kDownUnsquared;
    const T up = op == Op::kSumSquares ? kUp : 1;
    const T unless_huge = total < T{kTiny} ? up : 1;
    return total > T{kHuge} ? down : unless_huge;
  }
};

// Whether a norm may need Rescaling. The greatest magnitude is always in range.
bool IsScaled(Op op) { return op == Op::kSumSquares || op == Op::kSumAbs; }

bool IsArg(Fold fold) { return fold == Fold::kArgMax || fold == Fold::kArgMin; }
bool IsNorm(Fold fold) { return fold >= Fold::kNormL2; }

Op OpOf(const SegmentedTask& task) {
  // Every norm of one term is exactly its magnitude, which needs no root and no scale.
  if (IsNorm(task.fold) && !task.offsets && task.length == 1) return Op::kMaxAbs;
  switch (task.fold) {
    case Fold::kMin:
    case Fold::kArgMin:
      return Op::kMin;
    case Fold::kMax:
    case Fold::kArgMax:
      return Op::kMax;
    case Fold::kProduct:
      return Op::kProduct;
    case Fold::kNormL2:
      return Op::kSumSquares;
    case Fold::kNormL1:
      return Op::kSumAbs;
    case Fold::kNormMax:
      return Op::kMaxAbs;
    default:
      return Op::kSum;
  }
}

// Pieces that weigh nothing have no mean, and any center serves them.
double CenterOf(double sum, double weight) { return weight != 0 ? sum / weight : 0; }

// Moves every piece's moments to the center of the whole vector, after which they simply add.
void ShareCenter(std::span<Partial<double>> pieces) {
  double sum = 0;
  double weight = 0;
  double origin = 0;  // near the data, so that the sum keeps its low bits
  for (const Partial<double>& piece : pieces) {
    if (weight == 0 && sum == 0) origin = piece.center;
    sum += (piece.center - origin) * piece.extra + piece.residual;
    weight += piece.extra;
  }
  const double center = origin + CenterOf(sum, weight);
  for (Partial<double>& piece : pieces) {
    const double shift = piece.center - center;
    piece.value += shift * (2 * piece.residual + shift * piece.extra);
    piece.residual += shift * piece.extra;
    piece.center = center;
  }
}

// Brings every piece to the scale of the largest.
void ShareScale(Op op, std::span<Partial<double>> pieces) {
  const double scale = std::ranges::min(pieces, {}, &Partial<double>::extra).extra;
  for (Partial<double>& piece : pieces) {
    const int shift = std::ilogb(scale) - std::ilogb(piece.extra);
    piece.value = std::ldexp(piece.value, op == Op::kSumSquares ? 2 * shift : shift);
    piece.extra = scale;
  }
}

double VarianceOf(double squares, double residual, double weight, int ddof) {
  if (!(weight > 0 && weight - ddof > 0)) return kNan;
  const double spread = squares - residual * (residual / weight);
  // Equal elements leave only rounding noise, of either sign.
  return std::abs(spread) < 0x1p-46 * squares ? 0 : spread / (weight - ddof);
}

// With no early exit, so that it is a vector loop.
template <typename T>
bool AllOnes(const T* values, int count) {
  int others = 0;
  for (int i = 0; i < count; ++i) others += values[i] != 1 ? 1 : 0;
  return others == 0;
}

// The norm of the scaled terms.
template <typename T>
T ScaledNorm(Op op, double total) {
  return op == Op::kSumSquares ? std::sqrt(static_cast<T>(total)) : static_cast<T>(total);
}

}  // namespace

// In single precision, a variance loses data that lie close together, and a product's lanes can
// overflow where the whole does not.
DType WorkingDType(const SegmentedTask& task, DType accumulator) {
  const bool needs_double = task.fold == Fold::kVariance || task.fold == Fold::kProduct;
  return needs_double && accumulator == DType::kFloat32 ? DType::kFloat64 : accumulator;
}

bool FoldsInPlace(const SegmentedTask& task, DType accumulator) {
  if (task.weights || task.skip_nan || task.order) return false;
  if (task.dtype != WorkingDType(task, accumulator)) return false;
  if (IsArg(task.fold)) return task.inner == 1;
  return IsNorm(task.fold) || task.fold == Fold::kSum || task.fold == Fold::kMean ||
         task.fold == Fold::kMin || task.fold == Fold::kMax || task.fold == Fold::kProduct;
}

template <typename T>  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): as in Stager
BlockFolder<T>::BlockFolder(const SegmentedTask& task, DType accumulator)
    : task_(task), accumulator_(accumulator), op_(OpOf(task)), reader_(task, accumulator) {}

template <typename T>
void BlockFolder<T>::Summarize(const Block& block) {
  if (IsArg(task_.fold)) return reader_.FindExtremes(block, op_, value_, extra_);
  if (IsNorm(task_.fold)) return SummarizeNorm(block);
  if (task_.fold == Fold::kMean) return SummarizeMean(block);
  if (task_.fold == Fold::kVariance) return SummarizeVariance(block);
  Quantity quantity = Quantity::kTerm;
  if (task_.fold == Fold::kCountNonzero) quantity = Quantity::kNonzero;
  if (task_.fold == Fold::kCountNotNan) quantity = Quantity::kNotNan;
  reader_.Fold(block, op_, quantity, nullptr, value_);
}

template <typename T>
void BlockFolder<T>::SummarizeMean(const Block& block) {
  reader_.Fold(block, Op::kSum, Quantity::kTerm, nullptr, value_);
  if (task_.weights || task_.skip_nan) {
    return reader_.Fold(block, Op::kSum, Quantity::kWeight, nullptr, extra_);
  }
  for (int s = 0; s < block.segments; ++s) {
    std::fill_n(extra_ + s * block.width, block.width, block.bounds[s + 1] - block.bounds[s]);
  }
}

template <typename T>
void BlockFolder<T>::SummarizeVariance(const Block& block) {
  if constexpr (std::is_same_v<T, double>) {
    SummarizeMean(block);
    for (int v = 0; v < block.vectors(); ++v) center_[v] = CenterOf(value_[v], extra_[v]);
    reader_.Fold(block, Op::kSum, Quantity::kDeviation, center_, residual_);
    reader_.Fold(block, Op::kSum, Quantity::kSquaredDeviation, center_, value_);
  }
}

template <typename T>
void BlockFolder<T>::SummarizeNorm(const Block& block) {
  if constexpr (std::is_floating_point_v<T>) {
    reader_.Fold(block, op_, Quantity::kTerm, nullptr, value_);
    if (!IsScaled(op_)) return;
    T scales[kBlockVectors];
    for (int v = 0; v < block.vectors(); ++v) {
      extra_[v] = scales[v] = Rescaling<T>::For(op_, static_cast<T>(value_[v]));
    }
    if (!AllOnes(scales, block.vectors())) FoldScaled(block, scales);
  }
}

// Scaled terms pass through a buffer, so a block that only suits reading in place is taken apart.
template <typename T>
void BlockFolder<T>::FoldScaled(const Block& block, const T* scales) {
  if (block.rows() <= kPieceTerms && block.gap == 0) {
    return reader_.Fold(block, op_, Quantity::kScaledTerm, scales, value_);
  }
  for (int v = 0; v < block.vectors(); ++v) {
    if (scales[v] == 1) continue;
    const int32_t bounds[] = {0, block.bounds[v + 1] - block.bounds[v]};
    const int64_t first_row = block.first_row + block.bounds[v] + v * block.gap;
    const Block alone{first_row, 0, 1, 1, bounds, bounds[1]};
    reader_.Fold(alone, op_, Quantity::kScaledTerm, scales + v, value_ + v);
  }
}

template <typename T>
void BlockFolder<T>::Set(int vector, const Partial<W>& partial) {
  value_[vector] = partial.value;
  extra_[vector] = partial.extra;
  center_[vector] = partial.center;
  residual_[vector] = partial.residual;
}

template <typename T>
Partial<Wide<T>> BlockFolder<T>::Get(int vector) const {
  if (task_.fold == Fold::kVariance) {
    return {value_[vector], extra_[vector], center_[vector], residual_[vector]};
  }
  const bool has_extra = task_.fold == Fold::kMean || IsArg(task_.fold) || IsScaled(op_);
  return {value_[vector], has_extra ? extra_[vector] : 0};
}

template <typename T>
Partial<Wide<T>> BlockFolder<T>::Join(std::span<Partial<W>> pieces) const {
  if (IsArg(task_.fold)) {
    Partial<W> best{.extra = -1};
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (pieces[i].extra < 0 || (best.extra >= 0 && !Beats(op_, pieces[i].value, best.value))) {
        continue;
      }
      best = {pieces[i].value, pieces[i].extra + static_cast<W>(i * kPieceTerms)};
    }
    return best;
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (task_.fold == Fold::kVariance) ShareCenter(pieces);
    if (IsScaled(op_)) ShareScale(op_, pieces);
  }
  for (size_t step = 1; step < pieces.size(); step *= 2) {
    for (size_t i = 0; i + step < pieces.size(); i += 2 * step) {
      pieces[i].value = Merge(op_, pieces[i].value, pieces[i + step].value);
      pieces[i].residual += pieces[i + step].residual;
      if (!IsNorm(task_.fold)) pieces[i].extra += pieces[i + step].extra;
    }
  }
  return pieces[0];
}

template <typename T>
template <typename Function>
void BlockFolder<T>::WriteValues(int vectors, int64_t first, Function value_of) {
  const auto write = [&]<typename Out>(Out* out) {
    for (int v = 0; v < vectors; ++v) out[first + v] = WithOneNan(static_cast<Out>(value_of(v)));
  };
  if (std::is_same_v<T, double> && accumulator_ == DType::kFloat32) {
    write(static_cast<float*>(task_.values));
  } else {
    write(static_cast<T*>(task_.values));
  }
}

template <typename T>
void BlockFolder<T>::Finish(int vectors, int64_t first) {
  if (IsArg(task_.fold) && task_.indices) std::copy_n(extra_, vectors, task_.indices + first);
  if (!task_.values) return;
  if (task_.fold == Fold::kCountNonzero || task_.fold == Fold::kCountNotNan) {
    std::copy_n(value_, vectors, static_cast<int64_t*>(task_.values) + first);
    return;
  }
  if (IsArg(task_.fold)) {
    constexpr W kNone = std::numeric_limits<W>::quiet_NaN();  // 0 for integers
    return WriteValues(vectors, first, [&](int v) { return extra_[v] < 0 ? kNone : value_[v]; });
  }
  if constexpr (std::is_floating_point_v<T>) {
    if (task_.fold == Fold::kMean) {
      return WriteValues(vectors, first,
                         [&](int v) { return extra_[v] > 0 ? value_[v] / extra_[v] : kNan; });
    }
    if (task_.fold == Fold::kVariance) {
      return WriteValues(vectors, first, [&](int v) {
        return VarianceOf(value_[v], residual_[v], extra_[v], task_.ddof);
      });
    }
    if (IsScaled(op_)) {
      return WriteValues(vectors, first, [&](int v) {
        return ScaledNorm<T>(op_, value_[v]) / static_cast<T>(extra_[v]);
      });
    }
    if (accumulator_ == DType::kFloat32) {
      return WriteAsFloats(value_, vectors, static_cast<float*>(task_.values) + first);
    }
  }
  WriteValues(vectors, first, [&](int v) { return value_[v]; });
}

template <typename T>
void BlockFolder<T>::Normalize(const Block& block) {
  if constexpr (std::is_floating_point_v<T>) {
    T scales[kBlockVectors];
    T divisors[kBlockVectors];
    for (int v = 0; v < block.vectors(); ++v) {
      const T norm = ScaledNorm<T>(op_, value_[v]);
      const T divisor = norm == 0 ? 1 : norm;
      divisors[v] = IsNan(norm) ? static_cast<T>(kNan) : divisor;
    }
    if (!IsScaled(op_)) return reader_.Divide(block, nullptr, divisors);
    std::copy_n(extra_, block.vectors(), scales);
    if (AllOnes(scales, block.vectors())) return reader_.Divide(block, nullptr, divisors);
    for (int v = 0; v < block.vectors(); ++v) {
      // Scaling a small term down could lose its bits, so only a norm out of range keeps a scale.
      if (std::isnormal(divisors[v] / scales[v])) {
        divisors[v] /= scales[v];
        scales[v] = 1;
      }
    }
    reader_.Divide(block, AllOnes(scales, block.vectors()) ? nullptr : scales, divisors);
  }
}

template class BlockFolder<float>;
template class BlockFolder<double>;
template class BlockFolder<int64_t>;

}  // namespace vecreduce::kernels::cpu
