// Steps that work out which rows a search may match, from its mask and its candidates.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "base/dtype.h"
#include "kernels/core/atomics.h"
#include "kernels/search/lines.h"
#include "kernels/search/queries.h"
#include "kernels/search/sketch.h"

namespace vecreduce::kernels {

// A bit for each row, and zeros up to the end of a tile. It is read as Search::allowed.
struct Bitmap {
  uint32_t* words = nullptr;
  int64_t rows = 0;

  static int64_t WordsFor(int64_t rows) { return RoundUp(rows, kTileRows) / 32; }
  const uint64_t* allowed() const { return reinterpret_cast<const uint64_t*>(words); }
};

// Writes a bitmap whole: a row's bit says that its element of `mask` is neither zero nor NaN.
struct MaskBitsTask {
  const std::byte* mask;
  DType dtype;
  Bitmap bitmap;

  int64_t items() const { return Bitmap::WordsFor(bitmap.rows); }

  VR_HOST_DEVICE void Do(int64_t word) const {
    uint32_t bits = 0;
    VisitDType(dtype, [&]<typename Element>(Element) {
      const Element* elements = reinterpret_cast<const Element*>(mask) + word * 32;
      for (int i = 0; i < 32 && word * 32 + i < bitmap.rows; ++i) {
        const auto element = Cast<double>(elements[i]);
        bits |= (element < 0 || element > 0 ? 1U : 0U) << i;
      }
    });
    bitmap.words[word] = bits;
  }
};

// Sets the bits of the listed rows in an empty bitmap, if `mask` has them too or is absent.
struct CandidateBitsTask {
  const int64_t* candidates;
  int64_t count;
  Bitmap mask;
  Bitmap bitmap;

  int64_t items() const { return count; }

  VR_HOST_DEVICE void Do(int64_t i) const {
    const int64_t row = candidates[i];
    if (row < 0 || row >= bitmap.rows) return;
    const uint32_t kept = mask.words == nullptr ? ~0U : mask.words[row / 32];
    AtomicOr(bitmap.words[row / 32], kept & 1U << row % 32);
  }
};

// Copies each query's candidates to `rows`, with -1 for those that it may not match and for all
// but one of those that it lists several times.
struct DistinctCandidatesTask {
  Queries queries;
  int64_t length;
  int64_t corpus_rows;
  int64_t* rows;
  uint32_t* tables;  // zeroed: for each query a hash table of positions, counted from 1

  VR_HOST_DEVICE static int TableBits(int64_t length) { return CeilLog2(length) + 1; }
  int64_t items() const { return queries.count() * length; }

  VR_HOST_DEVICE void Do(int64_t item) const {
    const int64_t line = item / length;
    const int64_t position = item - line * length;
    const Query query = queries[line];
    const int64_t* list = query.search.candidates + query.index * query.search.candidate_stride;
    const int64_t row = list[position];
    rows[item] = -1;
    if (row < 0 || row >= corpus_rows || !query.Allows(row)) return;
    const int bits = TableBits(length);
    uint32_t* table = tables + (line << bits);
    for (uint64_t slot = static_cast<uint64_t>(row) * 0x9e37'79b9'7f4a'7c15U >> (64 - bits);;
         slot = (slot + 1) & ((uint64_t{1} << bits) - 1)) {
      const uint32_t taken = AtomicClaim(table[slot], static_cast<uint32_t>(position + 1));
      if (taken == 0) rows[item] = row;
      if (taken == 0 || list[taken - 1] == row) return;
    }
  }
};

}  // namespace vecreduce::kernels
