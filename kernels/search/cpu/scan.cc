// The scan of a sketch on the CPU. Queries lie across the lanes of a register and rows pass by one
// after another, so a cell's two greatest bounds are kept without a sum or a comparison across
// lanes.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/core/cpu/context.h"
#include "kernels/core/cpu/simd_targets.h"
#include "kernels/search/bounds.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/search/cpu/scan.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::HWY_NAMESPACE {
namespace {

constexpr int kRowsAtOnce = 4;
using RowBytes = const int8_t* [kRowsAtOnce];
using RowSums = int32_t[kRowsAtOnce];

// The bytes from `begin` on of some of a sketch's queries.
struct QueryBytes {
  const int8_t* first;
  int count;
  int pitch;
  int begin;

  int length() const { return pitch - begin; }
  const int8_t* operator[](int query) const { return first + query * pitch + begin; }
};

// Multiplies each query with each row in turn, in loops that the compiler vectorizes.
template <int kCount>
class PlainQueries {
 public:
  static constexpr int kLanes = kCount;

  explicit PlainQueries(const QueryBytes& queries)
      : length_(queries.length()), count_(queries.count) {
    for (int q = 0; q < count_; ++q)
      elements_.insert(elements_.end(), queries[q], queries[q] + length_);
  }

  HWY_INLINE void Multiply(const RowBytes& rows, const RowSums& /*row_sums*/,
                           int32_t (&products)[kRowsAtOnce][kLanes]) const {
    for (int q = 0; q < count_; ++q) {
      const int16_t* query = &elements_[q * length_];
      int32_t sums[kRowsAtOnce] = {};
      for (int i = 0; i < length_; ++i) {
        for (int r = 0; r < kRowsAtOnce; ++r)
          sums[r] += query[i] * static_cast<int16_t>(rows[r][i]);
      }
      for (int r = 0; r < kRowsAtOnce; ++r) products[r][q] = sums[r];
    }
  }

 private:
  const int length_;
  const int count_;
  std::vector<int16_t> elements_;
};

#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
namespace hn = hwy::HWY_NAMESPACE;

using Words = hn::ScalableTag<int32_t>;
using Register = hn::Vec<Words>;
constexpr int kRegisterLanes = hn::MaxLanes(Words());

// Adds to each lane of `sums` the four products of its bytes in `query` and `row`.
#if HWY_TARGET == HWY_AVX3
constexpr int kQueryBias = 128;  // the instruction takes one side unsigned
constexpr int kMostRegisters = 4;

// Highway 1.0 has no target with this instruction, so Launch looks for it.
HWY_INLINE Register AddProducts(Register sums, Register query, Register row) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(query.raw), "v"(row.raw));
  return sums;
}
#else
constexpr int kQueryBias = 0;
constexpr int kMostRegisters = 2;

// Sums of two products are saturated to 16 bits, which bytes within 127 of zero never reach.
HWY_INLINE Register AddProducts(Register sums, Register query, Register row) {
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(query.raw), _mm256_sign_epi8(row.raw, query.raw));
  return {_mm256_add_epi32(sums.raw, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))};
}
#endif

// Holds four bytes of every query side by side, then the next four.
template <int kRegisters>
class InterleavedQueries {
 public:
  static constexpr int kLanes = kRegisters * kRegisterLanes;

  explicit InterleavedQueries(const QueryBytes& queries) : words_(queries.length() / 4) {
    for (int q = 0; q < queries.count; ++q) {
      for (size_t w = 0; w < words_.size(); ++w) {
        uint32_t word = 0;
        std::memcpy(&word, queries[q] + 4 * w, 4);
        words_[w].lanes[q] = static_cast<int32_t>(word ^ (kQueryBias * 0x0101'0101U));
      }
    }
  }

  HWY_INLINE void Multiply(const RowBytes& rows, const RowSums& row_sums,
                           int32_t (&products)[kRowsAtOnce][kLanes]) const {
    const Words d;
    Register sums[kRowsAtOnce * kRegisters];
    HWY_UNROLL(16)
    for (int i = 0; i < kRowsAtOnce * kRegisters; ++i) {
      sums[i] = hn::Set(d, -kQueryBias * row_sums[i / kRegisters]);
    }
    for (size_t w = 0; w < words_.size(); ++w) {
      HWY_UNROLL(16)
      for (int i = 0; i < kRowsAtOnce * kRegisters; ++i) {
        int32_t word = 0;
        std::memcpy(&word, rows[i / kRegisters] + 4 * w, 4);
        const Register query = hn::Load(d, words_[w].lanes + i % kRegisters * kRegisterLanes);
        sums[i] = AddProducts(sums[i], query, hn::Set(d, word));
      }
    }
    HWY_UNROLL(16)
    for (int i = 0; i < kRowsAtOnce * kRegisters; ++i) {
      hn::StoreU(sums[i], d, products[i / kRegisters] + i % kRegisters * kRegisterLanes);
    }
  }

 private:
  struct alignas(64) Word {
    int32_t lanes[kLanes];
  };
  std::vector<Word> words_;
};

using SomeQueries = InterleavedQueries<1>;
using ManyQueries = InterleavedQueries<kMostRegisters>;
#else
using SomeQueries = PlainQueries<4>;
using ManyQueries = PlainQueries<16>;
#endif

// Multiplies rows of one digit or two.
template <typename Block>
class Multiplier {
 public:
  using Products = int32_t[kRowsAtOnce][Block::kLanes];

  Multiplier(const Sketch<QueryTerms>& sketch, Interval queries)
      : low_bytes_((sketch.digits - 1) * sketch.digit_pitch()),
        high_(Bytes(sketch, queries, low_bytes_)),
        whole_(Bytes(sketch, queries, low_bytes_ > 0 ? 0 : sketch.digit_pitch())) {}

  HWY_INLINE void Multiply(const RowBytes& rows, const RowTerms* terms, Products& products) {
    RowSums sums;
    for (int r = 0; r < kRowsAtOnce; ++r) sums[r] = terms[r].sum;
    high_.Multiply(rows, sums, products);
    if (low_bytes_ == 0) return;
    for (int r = 0; r < kRowsAtOnce; ++r) {
      sums[r] = std::accumulate(rows[r] + low_bytes_, rows[r] + 2 * low_bytes_, sums[r]);
    }
    whole_.Multiply(rows, sums, crossed_);
    for (int r = 0; r < kRowsAtOnce; ++r) {
      for (int q = 0; q < Block::kLanes; ++q) products[r][q] += Carried(crossed_[r][q]);
    }
  }

 private:
  static QueryBytes Bytes(const Sketch<QueryTerms>& sketch, Interval queries, int begin) {
    return {sketch.bytes + queries.begin * sketch.pitch, static_cast<int>(queries.size()),
            static_cast<int>(sketch.pitch), begin};
  }

  const int low_bytes_;
  const Block high_;
  const Block whole_;  // empty with one digit
  Products crossed_ = {};
};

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

void Launch(const ScanSketch& args, cpu::Context& context) {
  // A turn's rows stay in the second cache while its queries take their turns.
  constexpr int64_t kTurnBytes = 384 << 10;
  constexpr int64_t kTurnQueries = 256;
  const int64_t tiles = CeilDiv(args.columns.count, kTileRows);
  const int64_t turn_tiles = CeilDiv(kTurnBytes, args.sketch.pitch * kTileRows);
  const int64_t across = CeilDiv(args.query_count, kTurnQueries);
  auto* scan = HWY_DYNAMIC_DISPATCH(ScanPart);
#if HWY_TARGETS & HWY_AVX3
  if (__builtin_cpu_supports("avx512bw") && !__builtin_cpu_supports("avx512vnni")) {
    scan = N_AVX2::ScanPart;
  }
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
