// Turns vectors into a sketch, for both backends. A team of threads takes one vector: it has
// `lane`, `size` and Prefetch, and Sum and Max give every member the result over all of them. No
// vector's values change which of those it calls, so the teams of a warp stay in step.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "base/dtype.h"
#include "base/portable.h"
#include "kernels/search/bounds.h"
#include "kernels/search/sketch.h"

namespace vecreduce::kernels {
namespace quantize {

// A thread takes this many neighbours at a time. They are summed in FLOAT32 and such sums in
// FLOAT64, so that a term is rounded four times at any width.
inline constexpr int kChunk = 8;

// Holds every element that can have bounds exactly.
template <typename Element>
using Exact =
    std::conditional_t<sizeof(Element) < 4 || std::is_same_v<Element, float>, float, double>;

template <typename T>
struct alignas(sizeof(T) * kChunk < 16 ? sizeof(T) * kChunk : 16) Chunk {
  T at[kChunk];
};

// Zeros past `width`.
template <typename Element>
VR_HOST_DEVICE Chunk<Exact<Element>> Load(const Element* vector, int begin, int width) {
  using T = Exact<Element>;
  const Element* from = vector + begin;
  Chunk<T> chunk;
  if (begin + kChunk > width) {
    for (int i = 0; i < kChunk; ++i) chunk.at[i] = begin + i < width ? Cast<T>(from[i]) : T{0};
#ifdef __CUDA_ARCH__
  } else if (reinterpret_cast<uintptr_t>(from) % alignof(Chunk<Element>) == 0) {
    const Chunk<Element> packet = *reinterpret_cast<const Chunk<Element>*>(from);
    for (int i = 0; i < kChunk; ++i) chunk.at[i] = Cast<T>(packet.at[i]);
#endif
  } else {
    for (int i = 0; i < kChunk; ++i) chunk.at[i] = Cast<T>(from[i]);
  }
  return chunk;
}

template <typename A, typename B>
VR_HOST_DEVICE double Product(const Chunk<A>& a, const Chunk<B>& b) {
  decltype(A{} * B{}) half[kChunk / 2];
  for (int i = 0; i < kChunk / 2; ++i) {
    half[i] = a.at[i] * b.at[i] + a.at[i + kChunk / 2] * b.at[i + kChunk / 2];
  }
  return (half[0] + half[2]) + (half[1] + half[3]);
}

// The greatest magnitudes so far, place by place. NaNs do not count.
struct Largest {
  float at[kChunk] = {};

  template <typename T>
  VR_HOST_DEVICE void Add(const Chunk<T>& chunk) {
    for (int i = 0; i < kChunk; ++i) {
      auto magnitude = static_cast<float>(std::abs(chunk.at[i]));
      if (sizeof(T) > sizeof(float) && magnitude == 0 && chunk.at[i] != 0) magnitude = 0x1p-100F;
#ifdef __CUDA_ARCH__
      at[i] = fmaxf(at[i], magnitude);
#else
      at[i] = magnitude > at[i] ? magnitude : at[i];
#endif
    }
  }

  VR_HOST_DEVICE float value() const {
    float largest = 0;
    for (const float each : at) largest = each > largest ? each : largest;
    return largest;
  }
};

// Chooses a vector's step once it has seen every chunk: the least for which its digits are bytes.
struct LeastStep {
  VR_HOST_DEVICE void Add(const Chunk<float>& /*chunk*/) {}
  VR_HOST_DEVICE float For(float largest) const { return largest / 127; }
};

// Takes the nearest multiples of `step` off `rest`, but no more than 127 of them.
VR_HOST_DEVICE Chunk<int8_t> TakeDigits(Chunk<float>& rest, float step, float inverse_step) {
  // Adding this rounds to an integer, which then fills the last bits.
  constexpr float kRounder = 0x1.8p23F;
  Chunk<int8_t> digits;
  for (int i = 0; i < kChunk; ++i) {
    const float shifted =
        std::clamp(std::fma(rest.at[i], inverse_step, kRounder), kRounder - 127, kRounder + 127);
    digits.at[i] = static_cast<int8_t>(std::bit_cast<int32_t>(shifted));
    rest.at[i] = std::fma(kRounder - shifted, step, rest.at[i]);
  }
  return digits;
}

// Writes the sketch's vector at `place`, in three passes: one sizes up the vector, which a
// distance does not need, one its difference from the centre, and one rounds that.
template <typename Element, typename Step = LeastStep, typename Team, typename Terms>
VR_HOST_DEVICE Measures Quantize(const Team& team, const Frame& frame, const Element* vector,
                                 int width, const Sketch<Terms>& sketch, int64_t place) {
  constexpr bool kQuery = std::is_same_v<Terms, QueryTerms>;
  auto* bytes = reinterpret_cast<Chunk<int8_t>*>(sketch.bytes + place * sketch.pitch);
  using T = Exact<Element>;
  const auto* centre = reinterpret_cast<const Chunk<float>*>(frame.centre);
  const int chunks = static_cast<int>(SketchPitch(width) / kChunk);
  const bool distance = bounds::IsDistance(frame.form);
  Measures found = {.share = 1, .digits = sketch.digits};

  team.Prefetch(vector, width * int{sizeof(Element)});
  const auto kind_of = [](double squares, float size) {
    if (std::isnan(squares)) return Measures::Kind::kNan;
    return size > kMaxBoundedElement ? Measures::Kind::kBoundless : Measures::Kind::kBounded;
  };

  T scale = 1;
  if (!distance) {
    Largest largest;
    double squares = 0;
    double centre_squares = 0;
    for (int c = team.lane; c < chunks; c += team.size) {
      const Chunk<T> chunk = Load(vector, c * kChunk, width);
      largest.Add(chunk);
      squares += Product(chunk, chunk);
      if (!kQuery) continue;
      const Chunk<float> middle = centre[c];
      found.along += Product(chunk, middle);
      centre_squares += Product(middle, middle);
    }
    squares = team.Sum(squares);
    const float size = team.Max(largest.value());
    const bool unit = frame.form == DotForm::kCosine && size > 0;
    found.kind = kind_of(squares, unit && size < 0x1p-40F ? INFINITY : size);
    if (unit) scale = static_cast<T>(1 / std::sqrt(static_cast<T>(squares)));
    if (kQuery) {
      // Taking away just the query's part along the centre leaves the least of it.
      centre_squares = team.Sum(centre_squares);
      found.norm = unit ? 1 : bounds::Root(squares);
      found.centre_norm = bounds::Root(centre_squares);
      found.along = team.Sum(found.along) * scale;
      found.share = centre_squares > 0x1p-60
                        ? static_cast<float>(found.along) / static_cast<float>(centre_squares)
                        : 0;
    }
  }
  const auto centred = [&](int c, const Chunk<float>& middle) {
    const Chunk<T> chunk = Load(vector, c * kChunk, width);
    Chunk<float> result;
    for (int i = 0; i < kChunk; ++i) {
      result.at[i] = static_cast<float>(std::fma(
          static_cast<T>(-found.share), static_cast<T>(middle.at[i]), chunk.at[i] * scale));
    }
    return result;
  };

  Largest largest;
  Step step;
  for (int c = team.lane; c < chunks; c += team.size) {
    const Chunk<float> middle = centre[c];
    const Chunk<float> chunk = centred(c, middle);
    largest.Add(chunk);
    step.Add(chunk);
    found.squares += Product(chunk, chunk);
    if (!kQuery && !distance) found.toward += Product(chunk, middle);
  }
  found.squares = team.Sum(found.squares);
  if (!kQuery && !distance) found.toward = team.Sum(found.toward);
  const float least =
      kQuery ? bounds::LeastQueryStep(frame.form, found.norm, sketch.digits) : 0x1p-66F;
  const float size = team.Max(largest.value());
  if (distance) found.kind = kind_of(found.squares, size);
  found.step = std::fmax(step.For(size), least);

  const float steps = 1 / found.step;
  const bool fine = sketch.digits == 2;
  const bool bounded = found.kind == Measures::Kind::kBounded;
  int32_t low_squares = 0;
  for (int c = team.lane; c < chunks; c += team.size) {
    Chunk<float> lost = centred(c, centre[c]);
    const Chunk<int8_t> high = TakeDigits(lost, found.step, steps);
    bytes[kQuery && fine ? chunks + c : c] = bounded ? high : Chunk<int8_t>{};
    for (int i = 0; i < kChunk && !kQuery; ++i) found.sum += high.at[i];
    if (fine) {
      const Chunk<int8_t> low = TakeDigits(lost, found.step / kDigitBase, steps * kDigitBase);
      bytes[kQuery ? c : chunks + c] = bounded ? low : Chunk<int8_t>{};
      for (const int8_t digit : low.at) low_squares += digit * digit;
    }
    found.lost_squares += Product(lost, lost);
  }
  found.lost_squares = team.Sum(found.lost_squares);
  if (fine) found.low_squares = team.Sum(low_squares);
  if (!kQuery) found.sum = team.Sum(found.sum);
  return found;
}

}  // namespace quantize

// Each sketches the i-th vector of a launch, whose elements are of type Element.
template <typename Element, typename Team>
VR_HOST_DEVICE void SketchRow(const Team& team, const SketchRows& args, int64_t i) {
  const int64_t row = args.rows[i];
  const int64_t place = args.packed ? i : row;
  const Measures found =
      quantize::Quantize(team, args.frame, reinterpret_cast<const Element*>(args.corpus.row(row)),
                         static_cast<int>(args.corpus.width), args.sketch, place);
  if (team.lane == 0) args.sketch.terms[place] = TermsOfRow(args.frame.form, found);
}

template <typename Element, typename Step = quantize::LeastStep, typename Team>
VR_HOST_DEVICE void SketchQuery(const Team& team, const SketchQueries& args, int64_t i) {
  const Query query = args.queries[i];
  const Measures found = quantize::Quantize<Element, Step>(
      team, args.frame, reinterpret_cast<const Element*>(query.vector().data),
      static_cast<int>(query.search.queries.width), args.sketch, i);
  if (team.lane != 0) return;
  QueryTerms terms =
      TermsOfQuery(args.frame.form, found, args.all_allowed ? nullptr : query.search.allowed);
  // A query with a NaN matches nothing.
  if (args.for_marks) {
    terms.bar = found.kind == Measures::Kind::kNan ? INFINITY
                                                   : Bar(args.frame.form, terms, query.threshold());
  }
  args.sketch.terms[i] = terms;
}

}  // namespace vecreduce::kernels
