#include "server/store/postgres/chunks.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/postgres/schema.h"

namespace vecreduce::store::postgres {
namespace {

constexpr const char* kTarget = "vecreduce.chunks (id, number, data)";

// How much of an overwrite is sorted at a time, and how many of its chunks are then held at once.
constexpr size_t kPatchBytes = size_t{64} << 20;
constexpr size_t kPatchedChunks = 1024;

// Moves bytes from the front of `from` until `to` has `size`.
void Fill(std::vector<std::byte>& to, size_t size, std::span<const std::byte>& from) {
  const std::span<const std::byte> part = from.first(std::min(size - to.size(), from.size()));
  to.insert(to.end(), part.begin(), part.end());
  from = from.subspan(part.size());
}

}  // namespace

absl::Status Chunks::Damaged() const {
  return absl::DataLossError(absl::StrCat("vecreduce.chunks lacks bytes of the tensor with the id ",
                                          tensor_, "; restore the database from a backup"));
}

absl::Status Chunks::Extend(int64_t end, const ByteSource& bytes) {
  int64_t number = (end + kChunkBytes - 1) / kChunkBytes;
  const size_t room = number * kChunkBytes - end;  // in the last chunk
  std::vector<std::byte> rest_of_last;
  std::vector<std::byte> chunk;
  VR_RETURN_IF_ERROR(connection_.Copy(kTarget, [&](Connection::AddRow add) {
    const auto flush = [&] {
      absl::Status status = add({tensor_, number++, std::span<const std::byte>(chunk)});
      chunk.clear();
      return status;
    };
    VR_RETURN_IF_ERROR(bytes([&](std::span<const std::byte> piece) {
      Fill(rest_of_last, room, piece);
      while (!piece.empty()) {
        Fill(chunk, kChunkBytes, piece);
        if (chunk.size() == kChunkBytes) VR_RETURN_IF_ERROR(flush());
      }
      return absl::OkStatus();
    }));
    return chunk.empty() ? absl::OkStatus() : flush();
  }));
  if (rest_of_last.empty()) return absl::OkStatus();
  return connection_.Run(
      "UPDATE vecreduce.chunks SET data = data || $4 WHERE id = $1 AND number = $2 AND died = $3",
      {tensor_, end / kChunkBytes, kAlive, std::span<const std::byte>(rest_of_last)});
}

absl::Status Chunks::Overwrite(std::span<const int64_t> at_rows, int64_t row_bytes,
                               const ByteSource& rows, uint64_t version) {
  std::vector<Patch> patches;
  std::vector<std::byte> bytes;
  int64_t done = 0;
  VR_RETURN_IF_ERROR(rows([&](std::span<const std::byte> piece) {
    while (!piece.empty()) {
      const int64_t offset = at_rows[done / row_bytes] * row_bytes + done % row_bytes;
      const int64_t size = std::min(
          {row_bytes - done % row_bytes, kChunkBytes - offset % kChunkBytes, std::ssize(piece)});
      patches.push_back({offset, std::ssize(bytes), size});
      Fill(bytes, bytes.size() + size, piece);
      done += size;
      if (bytes.size() + patches.size() * sizeof(Patch) < kPatchBytes) continue;
      VR_RETURN_IF_ERROR(Apply(patches, bytes, version));
      patches.clear();
      bytes.clear();
    }
    return absl::OkStatus();
  }));
  return Apply(patches, bytes, version);
}

absl::Status Chunks::Apply(std::vector<Patch>& patches, std::span<const std::byte> bytes,
                           uint64_t version) {
  // A conflict means that an earlier part of this write has kept the chunk as it was.
  const std::string take_out =
      absl::StrCat("WITH was AS (DELETE FROM vecreduce.chunks WHERE ", Numbered("chunks"),
                   " RETURNING number, data), kept AS (INSERT INTO vecreduce.chunks"
                   "  SELECT $1, number, $3, data FROM was ON CONFLICT DO NOTHING) SELECT number, "
                   "data FROM was");
  std::ranges::sort(patches, {}, &Patch::offset);
  for (auto next = patches.begin(); next != patches.end();) {
    const auto first = next;
    std::vector<int64_t> numbers;
    for (; next != patches.end(); ++next) {
      if (!numbers.empty() && numbers.back() == next->offset / kChunkBytes) continue;
      if (numbers.size() == kPatchedChunks) break;
      numbers.push_back(next->offset / kChunkBytes);
    }
    std::map<int64_t, std::vector<std::byte>> chunks;
    VR_RETURN_IF_ERROR(connection_.Run(
        take_out, {tensor_, std::span<const int64_t>(numbers), version}, [&](const Row& row) {
          chunks[row.Integer(0)].assign(row.Bytes(1).begin(), row.Bytes(1).end());
          return absl::OkStatus();
        }));
    for (const Patch& patch : std::span(first, next)) {
      std::vector<std::byte>& chunk = chunks[patch.offset / kChunkBytes];
      if (patch.offset % kChunkBytes + patch.size > std::ssize(chunk)) return Damaged();
      std::memcpy(&chunk[patch.offset % kChunkBytes], &bytes[patch.from], patch.size);
    }
    VR_RETURN_IF_ERROR(connection_.Copy(kTarget, [&](Connection::AddRow add) {
      for (const auto& [number, chunk] : chunks) {
        VR_RETURN_IF_ERROR(add({tensor_, number, std::span<const std::byte>(chunk)}));
      }
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

absl::Status Chunks::Read(std::span<const Range> ranges, uint64_t version, ByteSink sink) {
  std::vector<Range> wanted;
  std::vector<int64_t> begins;  // of runs of chunks
  std::vector<int64_t> ends;
  for (const Range& range : ranges) {
    if (range.begin == range.end) continue;
    wanted.push_back(range);
    if (ends.empty() || ends.back() < range.begin / kChunkBytes) {
      begins.push_back(range.begin / kChunkBytes);
      ends.emplace_back();
    }
    ends.back() = (range.end - 1) / kChunkBytes + 1;
  }
  if (wanted.empty()) return absl::OkStatus();
  auto next = wanted.begin();
  const auto take = [&](const Row& row) {
    const int64_t start = row.Integer(0) * kChunkBytes;
    const std::span<const std::byte> data = row.Bytes(1);
    const int64_t stop = start + std::ssize(data);
    while (next != wanted.end() && next->begin < stop) {
      if (next->begin < start) return Damaged();
      const int64_t size = std::min(next->end, stop) - next->begin;
      VR_RETURN_IF_ERROR(sink(data.subspan(next->begin - start, size)));
      next->begin += size;
      if (next->begin == next->end) ++next;
    }
    return absl::OkStatus();
  };
  // Lateral joins go through the chunks in turn, so nothing need be sorted before it is sent.
  VR_RETURN_IF_ERROR(connection_.Run(
      "SELECT wanted, data FROM unnest($2, $3) AS run (low, high),"
      "  generate_series(low, high - 1) AS wanted, LATERAL (SELECT data FROM vecreduce.chunks"
      "  WHERE id = $1 AND number = wanted AND died > $4 ORDER BY died LIMIT 1) AS chunk",
      {tensor_, std::span<const int64_t>(begins), std::span<const int64_t>(ends), version}, take));
  return next == wanted.end() ? absl::OkStatus() : Damaged();
}

}  // namespace vecreduce::store::postgres
