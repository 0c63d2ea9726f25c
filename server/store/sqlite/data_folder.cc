// The Database of a data folder. docs/resident-tensors.md describes its format.
#include <spdlog/spdlog.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <mutex>
#include <optional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/chore.h"
#include "server/store/file.h"
#include "server/store/sqlite/backup.h"
#include "server/store/sqlite/chunks.h"
#include "server/store/sqlite/packs.h"
#include "server/store/sqlite/receipt_log.h"
#include "server/store/sqlite/records.h"

namespace vecreduce::store {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kApplicationId = 0x5652'4544;  // "VRED"

// A rollback journal rather than a write-ahead log: new pages, which is most of what uploads
// write, go to the disk once and not twice. The journal's file is kept, as the room that Delete
// needs on a full disk. secure_delete clears old rows out of the pages that stay in use.
constexpr const char* kSettings = R"sql(
  PRAGMA journal_mode = PERSIST;
  PRAGMA synchronous = FULL;
  PRAGMA secure_delete = FAST;
  PRAGMA temp_store = MEMORY;
  PRAGMA cell_size_check = ON;
  PRAGMA cache_size = -32768;
  BEGIN EXCLUSIVE;
  COMMIT;
)sql";

// A new file starts as format 1, so that all files reach the current format in one way.
constexpr const char* kFormat1 = R"sql(
  CREATE TABLE tensors (id INTEGER PRIMARY KEY, name TEXT, dtype INTEGER, shape TEXT,
                        checksum INTEGER);
  PRAGMA user_version = 1;
)sql";

constexpr const char* kToFormat2 = R"sql(
  ALTER TABLE tensors ADD COLUMN version INTEGER;
  ALTER TABLE tensors ADD COLUMN columns TEXT;
  ALTER TABLE tensors ADD COLUMN first_version INTEGER;
  CREATE TABLE receipts (number INTEGER PRIMARY KEY, write_id TEXT, what TEXT, name TEXT,
                         dtype INTEGER, shape TEXT, version INTEGER, persistent INTEGER,
                         ttl INTEGER, checksum INTEGER);
  CREATE TABLE store (id TEXT, version INTEGER);
  INSERT INTO store VALUES (lower(hex(randomblob(16))), 1);
  PRAGMA user_version = 2;
)sql";

constexpr const char* kToFormat3 = R"sql(
  CREATE TABLE tables (id INTEGER PRIMARY KEY, name TEXT, schema BLOB, version INTEGER,
                       first_version INTEGER, row_count INTEGER, text_bytes INTEGER,
                       next_order INTEGER, checksum INTEGER);
  PRAGMA user_version = 3;
)sql";

int64_t BytesOf(const TensorInfo& tensor) {
  return ElementsOf(tensor.shape) * SizeOf(tensor.dtype);
}

absl::StatusOr<File> LockFolder(const fs::path& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error)) fs::permissions(folder, fs::perms::owner_all, error);
  if (error) return FileError("cannot create --data_dir " + folder.string(), error);
  VR_ASSIGN_OR_RETURN(File lock, OpenFile(folder));
  if (flock(fileno(lock.get()), LOCK_EX | LOCK_NB) == 0) return lock;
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
        "PRAGMA page_size = ", kPageBytes, "; PRAGMA auto_vacuum = INCREMENTAL; BEGIN;",
        "PRAGMA application_id = ", kApplicationId, ";", kFormat1, "COMMIT")));
  }
  fs::rename(draft, path, error);
  if (error) return FileError("cannot create " + path, error);
  VR_ASSIGN_OR_RETURN(const File parent, OpenFile(fs::path(path).parent_path() / ".."));
  if (fsync(fileno(folder.get())) != 0) return FileError("cannot sync the folder of " + path);
  fsync(fileno(parent.get()));  // in case the folder is new too; a read-only parent may refuse
  return absl::OkStatus();
}

absl::StatusOr<int64_t> ReadFormat(Sqlite& sqlite, const std::string& path) {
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
  return version;
}

// Checksums cover what the tensors hold. This covers what the next write will trust: that every
// page is either free or in one table.
absl::Status CheckPages(Sqlite& sqlite) {
  return sqlite.Run("PRAGMA quick_check(1)", {}, [&](const Sqlite::Row& row) {
    return row.Text(0) == "ok" ? absl::OkStatus() : sqlite.Damaged(row.Text(0));
  });
}

absl::Status Extend(Chunks& chunks, int64_t end, const Database::Edit& edit) {
  return edit.new_rows([&](std::span<const std::byte> piece) {
    return chunks.Write(std::exchange(end, end + std::ssize(piece)), piece);
  });
}

absl::Status Overwrite(Chunks& chunks, const Database::Edit& edit) {
  if (BytesOf(edit.tensor) == 0) return absl::OkStatus();
  const int64_t row_bytes = BytesOf(edit.tensor) / edit.tensor.shape[0];
  int64_t done = 0;
  return edit.new_rows([&](std::span<const std::byte> piece) {
    std::map<int64_t, std::span<const std::byte>> parts;  // by their place in the tensor
    while (!piece.empty()) {
      const int64_t bytes = std::min<int64_t>(row_bytes - done % row_bytes, std::ssize(piece));
      parts[edit.at_rows[done / row_bytes] * row_bytes + done % row_bytes] = piece.first(bytes);
      piece = piece.subspan(bytes);
      done += bytes;
    }
    for (const auto& [offset, part] : parts) VR_RETURN_IF_ERROR(chunks.Write(offset, part));
    return absl::OkStatus();
  });
}

// Writes take turns.
class DataFolder final : public Database {
 public:
  DataFolder(const fs::path& path, File folder, std::unique_ptr<Sqlite> sqlite, int64_t format,
             const Clock& clock)
      : folder_(std::move(folder)),
        log_(path),
        sqlite_(std::move(sqlite)),
        format_(format),
        scrubber_(
            [this, &clock] {
              const std::lock_guard lock(mutex_);
              // It moves pages, all of which a backup would first have to save.
              if (!backups_.under_way()) Scrub();
              return clock.Now() + kScrubPeriod;
            },
            clock) {}

  absl::StatusOr<Contents> List() override {
    const std::lock_guard lock(mutex_);
    Contents contents;
    VR_ASSIGN_OR_RETURN(records_, ReadRecords(*sqlite_, format_));
    for (const auto& [name, record] : records_) {
      last_id_ = std::max(last_id_, record.id);
      contents.tensors.push_back(record.tensor);
    }
    if (format_ > 1) {
      VR_ASSIGN_OR_RETURN(contents.receipts, ReadReceipts(*sqlite_));
      VR_ASSIGN_OR_RETURN(version_, sqlite_->QueryInteger("SELECT version FROM store"));
    }
    if (format_ > 2) {
      VR_ASSIGN_OR_RETURN(tables_, ReadStoredTables(*sqlite_));
    }
    for (const auto& [name, table] : tables_) {
      last_id_ = std::max(last_id_, table.id);
      contents.tables.push_back(table.record);
    }
    VR_ASSIGN_OR_RETURN(contents.noted, log_.Read());
    return contents;
  }

  absl::Status Read(const std::string& name, ByteSink sink) override {
    const std::lock_guard lock(mutex_);
    return ChunksOf(records_.at(name)).Read(sink);
  }

  absl::Status ReadTable(const std::string& name, Share /*share*/, RowSink sink) override {
    const std::lock_guard lock(mutex_);
    return ReadPacks(*sqlite_, tables_.at(name), sink);
  }

  absl::StatusOr<std::string> BeginWriting() override {
    const std::lock_guard lock(mutex_);
    VR_RETURN_IF_ERROR(CheckPages(*sqlite_));
    if (format_ == 1) VR_RETURN_IF_ERROR(UpgradeFormat1());
    if (format_ == 2) {
      VR_RETURN_IF_ERROR(sqlite_->Transact([&] { return sqlite_->Execute(kToFormat3); }));
      format_ = 3;
    }
    // With the folder's inode, since a copy of a folder is another store.
    struct stat folder{};
    if (fstat(fileno(folder_.get()), &folder) != 0) return FileError("cannot examine --data_dir");
    std::string id;
    VR_RETURN_IF_ERROR(sqlite_->Run("SELECT id FROM store", {}, [&](const Sqlite::Row& row) {
      id = absl::StrCat(row.Text(0), "-", absl::Hex(folder.st_ino));
      return absl::OkStatus();
    }));
    written_ = true;  // perhaps by a server that was killed
    Scrub();
    scrubber_.Wake();
    return id;
  }

  absl::StatusOr<uint64_t> Commit(std::span<const Edit> edits, std::span<const Receipt> receipts,
                                  uint64_t least_version) override {
    const std::lock_guard lock(mutex_);
    std::vector<Record> written;
    const auto write = [&](uint64_t version) { return WriteTensors(edits, version, written); };
    VR_ASSIGN_OR_RETURN(const uint64_t version, Transact(write, receipts, least_version));
    for (const Edit& edit : edits) records_.erase(edit.tensor.name);
    for (const Record& record : written) records_[record.tensor.name] = record;
    return version;
  }

  absl::StatusOr<uint64_t> CommitTable(const TableEdit& edit, std::span<const Receipt> receipts,
                                       uint64_t least_version) override {
    const std::lock_guard lock(mutex_);
    const std::string& name = edit.table.name;
    const bool changes = edit.kind == TableEdit::Kind::kChange;
    const bool drops = edit.kind == TableEdit::Kind::kDrop;
    StoredTable table{changes ? tables_.at(name).id : ++last_id_, edit.table};
    const auto write = [&](uint64_t version) {
      table.record.version = version;
      if (!changes) table.record.first_version = version;
      if (!drops) VR_RETURN_IF_ERROR(WriteTable(*sqlite_, table, edit));
      if (changes || !tables_.contains(name)) return absl::OkStatus();
      return DropTable(*sqlite_, tables_.at(name));
    };
    VR_ASSIGN_OR_RETURN(const uint64_t version, Transact(write, receipts, least_version));
    tables_.erase(name);
    if (!drops) tables_.emplace(name, std::move(table));
    return version;
  }

  void Note(const Receipt& receipt) override { log_.Add(receipt); }

  absl::StatusOr<std::unique_ptr<Backup>> BeginBackup() override {
    const std::lock_guard lock(mutex_);
    if (!backups_.under_way()) Scrub();  // so that deleted rows stay out of it
    VR_ASSIGN_OR_RETURN(std::vector<FilePrefix> logs, log_.Files());
    return backups_.Begin(*sqlite_, std::move(logs));
  }

 private:
  Chunks ChunksOf(const Record& record) {
    return {*sqlite_, record.id, record.tensor.name, BytesOf(record.tensor)};
  }

  void Scrub() {
    const absl::Status status = written_ ? sqlite_->Scrub() : absl::OkStatus();
    written_ = !status.ok();
    if (written_) spdlog::warn("cannot erase deleted rows yet: {}", std::string(status.message()));
  }

  // Commits what `write` does with the next version, and returns that. It may call it twice.
  absl::StatusOr<uint64_t> Transact(absl::FunctionRef<absl::Status(uint64_t)> write,
                                    std::span<const Receipt> receipts, uint64_t least_version) {
    const uint64_t version = std::max(least_version, version_ + 1);
    const auto body = [&] {
      written_ = true;
      VR_RETURN_IF_ERROR(write(version));
      for (Receipt receipt : receipts) {
        if (receipt.tensor.version == 0) receipt.tensor.version = version;
        VR_RETURN_IF_ERROR(WriteReceipt(*sqlite_, receipt));
      }
      return sqlite_->Run("UPDATE store SET version = ?", {static_cast<int64_t>(version)});
    };
    absl::Status status = sqlite_->Transact(body);
    // The room of what was deleted a moment ago may still be in the file.
    if (absl::IsResourceExhausted(status) &&
        sqlite_->QueryInteger("PRAGMA freelist_count").value_or(0) > 0) {
      Scrub();
      status = sqlite_->Transact(body);
    }
    VR_RETURN_IF_ERROR(status);
    return version_ = version;
  }

  absl::Status WriteTensors(std::span<const Edit> edits, uint64_t version,
                            std::vector<Record>& written) {
    written.clear();
    for (const Edit& edit : edits) {
      if (edit.verb == Verb::kDelete) continue;
      VR_ASSIGN_OR_RETURN(Record record, WriteTensor(edit, version));
      written.push_back(std::move(record));
    }
    // Only now, or the new bytes would reuse the old pages and copy each to the journal first.
    for (const Edit& edit : edits) {
      const auto old = records_.find(edit.tensor.name);
      if (old == records_.end() || (edit.verb != Verb::kReplace && edit.verb != Verb::kDelete))
        continue;
      VR_RETURN_IF_ERROR(sqlite_->Run("DELETE FROM tensors WHERE id = ?", {old->second.id}));
      VR_RETURN_IF_ERROR(ChunksOf(old->second).Drop());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Record> WriteTensor(const Edit& edit, uint64_t version) {
    const std::string& name = edit.tensor.name;
    const bool creates = edit.verb == Verb::kReplace;
    Record record{creates ? ++last_id_ : records_.at(name).id, edit.tensor};
    record.tensor.version = version;
    if (record.tensor.first_version == 0) record.tensor.first_version = version;
    const int64_t old_bytes = creates ? 0 : BytesOf(records_.at(name).tensor);
    Chunks chunks(*sqlite_, record.id, name, old_bytes);
    if (creates) VR_RETURN_IF_ERROR(chunks.Create());
    VR_RETURN_IF_ERROR(edit.verb == Verb::kOverwrite ? Overwrite(chunks, edit)
                                                     : Extend(chunks, old_bytes, edit));
    VR_RETURN_IF_ERROR(chunks.Flush());
    VR_RETURN_IF_ERROR(WriteRecord(*sqlite_, record));
    return record;
  }

  absl::Status UpgradeFormat1() {
    VR_RETURN_IF_ERROR(sqlite_->Transact([&] {
      VR_RETURN_IF_ERROR(sqlite_->Execute(kToFormat2));
      for (const auto& [name, record] : records_) VR_RETURN_IF_ERROR(WriteRecord(*sqlite_, record));
      return absl::OkStatus();
    }));
    format_ = 2;
    // Format 1 was written without secure_delete, so its pages have old rows in their unused parts.
    for (const auto& [name, record] : records_) {
      Chunks chunks = ChunksOf(record);
      const absl::Status status = sqlite_->Transact([&] { return chunks.Rewrite(); });
      if (status.ok()) continue;
      spdlog::warn("{} may keep traces of overwritten rows until it is replaced: {}", name,
                   std::string(status.message()));
    }
    return absl::OkStatus();
  }

  const File folder_;  // locked
  ReceiptLog log_;
  Backups backups_;
  std::mutex mutex_;  // guards the rest
  const std::unique_ptr<Sqlite> sqlite_;
  int64_t format_;
  Records records_;
  StoredTables tables_;
  int64_t last_id_ = 0;
  uint64_t version_ = 1;  // which the tensors of format 1 have
  bool written_ = false;  // since the last scrub
  Chore scrubber_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Database>> OpenDataFolder(const std::string& folder,
                                                         const Clock& clock) {
  VR_ASSIGN_OR_RETURN(File lock, LockFolder(folder));
  // An absolute path, because SQLite reads one that starts with "file:" as a URI.
  std::error_code error;
  const std::string path = fs::absolute(folder, error) / kDatabaseFile;
  if (fs::symlink_status(path, error).type() == fs::file_type::not_found) {
    VR_RETURN_IF_ERROR(CreateFile(path, lock));
  }
  VR_ASSIGN_OR_RETURN(auto sqlite, Sqlite::Open(path));
  VR_RETURN_IF_ERROR(sqlite->Execute("PRAGMA locking_mode = EXCLUSIVE"));
  VR_ASSIGN_OR_RETURN(const int64_t format, ReadFormat(*sqlite, path));
  VR_RETURN_IF_ERROR(sqlite->Execute(kSettings));
  return std::make_unique<DataFolder>(fs::path(path).parent_path(), std::move(lock),
                                      std::move(sqlite), format, clock);
}

}  // namespace vecreduce::store
