// The disk copy of persistent tensors. docs/resident-tensors.md describes the format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/store/chunks.h"
#include "server/store/file.h"
#include "server/store/sqlite.h"
#include "server/store/store.h"

namespace vecreduce::store {

inline constexpr int kFormatVersion = 1;
inline constexpr const char* kDatabaseFile = "tensors.db";

// Thread-safe; writes take turns. Each is one transaction: on disk when it returns OK, and without
// effect when it fails, when its source throws, or when the process dies first.
class Database {
 public:
  // Gives `bytes` of what is being written, from `offset`. They last until the next call.
  using Source = absl::FunctionRef<const std::byte*(int64_t offset, int64_t bytes)>;

  // Creates the folder and the file if need be, and keeps other servers out of them.
  static absl::StatusOr<std::unique_ptr<Database>> Open(const std::string& folder);

  std::vector<TensorInfo> List();
  absl::Status Read(const std::string& name, ByteSink sink);

  // Creates or replaces.
  absl::Status Replace(const TensorInfo& tensor, Source source);
  // Lengthens a tensor to `rows`. The source's offsets count from its first new row.
  absl::Status Append(const std::string& name, int64_t rows, Source source);
  // The source has one row for each of `rows`, which are in range.
  absl::Status Overwrite(const std::string& name, std::span<const int64_t> rows, Source source);
  absl::Status Delete(const std::string& name);

 private:
  struct Record {
    int64_t id;
    TensorInfo tensor;
  };

  Database(File lock, std::unique_ptr<Sqlite> sqlite);

  absl::Status ReadRecords();
  absl::Status Transact(absl::FunctionRef<absl::Status()> body);
  absl::Status Extend(const Record& record, int64_t old_bytes, Source source);
  absl::Status Drop(int64_t id);
  void ShrinkFile();

  File lock_;
  std::mutex mutex_;  // guards the rest
  std::unique_ptr<Sqlite> sqlite_;
  std::map<std::string, Record> records_;
  int64_t last_id_ = 0;
};

}  // namespace vecreduce::store
