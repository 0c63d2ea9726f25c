// Where durable tensors and tables are kept. sqlite/ implements it for a data folder.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/clock.h"
#include "server/store/table_edit.h"
#include "server/store/write.h"

namespace vecreduce::store {

// The files of a data folder as they were at one moment. One thread uses it at a time.
class Backup {
 public:
  virtual ~Backup() = default;

  virtual int64_t total_bytes() const = 0;
  // Sets `data` to the next bytes, of which some must be left, and returns their file's name.
  virtual absl::StatusOr<std::string> Next(int64_t most_bytes, std::string& data) = 0;
};

// Thread-safe. The store calls List, Read and ReadTable, then BeginWriting, and then the rest.
class Database {
 public:
  struct Contents {
    std::vector<TensorInfo> tensors;
    std::vector<Receipt> receipts;  // oldest first
    std::vector<Receipt> noted;     // likewise, those that Note was given
    std::vector<TableRecord> tables;
  };

  // A Change that has been checked.
  struct Edit {
    Verb verb;          // kReplace for any that creates a tensor, and never kStore
    TensorInfo tensor;  // as it will be, but for its version, and its first one if that is 0
    std::span<const int64_t> at_rows;
    ByteSource new_rows;
  };

  virtual ~Database() = default;

  // A tensor has changed between two lists exactly if its version has.
  virtual absl::StatusOr<Contents> List() = 0;
  virtual absl::Status Read(const std::string& name, ByteSink sink) = 0;
  // The live rows of a table that List gave. It may leave out those that are not in `share`.
  virtual absl::Status ReadTable(const std::string& name, Share share, RowSink sink) = 0;

  // Makes sure that writing is safe, and upgrades an older format. Until then nothing is changed.
  // Returns an id that no other database has.
  virtual absl::StatusOr<std::string> BeginWriting() = 0;

  // Durable when it returns OK, and without effect when it fails or the process dies first. Returns
  // the write's version, which is at least `least_version` and greater than all before it. The
  // edited tensors get that version, and so does a receipt that has none.
  virtual absl::StatusOr<uint64_t> Commit(std::span<const Edit> edits,
                                          std::span<const Receipt> receipts,
                                          uint64_t least_version) = 0;

  // The same for a table, which gets the version, and with kCreate has it as its first one too.
  virtual absl::StatusOr<uint64_t> CommitTable(const TableEdit& edit,
                                               std::span<const Receipt> receipts,
                                               uint64_t least_version) = 0;

  // Keeps the receipt of a write that has no edits, as well as can be done without waiting.
  virtual void Note(const Receipt& receipt) = 0;

  // It has every commit that has returned, and must not outlive this.
  virtual absl::StatusOr<std::unique_ptr<Backup>> BeginBackup() {
    return absl::FailedPreconditionError(
        "the server keeps its data in PostgreSQL (--database); back that up with pg_dump or "
        "pg_basebackup");
  }
};

// How often what is left of deleted and overwritten rows is erased from a data folder.
inline constexpr std::chrono::seconds kScrubPeriod{10};

// Creates the folder and its file if need be, and keeps other servers out of them.
absl::StatusOr<std::unique_ptr<Database>> OpenDataFolder(const std::string& folder,
                                                         const Clock& clock);

}  // namespace vecreduce::store
