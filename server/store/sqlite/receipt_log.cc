#include "server/store/sqlite/receipt_log.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <fstream>
#include <optional>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "server/store/file.h"
#include "server/store/sqlite/chunks.h"
#include "server/store/sqlite/records.h"

namespace vecreduce::store {
namespace {

constexpr const char* kOlder = ".old";
constexpr std::chrono::seconds kSyncPeriod{1};

std::string WithChecksum(absl::string_view fields) {
  return absl::StrCat(fields, "\t", Checksum(0, std::as_bytes(std::span(fields))));
}

std::string LineOf(const Receipt& receipt) {
  const TensorInfo& tensor = receipt.tensor;
  return WithChecksum(absl::StrCat(absl::CEscape(receipt.id), "\t", receipt.what, "\t", tensor.name,
                                   "\t", static_cast<int>(tensor.dtype), "\t",
                                   absl::StrJoin(tensor.shape, ","), "\t", tensor.version, "\t",
                                   tensor.ttl ? tensor.ttl->count() : 0));
}

std::optional<Receipt> ParseLine(const std::string& line) {
  if (line != WithChecksum(line.substr(0, line.rfind('\t')))) return std::nullopt;
  const std::vector<std::string> fields = absl::StrSplit(line, '\t');
  Receipt receipt;
  int dtype = 0;
  int64_t ttl = 0;
  if (fields.size() != 8 || !absl::CUnescape(fields[0], &receipt.id) ||
      !absl::SimpleAtoi(fields[3], &dtype) ||
      !absl::SimpleAtoi(fields[5], &receipt.tensor.version) || !absl::SimpleAtoi(fields[6], &ttl)) {
    return std::nullopt;
  }
  receipt.what = fields[1];
  receipt.tensor.name = fields[2];
  receipt.tensor.dtype = static_cast<DType>(dtype);
  receipt.tensor.shape = ParseShape(fields[4]);
  if (ttl != 0) receipt.tensor.ttl = std::chrono::nanoseconds(ttl);
  return receipt;
}

}  // namespace

ReceiptLog::ReceiptLog(std::string folder)
    : folder_(std::move(folder)),
      path_(folder_ + "/receipts.log"),
      syncer_([this] { return Sync(); }) {}

absl::StatusOr<std::vector<Receipt>> ReceiptLog::Read() {
  const std::lock_guard lock(mutex_);
  std::vector<Receipt> receipts;
  for (const std::string& path : {path_ + kOlder, path_}) {
    std::ifstream file(path);
    if (!file && errno != ENOENT) return FileError("cannot open " + path);
    lines_ = 0;
    for (std::string line; std::getline(file, line);) {
      std::optional<Receipt> receipt = ParseLine(line);
      if (!receipt) continue;
      receipts.push_back(*std::move(receipt));
      ++lines_;
    }
    if (file.bad()) return FileError("cannot read " + path);
  }
  return receipts;
}

void ReceiptLog::Add(const Receipt& receipt) {
  // The newline comes first, to end a line that was cut short.
  const std::string line = "\n" + LineOf(receipt);
  const std::lock_guard lock(mutex_);
  if (!file_) file_ = File(fopen(path_.c_str(), "ae"), fclose);
  if (!file_ || write(fileno(file_.get()), line.data(), line.size()) != std::ssize(line)) {
    if (!std::exchange(failing_, true)) {
      spdlog::warn("cannot add to {}, so a restart will forget the ids of writes in memory", path_);
    }
    return;
  }
  failing_ = false;
  unsynced_ = true;
  ++lines_;
  if (std::exchange(syncer_idle_, false)) syncer_.Wake();
}

absl::StatusOr<std::vector<FilePrefix>> ReceiptLog::Files() {
  const std::lock_guard lock(mutex_);
  std::vector<FilePrefix> files;
  for (const std::string& path : {path_ + kOlder, path_}) {
    File file(fopen(path.c_str(), "re"), fclose);
    if (!file && errno == ENOENT) continue;
    const int64_t bytes = file ? lseek(fileno(file.get()), 0, SEEK_END) : -1;
    if (bytes < 0) return FileError("cannot read " + path);
    files.push_back({path.substr(folder_.size() + 1), std::move(file), bytes});
  }
  return files;
}

// Also starts a new file once this one alone has all that must be kept.
Clock::Time ReceiptLog::Sync() {
  std::unique_lock lock(mutex_);
  syncer_idle_ = !std::exchange(unsynced_, false);
  if (syncer_idle_) return Chore::kWhenWoken;
  const std::shared_ptr<FILE> file = file_;
  if (lines_ >= kMaxReceipts && rename(path_.c_str(), (path_ + kOlder).c_str()) == 0) {
    file_.reset();
    lines_ = 0;
  }
  lock.unlock();
  const absl::StatusOr<File> folder = OpenFile(folder_);
  if (fdatasync(fileno(file.get())) != 0 || !folder.ok() || fsync(fileno(folder->get())) != 0) {
    spdlog::warn("{}", std::string(FileError("cannot sync " + path_).message()));
  }
  return Clock::Steady().Now() + kSyncPeriod;
}

}  // namespace vecreduce::store
