// Which rows of a snapshot a call is about.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "kernels/filter/filter.h"
#include "server/device/workspace.h"
#include "server/table/snapshot.h"

namespace vecreduce::table {

// The live rows of `table` that pass all the steps. api::DecodeCondition makes one of a condition,
// and `Filter{table}` stands for all live rows.
struct Filter {
  Pin table;
  std::vector<kernels::FilterStep> steps;
  std::vector<uint64_t> words;  // the lists and bitmaps of the steps

  // Each of these keeps fewer rows. `column` is one of the table's.
  void RequireValue(const Column& column);
  // Of integers, numbers, booleans or timestamps. NaN counts as zero.
  void RequireNonzero(const Column& column);
  // Keeps the rows whose kernels::FilterKey is from `first` to `first + extent`.
  void RequireInterval(const Column& column, uint64_t first, uint64_t extent);
  // Keeps the rows whose key is one of `keys`, or if `negated` the others.
  void RequireOneOf(const Column& column, std::vector<uint64_t> keys, bool negated);

  bool KeepsEveryRow() const { return steps.empty() && table->live_rows == table->rows; }
  // Its own memory.
  int64_t bytes() const {
    return std::ssize(steps) * int64_t{sizeof(kernels::FilterStep)} + std::ssize(words) * 8;
  }
  // Roughly what evaluating it adds to a batch, as in batch::Demand.
  int64_t work_bytes() const;
};

// A test of `column` that fails where it has no value. The caller fills in `first` and `extent`.
kernels::FilterStep StepOn(const Column& column, kernels::FilterStep::Kind kind);

// A bitmap to be made: a bit for each row, laid out as kernels::Bitmap.
struct WantedBitmap {
  const Filter* filter;
  int64_t rows;              // those of the filter's table or more. The further ones get zeros
  uint32_t* bits = nullptr;  // the answer, in scratch
};

// Enqueues one launch for all. Equal filters share their bitmap.
void MakeBitmaps(device::Workspace& workspace, std::span<WantedBitmap> wanted);

// These two may wait for the device, so call them through Store::OnDevice. They take a bit of
// memory for each row of the table, on the device and on the host.
int64_t CountRows(device::Workspace& workspace, const Filter& filter);
// The first `limit` of the rows from row `first` on, rising.
std::vector<int64_t> ListRows(device::Workspace& workspace, const Filter& filter, int64_t first = 0,
                              int64_t limit = std::numeric_limits<int64_t>::max());

}  // namespace vecreduce::table
