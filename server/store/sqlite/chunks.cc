#include "server/store/sqlite/chunks.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace vecreduce::store {

int64_t Checksum(uint32_t seed, std::span<const std::byte> bytes) {
  return static_cast<int64_t>(
      crc32_z(seed, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size()));
}

Chunks::Chunks(Sqlite& sqlite, int64_t id, std::string name, int64_t bytes)
    : sqlite_(sqlite),
      id_(id),
      table_(absl::StrCat("chunks_", id)),
      name_(std::move(name)),
      stored_bytes_(bytes) {}

absl::Status Chunks::Create() {
  return sqlite_.Execute("CREATE TABLE " + table_ +
                         " (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB)");
}

absl::Status Chunks::Drop() { return sqlite_.Execute("DROP TABLE " + table_); }

absl::Status Chunks::Rewrite() {
  // A rename makes SQLite parse every tensor's table again, which takes longer than a small copy.
  constexpr int64_t kMostCopiedTwice = int64_t{16} << 20;
  if (stored_bytes_ <= kMostCopiedTwice) {
    return sqlite_.Execute("CREATE TABLE old AS SELECT * FROM " + table_ + "; DELETE FROM " +
                           table_ + "; INSERT INTO " + table_ +
                           " SELECT * FROM old; DROP TABLE old");
  }
  VR_RETURN_IF_ERROR(sqlite_.Execute("ALTER TABLE " + table_ + " RENAME TO old"));
  VR_RETURN_IF_ERROR(Create());
  return sqlite_.Execute("INSERT INTO " + table_ + " SELECT * FROM old; DROP TABLE old");
}

absl::Status Chunks::Read(ByteSink sink, int64_t first, int64_t end) {
  int64_t number = first;
  const auto damaged = [&](const char* how) {
    return sqlite_.Damaged(absl::StrCat("chunk ", number, " of the tensor ", name_, " ", how));
  };
  const auto read = [&](const Sqlite::Row& row) {
    const int64_t size = std::min(kChunkBytes, stored_bytes_ - number * kChunkBytes);
    if (size <= 0) return damaged("is past its end, so it has too many chunks");
    if (row.Integer(0) != number) return damaged("is missing");
    const std::span<const std::byte> data = row.Blob(2);
    if (std::ssize(data) != size) return damaged("has the wrong size");
    if (row.Integer(1) != Checksum(Seed(number), data)) return damaged("fails its checksum");
    ++number;
    return sink(data);
  };
  VR_RETURN_IF_ERROR(sqlite_.Run("SELECT number, checksum, data FROM " + table_ +
                                     " WHERE number >= ? AND number < ? ORDER BY number",
                                 {first, end}, read));
  const bool whole = number == end || number * kChunkBytes >= stored_bytes_;
  return whole ? absl::OkStatus() : damaged("is missing");
}

absl::Status Chunks::Write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const int64_t number = offset / kChunkBytes;
    const int64_t within = offset % kChunkBytes;
    const int64_t count = std::min<int64_t>(kChunkBytes - within, std::ssize(bytes));
    if (number != open_number_) {
      VR_RETURN_IF_ERROR(Flush());
      if (count < kChunkBytes && number * kChunkBytes < stored_bytes_) {
        const auto keep = [this](std::span<const std::byte> old) {
          open_.assign(old.begin(), old.end());
          return absl::OkStatus();
        };
        VR_RETURN_IF_ERROR(Read(keep, number, number + 1));
      }
      open_number_ = number;
    }
    open_.resize(std::max<size_t>(open_.size(), within + count));
    std::memcpy(open_.data() + within, bytes.data(), count);
    offset += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status Chunks::Flush() {
  if (open_number_ < 0) return absl::OkStatus();
  VR_RETURN_IF_ERROR(sqlite_.Run(
      "INSERT INTO " + table_ +
          " VALUES (?1, ?2, ?3) ON CONFLICT (number) DO UPDATE SET checksum = ?2, data = ?3",
      {open_number_, Checksum(Seed(open_number_), open_), std::span<const std::byte>(open_)}));
  stored_bytes_ = std::max(stored_bytes_, open_number_ * kChunkBytes + std::ssize(open_));
  open_number_ = -1;
  open_.clear();
  return absl::OkStatus();
}

}  // namespace vecreduce::store
