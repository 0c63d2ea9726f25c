#include "kernels/cpu/segmented_block.h"

#include <algorithm>
#include <cstring>

#include "kernels/cpu/convert.h"

namespace vecreduce::kernels::cpu {
namespace {

constexpr int kPrefetchRows = 8;  // ahead of a gather

// Rows of a patch: all of the block's if it has several segments, and otherwise whole turns of the
// lanes that fit a buffer, and at most a leaf.
int PatchRows(const Block& block) {
  if (block.segments > 1) return block.rows();
  return std::min(kPieceTerms / block.width / kLanes * kLanes, kLeafTerms);
}

// Calls `visit` with parts of one segment's block that fit a buffer, and where each starts.
template <typename Function>
void ForEachStrip(const Block& block, Function visit) {
  for (int column = 0; column < block.width; column += kBufferedColumns) {
    Block strip = block;
    strip.first_column += column;
    strip.width = std::min(kBufferedColumns, block.width - column);
    visit(strip, column);
  }
}

template <typename T>
T Times(T a, T b) {
  return Merge(Op::kProduct, a, b);
}

}  // namespace

// The buffers are written before they are read, and clearing them would cost more than a small
// task does.
template <typename T>  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init)
BlockReader<T>::BlockReader(const SegmentedTask& task, DType accumulator)
    : task_(task),
      accumulator_(accumulator),
      loops_(ChooseSegmentedLoops<T>()),
      column_loops_(ChooseColumnLoops<T>()) {}

template <typename T>
void BlockReader<T>::Fold(const Block& block, Op op, Quantity quantity, const T* parameters,
                          Wide<T>* results) {
  if (task_.inner == 1) {
    return loops_[op].fold_rows(ReadRows(block, op, quantity, parameters), results, nullptr);
  }
  const bool at_once = IsPlain(quantity) || block.rows() * block.width <= kPieceTerms;
  if (at_once && block.longest <= ShortColumnRows(block.width)) {
    return FoldShortColumns(block, op, quantity, parameters, results);
  }
  if (IsPlain(quantity)) return FoldColumns(block, op, quantity, parameters, results);
  ForEachStrip(block, [&](const Block& strip, int first) {
    FoldColumns(strip, op, quantity, parameters ? parameters + first : nullptr, results + first);
  });
}

template <typename T>
void BlockReader<T>::FindExtremes(const Block& block, Op op, Wide<T>* values, Wide<T>* positions) {
  if (task_.inner == 1 && !task_.skip_nan) {
    const Rows<T> rows = ReadRows(block, op, Quantity::kTerm, nullptr);
    loops_[op].fold_rows(rows, values, positions);
    for (int v = 0; v < block.vectors(); ++v) {
      if (values[v] == 0) values[v] = rows.start(v)[static_cast<int>(positions[v])];
    }
    return;
  }
  T extremes[kBlockVectors];
  Fold(block, op, Quantity::kTerm, nullptr, values);
  std::copy_n(values, block.vectors(), extremes);
  Fold(block, Op::kMin, Quantity::kPositionOfMatch, extremes, positions);
  const int width = block.width;
  for (int s = 0, v = 0; s < block.segments; ++s) {
    for (int column = 0; column < width; ++column, ++v) {
      if (positions[v] >= block.rows() * width) {
        positions[v] = -1;
        continue;
      }
      const int row = static_cast<int>(positions[v]) / width;
      // Zeros of either sign tie, and the one to return is the first.
      if (values[v] == 0) values[v] = TermAt(block.first_row + row, block.first_column + column);
      positions[v] = row - block.bounds[s];
    }
  }
}

template <typename T>
template <typename Function>
void BlockReader<T>::WriteQuotients(int64_t first, int count, Function divide_into) {
  if (task_.dtype == kDTypeOf<T>) return divide_into(static_cast<T*>(task_.normalized) + first);
  divide_into(lanes_);
  WriteAs(lanes_, count, task_.normalized, task_.dtype, first);
}

template <typename T>
void BlockReader<T>::Divide(const Block& block, const T* scales, const T* divisors)
  requires std::is_floating_point_v<T>
{
  if (task_.inner == 1) {
    const Rows<T> rows =
        ReadRows(block, Op::kSum, scales ? Quantity::kScaledTerm : Quantity::kTerm, scales);
    return WriteQuotients(block.first_row, block.rows(),
                          [&](T* out) { loops_.divide_rows(rows, divisors, out); });
  }
  if (block.segments > 1 || (!scales && IsPlain(Quantity::kTerm))) {
    return DivideColumns(block, scales, divisors);
  }
  ForEachStrip(block, [&](const Block& strip, int first) {
    DivideColumns(strip, scales ? scales + first : nullptr, divisors + first);
  });
}

template <typename T>
void BlockReader<T>::DivideColumns(const Block& block, const T* scales, const T* divisors)
  requires std::is_floating_point_v<T>
{
  const Quantity quantity = scales ? Quantity::kScaledTerm : Quantity::kTerm;
  const int width = block.width;
  const int patch_rows = width > kBufferedColumns ? block.rows() : PatchRows(block);
  for (int begin = 0; begin < block.rows(); begin += patch_rows) {
    const Patch patch{block, begin, std::min(patch_rows, block.rows() - begin)};
    const Columns<T> columns = ReadColumns(patch, Op::kSum, quantity, scales);
    const auto divide = [&](int row, int count, const T* by) {
      WriteQuotients((block.first_row + begin + row) * task_.inner + block.first_column, count,
                     [&](T* out) {
                       loops_.divide_each(columns.terms + row * columns.stride, by, count, out);
                     });
    };
    if (width == task_.inner && width < kLanes) {  // rows too short for a register go together
      Spread(patch, divisors, divisors_);
      divide(0, patch.size(), divisors_);
      continue;
    }
    for (int row = 0, s = 0; row < patch.rows; ++row) {
      while (begin + row >= block.bounds[s + 1]) ++s;
      divide(row, width, divisors + s * width);
    }
  }
}

template <typename T>
Rows<T> BlockReader<T>::ReadRows(const Block& block, Op op, Quantity quantity,
                                 const T* parameters) {
  if (IsPlain(quantity) && block.first_row + block.rows() + kLanes <= task_.rows) {
    return {static_cast<const T*>(task_.input) + block.first_row, block.bounds, block.vectors(),
            block.longest, block.gap};
  }
  Stage({block, 0, block.rows()}, op, quantity, parameters);
  std::fill_n(terms_ + block.rows(), kLanes, T{0});
  return {terms_, block.bounds, block.vectors(), block.longest};
}

template <typename T>
Columns<T> BlockReader<T>::ReadColumns(const Patch& patch, Op op, Quantity quantity,
                                       const T* parameters) {
  if (IsPlain(quantity)) {
    const int64_t row = patch.block.first_row + patch.begin;
    return {static_cast<const T*>(task_.input) + row * task_.inner + patch.block.first_column,
            task_.inner, patch.rows, patch.width()};
  }
  Stage(patch, op, quantity, parameters);
  return {terms_, patch.width(), patch.rows, patch.width()};
}

template <typename T>
void BlockReader<T>::FoldShortColumns(const Block& block, Op op, Quantity quantity,
                                      const T* parameters, Wide<T>* results) {
  const Patch whole{block, 0, block.rows()};
  const bool padded =
      block.width >= kLanes || block.first_row + block.rows() + kLanes <= task_.rows;
  Columns<T> columns{terms_, block.width};
  if (padded && IsPlain(quantity)) {
    columns = ReadColumns(whole, op, quantity, parameters);
  } else {
    Stage(whole, op, quantity, parameters);
    std::fill_n(terms_ + whole.size(), kLanes, T{0});
  }
  column_loops_[op].fold_short(
      {columns.terms, columns.stride, block.width, block.bounds, block.segments}, lanes_);
  ReadAs(lanes_, kDTypeOf<T>, 0, block.vectors(), results);
}

// Keeps kLanes totals for every column, and so repeats the arithmetic of a row exactly.
template <typename T>
void BlockReader<T>::FoldColumns(const Block& block, Op op, Quantity quantity, const T* parameters,
                                 Wide<T>* results) {
  const int width = block.width;
  const int patch_rows = IsPlain(quantity) ? kLeafTerms : PatchRows(block);
  for (int leaf = 0; leaf < block.rows(); leaf += kLeafTerms) {
    const int end = std::min(leaf + kLeafTerms, block.rows());
    const int used = std::min(end - leaf, kLanes);
    std::fill_n(lanes_, used * width, IdentityOf<T>(op));
    for (int begin = leaf; begin < end; begin += patch_rows) {
      const Patch patch{block, begin, std::min(patch_rows, end - begin)};
      column_loops_[op].fold_into_lanes(ReadColumns(patch, op, quantity, parameters), lanes_);
    }
    MergeLanes(op, used, width);
    if (leaf == 0) {
      std::copy_n(lanes_, width, results);
    } else {
      for (int v = 0; v < width; ++v) results[v] = Merge<Wide<T>>(op, results[v], lanes_[v]);
    }
  }
}

// Lanes past `used` would hold the identity, which changes nothing.
template <typename T>
void BlockReader<T>::MergeLanes(Op op, int used, int width) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    if (used <= half) continue;
    column_loops_[MergeOf(op)].fold_into_lanes({lanes_ + half * width, width, used - half, width},
                                               lanes_);
    used = half;
  }
}

template <typename T>
T BlockReader<T>::TermAt(int64_t row, int64_t column) {
  constexpr int32_t kBounds[] = {0, 1};
  const Block element{row, column, 1, 1, kBounds, 1};
  Stage({element, 0, 1}, Op::kSum, Quantity::kTerm, nullptr);
  return terms_[0];
}

template <typename T>
bool BlockReader<T>::IsPlain(Quantity quantity) const {
  return quantity == Quantity::kTerm && task_.dtype == kDTypeOf<T> && !task_.weights &&
         !task_.skip_nan && !task_.order;
}

template <typename T>
void BlockReader<T>::Stage(const Patch& patch, Op op, Quantity quantity, const T* parameters) {
  const int size = patch.size();
  Gather(patch, task_.input, task_.dtype, terms_);
  if (quantity == Quantity::kTerm && !task_.weights && !task_.skip_nan) return;
  GatherWeights(patch);
  if (parameters) Spread(patch, parameters, parameters_);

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
  const bool nan_matches = !task_.skip_nan;
  const int first = patch.begin * patch.width();
  static_assert(kPieceTerms * kBufferedColumns <= 1 << std::numeric_limits<float>::digits);
  for (int i = 0; i < size; ++i) {
    const T term = Times(terms_[i], weights_[i]);
    const bool matches = (term == parameters_[i]) | (nan_matches & IsNan(term));
    const auto place = static_cast<T>(first + i);
    terms_[i] = matches ? place : identity;
  }
}

template <typename T>
void BlockReader<T>::Gather(const Patch& patch, const void* matrix, DType dtype, T* out) const {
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
void BlockReader<T>::GatherWeights(const Patch& patch) {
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
void BlockReader<T>::Spread(const Patch& patch, const T* parameters, T* out) {
  if (patch.begin > 0) return;  // a block's first patch is its largest, and serves the others
  const Block& block = patch.block;
  const int width = block.width;
  for (int s = 0; s < block.segments; ++s, parameters += width) {
    T* const begin = out + block.bounds[s] * width;
    T* const end = out + std::min(block.bounds[s + 1], patch.rows) * width;
    if (width == 1) {
      std::fill(begin, end, *parameters);
    } else if (width <
               kLanes) {  // a copy of a fixed size needs no call, and the next mends its spill
      for (T* row = begin; row != end; row += width)
        std::memcpy(row, parameters, sizeof(T) * kLanes);
    } else {
      for (T* row = begin; row != end; row += width) std::copy_n(parameters, width, row);
    }
  }
}

template class BlockReader<float>;
template class BlockReader<double>;
template class BlockReader<int64_t>;

}  // namespace vecreduce::kernels::cpu
