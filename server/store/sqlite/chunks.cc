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

static std::string TableOf(int64_t id) { return absl::StrCat("chunks_", id); }

absl::Status Chunks::Create(Sqlite& sqlite, int64_t id) {
  return sqlite.Execute(absl::StrCat("CREATE TABLE ", TableOf(id),
                                     " (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB)"));
}

absl::Status Chunks::Drop(Sqlite& sqlite, int64_t id) {
  return sqlite.Execute("DROP TABLE " + TableOf(id));
}

absl::Status Chunks::Rewrite(Sqlite& sqlite, int64_t id) {
  VR_RETURN_IF_ERROR(sqlite.Execute("ALTER TABLE " + TableOf(id) + " RENAME TO old"));
  VR_RETURN_IF_ERROR(Create(sqlite, id));
  return sqlite.Execute("INSERT INTO " + TableOf(id) + " SELECT * FROM old; DROP TABLE old");
}

Chunks::Chunks(Sqlite& sqlite, int64_t id, std::string name, int64_t bytes,
               Sqlite::Statement select, Sqlite::Statement write)
    : sqlite_(&sqlite),
      id_(id),
      name_(std::move(name)),
      stored_bytes_(bytes),
      select_(std::move(select)),
      write_(std::move(write)) {}

absl::StatusOr<Chunks> Chunks::Open(Sqlite& sqlite, int64_t id, std::string name, int64_t bytes) {
  const std::string table = TableOf(id);
  VR_ASSIGN_OR_RETURN(auto select, sqlite.Prepare("SELECT number, checksum, data FROM " + table +
                                                  " WHERE number >= ?1 ORDER BY number"));
  VR_ASSIGN_OR_RETURN(
      auto write, sqlite.Prepare("INSERT INTO " + table +
                                 " VALUES (?1, ?2, ?3) "
                                 "ON CONFLICT (number) DO UPDATE SET checksum = ?2, data = ?3"));
  return Chunks(sqlite, id, std::move(name), bytes, std::move(select), std::move(write));
}

// A sound chunk in the wrong place fails its checksum too.
uint32_t Chunks::Seed(int64_t number) const { return static_cast<uint32_t>((id_ << 20) + number); }

absl::StatusOr<std::span<const std::byte>> Chunks::Next(int64_t number) {
  const auto damaged = [&](const char* how) {
    return sqlite_->Damaged(absl::StrCat("chunk ", number, " of the tensor ", name_, " ", how));
  };
  VR_ASSIGN_OR_RETURN(const bool found, select_.Step());
  if (!found || select_.Integer(0) != number) return damaged("is missing");
  const std::span<const std::byte> data = select_.Blob(2);
  if (std::ssize(data) != std::min(kChunkBytes, stored_bytes_ - number * kChunkBytes)) {
    return damaged("has the wrong size");
  }
  if (select_.Integer(1) != Checksum(Seed(number), data)) return damaged("fails its checksum");
  return data;
}

absl::Status Chunks::Read(ByteSink sink) {
  select_.Bind({int64_t{0}});
  for (int64_t number = 0; number * kChunkBytes < stored_bytes_; ++number) {
    VR_ASSIGN_OR_RETURN(const std::span<const std::byte> data, Next(number));
    VR_RETURN_IF_ERROR(sink(data));
  }
  VR_ASSIGN_OR_RETURN(const bool more, select_.Step());
  if (more) return sqlite_->Damaged(absl::StrCat("the tensor ", name_, " has too many chunks"));
  return absl::OkStatus();
}

absl::Status Chunks::Write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const int64_t number = offset / kChunkBytes;
    const int64_t within = offset % kChunkBytes;
    const int64_t count = std::min<int64_t>(kChunkBytes - within, std::ssize(bytes));
    if (number != open_number_) {
      VR_RETURN_IF_ERROR(Flush());
      if (count < kChunkBytes && number * kChunkBytes < stored_bytes_) {
        select_.Bind({number});
        VR_ASSIGN_OR_RETURN(const std::span<const std::byte> old, Next(number));
        open_.assign(old.begin(), old.end());
        select_.Bind({});  // ends the query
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
  VR_RETURN_IF_ERROR(write_.Run(
      {open_number_, Checksum(Seed(open_number_), open_), std::span<const std::byte>(open_)}));
  stored_bytes_ = std::max(stored_bytes_, open_number_ * kChunkBytes + std::ssize(open_));
  open_number_ = -1;
  open_.clear();
  return absl::OkStatus();
}

}  // namespace vecreduce::store
