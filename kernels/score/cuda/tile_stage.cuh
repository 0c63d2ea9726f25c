// A stretch of all a tile's vectors in shared memory, converted. Neighbouring threads bring in
// neighbouring elements. Dtype, alignment and lists matter only here.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <tuple>

#include "kernels/score/cuda/pair_score.cuh"

namespace vecreduce::kernels::cuda {

// With kByTerm, a packet holds one term of neighbouring vectors, and otherwise neighbouring terms
// of one vector.
template <typename T, int kVectors, int kStageTerms, bool kByTerm>
class TileStage {
 public:
  static constexpr int kPacketTerms = 16 / sizeof(T);
  static constexpr int kChunkPackets = kChunkTerms / kPacketTerms;

  // Takes in kCount vectors from element `begin` on, with zeros past `width`, as one of kSharing
  // neighbouring threads. A thread takes the same packet of every kStep-th vector.
  template <int kCount, int kSharing, bool kManyRegisters = false>
  __device__ __forceinline__ void Fill(const std::byte* const* vectors, int first_vector,
                                       DType dtype, int64_t begin, int64_t width, bool aligned) {
    static_assert(kSharing % kStagePackets == 0);
    constexpr int kStep = kSharing / kStagePackets;
    constexpr int kEach = CeilDiv(kCount, kStep);
    const int packet = threadIdx.x % kStagePackets;
    const int own = first_vector + threadIdx.x % kSharing / kStagePackets;
    if (kCount < kStep && own >= first_vector + kCount) return;
    const int64_t first = begin + packet * kPacketTerms;
    const int count = std::min<int64_t>(width - first, int{kPacketTerms});
    if (count <= 0) {
      for (int i = 0; i < kEach; ++i) SetStaged(own + i * kStep, packet, {});
      return;
    }
    VisitDType(dtype, [&]<typename Element>(Element) {
      // Every load of a batch is on its way before the first is waited for.
      const auto copy = [&]<int kBatch>(const auto& load, const auto& term) {
#pragma unroll 1
        for (int v = own; v < own + kEach * kStep; v += kBatch * kStep) {
          decltype(load(nullptr)) loaded[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const Element* from = reinterpret_cast<const Element*>(vectors[v + i * kStep]) + first;
            __builtin_assume(__isGlobal(from));
            loaded[i] = load(from);
          }
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            Packet terms;
#pragma unroll
            for (int t = 0; t < kPacketTerms; ++t) terms[t] = term(loaded[i], t);
            SetStaged(v + i * kStep, packet, terms);
          }
        }
      };
      using Elements = std::array<Element, kPacketTerms>;
      // Integers that T may not hold are rare, and take many instructions each.
      constexpr bool kCommon = sizeof(Element) < sizeof(T) || std::is_same_v<Element, T>;
      if constexpr (kCommon) {
        using Words = Bytes<sizeof(Elements)>;
        if (aligned) {
          return copy.template
          operator()<std::min<int>(kEach, sizeof(Words) < 16 || kManyRegisters ? 16 : 8)>(
              [](const Element* from) { return __ldg(reinterpret_cast<const Words*>(from)); },
              [](Words words, int t) { return Cast<T>(std::bit_cast<Elements>(words)[t]); });
        }
      }
      copy.template operator()<std::min(kEach, kCommon ? 8 : 2)>(
          [&](const Element* from) {
            Elements elements;
#pragma unroll
            for (int t = 0; t < kPacketTerms; ++t) elements[t] = t < count ? from[t] : Element{};
            return elements;
          },
          [](const Elements& elements, int t) { return ExactOrNan<T>(elements[t]); });
    });
  }

  // Term t of the p-th packet. Neighbouring calls share one read of shared memory.
  __device__ __forceinline__ T Term(int first_vector, int next, int p, int t) {
    return kByTerm ? StagedPacket(first_vector, p, t)[next]
                   : StagedPacket(first_vector + next, p)[t];
  }

  __device__ __forceinline__ T SquaresOfChunk(int vector, int chunk) {
    T sum = 0;
#pragma unroll
    for (int term = 0; term < kChunkTerms; ++term) {
      const int p = chunk * kChunkPackets + term / kPacketTerms;
      const T x = kByTerm ? Staged(vector, p, term % kPacketTerms)
                          : Term(vector, 0, p, term % kPacketTerms);
      sum = metrics::Dot::Add(x, x, sum);
    }
    return sum;
  }

 private:
  static constexpr int kStagePackets = kStageTerms / kPacketTerms;
  static constexpr int kTermPitch = RoundUp(kVectors, 32) + kPacketTerms;

  // Neighbouring terms, which one instruction moves.
  struct alignas(16) Packet : std::array<T, kPacketTerms> {};
  template <size_t kSize>
  using Bytes = std::tuple_element_t<std::countr_zero(kSize) - 1,
                                     std::tuple<uint16_t, uint32_t, uint2, uint4>>;

  // Term t of a vector's p-th packet in the stage. They are laid out so that a warp's accesses
  // spread over the banks.
  __device__ __forceinline__ T& Staged(int vector, int p, int t) {
    if (!kByTerm) return packets_[vector * (kStagePackets + 1) + p][t];
    return reinterpret_cast<T*>(packets_)[(t * kStagePackets + p) * kTermPitch + vector];
  }
  __device__ __forceinline__ Packet StagedPacket(int vector, int p, int t = 0) {
    return reinterpret_cast<const Packet&>(Staged(vector, p, t));
  }
  __device__ __forceinline__ void SetStaged(int vector, int p, const Packet& terms) {
    if constexpr (kByTerm) {
#pragma unroll
      for (int t = 0; t < kPacketTerms; ++t) Staged(vector, p, t) = terms[t];
    } else {
      reinterpret_cast<Packet&>(Staged(vector, p, 0)) = terms;
    }
  }

  Packet packets_[kByTerm ? kStagePackets * kTermPitch : (kStagePackets + 1) * kVectors];
};

}  // namespace vecreduce::kernels::cuda
