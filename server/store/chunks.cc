#include "server/store/chunks.h"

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

std::string Chunks::TableOf(int64_t id) { return absl::StrCat("chunks_", id); }

absl::Status Chunks::Create(Sqlite& sqlite, int64_t id) {
  return sqlite.Execute(absl::StrCat("CREATE TABLE ", TableOf(id),
                                     " (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB)"));
}

Chunks::Chunks(Sqlite& sqlite, int64_t id, std::string name, int64_t bytes, Statements statements)
    : sqlite_(&sqlite),
      id_(id),
      name_(std::move(name)),
      stored_bytes_(bytes),
      statements_(std::move(statements)) {}

absl::StatusOr<Chunks> Chunks::Open(Sqlite& sqlite, int64_t id, std::string name, int64_t bytes) {
  const std::string table = TableOf(id);
  VR_ASSIGN_OR_RETURN(auto select, sqlite.Prepare("SELECT number, checksum, data FROM " + table +
                                                  " WHERE number >= ?1 ORDER BY number"));
  VR_ASSIGN_OR_RETURN(auto insert, sqlite.Prepare("INSERT INTO " + table + " VALUES (?1, ?2, ?3)"));
  VR_ASSIGN_OR_RETURN(
      auto update,
      sqlite.Prepare("UPDATE " + table + " SET checksum = ?2, data = ?3 WHERE number = ?1"));
  return Chunks(sqlite, id, std::move(name), bytes,
                {std::move(select), std::move(insert), std::move(update)});
}

// A sound chunk in the wrong place fails its checksum too.
uint32_t Chunks::Seed(int64_t number) const { return static_cast<uint32_t>((id_ << 20) + number); }

absl::StatusOr<std::span<const std::byte>> Chunks::Next(int64_t number) {
  const auto damaged = [&](const char* how) {
    return sqlite_->Damaged(absl::StrCat("chunk ", number, " of the tensor ", name_, " ", how));
  };
  Sqlite::Statement& select = statements_.select;
  VR_ASSIGN_OR_RETURN(const bool found, select.Step());
  if (!found || select.Integer(0) != number) return damaged("is missing");
  const std::span<const std::byte> data = select.Blob(2);
  if (std::ssize(data) != std::min(kChunkBytes, stored_bytes_ - number * kChunkBytes)) {
    return damaged("has the wrong size");
  }
  if (select.Integer(1) != Checksum(Seed(number), data)) return damaged("fails its checksum");
  return data;
}

absl::Status Chunks::Read(ByteSink sink) {
  statements_.select.Bind({int64_t{0}});
  for (int64_t number = 0; number * kChunkBytes < stored_bytes_; ++number) {
    VR_ASSIGN_OR_RETURN(const std::span<const std::byte> data, Next(number));
    sink(data);
  }
  VR_ASSIGN_OR_RETURN(const bool more, statements_.select.Step());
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
        statements_.select.Bind({number});
        VR_ASSIGN_OR_RETURN(const std::span<const std::byte> old, Next(number));
        open_.assign(old.begin(), old.end());
        statements_.select.Bind({});  // ends the query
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
  const int64_t begin = open_number_ * kChunkBytes;
  Sqlite::Statement& write = begin < stored_bytes_ ? statements_.update : statements_.insert;
  VR_RETURN_IF_ERROR(write.Run(
      {open_number_, Checksum(Seed(open_number_), open_), std::span<const std::byte>(open_)}));
  stored_bytes_ = std::max(stored_bytes_, begin + std::ssize(open_));
  open_number_ = -1;
  open_.clear();
  return absl::OkStatus();
}

}  // namespace vecreduce::store
