#include "server/store/sqlite/backup.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace vecreduce::store {
namespace {

// Each of these calls falls short only at the end of a file or on a full disk.
absl::Status Whole(ssize_t moved, int64_t wanted, const char* doing, int if_short) {
  if (moved == wanted) return absl::OkStatus();
  const int error = moved < 0 ? errno : if_short;
  return {error == ENOSPC || error == EDQUOT || error == EFBIG
              ? absl::StatusCode::kResourceExhausted
              : absl::StatusCode::kInternal,
          absl::StrCat("the backup cannot ", doing,
                       " under --data_dir: ", std::generic_category().message(error))};
}

absl::Status ReadAt(FILE* file, int64_t offset, char* to, int64_t bytes) {
  return Whole(pread(fileno(file), to, bytes, offset), bytes, "read a file", EIO);
}

absl::StatusOr<File> NamelessFileBeside(const std::string& path) {
  std::string name = path + "-backup-XXXXXX";
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor < 0) return FileError("the backup cannot create a file under --data_dir");
  unlink(name.c_str());
  File file(fdopen(descriptor, "r+"), fclose);
  if (file) return file;
  close(descriptor);
  return FileError("the backup cannot open a file under --data_dir");
}

}  // namespace

// Stands in for the methods of SQLite's own file, and passes every call on.
struct Backups::Hook : sqlite3_io_methods {
  Hook(const sqlite3_io_methods& methods, Backups& backups)
      : sqlite3_io_methods(methods), real(methods), owner(backups) {
    xWrite = [](sqlite3_file* file, const void* data, int bytes, sqlite3_int64 offset) {
      const auto& hook = static_cast<const Hook&>(*file->pMethods);
      hook.owner.BeforeChange(offset, offset + bytes);
      return hook.real.xWrite(file, data, bytes, offset);
    };
    xTruncate = [](sqlite3_file* file, sqlite3_int64 size) {
      const auto& hook = static_cast<const Hook&>(*file->pMethods);
      hook.owner.BeforeChange(size, INT64_MAX);
      return hook.real.xTruncate(file, size);
    };
  }

  const sqlite3_io_methods& real;
  Backups& owner;
};

class Backups::Copy final : public Backup {
 public:
  // The database is the last of `files`.
  Copy(Backups& owner, std::vector<FilePrefix> files, File old_pages)
      : owner_(owner),
        files_(std::move(files)),
        old_pages_(std::move(old_pages)),
        saved_(files_.back().bytes / kPageBytes) {
    const std::lock_guard lock(owner_.mutex_);
    owner_.copies_.push_back(this);
  }

  ~Copy() override {
    const std::lock_guard lock(owner_.mutex_);
    std::erase(owner_.copies_, this);
  }

  int64_t total_bytes() const override {
    int64_t bytes = 0;
    for (const FilePrefix& file : files_) bytes += file.bytes;
    return bytes;
  }

  absl::StatusOr<std::string> Next(int64_t most_bytes, std::string& data) override {
    while (offset_ == files_[index_].bytes) {
      ++index_;
      offset_ = 0;
    }
    const FilePrefix& file = files_[index_];
    const int64_t bytes = std::min(most_bytes, file.bytes - offset_);
    data.resize(bytes);
    VR_RETURN_IF_ERROR(&file == &files_.back()
                           ? ReadDatabase(data)
                           : ReadAt(file.file.get(), offset_, data.data(), bytes));
    offset_ += bytes;
    return file.name;
  }

  // Needs the lock. A failure ends the backup, and never the write.
  void Save(int64_t begin, int64_t end) {
    end = std::min(end, files_.back().bytes);
    std::array<char, kPageBytes> bytes{};
    for (int64_t page = std::max(begin, read_) / kPageBytes;
         page * kPageBytes < end && status_.ok(); ++page) {
      if (saved_[page]) continue;
      saved_[page] = true;
      const int64_t at = page * kPageBytes;
      status_ = ReadAt(owner_.file_.get(), at, bytes.data(), kPageBytes);
      status_.Update(Whole(pwrite(fileno(old_pages_.get()), bytes.data(), kPageBytes, at),
                           kPageBytes, "keep the pages that writes have replaced", ENOSPC));
    }
    if (!status_.ok()) old_pages_.reset();  // the write may need the room
  }

 private:
  // Reads without the lock. Whatever changes meanwhile has been saved first, and is read again.
  absl::Status ReadDatabase(std::string& data) {
    const ssize_t got = pread(fileno(owner_.file_.get()), data.data(), data.size(), offset_);
    if (got < 0) return Whole(got, std::ssize(data), "read a file", EIO);
    const std::lock_guard lock(owner_.mutex_);
    VR_RETURN_IF_ERROR(status_);
    read_ = offset_ + std::ssize(data);
    for (int64_t at = offset_, end = 0; at < read_; at = end) {
      end = std::min(read_, (at / kPageBytes + 1) * kPageBytes);
      const bool saved = saved_[at / kPageBytes];
      if (!saved && end <= offset_ + got) continue;
      FILE* const from = saved ? old_pages_.get() : owner_.file_.get();
      VR_RETURN_IF_ERROR(ReadAt(from, at, data.data() + (at - offset_), end - at));
    }
    return absl::OkStatus();
  }

  Backups& owner_;
  const std::vector<FilePrefix> files_;
  size_t index_ = 0;  // these two are the reader's own
  int64_t offset_ = 0;

  File old_pages_;           // sparse: each page lies where it did
  std::vector<bool> saved_;  // whether each page is there
  int64_t read_ = 0;         // of the database's bytes
  absl::Status status_;
};

Backups::Backups() = default;
Backups::~Backups() = default;

absl::StatusOr<std::unique_ptr<Backup>> Backups::Begin(Sqlite& sqlite,
                                                       std::vector<FilePrefix> logs) {
  // Once a query has succeeded, no rollback is left that needs the journal.
  VR_ASSIGN_OR_RETURN(const int64_t pages, sqlite.QueryInteger("PRAGMA page_count"));
  const std::filesystem::path path = sqlite3_db_filename(sqlite.handle(), "main");
  if (!hook_) {
    VR_ASSIGN_OR_RETURN(file_, OpenFile(path));
    sqlite3_file* file = nullptr;
    sqlite3_file_control(sqlite.handle(), "main", SQLITE_FCNTL_FILE_POINTER,
                         static_cast<void*>(&file));
    hook_ = std::make_unique<Hook>(*file->pMethods, *this);
    file->pMethods = hook_.get();
  }
  VR_ASSIGN_OR_RETURN(File old_pages, NamelessFileBeside(path));
  logs.push_back({kDatabaseFile, file_, pages * kPageBytes});
  return std::make_unique<Copy>(*this, std::move(logs), std::move(old_pages));
}

bool Backups::under_way() {
  const std::lock_guard lock(mutex_);
  return !copies_.empty();
}

void Backups::BeforeChange(int64_t begin, int64_t end) {
  const std::lock_guard lock(mutex_);
  for (Copy* copy : copies_) copy->Save(begin, end);
}

}  // namespace vecreduce::store
