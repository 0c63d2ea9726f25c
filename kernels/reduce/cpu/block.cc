#include "kernels/reduce/cpu/block.h"

#include <cstring>

#include "kernels/core/cpu/convert.h"

namespace vecreduce::kernels::cpu {

Loop LoopOf(const SegmentedTask& task, DType accumulator) {
  return !task.skip_nan && IsFloat(accumulator) ? TraitsOf(task.fold)->loop : Loop::kNone;
}

bool FoldsInPlace(const SegmentedTask& task, DType accumulator) {
  return LoopOf(task, accumulator) != Loop::kNone && task.dtype == accumulator && !task.order &&
         !task.weights;
}

// The buffers are written before they are read, and clearing them would cost more than a small
// task does.
template <typename T>
BlockReader<T>::BlockReader(const SegmentedTask& task) : task_(task) {}

template <typename T>
typename BlockReader<T>::Elements BlockReader<T>::Read(const Block& part) {
  const int size = part.rows() * part.width;
  const bool has_rests = std::is_floating_point_v<T> && task_.dtype == DType::kInt64;
  if (has_rests) {
    int64_t integers[kCapacity];
    Gather(part, task_.input, task_.dtype, integers);
    for (int i = 0; i < size; ++i) {
      const auto element = reduce::Element<T>::Of(i, integers[i]);
      values_[i] = element.value;
      spare_[i] = element.rest;
    }
  } else {
    Gather(part, task_.input, task_.dtype, values_);
  }
  const bool plain = task_.all_count_once() && !has_rests;
  if (!plain) GatherWeights(part);
  return {values_, plain ? nullptr : weights_, has_rests ? spare_ : nullptr};
}

template <typename T>
void BlockReader<T>::Fold(const Block& block, Loop loop, double* totals, double* positions)
  requires std::is_floating_point_v<T>
{
  if (task_.inner == 1) {
    const RowVectors<T> rows{Terms(block).terms, block.bounds, block.segments, block.longest,
                             block.gap};
    ChooseRowLoops<T>().fold(loop, rows, totals, positions);
    for (int v = 0; positions && v < rows.count; ++v) {  // of zeros that tie, the first's sign
      if (totals[v] == 0) totals[v] = rows.start(v)[static_cast<int>(positions[v])];
    }
    return;
  }
  const ColumnLoop<T> fold = ChooseColumnLoop<T>();
  block.ForEachPart([&](const Block& part, int earlier) {
    if (earlier == 0) return fold(loop, Terms(part), totals, positions);
    double later[kBlockVectors];
    double later_positions[kBlockVectors];
    fold(loop, Terms(part), later, positions ? later_positions : nullptr);
    for (int v = 0; v < part.width; ++v) {
      if (positions && Beats(loop, later[v], totals[v]))
        positions[v] = earlier + later_positions[v];
      totals[v] = Merge(loop, totals[v], later[v]);
    }
  });
}

template <typename T>
void BlockReader<T>::Divide(const Block& block, const T* divisors)
  requires std::is_floating_point_v<T>
{
  const RowLoops<T>& loops = ChooseRowLoops<T>();
  // Has `divide_into` make `count` elements of `normalized`, from the start of a row on.
  const auto write = [&](int64_t row, int count, const auto& divide_into) {
    const int64_t first = row * task_.inner + block.first_column;
    if (task_.dtype == kDTypeOf<T>) return divide_into(static_cast<T*>(task_.normalized) + first);
    divide_into(spare_);
    WriteAs(spare_, count, task_.normalized, task_.dtype, first);
  };
  if (task_.inner == 1) {
    const RowVectors<T> rows{Terms(block).terms, block.bounds, block.segments, block.longest};
    return write(block.first_row, block.rows(),
                 [&](T* out) { loops.divide_rows(rows, divisors, out); });
  }
  const int width = block.width;
  const bool together = width == task_.inner && width < kLanes;  // too short for a register
  block.ForEachPart([&](const Block& part, int earlier) {
    const Columns<T> columns = Terms(part);
    const auto divide = [&](int row, int count, const T* by) {
      const T* terms = columns.terms + row * columns.stride;
      write(part.first_row + row, count, [&](T* out) { loops.divide_each(terms, by, count, out); });
    };
    for (int s = 0; s < part.segments && !(together && earlier > 0); ++s) {
      for (int row = part.bounds[s]; row < part.bounds[s + 1]; ++row) {
        if (together) {
          // A copy of a fixed size needs no call, and the next row overwrites what it spills.
          std::memcpy(divisors_ + row * width, divisors + s * width, sizeof(T) * kLanes);
        } else {
          divide(row, width, divisors + s * width);
        }
      }
    }
    if (together) divide(0, part.rows() * width, divisors_);
  });
}

// What follows the terms is as the loops need it.
template <typename T>
Columns<T> BlockReader<T>::Terms(const Block& part) {
  const bool padded = part.width >= kLanes || part.first_row + part.rows() + kLanes <= task_.rows;
  if (padded && task_.dtype == kDTypeOf<T> && !task_.weights && !task_.order) {
    const T* terms = static_cast<const T*>(task_.input) + part.first_row * task_.inner;
    return {terms + part.first_column, task_.inner, part.width, part.bounds, part.segments};
  }
  const int size = part.rows() * part.width;
  Gather(part, task_.input, task_.dtype, values_);
  if (task_.weights) {
    GatherWeights(part);
    for (int i = 0; i < size; ++i) values_[i] *= weights_[i];
  }
  std::fill_n(values_ + size, kLanes, T{0});
  return {values_, part.width, part.width, part.bounds, part.segments};
}

template <typename T>
template <typename Out>
void BlockReader<T>::Gather(const Block& part, const void* matrix, DType dtype, Out* out) const {
  constexpr int kRowsAhead = 8;
  if (part.width == task_.inner && !task_.order) {
    return ReadAs(matrix, dtype, part.first_row * task_.inner, part.rows() * part.width, out);
  }
  const auto start_of = [&](int64_t row) {
    return SourceRow(std::min(part.first_row + row, task_.rows - 1)) * task_.inner +
           part.first_column;
  };
  const int size = SizeOf(dtype);
  for (int row = 0; row < part.rows(); ++row, out += part.width) {
    const auto* upcoming = static_cast<const char*>(matrix) + start_of(row + kRowsAhead) * size;
    for (int at = 0; at < part.width * size; at += 64) __builtin_prefetch(upcoming + at);
    ReadAs(matrix, dtype, start_of(row), part.width, out);
  }
}

template <typename T>
void BlockReader<T>::GatherWeights(const Block& part) {
  using Weights = SegmentedTask::Weights;
  const auto* weights = static_cast<const T*>(task_.weights);
  if (!weights) {
    std::fill_n(weights_, part.rows() * part.width, T{1});
  } else if (task_.weights_layout == Weights::kPerElement) {
    Gather(part, weights, kDTypeOf<T>, weights_);
  } else {
    // One weight for each row, read in runs of consecutive ones.
    const int64_t period = task_.weights_layout == Weights::kPerRow ? task_.rows : task_.length;
    for (int64_t row = 0; row < part.rows();) {
      const int64_t first = SourceRow(part.first_row + row) % period;
      const int64_t run = task_.order ? 1 : std::min(part.rows() - row, period - first);
      std::copy_n(weights + first, run, weights_ + row);
      row += run;
    }
    for (int row = part.rows() - 1; part.width > 1 && row >= 0; --row) {
      std::fill_n(weights_ + row * part.width, part.width, T{weights_[row]});
    }
  }
}

template class BlockReader<float>;
template class BlockReader<double>;
template class BlockReader<int64_t>;

}  // namespace vecreduce::kernels::cpu
