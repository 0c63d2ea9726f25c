#include "kernels/reduce/cpu/block.h"

#include <algorithm>

#include "kernels/core/cpu/convert.h"

namespace vecreduce::kernels::cpu {
namespace {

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

}  // namespace

template <typename T>  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): as in Stager
BlockReader<T>::BlockReader(const SegmentedTask& task, DType accumulator)
    : task_(task),
      loops_(ChooseSegmentedLoops<T>()),
      column_loops_(ChooseColumnLoops<T>()),
      stager_(task, accumulator) {}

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
  if (task_.skip_nan) return FindExtremesSkippingNan(block, op, values, positions);
  if (task_.inner > 1) return FindExtremesOfColumns(block, op, values, positions);
  const Rows<T> rows = ReadRows(block, op, Quantity::kTerm, nullptr);
  loops_[op].fold_rows(rows, values, positions);
  for (int v = 0; v < block.vectors(); ++v) {
    if (values[v] == 0) values[v] = rows.start(v)[static_cast<int>(positions[v])];
  }
}

template <typename T>
void BlockReader<T>::FindExtremesOfColumns(const Block& block, Op op, Wide<T>* values,
                                           Wide<T>* positions) {
  T* const rows = lanes_ + kBlockVectors + kLanes;
  const bool in_place = IsPlain(Quantity::kTerm) && IsPadded(block);
  const int patch_rows = in_place ? block.rows() : PatchRows(block);
  int begin = 0;
  do {
    const Patch patch{block, begin, std::min(patch_rows, block.rows() - begin)};
    const Columns<T> columns = in_place ? ReadColumns(patch, op, Quantity::kTerm, nullptr)
                                        : StageColumns(patch, op, Quantity::kTerm, nullptr);
    const int32_t part[] = {0, patch.rows};
    column_loops_[op].locate({columns.terms, columns.stride, block.width,
                              block.segments > 1 ? block.bounds : part, block.segments},
                             begin, lanes_, rows);
  } while ((begin += patch_rows) < block.rows());
  ReadAs(lanes_, kDTypeOf<T>, 0, block.vectors(), values);
  ReadAs(rows, kDTypeOf<T>, 0, block.vectors(), positions);
}

// A skipped element is staged as the identity, which a real one may equal, so a second pass over
// the elements themselves finds the position.
template <typename T>
void BlockReader<T>::FindExtremesSkippingNan(const Block& block, Op op, Wide<T>* values,
                                             Wide<T>* positions) {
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
      Stager<T>::Spread(patch, divisors, divisors_);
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
  const T* terms = stager_.Stage({block, 0, block.rows()}, op, quantity, parameters);
  return {terms, block.bounds, block.vectors(), block.longest};
}

template <typename T>
Columns<T> BlockReader<T>::ReadColumns(const Patch& patch, Op op, Quantity quantity,
                                       const T* parameters) {
  if (IsPlain(quantity)) {
    const int64_t row = patch.block.first_row + patch.begin;
    return {static_cast<const T*>(task_.input) + row * task_.inner + patch.block.first_column,
            task_.inner, patch.rows, patch.width()};
  }
  return StageColumns(patch, op, quantity, parameters);
}

template <typename T>
Columns<T> BlockReader<T>::StageColumns(const Patch& patch, Op op, Quantity quantity,
                                        const T* parameters) {
  return {stager_.Stage(patch, op, quantity, parameters), patch.width(), patch.rows, patch.width()};
}

template <typename T>
void BlockReader<T>::FoldShortColumns(const Block& block, Op op, Quantity quantity,
                                      const T* parameters, Wide<T>* results) {
  const Patch whole{block, 0, block.rows()};
  const Columns<T> columns = IsPadded(block) ? ReadColumns(whole, op, quantity, parameters)
                                             : StageColumns(whole, op, quantity, parameters);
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
  return *stager_.Stage({element, 0, 1}, Op::kSum, Quantity::kTerm, nullptr);
}

template <typename T>
bool BlockReader<T>::IsPlain(Quantity quantity) const {
  return quantity == Quantity::kTerm && task_.dtype == kDTypeOf<T> && !task_.weights &&
         !task_.skip_nan && !task_.order;
}

template <typename T>
bool BlockReader<T>::IsPadded(const Block& block) const {
  return block.width >= kLanes || block.first_row + block.rows() + kLanes <= task_.rows;
}

template class BlockReader<float>;
template class BlockReader<double>;
template class BlockReader<int64_t>;

}  // namespace vecreduce::kernels::cpu
