// The scan of a sketch on the CPU. Queries lie across the lanes of a register and rows pass by one
// after another, so a cell's two greatest bounds are kept without a sum or a comparison across
// lanes.
#include <algorithm>

#include "kernels/core/cpu/context.h"
#include "kernels/core/cpu/simd_targets.h"
#include "kernels/search/bounds.h"
#include "kernels/search/cpu/coarse.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/search/cpu/scan.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/search/cpu/multiply_inl.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::HWY_NAMESPACE {
namespace {

// Takes the products of up to kLanes queries with the columns of whole tiles, in order. Begin comes
// before every 32 columns, Add for each that exists, and End after every two.
template <int kLanes>
class Writer {
 protected:
  Writer(const ScanSketch& args, Interval queries)
      : terms_(args.queries.terms + queries.begin), count_(static_cast<int>(queries.size())) {
    for (int q = 0; q < count_; ++q) {
      slacks_[q] = terms_[q].slack;
      weights_[q] = terms_[q].weight;
    }
  }

  const QueryTerms* const terms_;
  const int count_;
  alignas(64) float slacks_[kLanes] = {};
  alignas(64) float weights_[kLanes] = {};
};

template <int kLanes>
class CellWriter : Writer<kLanes> {
 public:
  CellWriter(const ScanSketch& args, Interval queries)
      : Writer<kLanes>(args, queries), cells_(args.cells), to_(cells_.Of(queries.begin)) {
    Clear();
  }

  HWY_INLINE void Begin(int64_t column) {
    for (int q = 0; q < this->count_; ++q) {
      const uint64_t* bits = this->terms_[q].allowed;
      allowed_[q] = bits ? static_cast<uint32_t>(bits[column / 64] >> (column % 64)) : ~0U;
    }
  }

  // No bound is NaN, so the comparisons compile to the plain instructions.
  HWY_INLINE void Add(uint32_t place, const int32_t* products, const RowTerms& row) {
    for (int q = 0; q < kLanes; ++q) {
      float bound = WithPlace(Bound(products[q], row, this->slacks_[q], this->weights_[q]), place);
      bound = (allowed_[q] & (1U << place % 32)) != 0 ? bound : kNoBound;
      const float lesser = first_[q] < bound ? first_[q] : bound;
      second_[q] = second_[q] > lesser ? second_[q] : lesser;
      first_[q] = first_[q] > bound ? first_[q] : bound;
    }
  }

  HWY_INLINE void End(int64_t column) {
    if (((column + 1) & (cells_.columns - 1)) != 0) return;
    Cell* cell = to_ + (column >> CeilLog2(cells_.columns));
    const int64_t line = cells_.per_query();
    for (int q = 0; q < this->count_; ++q) cell[q * line] = {first_[q], second_[q]};
    Clear();
  }

 private:
  HWY_INLINE void Clear() {
    std::fill_n(first_, kLanes, kNoBound);
    std::fill_n(second_, kLanes, kNoBound);
  }

  const Cells cells_;
  Cell* const to_;
  alignas(64) uint32_t allowed_[kLanes] = {};
  alignas(64) float first_[kLanes];
  alignas(64) float second_[kLanes];
};

template <int kLanes>
class MarkWriter : Writer<kLanes> {
 public:
  MarkWriter(const ScanSketch& args, Interval queries)
      : Writer<kLanes>(args, queries), marks_(args.marks), to_(marks_.Of(queries.begin)) {
    for (int q = 0; q < this->count_; ++q) bars_[q] = this->terms_[q].bar;
  }

  HWY_INLINE void Begin(int64_t /*column*/) { std::fill_n(bits_, kLanes, 0); }

  HWY_INLINE void Add(uint32_t place, const int32_t* products, const RowTerms& row) {
    for (int q = 0; q < kLanes; ++q) {
      const float above = Bound(products[q], row, this->slacks_[q], this->weights_[q], bars_[q]);
      bits_[q] |= above >= 0 ? 1U << place % 32 : 0;
    }
  }

  HWY_INLINE void End(int64_t column) {
    if (column % 32 != 31) return;
    for (int q = 0; q < this->count_; ++q) {
      uint64_t& word = to_[q * marks_.per_query() + column / 64];
      word = column % 64 < 32 ? bits_[q] : word | uint64_t{bits_[q]} << 32;
    }
  }

 private:
  const Marks marks_;
  uint64_t* const to_;
  alignas(64) float bars_[kLanes] = {};
  alignas(64) uint32_t bits_[kLanes] = {};
};

// Scans `tiles` for up to Block::kLanes queries.
template <typename Block, template <int> typename Output>
void ScanTiles(const ScanSketch& args, Interval queries, Interval tiles) {
  const int pitch = static_cast<int>(args.sketch.pitch);
  Multiplier<Block> multiplier(args.queries, queries);
  Output<Block::kLanes> output(args, queries);
  const int64_t end = args.columns.count;
  const int64_t ahead = RoundUp(CeilDiv(4096, pitch), kRowsAtOnce);
  const auto place_of = [&](int64_t column) { return args.columns[std::min(column, end - 1)]; };
  int32_t products[kRowsAtOnce][Block::kLanes] = {};
  RowTerms terms[kRowsAtOnce];
  for (int64_t column = tiles.begin * kTileRows; column < tiles.end * kTileRows;
       column += kRowsAtOnce) {
    const int64_t whole_column = args.first_tile * kTileRows + column;
    if (column % 32 == 0) output.Begin(whole_column);
    if (column < end) {
      RowBytes rows;
      for (int r = 0; r < kRowsAtOnce; ++r) {
        rows[r] = args.sketch.bytes + place_of(column + r) * pitch;
        terms[r] = args.sketch.terms[place_of(column + r)];
        const int8_t* later = args.sketch.bytes + place_of(column + r + ahead) * pitch;
        for (int i = 0; i < pitch; i += 64) __builtin_prefetch(later + i);
      }
      multiplier.Multiply(rows, terms, products);
    }
    HWY_UNROLL(4)
    for (int r = 0; r < kRowsAtOnce; ++r) {
      const auto place = static_cast<uint32_t>(column & kPlaceBits) + r;
      if (column + r < end) output.Add(place, products[r], terms[r]);
      if ((r + 1) % Cells::kMinColumns == 0) output.End(whole_column + r);
    }
  }
}

}  // namespace

bool MultipliesWithAvx2() {
#if HWY_TARGET == HWY_AVX3
  return !__builtin_cpu_supports("avx512vnni");
#else
  return HWY_TARGET == HWY_AVX2;
#endif
}

void ScanPart(const ScanSketch& args, Interval queries, Interval tiles) {
  while (queries.size() > 0) {
    const auto scan = [&]<typename Block>() HWY_ATTR {
      const int64_t end = std::min(queries.begin + Block::kLanes, queries.end);
      const auto way =
          args.marks.data ? ScanTiles<Block, MarkWriter> : ScanTiles<Block, CellWriter>;
      way(args, {queries.begin, end}, tiles);
      queries.begin = end;
    };
    if (queries.size() == 1) {
      scan.operator()<PlainQueries<1>>();
#if HWY_TARGET == HWY_AVX2
    } else if (args.queries.coarse && 2 * queries.size() > ManyCoarseQueries::kLanes) {
      scan.operator()<ManyCoarseQueries>();
#endif
    } else if (2 * queries.size() <= ManyQueries::kLanes) {
      scan.operator()<SomeQueries>();
    } else {
      scan.operator()<ManyQueries>();
    }
  }
}

}  // namespace vecreduce::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels {

HWY_EXPORT(ScanPart);
HWY_EXPORT(MultipliesWithAvx2);

bool cpu::FavoursCoarseQueries() { return HWY_DYNAMIC_DISPATCH(MultipliesWithAvx2)(); }

void Launch(const ScanSketch& args, cpu::Context& context) {
  // A turn's rows stay in the second cache while its queries take their turns.
  constexpr int64_t kTurnBytes = 384 << 10;
  constexpr int64_t kTurnQueries = 256;
  const int64_t tiles = CeilDiv(args.columns.count, kTileRows);
  const int64_t turn_tiles = CeilDiv(kTurnBytes, args.sketch.pitch * kTileRows);
  const int64_t across = CeilDiv(args.query_count, kTurnQueries);
  auto* scan = HWY_DYNAMIC_DISPATCH(ScanPart);
#if HWY_TARGETS & HWY_AVX2
  if (cpu::FavoursCoarseQueries()) scan = N_AVX2::ScanPart;
#elif HWY_TARGETS & HWY_AVX3
#error "Processors without VNNI need the AVX2 loops. Build without -march for AVX-512."
#endif
  context.Start(CeilDiv(tiles, turn_tiles) * across, [&](int64_t turn, int /*worker*/) {
    const int64_t query = turn % across * kTurnQueries;
    const int64_t tile = turn / across * turn_tiles;
    scan(args, {query, std::min(query + kTurnQueries, args.query_count)},
         {tile, std::min(tile + turn_tiles, tiles)});
  });
}

}  // namespace vecreduce::kernels
#endif
