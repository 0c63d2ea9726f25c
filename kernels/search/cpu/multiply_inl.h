// Multiplies a block of a sketch's queries with a few of its rows at a time.
// Highway includes this once for each instruction set, hence the guard that toggles.
#if defined(VR_SEARCH_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef VR_SEARCH_MULTIPLY_INL_H
#undef VR_SEARCH_MULTIPLY_INL_H
#else
#define VR_SEARCH_MULTIPLY_INL_H
#endif

#include <cstring>
#include <numeric>
#include <vector>

#include "hwy/highway.h"
#include "kernels/search/bounds.h"
#include "kernels/search/cpu/coarse.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::HWY_NAMESPACE {

inline constexpr int kRowsAtOnce = 4;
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
inline constexpr int kRegisterLanes = hn::MaxLanes(Words());

// Adds to each lane of `sums` the four products of its bytes in `query` and `row`.
#if HWY_TARGET == HWY_AVX3
inline constexpr int kQueryBias = 128;  // the instruction takes one side unsigned
inline constexpr int kMostRegisters = 4;

// Highway 1.0 has no target with this instruction, so the scan looks for it.
HWY_INLINE Register AddProducts(Register sums, Register query, Register row) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(query.raw), "v"(row.raw));
  return sums;
}
#else
inline constexpr int kQueryBias = 0;
inline constexpr int kMostRegisters = 2;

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

#if HWY_TARGET == HWY_AVX2
// Each half of a lane sums the products of one chunk, in 16 bits. Rows are the unsigned side.
class ManyCoarseQueries {
 public:
  static constexpr int kRegisters = 4;
  static constexpr int kLanes = kRegisters * kRegisterLanes;

  explicit ManyCoarseQueries(const QueryBytes& queries)
      : words_(queries.length() / 4), rows_(kRowsAtOnce * words_.size()) {
    for (int q = 0; q < queries.count; ++q) {
      Arrange(queries[q], 0, rows_.data());
      for (size_t w = 0; w < words_.size(); ++w) words_[w].lanes[q] = rows_[w];
      starts_.lanes[q] = -kRowBias * std::accumulate(queries[q], queries[q] + queries.length(), 0);
    }
  }

  HWY_INLINE void Multiply(const RowBytes& rows, const RowSums& /*row_sums*/,
                           int32_t (&products)[kRowsAtOnce][kLanes]) {
    const Words d;
    const size_t length = words_.size();
    for (int r = 0; r < kRowsAtOnce; ++r) Arrange(rows[r], kRowBias, &rows_[r * length]);
    Register sums[kRowsAtOnce][kRegisters];
    for (auto& each : sums) {
      for (int i = 0; i < kRegisters; ++i)
        each[i] = hn::Load(d, starts_.lanes + i * kRegisterLanes);
    }
    for (size_t w = 0; w < length; w += 4) {
      HWY_UNROLL(4)
      for (int r = 0; r < kRowsAtOnce; ++r) AddChunks(&rows_[r * length + w], &words_[w], sums[r]);
    }
    for (int r = 0; r < kRowsAtOnce; ++r) {
      for (int i = 0; i < kRegisters; ++i)
        hn::StoreU(sums[r][i], d, products[r] + i * kRegisterLanes);
    }
  }

 private:
  static constexpr int kRowBias = 128;
  static_assert(quantize::kChunk == 8);

  struct alignas(64) Word {
    int32_t lanes[kLanes];
  };

  // Deals every two chunks into four words, the first into their low halves.
  HWY_INLINE void Arrange(const int8_t* bytes, int bias, int32_t* words) const {
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15));
    for (size_t w = 0; w < words_.size(); w += kRegisterLanes) {
      const __m256i some = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes + 4 * w));
      const __m256i biased = _mm256_add_epi8(some, _mm256_set1_epi8(static_cast<char>(bias)));
      hn::StoreU(Register{_mm256_shuffle_epi8(biased, order)}, Words(), words + w);
    }
  }

  HWY_INLINE static void AddChunks(const int32_t* row, const Word* queries,
                                   Register (&sums)[kRegisters]) {
    const Words d;
    __m256i halves[kRegisters] = {};
    HWY_UNROLL(4)
    for (int w = 0; w < 4; ++w) {
      for (int i = 0; i < kRegisters; ++i) {
        const Register query = hn::Load(d, queries[w].lanes + i * kRegisterLanes);
        halves[i] =
            _mm256_add_epi16(halves[i], _mm256_maddubs_epi16(hn::Set(d, row[w]).raw, query.raw));
      }
    }
    for (int i = 0; i < kRegisters; ++i) {
      sums[i].raw =
          _mm256_add_epi32(sums[i].raw, _mm256_madd_epi16(halves[i], _mm256_set1_epi16(1)));
    }
  }

  std::vector<Word> words_;
  std::vector<int32_t> rows_;  // those being multiplied, as arranged
  Word starts_ = {};           // take off what the rows' bias adds
};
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
  Block high_;
  Block whole_;  // empty with one digit
  Products crossed_ = {};
};

}  // namespace vecreduce::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
