// What the launches of one Filter keep between them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "kernels/search/search_filter.h"

namespace vecreduce::kernels {

// c0 + c1 n + c2 n^2, where n is a row's norm.
struct alignas(16) NormPolynomial {
  float c0;
  float c1;
  float c2;
  bool open;        // false for padding, a low half, or a declined query
  bool restricted;  // whether the query disallows some rows
};

// With p the tensor cores' product, a row's closeness to the rounded query lies between
// p - low(n) and p - high(n), each divided by n for a cosine.
struct QueryBounds {
  NormPolynomial low;
  NormPolynomial high;
  float least;  // the closeness of any row that may meet the query's threshold

  // Except for dot products, a row at distance x from the rounded query has the closeness
  // top - weight x^2 / 2, and the real query is at most `drift` from the rounded one. For a
  // cosine these distances are between unit vectors.
  double top;
  double weight;
  double drift;
};

struct Candidate {
  uint32_t row;
  float product;
  float norm;
};

struct FilterState {
  static constexpr int kMaxCandidates = 32'768;
  static constexpr int kMaxSeeds = 4096;
  static constexpr int kRowAlignment = 128;

  // Lays the arrays out from `args.state` on.
  explicit FilterState(const Filter& args)
      : queries(static_cast<int>(args.queries.size())),
        split(args.split ? 1 : 0),
        columns(PaddedColumns(queries << split)),
        column_bytes(RoundUp(args.corpus.width * SizeOf(args.corpus.dtype), kRowAlignment)),
        capacity(static_cast<int>(std::min<int64_t>(args.corpus.count, kMaxCandidates))) {
    Place(args.state, operand, columns * column_bytes);
    Place(args.state, gates, columns);
    Place(args.state, bounds, queries);
    Place(args.state, seeds, int64_t{queries} * kMaxSeeds);
    Place(args.state, counts, queries);
    Place(args.state, candidates, int64_t{queries} * capacity);
  }

  int queries;
  int split;    // query i is column i << split, followed by its low half if this is 1
  int columns;  // 16, 64, 128 or 256
  int64_t column_bytes;
  int capacity;
  int64_t bytes = 0;

  std::byte* operand = nullptr;  // [columns]: scaled queries in the corpus's dtype, and zeros
  // [columns]. While sampling, QueryBounds::low; afterwards, the least product that passes.
  NormPolynomial* gates = nullptr;
  QueryBounds* bounds = nullptr;
  uint32_t* seeds = nullptr;        // [queries, kMaxSeeds]: keys of lower bounds of distinct rows
  uint32_t* counts = nullptr;       // of candidates; above `capacity` if some were lost
  Candidate* candidates = nullptr;  // [queries, capacity]

 private:
  static int PaddedColumns(int used) {
    if (used <= 16) return 16;
    if (used <= 64) return 64;
    return used <= 128 ? 128 : kFilterMaxColumns;
  }

  template <typename T>
  void Place(std::byte* base, T*& array, int64_t count) {
    if (base != nullptr) array = reinterpret_cast<T*>(base + bytes);
    bytes += RoundUp(count * static_cast<int64_t>(sizeof(T)), 256);
  }
};

static_assert(FilterState::kMaxCandidates * sizeof(Candidate) +
                  FilterState::kMaxSeeds * sizeof(uint32_t) + sizeof(QueryBounds) <
              kFilterBytesPerQuery);

}  // namespace vecreduce::kernels
