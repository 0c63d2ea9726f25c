#include "server/store/sqlite/batched_io.h"

#include <sqlite3.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <map>
#include <new>
#include <string>
#include <utility>

#include "server/store/sqlite/sqlite.h"

namespace vecreduce::store {
namespace {

constexpr int64_t kBlockBytes = int64_t{64} << 10;  // SQLite's own VFS writes less than twice this
constexpr size_t kMostHeldPages = 512;
// So many reads with no write between them mean a scan.
constexpr int64_t kReadsOfAScan = 64;

// Lies behind the real VFS's part of a sqlite3_file.
class BatchedFile {
 public:
  explicit BatchedFile(sqlite3_file* file) : file_(file), real_(*file->pMethods), own_(real_) {
    own_.xRead = [](sqlite3_file* self, void* to, int bytes, sqlite3_int64 offset) {
      return Of(self).Read(to, bytes, offset);
    };
    own_.xWrite = [](sqlite3_file* self, const void* from, int bytes, sqlite3_int64 offset) {
      return Of(self).Write(from, bytes, offset);
    };
    own_.xSync = [](sqlite3_file* self, int flags) {
      return Of(self).AfterFlush(&sqlite3_io_methods::xSync, flags);
    };
    own_.xFileSize = [](sqlite3_file* self, sqlite3_int64* size) {
      return Of(self).Measure(*size);
    };
    own_.xTruncate = [](sqlite3_file* self, sqlite3_int64 size) { return Of(self).Truncate(size); };
    // Whatever is still held belongs to a transaction that the journal will undo.
    own_.xClose = [](sqlite3_file* self) {
      self->pMethods = &Of(self).real_;
      Of(self).~BatchedFile();
      return self->pMethods->xClose(self);
    };
    file->pMethods = &own_;
  }

  static sqlite3_vfs& RealVfs() {
    static sqlite3_vfs& vfs = *sqlite3_vfs_find(nullptr);
    return vfs;
  }
  static void* PlaceIn(sqlite3_file* file) {
    return reinterpret_cast<char*>(file) + RealVfs().szOsFile;
  }

 private:
  struct Block {
    int64_t number = -1;
    std::string bytes;
  };

  static BatchedFile& Of(sqlite3_file* file) { return *static_cast<BatchedFile*>(PlaceIn(file)); }
  static bool IsPage(int bytes, int64_t offset) {
    return bytes == kPageBytes && offset % kPageBytes == 0;
  }

  template <typename Method, typename... Args>
  int AfterFlush(Method method, Args... args) {
    const int code = Flush();
    return code == SQLITE_OK ? (real_.*method)(file_, args...) : code;
  }

  int Flush() {
    const std::map<int64_t, std::string> pages = std::exchange(held_, {});
    std::string run;
    for (auto page = pages.begin(); page != pages.end();) {
      const int64_t start = page->first;
      run.clear();
      for (; page != pages.end() && page->first == start + std::ssize(run) &&
             std::ssize(run) < kBlockBytes;
           ++page) {
        run += page->second;
      }
      const int code = real_.xWrite(file_, run.data(), static_cast<int>(run.size()), start);
      if (code != SQLITE_OK) return code;
    }
    return SQLITE_OK;
  }

  void EndScan() {
    if (std::exchange(reads_, 0) >= kReadsOfAScan) blocks_ = {};
  }

  // These two write nothing, since a rollback calls them on a full disk.
  int Measure(sqlite3_int64& size) {
    const int code = real_.xFileSize(file_, &size);
    if (!held_.empty()) size = std::max<int64_t>(size, held_.rbegin()->first + kPageBytes);
    return code;
  }

  int Truncate(int64_t size) {
    EndScan();
    held_.erase(held_.lower_bound(size), held_.end());
    return real_.xTruncate(file_, size);
  }

  int Write(const void* from, int bytes, int64_t offset) {
    EndScan();
    if (!IsPage(bytes, offset)) return AfterFlush(&sqlite3_io_methods::xWrite, from, bytes, offset);
    held_[offset].assign(static_cast<const char*>(from), bytes);
    return held_.size() < kMostHeldPages ? SQLITE_OK : Flush();
  }

  int Read(void* to, int bytes, int64_t offset) {
    const int64_t within = offset % kBlockBytes;
    if (++reads_ >= kReadsOfAScan && held_.empty() && within + bytes <= kBlockBytes) {
      const int64_t number = offset / kBlockBytes;
      Block& block = blocks_[number % blocks_.size()];
      if (block.number != number) {
        block.bytes.resize(kBlockBytes);
        const int code = real_.xRead(file_, block.bytes.data(), kBlockBytes, offset - within);
        block.number = code == SQLITE_OK ? number : -1;  // the file's last may be shorter
      }
      if (block.number == number) {
        std::memcpy(to, block.bytes.data() + within, bytes);
        return SQLITE_OK;
      }
    }
    const auto next = held_.upper_bound(offset - kPageBytes);
    if (next == held_.end() || next->first >= offset + bytes) {
      return real_.xRead(file_, to, bytes, offset);
    }
    if (!IsPage(bytes, offset)) return AfterFlush(&sqlite3_io_methods::xRead, to, bytes, offset);
    std::memcpy(to, next->second.data(), bytes);
    return SQLITE_OK;
  }

  sqlite3_file* const file_;
  const sqlite3_io_methods& real_;
  sqlite3_io_methods own_;
  std::map<int64_t, std::string> held_;  // pages that are yet to be written, by their offset
  int64_t reads_ = 0;                    // since the last write
  std::array<Block, 8> blocks_;          // of a scan
};

}  // namespace

const char* BatchedIoVfs() {
  static sqlite3_vfs vfs = BatchedFile::RealVfs();
  static const char* const name = [] {
    vfs.zName = "vecreduce-batched";
    vfs.szOsFile += sizeof(BatchedFile);
    vfs.xOpen = [](sqlite3_vfs* /*self*/, const char* path, sqlite3_file* file, int flags,
                   int* opened_as) {
      sqlite3_vfs& real = BatchedFile::RealVfs();
      const int code = real.xOpen(&real, path, file, flags, opened_as);
      if (code == SQLITE_OK && (flags & SQLITE_OPEN_MAIN_DB) != 0) {
        new (BatchedFile::PlaceIn(file)) BatchedFile(file);
      }
      return code;
    };
    sqlite3_vfs_register(&vfs, /*makeDflt=*/0);
    return vfs.zName;
  }();
  return name;
}

}  // namespace vecreduce::store
