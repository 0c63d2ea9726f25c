// A tensor's bytes on disk: one table of numbered, checksummed chunks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "server/store/database.h"
#include "server/store/sqlite/sqlite.h"

namespace vecreduce::store {

// Part of the format. A chunk with its number and checksum just fills a page of 4,096 bytes, so
// that overwriting a row rewrites only the pages that it lies in.
inline constexpr int64_t kChunkBytes = 4032;

// CRC-32, as zlib's.
int64_t Checksum(uint32_t seed, std::span<const std::byte> bytes);

// Used within one transaction.
class Chunks {
 public:
  // The table holds `bytes` bytes now. `name` is for messages.
  Chunks(Sqlite& sqlite, int64_t id, std::string name, int64_t bytes);

  absl::Status Create();
  absl::Status Drop();
  // Moves the chunks to fresh pages.
  absl::Status Rewrite();

  // Checks the chunks from `first` up to `end`, and passes them to `sink` in order.
  absl::Status Read(ByteSink sink, int64_t first = 0, int64_t end = INT64_MAX);

  // Overwrites or extends, leaving no gap. Writes in rising order touch each chunk once.
  absl::Status Write(int64_t offset, std::span<const std::byte> bytes);

  // Call after the last Write.
  absl::Status Flush();

 private:
  // A sound chunk in the wrong place fails its checksum too.
  uint32_t Seed(int64_t number) const { return static_cast<uint32_t>((id_ << 20) + number); }

  Sqlite& sqlite_;
  const int64_t id_;
  const std::string table_;
  const std::string name_;
  int64_t stored_bytes_;
  int64_t open_number_ = -1;  // the chunk that is being changed in `open_`
  std::vector<std::byte> open_;
};

}  // namespace vecreduce::store
