// Copies of a data folder as it was at one moment, read at leisure while writes go on.
//
// The database's file is read from its start to its end. When SQLite is about to overwrite or cut
// off a page that a copy has yet to read, the old page first goes to a nameless file of that copy.
// So no write waits for a reader, and a copy ends however fast the writes come.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/database.h"
#include "server/store/file.h"
#include "server/store/sqlite/sqlite.h"

namespace vecreduce::store {

// A file that only grows, and how long it was.
struct FilePrefix {
  std::string name;
  std::shared_ptr<FILE> file;
  int64_t bytes = 0;
};

// It must outlive its backups, and the connection that Begin is given.
class Backups {
 public:
  Backups();
  ~Backups();

  // Of the database and of `logs`. Nothing else may use `sqlite` meanwhile, which is always the
  // same.
  absl::StatusOr<std::unique_ptr<Backup>> Begin(Sqlite& sqlite, std::vector<FilePrefix> logs);

  // Any thread may ask.
  bool under_way();

 private:
  class Copy;
  struct Hook;

  void BeforeChange(int64_t begin, int64_t end);

  std::unique_ptr<Hook> hook_;
  // The database. Closing it would drop SQLite's locks, which belong to the whole process.
  std::shared_ptr<FILE> file_;
  std::mutex mutex_;  // guards copies_, and what each has read and saved
  std::vector<Copy*> copies_;
};

}  // namespace vecreduce::store
