// Reads the same chunk of many rows in packets of 16 bytes, wherever the rows begin.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "kernels/score/cuda/pair_score.cuh"

namespace vecreduce::kernels::cuda {

// With kEven, the chunk is whole and aligned to a packet. Otherwise the tensor must go on for
// a whole chunk and a packet from its start.
template <typename Element, bool kEven>
class ChunkReader {
  static constexpr int kSize = sizeof(Element);
  static constexpr int kWords = kChunkTerms * kSize / 4;
  static constexpr int kLoadedWords = kWords + (kEven ? 0 : 4);

 public:
  struct Loaded {
    uint32_t words[kLoadedWords];
    int skew;  // the bytes before the chunk
  };

  // `terms` are those from the chunk's first to the end of a row.
  __device__ explicit ChunkReader(int terms) : bytes_(min(terms, kChunkTerms) * kSize) {}

  // This only starts the loads.
  __device__ __forceinline__ Loaded Load(const std::byte* from) const {
    Loaded loaded;
    loaded.skew = kEven ? 0 : static_cast<int>(reinterpret_cast<uintptr_t>(from) % 16);
    const auto* first = reinterpret_cast<const uint4*>(from - loaded.skew);
#pragma unroll
    for (int i = 0; i < kLoadedWords / 4; ++i) {
      const uint4 packet = __ldg(first + i);
      loaded.words[4 * i] = packet.x;
      loaded.words[4 * i + 1] = packet.y;
      loaded.words[4 * i + 2] = packet.z;
      loaded.words[4 * i + 3] = packet.w;
    }
    return loaded;
  }

  // Zeros past the end of the row.
  template <typename T>
  __device__ __forceinline__ void Convert(Loaded loaded, T (&terms)[kChunkTerms]) const {
    if constexpr (!kEven) Straighten(loaded);
    std::array<uint32_t, kWords> words;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = loaded.words[i];
    const auto elements = std::bit_cast<std::array<Element, kChunkTerms>>(words);
#pragma unroll
    for (int i = 0; i < kChunkTerms; ++i) {
      if constexpr (kSize == 1) {
        // The byte goes into the last bits of 2^23. The instruction that converts one is far
        // slower.
        constexpr bool kSigned = std::is_signed_v<Element>;
        const uint32_t word = words[i / 4] ^ (kSigned ? 0x8080'8080U : 0);
        terms[i] = __uint_as_float(__byte_perm(word, 0x4b00'0000, 0x7440 + i % 4)) -
                   (0x1p23F + (kSigned ? 128 : 0));
      } else if constexpr (std::is_same_v<Element, BFloat16>) {
        terms[i] = __uint_as_float(i % 2 == 0 ? words[i / 2] << 16 : words[i / 2] & 0xffff'0000U);
      } else {
        terms[i] = ExactOrNan<T>(elements[i]);
      }
    }
  }

 private:
  // Moves the chunk to the first word, and clears what lies past the end of the row.
  __device__ __forceinline__ void Straighten(Loaded& loaded) const {
    uint32_t (&words)[kLoadedWords] = loaded.words;
    const int skew = loaded.skew;
#pragma unroll
    for (int i = 0; i < kWords + 2; ++i) words[i] = (skew & 8) != 0 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; kSize < 8 && i < kWords + 1; ++i)
      words[i] = (skew & 4) != 0 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; kSize < 4 && i < kWords; ++i)
      words[i] = __funnelshift_r(words[i], words[i + 1], skew * 8);
    if (bytes_ == kChunkTerms * kSize) return;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i] &= kSize < 4        ? __funnelshift_lc(~0U, 0, max(8 * bytes_ - 32 * i, 0))
                  : 4 * i < bytes_ ? ~0U
                                   : 0;
    }
  }

  const int bytes_;
};

}  // namespace vecreduce::kernels::cuda
