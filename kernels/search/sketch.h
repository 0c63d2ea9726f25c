// A sketch is a matrix in one or two bytes an element, with enough beside each row to bound its
// score with any query. A search scans the sketch, and gives exact scores only to the rows that the
// bounds cannot rule out. bounds.h has the arithmetic, and docs/search.md the proof.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portable.h"
#include "kernels/core/context.h"
#include "kernels/score/metric.h"
#include "kernels/score/pairwise.h"
#include "kernels/search/queries.h"

namespace vecreduce::kernels {

// Products of bytes fit 32 bits up to this width, and rows are numbered in 31.
inline constexpr int64_t kMaxSketchWidth = 65'536;
inline constexpr int64_t kMaxSketchRows = (int64_t{1} << 31) - 1;

// A scan takes this many rows at a time. Its windows and bitmaps come in whole tiles.
inline constexpr int kTileRows = 256;

// The bytes that one digit of all a vector's elements takes. Zeros fill what the elements leave.
VR_HOST_DEVICE constexpr int64_t SketchPitch(int64_t width) { return RoundUp(width, 32); }

// An element is a high digit, and in a fine sketch also a low one that counts this much less.
inline constexpr int kDigitBase = 256;

struct alignas(16) RowTerms {
  float step;   // what 1 stands for in its high digits
  float slack;  // how much rounding to bytes may have hidden
  float bias;   // the part of its closeness that no query changes
  int32_t sum;  // of its high digits, for processors that multiply them by unsigned ones
};

// What a scan needs of a query.
struct alignas(16) ScanTerms {
  float slack;
  float weight;  // of a row's bias
  union {
    const uint64_t* allowed;  // for cells: as in Search
    float bar;                // for marks: that of its threshold
  };
};

struct QueryTerms : ScanTerms {
  double scale;   // the inverse of its step, or 0 if the query has no bounds
  double offset;  // the part of its closeness that no row changes
};

// With two digits, a row has its high ones first and a query its low ones. The product of the two
// whole vectors is then that of each one's high digits with the other's low ones.
template <typename Terms>
struct Sketch {
  int8_t* bytes = nullptr;
  Terms* terms = nullptr;
  int64_t pitch = 0;  // from one vector to the next
  int digits = 1;
  // For queries of one digit on a CPU: whether they take larger steps, as cpu/coarse.h describes.
  bool coarse = false;

  static constexpr int64_t BytesPerVector(int64_t width, int digits) {
    return digits * SketchPitch(width) + int64_t{sizeof(Terms)};
  }
  // In `capacity` times BytesPerVector of memory.
  static Sketch In(std::byte* memory, int64_t capacity, int64_t width, int digits) {
    const int64_t pitch = digits * SketchPitch(width);
    return {reinterpret_cast<int8_t*>(memory), reinterpret_cast<Terms*>(memory + capacity * pitch),
            pitch, digits};
  }

  VR_HOST_DEVICE int digit_pitch() const { return static_cast<int>(pitch) >> (digits - 1); }
};

// Rows and queries are sketched as their differences from a centre. Any centre gives right bounds
// if they share it, and one amid the rows gives tight ones.
struct Frame {
  DotForm form = DotForm::kNone;
  float* centre = nullptr;  // [pitch]
};

// Writes the frame's centre, from a sample of the rows, of which there is at least one.
struct FindCentre {
  Frame frame;
  Rows corpus;
};

struct SketchRows {
  Frame frame;
  Rows corpus;
  Numbers rows;
  Sketch<RowTerms> sketch;
  bool packed = false;  // whether the i-th of `rows` goes to place i, instead of its own
};

struct SketchQueries {
  Frame frame;
  Queries queries;
  DType dtype;  // of them all
  Sketch<QueryTerms> sketch;
  bool all_allowed = false;  // whether the scan's columns leave out what the bitmaps do
  bool for_marks = false;
};

// The two greatest bounds among some neighbouring columns of a scan. The low byte of `first` is
// its column's place in the tile.
struct alignas(8) Cell {
  float first;
  float second;
};

// A line of cells for each query, tile after tile. Within a tile they come in any order.
struct Cells {
  static constexpr int kMinColumns = 2;

  Cell* data = nullptr;
  int64_t tiles = 0;
  int columns = kTileRows;  // in each cell: a power of two from kMinColumns to kTileRows

  VR_HOST_DEVICE int per_tile() const { return kTileRows >> CeilLog2(columns); }
  VR_HOST_DEVICE int64_t per_query() const { return tiles * per_tile(); }
  VR_HOST_DEVICE Cell* Of(int64_t query) const { return data + query * per_query(); }
};

// A line of bits for each query: one for each column, which says that its bound reaches the bar.
struct Marks {
  static constexpr int kTileWords = kTileRows / 64;

  uint64_t* data = nullptr;
  int64_t tiles = 0;

  VR_HOST_DEVICE int64_t per_query() const { return tiles * kTileWords; }
  VR_HOST_DEVICE uint64_t* Of(int64_t query) const { return data + query * per_query(); }
};

// Bounds every query with every column of a window, and writes either the window's cells or its
// marks. In cells, columns that a query's bitmap leaves out do not count.
struct ScanSketch {
  Sketch<QueryTerms> queries;
  int64_t query_count = 0;
  Sketch<RowTerms> sketch;
  Numbers columns;  // places in `sketch`
  int64_t first_tile = 0;
  Cells cells;
  Marks marks;
  bool portable = false;  // for tests: leaves Hopper's own instructions unused
};

void Launch(const FindCentre& args, cpu::Context& context);
void Launch(const FindCentre& args, cuda::Context& context);
void Launch(const SketchRows& args, cpu::Context& context);
void Launch(const SketchRows& args, cuda::Context& context);
void Launch(const SketchQueries& args, cpu::Context& context);
void Launch(const SketchQueries& args, cuda::Context& context);
void Launch(const ScanSketch& args, cpu::Context& context);
void Launch(const ScanSketch& args, cuda::Context& context);

}  // namespace vecreduce::kernels
