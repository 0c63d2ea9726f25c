// The geometry of a column-major to row-major copy, for both backends.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "base/portable.h"
#include "kernels/core/materialize.h"

namespace vecreduce::kernels {

// Any rank is copied as a matrix, tile by tile. Rows run over the leading axes, counted so that
// neighbours are adjacent in the source; columns over the others, adjacent in the destination.
class Transposition {
 public:
  static constexpr int kTileElementsLog2 = 11;
  static constexpr int kTileElements = 1 << kTileElementsLog2;

  struct Tile {
    int64_t row;
    int64_t column;
    int rows;
    int columns;
  };

  Transposition() = default;

  // `task` transposes at least one element.
  explicit Transposition(const MaterializeTask& task) : shape_(task.shape), rank_(task.rank) {
    // The squarest matrix has the longest runs on both sides.
    int64_t rows = 1;
    for (int axis = 1; axis < rank_; ++axis) {
      rows *= shape_[axis - 1];
      if (std::min(rows, task.elements / rows) <= std::min(rows_, columns_)) continue;
      split_ = axis;
      rows_ = rows;
      columns_ = task.elements / rows;
    }
    // A tile is 32 by 64, or as narrow as the matrix and longer to make up for it.
    const int wide = std::max(6, kTileElementsLog2 - CeilLog2(rows_));
    tile_columns_log2_ = std::min(wide, CeilLog2(columns_));
  }

  VR_HOST_DEVICE int tile_columns_log2() const { return tile_columns_log2_; }
  VR_HOST_DEVICE int tile_rows_log2() const { return kTileElementsLog2 - tile_columns_log2_; }

  int64_t tiles() const { return CeilDiv(rows_, 1 << tile_rows_log2()) * tiles_across(); }

  VR_HOST_DEVICE Tile TileAt(int64_t index) const {
    const int64_t row = (index / tiles_across()) << tile_rows_log2();
    const int64_t column = (index % tiles_across()) << tile_columns_log2_;
    return {row, column, static_cast<int>(std::min<int64_t>(1 << tile_rows_log2(), rows_ - row)),
            static_cast<int>(std::min<int64_t>(1 << tile_columns_log2_, columns_ - column))};
  }

  // Element (row, column) is read from SourceOf(column) + row.
  VR_HOST_DEVICE int64_t SourceOf(int64_t column) const {
    int64_t reversed = 0;
    for (int axis = rank_ - 1; axis > split_; --axis) {
      reversed = (reversed + column % shape_[axis]) * shape_[axis - 1];
      column /= shape_[axis];
    }
    return (reversed + column) * rows_;
  }

  // It is written to DestinationOf(row) + column.
  VR_HOST_DEVICE int64_t DestinationOf(int64_t row) const {
    int64_t reversed = 0;
    for (int axis = 0; axis + 1 < split_; ++axis) {
      reversed = (reversed + row % shape_[axis]) * shape_[axis + 1];
      row /= shape_[axis];
    }
    return (reversed + row) * columns_;
  }

 private:
  VR_HOST_DEVICE int64_t tiles_across() const { return ((columns_ - 1) >> tile_columns_log2_) + 1; }

  std::array<int64_t, 8> shape_ = {};
  int rank_ = 0;
  int split_ = 0;  // the first axis of the columns
  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int tile_columns_log2_ = 0;
};

}  // namespace vecreduce::kernels
