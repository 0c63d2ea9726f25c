#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/store/store.h"

namespace vecreduce::store {

// One Get. It reads one version at its caller's pace and holds no lock in between: a writer hands
// it the old rows that it still needs. One thread uses it at a time.
class Reader final : private Watcher {
 public:
  // Reads the rows `take`, which must be in range, or else all. It keeps no pin.
  Reader(Store& store, const Pin& version, std::optional<std::vector<int64_t>> take);
  ~Reader();

  // The number of the version that it reads.
  uint64_t version() const { return version_; }
  int64_t rows_left() const { return (take_ ? std::ssize(*take_) : rows_.count()) - next_; }

  // The next `count` rows, at most rows_left(). UNAVAILABLE if so many rows were overwritten that
  // the old ones did not fit Options::max_saved_row_bytes.
  absl::StatusOr<std::vector<std::byte>> Next(int64_t count);

 private:
  void BeforeOverwrite(std::span<const int64_t> rows) override;
  bool Needs(int64_t row);

  Store& store_;
  const std::shared_ptr<Storage> storage_;
  const DeviceRows rows_;
  const std::optional<std::vector<int64_t>> take_;
  uint64_t version_ = 0;

  // The reader's thread uses these under the storage's shared lock, and writers under the other.
  std::vector<int64_t> sorted_take_;  // made when a writer first asks
  int64_t next_ = 0;
  bool overtaken_ = false;
  Charge charge_;
  absl::flat_hash_map<int64_t, std::vector<std::byte>> saved_;  // old rows
};

}  // namespace vecreduce::store
