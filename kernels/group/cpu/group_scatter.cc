#include "kernels/group/cpu/group_scatter.h"

#include <algorithm>

#include "kernels/core/cpu/simd_targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/group/cpu/group_scatter.cc"
#include "hwy/cache_control.h"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace vecreduce::kernels::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Copies whole cache lines without first reading what they replace.
void StreamLines(const void* from, int bytes, void* to) {
  const hn::ScalableTag<uint32_t> d;
  for (size_t i = 0; i < bytes / sizeof(uint32_t); i += hn::Lanes(d)) {
    hn::Stream(hn::Load(d, static_cast<const uint32_t*>(from) + i), d,
               static_cast<uint32_t*>(to) + i);
  }
}

}  // namespace vecreduce::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace vecreduce::kernels::cpu {

HWY_EXPORT(StreamLines);

namespace {

constexpr int kLineBytes = 64;
constexpr int kChunkBytes = 2 * kLineBytes;  // what a bucket collects; each costs a missed branch
constexpr int kPlacedRows = 2048;

// Where some consecutive rows go. Working that out apart from moving them is faster:
// each loop fits the registers, and no load waits to learn where an earlier row was stored.
struct Placement {
  int64_t first_row;
  int rows;
  uint32_t buckets[kPlacedRows];
  uint32_t places[kPlacedRows];
};

template <typename Key>
void PlaceRows(const Key* keys, Digit digit, uint32_t* places, Placement& placement) {
  keys += placement.first_row;
  for (int i = 0, rows = placement.rows; i < rows; ++i) {
    const size_t bucket = digit.Of(keys[i]);
    placement.buckets[i] = bucket;
    placement.places[i] = places[bucket]++;
  }
}

// Writes one column of a tile's rows. If it has `chunks`, it keeps there for each bucket a copy of
// the aligned chunk of `to` that the bucket is filling.
template <typename T>
struct Writer {
  static constexpr size_t kChunk = kChunkBytes / sizeof(T);

  T* to;
  T* chunks;               // [buckets, kChunk], or null
  const uint32_t* firsts;  // with `chunks`, [buckets]: the places at which this tile began

  template <typename ValueOf>
  void Write(const Placement& placement, ValueOf value_of) const {
    if (chunks != nullptr) return Collect(placement, value_of);
    T* const out = to;
    for (int64_t i = 0, rows = placement.rows, first_row = placement.first_row; i < rows; ++i) {
      T* place = out + placement.places[i];
      *place = static_cast<T>(value_of(first_row + i));
      // The hardware's prefetcher cannot follow this many streams.
      __builtin_prefetch(place + kLineBytes / sizeof(T), 1);
    }
  }

  template <typename ValueOf>
  HWY_NOINLINE void Collect(const Placement& placement, ValueOf value_of) const {
    T* const out = chunks;
    for (int64_t i = 0, rows = placement.rows, first_row = placement.first_row; i < rows; ++i) {
      const size_t bucket = placement.buckets[i];
      const size_t place = placement.places[i];
      out[bucket * kChunk + place % kChunk] = static_cast<T>(value_of(first_row + i));
      if (HWY_UNLIKELY(place % kChunk == kChunk - 1)) Flush(bucket, place + 1 - kChunk, place + 1);
    }
  }

  // Writes what is left, given the places at which the buckets ended.
  void Finish(const uint32_t* ends, int64_t buckets) const {
    if (to == nullptr || chunks == nullptr) return;
    for (int64_t bucket = 0; bucket < buckets; ++bucket) {
      Flush(bucket, ends[bucket] / kChunk * kChunk, ends[bucket]);
    }
    hwy::FlushStream();  // other threads read the rows next
  }

  // A bucket's first and last chunks are partly another's, or another tile's.
  void Flush(size_t bucket, size_t begin, size_t end) const {
    const T* chunk = chunks + bucket * kChunk;
    const size_t first = std::max<size_t>(begin, firsts[bucket]);
    if (end - first == kChunk)
      return HWY_DYNAMIC_DISPATCH(StreamLines)(chunk, kChunkBytes, to + begin);
    std::copy_n(chunk + (first - begin), end - first, to + first);
  }
};

// ScatterRows' `buffer`, in its parts. They are null without one.
struct Buffers {
  void* payloads = nullptr;
  void* keys = nullptr;
  uint32_t* firsts = nullptr;
};

Buffers StartBuffers(std::byte* buffer, const uint32_t* places, int64_t buckets) {
  if (buffer == nullptr) return {};
  auto* firsts = reinterpret_cast<uint32_t*>(buffer + 2 * buckets * kChunkBytes);
  std::copy_n(places, buckets, firsts);
  return {buffer, buffer + buckets * kChunkBytes, firsts};
}

template <typename Payload, typename ToKey>
void ScatterAs(const Scatter& scatter, int64_t begin, int64_t end, uint32_t* places,
               const Buffers& buffers) {
  const Writer<Payload> to_payloads{static_cast<Payload*>(scatter.to_payloads),
                                    static_cast<Payload*>(buffers.payloads), buffers.firsts};
  const Writer<ToKey> to_keys{static_cast<ToKey*>(scatter.to_keys),
                              static_cast<ToKey*>(buffers.keys), buffers.firsts};
  const auto* payloads = static_cast<const Payload*>(scatter.payloads);
  const Digit digit = scatter.digit;
  // Clearing it would cost more than a small task does.
  Placement placement;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (placement.first_row = begin; placement.first_row < end; placement.first_row += kPlacedRows) {
    placement.rows = static_cast<int>(std::min<int64_t>(kPlacedRows, end - placement.first_row));
    VisitKeys(scatter.keys, [&](const auto* keys) {
      PlaceRows(keys, digit, places, placement);
      if (to_keys.to)
        to_keys.Write(placement, [=](int64_t row) { return digit.AboveLow(keys[row]); });
    });
    if (payloads != nullptr) {
      to_payloads.Write(placement, [=](int64_t row) { return payloads[row]; });
    } else {
      to_payloads.Write(placement, [](int64_t row) { return row; });
    }
  }
  to_payloads.Finish(places, digit.buckets());
  to_keys.Finish(places, digit.buckets());
}

}  // namespace

int64_t ScatterBufferBytes(const Digit& digit) {
  const int64_t bytes = digit.buckets() * (2 * int64_t{kChunkBytes} + int64_t{sizeof(uint32_t)});
  return CeilDiv(bytes, kLineBytes) * kLineBytes;
}

void ScatterRows(const Scatter& scatter, int64_t begin, int64_t end, uint32_t* places,
                 std::byte* buffer) {
  const Buffers buffers = StartBuffers(buffer, places, scatter.digit.buckets());
  VisitKeys({nullptr, scatter.to_key_dtype}, [&]<typename ToKey>(const ToKey*) {
    if (scatter.payload_bytes == 4)
      return ScatterAs<uint32_t, ToKey>(scatter, begin, end, places, buffers);
    ScatterAs<int64_t, ToKey>(scatter, begin, end, places, buffers);
  });
}

}  // namespace vecreduce::kernels::cpu
#endif
