// The receipts of writes that changed no durable tensor. After a restart, a repeat of one could
// still destroy a durable tensor that has taken the name since. They are in a file of their own so
// that such writes wait neither for a sync nor for an upload's transaction.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/chore.h"
#include "server/store/sqlite/backup.h"
#include "server/store/write.h"

namespace vecreduce::store {

// Thread-safe. Keeps at least the last kMaxReceipts.
class ReceiptLog {
 public:
  explicit ReceiptLog(std::string folder);

  // Oldest first, without any line that a crash or a full disk has cut short. Call it before Add.
  absl::StatusOr<std::vector<Receipt>> Read();

  // When it returns, the receipt outlives the process, and a second later a power cut. A failure is
  // only logged, because these are the writes that must go on without a working disk.
  void Add(const Receipt& receipt);

  // As they are now, for a backup.
  absl::StatusOr<std::vector<FilePrefix>> Files();

 private:
  Clock::Time Sync();

  const std::string folder_;
  const std::string path_;
  std::mutex mutex_;            // guards the next five
  std::shared_ptr<FILE> file_;  // opened by the first receipt that it gets
  int64_t lines_ = 0;
  bool unsynced_ = false;
  bool syncer_idle_ = true;
  bool failing_ = false;
  Chore syncer_;
};

}  // namespace vecreduce::store
