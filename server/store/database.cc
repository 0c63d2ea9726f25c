#include "server/store/database.h"

#include <spdlog/spdlog.h>
#include <sys/file.h>

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"

namespace vecreduce::store {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kApplicationId = 0x5652'4544;  // "VRED"
constexpr int64_t kSliceBytes = int64_t{16} << 20;

// A rollback journal rather than a write-ahead log: new pages, which is most of what uploads
// write, go to the disk once and not twice. The journal's file is kept, so that Delete still has
// room to work on a full disk.
constexpr const char* kSettings = R"sql(
  PRAGMA journal_mode = PERSIST;
  PRAGMA journal_size_limit = 67108864;
  PRAGMA synchronous = FULL;
  PRAGMA secure_delete = OFF;
  PRAGMA temp_store = MEMORY;
  PRAGMA cell_size_check = ON;
  PRAGMA cache_size = -32768;
  BEGIN EXCLUSIVE;
  COMMIT;
)sql";

int64_t BytesOf(const TensorInfo& tensor) {
  return ElementsOf(tensor.shape) * SizeOf(tensor.dtype);
}

int64_t RecordChecksum(int64_t id, const std::string& name, int64_t dtype,
                       const std::string& shape) {
  const std::string text = absl::StrCat(id, " ", name, " ", dtype, " ", shape);
  return Checksum(0, std::as_bytes(std::span(text)));
}

// Empty unless `text` is a shape that a tensor can have.
Shape ParseShape(const std::string& text) {
  Shape shape;
  int64_t product = 1;
  for (const absl::string_view part : absl::StrSplit(text, ',')) {
    int64_t size = 0;
    if (!absl::SimpleAtoi(part, &size) || size < 0 || shape.size() == kMaxRank) return {};
    if (size > kMaxElements / product) return {};
    product *= std::max<int64_t>(size, 1);
    shape.push_back(size);
  }
  return shape;
}

absl::StatusOr<File> LockFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) return FileError("cannot create --data_dir " + folder.string(), error);
  VR_ASSIGN_OR_RETURN(File lock, File::Open(folder));
  if (flock(lock.descriptor(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return FileError("cannot lock --data_dir " + folder.string());
  return absl::FailedPreconditionError(
      absl::StrCat("--data_dir ", folder.string(),
                   " is in use by another server; give each server its own folder"));
}

// The file gets its name only once it is whole, so an empty one is damage and never a fresh start.
absl::Status CreateFile(const std::string& path, const File& folder) {
  const std::string draft = path + ".new";
  std::error_code error;
  for (const std::string& stale : {draft, draft + "-journal", path + "-journal"}) {
    fs::remove(stale, error);
  }
  {
    VR_ASSIGN_OR_RETURN(const auto sqlite, Sqlite::Open(draft));
    VR_RETURN_IF_ERROR(sqlite->Execute(absl::StrCat(
        "PRAGMA page_size = 4096; PRAGMA auto_vacuum = INCREMENTAL; BEGIN;",
        "PRAGMA application_id = ", kApplicationId, "; PRAGMA user_version = ", kFormatVersion,
        "; CREATE TABLE tensors "
        "(id INTEGER PRIMARY KEY, name TEXT, dtype INTEGER, shape TEXT, checksum INTEGER); "
        "COMMIT")));
  }
  fs::rename(draft, path, error);
  if (error) return FileError("cannot create " + path, error);
  VR_ASSIGN_OR_RETURN(const File parent, File::Open(fs::path(path).parent_path() / ".."));
  if (fsync(folder.descriptor()) != 0) return FileError("cannot sync the folder of " + path);
  fsync(parent.descriptor());  // in case the folder is new too; a read-only parent may refuse
  return absl::OkStatus();
}

absl::Status CheckFormat(Sqlite& sqlite, const std::string& path) {
  VR_ASSIGN_OR_RETURN(const int64_t application, sqlite.QueryInteger("PRAGMA application_id"));
  VR_ASSIGN_OR_RETURN(const int64_t version, sqlite.QueryInteger("PRAGMA user_version"));
  if (application != kApplicationId || version < 1) {
    return sqlite.Damaged("it is empty, or is not a vecreduce database");
  }
  if (version > kFormatVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat(path, " has format version ", version, ", newer than this server's version ",
                     kFormatVersion, ", and was left as it is; run a newer vecreduce-server"));
  }
  return absl::OkStatus();
}

}  // namespace

Database::Database(File lock, std::unique_ptr<Sqlite> sqlite)
    : lock_(std::move(lock)), sqlite_(std::move(sqlite)) {}

absl::StatusOr<std::unique_ptr<Database>> Database::Open(const std::string& folder) {
  VR_ASSIGN_OR_RETURN(File lock, LockFolder(folder));
  // An absolute path, because SQLite reads one that starts with "file:" as a URI.
  std::error_code error;
  const std::string path = fs::absolute(folder, error) / kDatabaseFile;
  if (fs::symlink_status(path, error).type() == fs::file_type::not_found) {
    VR_RETURN_IF_ERROR(CreateFile(path, lock));
  }
  VR_ASSIGN_OR_RETURN(auto sqlite, Sqlite::Open(path));
  VR_RETURN_IF_ERROR(sqlite->Execute("PRAGMA locking_mode = EXCLUSIVE"));
  VR_RETURN_IF_ERROR(CheckFormat(*sqlite, path));
  VR_RETURN_IF_ERROR(sqlite->Execute(kSettings));
  auto database = absl::WrapUnique(new Database(std::move(lock), std::move(sqlite)));
  VR_RETURN_IF_ERROR(database->ReadRecords());
  return database;
}

absl::Status Database::ReadRecords() {
  VR_ASSIGN_OR_RETURN(auto select,
                      sqlite_->Prepare("SELECT id, name, dtype, shape, checksum FROM tensors"));
  while (true) {
    VR_ASSIGN_OR_RETURN(const bool found, select.Step());
    if (!found) break;
    const int64_t id = select.Integer(0);
    const std::string name = select.Text(1);
    const int64_t dtype = select.Integer(2);
    const Shape shape = ParseShape(select.Text(3));
    if (select.Integer(4) != RecordChecksum(id, name, dtype, select.Text(3)) || id < 1 ||
        dtype < 1 || dtype > static_cast<int>(DType::kInt8) || shape.empty() ||
        !CheckName("name", name).ok()) {
      return sqlite_->Damaged(absl::StrCat("the entry of tensor ", id, " fails its checks"));
    }
    records_[name] = {id, {name, static_cast<DType>(dtype), shape, /*persistent=*/true}};
    last_id_ = std::max(last_id_, id);
  }
  VR_ASSIGN_OR_RETURN(
      const int64_t tables,
      sqlite_->QueryInteger("SELECT count(*) FROM sqlite_master WHERE name GLOB 'chunks_*'"));
  if (tables != std::ssize(records_)) {
    return sqlite_->Damaged(
        absl::StrCat("it lists ", records_.size(), " tensors but holds ", tables));
  }
  return absl::OkStatus();
}

std::vector<TensorInfo> Database::List() {
  const std::lock_guard lock(mutex_);
  std::vector<TensorInfo> tensors;
  tensors.reserve(records_.size());
  for (const auto& [name, record] : records_) tensors.push_back(record.tensor);
  return tensors;
}

absl::Status Database::Read(const std::string& name, ByteSink sink) {
  const std::lock_guard lock(mutex_);
  const Record& record = records_.at(name);
  VR_ASSIGN_OR_RETURN(Chunks chunks,
                      Chunks::Open(*sqlite_, record.id, name, BytesOf(record.tensor)));
  return chunks.Read(sink);
}

absl::Status Database::Transact(absl::FunctionRef<absl::Status()> body) {
  if (sqlite_->sync_failed()) {
    return absl::FailedPreconditionError(
        "the disk under --data_dir failed to sync, so persistent tensors are read-only until the "
        "server restarts");
  }
  VR_RETURN_IF_ERROR(sqlite_->Execute("BEGIN IMMEDIATE"));
  // After some errors SQLite has rolled back already, and says so.
  absl::Cleanup roll_back = [this] { sqlite_->Execute("ROLLBACK").IgnoreError(); };
  VR_RETURN_IF_ERROR(body());
  VR_RETURN_IF_ERROR(sqlite_->Execute("COMMIT"));
  std::move(roll_back).Cancel();
  return absl::OkStatus();
}

// Writes the record, and its bytes from `old_bytes` on.
absl::Status Database::Extend(const Record& record, int64_t old_bytes, Source source) {
  const TensorInfo& tensor = record.tensor;
  VR_ASSIGN_OR_RETURN(Chunks chunks, Chunks::Open(*sqlite_, record.id, tensor.name, old_bytes));
  const int64_t added = BytesOf(tensor) - old_bytes;
  for (int64_t offset = 0; offset < added; offset += kSliceBytes) {
    const int64_t bytes = std::min(kSliceBytes, added - offset);
    VR_RETURN_IF_ERROR(
        chunks.Write(old_bytes + offset, {source(offset, bytes), static_cast<size_t>(bytes)}));
  }
  VR_RETURN_IF_ERROR(chunks.Flush());

  const std::string shape = absl::StrJoin(tensor.shape, ",");
  const auto dtype = static_cast<int64_t>(tensor.dtype);
  VR_ASSIGN_OR_RETURN(auto write, sqlite_->Prepare("REPLACE INTO tensors VALUES (?, ?, ?, ?, ?)"));
  return write.Run({record.id, tensor.name.c_str(), dtype, shape.c_str(),
                    RecordChecksum(record.id, tensor.name, dtype, shape)});
}

absl::Status Database::Drop(int64_t id) {
  return sqlite_->Execute(
      absl::StrCat("DELETE FROM tensors WHERE id = ", id, "; DROP TABLE ", Chunks::TableOf(id)));
}

absl::Status Database::Replace(const TensorInfo& tensor, Source source) {
  const std::lock_guard lock(mutex_);
  const Record record{++last_id_, tensor};
  const auto old = records_.find(tensor.name);
  VR_RETURN_IF_ERROR(Transact([&] {
    VR_RETURN_IF_ERROR(Chunks::Create(*sqlite_, record.id));
    VR_RETURN_IF_ERROR(Extend(record, 0, source));
    // Last, or the new bytes would reuse the old pages and copy each to the journal first.
    return old == records_.end() ? absl::OkStatus() : Drop(old->second.id);
  }));
  if (!records_.insert_or_assign(tensor.name, record).second) ShrinkFile();
  return absl::OkStatus();
}

absl::Status Database::Append(const std::string& name, int64_t rows, Source source) {
  const std::lock_guard lock(mutex_);
  Record& record = records_.at(name);
  Record longer = record;
  longer.tensor.shape[0] = rows;
  VR_RETURN_IF_ERROR(Transact([&] { return Extend(longer, BytesOf(record.tensor), source); }));
  record = std::move(longer);
  return absl::OkStatus();
}

absl::Status Database::Overwrite(const std::string& name, std::span<const int64_t> rows,
                                 Source source) {
  const std::lock_guard lock(mutex_);
  const Record& record = records_.at(name);
  const int64_t bytes = BytesOf(record.tensor);
  if (bytes == 0) return absl::OkStatus();
  const int64_t row_bytes = bytes / record.tensor.shape[0];
  const int64_t slice_rows = std::max<int64_t>(kSliceBytes / row_bytes, 1);
  return Transact([&]() -> absl::Status {
    VR_ASSIGN_OR_RETURN(Chunks chunks, Chunks::Open(*sqlite_, record.id, name, bytes));
    std::vector<int64_t> order;
    for (int64_t first = 0; first < std::ssize(rows); first += slice_rows) {
      order.resize(std::min<int64_t>(slice_rows, std::ssize(rows) - first));
      std::iota(order.begin(), order.end(), 0);
      std::ranges::sort(order, {}, [&](int64_t i) { return rows[first + i]; });
      const std::byte* slice = source(first * row_bytes, std::ssize(order) * row_bytes);
      for (const int64_t i : order) {
        VR_RETURN_IF_ERROR(chunks.Write(rows[first + i] * row_bytes,
                                        {slice + i * row_bytes, static_cast<size_t>(row_bytes)}));
      }
    }
    return chunks.Flush();
  });
}

absl::Status Database::Delete(const std::string& name) {
  const std::lock_guard lock(mutex_);
  VR_RETURN_IF_ERROR(Transact([&] { return Drop(records_.at(name).id); }));
  records_.erase(name);
  ShrinkFile();
  return absl::OkStatus();
}

// Gives free pages back to the file system once they are two thirds of the file. That moves the
// pages in use, which costs less than what was deleted, and leaves a tensor that is replaced daily
// its second place. It needs room for a journal, so it is apart from the deletion and may fail.
void Database::ShrinkFile() {
  const int64_t pages = sqlite_->QueryInteger("PRAGMA page_count").value_or(0);
  const int64_t free = sqlite_->QueryInteger("PRAGMA freelist_count").value_or(0);
  if (free * 3 <= pages * 2) return;
  // Switching to FULL vacuums in one pass; incremental_vacuum searches the free list for each page.
  absl::Status status = sqlite_->Execute("PRAGMA auto_vacuum = FULL");
  status.Update(sqlite_->Execute("PRAGMA auto_vacuum = INCREMENTAL"));
  if (!status.ok())
    spdlog::warn("could not shrink the database: {}", std::string(status.message()));
}

}  // namespace vecreduce::store
