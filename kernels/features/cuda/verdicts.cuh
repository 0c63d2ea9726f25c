// What the two paths of the GPU share.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "kernels/core/cuda/context.h"
#include "kernels/features/score_features.h"

namespace vecreduce::kernels::cuda {

// The path for wide samples of bytes; false, with nothing done, for others. It sums in its own
// order, so the choice depends on the samples' dtype and width and on the card, and on nothing
// else.
bool ScoreOnChip(const ScoreFeatures& args, Context& context);

// Follows one feature over as many samples as have their keys in 16 bytes.
template <typename Key>
class Verdicts {
 public:
  static constexpr int kSamples = sizeof(uint4) / sizeof(Key);

  __device__ explicit Verdicts(bool floats) : bias_(floats ? 1 : 0) {
    for (int i = 0; i < kSamples; ++i) least_[i] = ~Key{0};
  }

  __device__ void AddHigh(const uint4& words) {
    const auto keys = std::bit_cast<std::array<Key, kSamples>>(words);
    for (int i = 0; i < kSamples; ++i) least_[i] = min(least_[i], keys[i]);
  }

  __device__ void AddLow(const uint4& words) {
    const auto keys = std::bit_cast<std::array<Key, kSamples>>(words);
    for (int i = 0; i < kSamples; ++i) greatest_[i] = max(greatest_[i], keys[i] - bias_);
  }

  __device__ bool Fires(int i) const {
    return least_[i] > greatest_[i] && least_[i] - greatest_[i] > bias_;
  }

 private:
  Key bias_;
  Key least_[kSamples];
  Key greatest_[kSamples] = {};
};

// Cards compare pairs of 16 bits at least as fast as four bytes, and Hopper in one instruction. The
// upper byte decides such a comparison, so the lower need not be cleared.
template <>
class Verdicts<uint8_t> {
 public:
  static constexpr int kSamples = sizeof(uint4);

  __device__ explicit Verdicts(bool /*floats*/) {
    for (unsigned& pair : least_) pair = ~0U;
  }

  __device__ void AddHigh(const uint4& words) {
    for (int i = 0; i < kPairs; ++i) least_[i] = __vminu2(least_[i], Pair(words, i));
  }

  __device__ void AddLow(const uint4& words) {
    for (int i = 0; i < kPairs; ++i) greatest_[i] = __vmaxu2(greatest_[i], Pair(words, i));
  }

  __device__ bool Fires(int i) const { return (FiresInWord(i / 4) >> i % 4 & 1) != 0; }

  // A bit for each of the four samples in a word.
  __device__ unsigned FiresInWord(int word) const {
    constexpr unsigned kUpperBytes = 0x7351;
    const unsigned least = __byte_perm(least_[2 * word], least_[2 * word + 1], kUpperBytes);
    const unsigned greatest =
        __byte_perm(greatest_[2 * word], greatest_[2 * word + 1], kUpperBytes);
    return __vsetgtu4(least, greatest) * 0x0102'0408U >> 24;  // gathers each byte's lowest bit
  }

 private:
  static constexpr int kPairs = kSamples / 2;

  // Bytes 0 and 2 of a word, or 1 and 3, as the upper bytes of its halves.
  static __device__ unsigned Pair(const uint4& words, int pair) {
    const unsigned all[] = {words.x, words.y, words.z, words.w};
    return pair % 2 == 0 ? all[pair / 2] << 8 : all[pair / 2];
  }

  unsigned least_[kPairs];
  unsigned greatest_[kPairs] = {};
};

}  // namespace vecreduce::kernels::cuda
