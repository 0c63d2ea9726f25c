#include "server/device/copy_past_cache.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstdint>

namespace vecreduce::device {

#ifdef __SSE2__
namespace {

constexpr size_t kLineBytes = 64;
// One core reads faster from several places in step, each with a hardware prefetcher of its own.
constexpr size_t kStreams = 4;

void StreamLine(const std::byte* from, std::byte* to) {
  const auto* source = reinterpret_cast<const __m128i*>(from);
  auto* target = reinterpret_cast<__m128i*>(to);
  for (size_t i = 0; i < kLineBytes / sizeof(__m128i); ++i) {
    _mm_stream_si128(target + i, _mm_loadu_si128(source + i));
  }
}

}  // namespace

void CopyPastCache(std::span<const std::byte> from, std::byte* to) {
  constexpr size_t kAheadBytes = 4 * kLineBytes;
  const size_t head = std::min(from.size(), -reinterpret_cast<uintptr_t>(to) % kLineBytes);
  const size_t share = (from.size() - head) / (kStreams * kLineBytes) * kLineBytes;
  const size_t tail = head + (kStreams * share);
  std::copy_n(from.data(), head, to);
  for (size_t line = head; line < head + share; line += kLineBytes) {
    for (size_t at = line; at < tail; at += share) {
      __builtin_prefetch(from.data() + std::min(at + kAheadBytes, tail));
      StreamLine(from.data() + at, to + at);
    }
  }
  std::copy_n(from.data() + tail, from.size() - tail, to + tail);
  _mm_sfence();  // such stores are not ordered with the one that starts the device's copy
}
#else
void CopyPastCache(std::span<const std::byte> from, std::byte* to) {
  std::copy_n(from.data(), from.size(), to);
}
#endif

}  // namespace vecreduce::device
