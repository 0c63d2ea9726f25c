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
  static absl::Status Create(Sqlite& sqlite, int64_t id);
  static absl::Status Drop(Sqlite& sqlite, int64_t id);
  // Moves the chunks to fresh pages.
  static absl::Status Rewrite(Sqlite& sqlite, int64_t id);

  // The table holds `bytes` bytes now. `name` is for messages.
  static absl::StatusOr<Chunks> Open(Sqlite& sqlite, int64_t id, std::string name, int64_t bytes);

  // Checks every chunk and passes it to `sink`, in order.
  absl::Status Read(ByteSink sink);

  // Overwrites or extends, leaving no gap. Writes in rising order touch each chunk once.
  absl::Status Write(int64_t offset, std::span<const std::byte> bytes);

  // Call after the last Write.
  absl::Status Flush();

 private:
  Chunks(Sqlite& sqlite, int64_t id, std::string name, int64_t bytes, Sqlite::Statement select,
         Sqlite::Statement write);

  uint32_t Seed(int64_t number) const;
  // Steps `select_` and checks that it has reached chunk `number`, whole.
  absl::StatusOr<std::span<const std::byte>> Next(int64_t number);

  Sqlite* sqlite_;
  int64_t id_;
  std::string name_;
  int64_t stored_bytes_;
  Sqlite::Statement select_;
  Sqlite::Statement write_;
  int64_t open_number_ = -1;  // the chunk that is being changed in `open_`
  std::vector<std::byte> open_;
};

}  // namespace vecreduce::store
