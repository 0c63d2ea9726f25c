#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/store/memory/budget.h"
#include "server/table/snapshot.h"

namespace vecreduce::table {

// What the host knows of the rows of a table, from one compaction to the next. It answers for any
// snapshot of that time. One thread at a time may change it, while any number read.
class Ledger {
 public:
  struct Row {
    int64_t key;  // an integer id, or the code of a text one
    int64_t order;
    int32_t text_bytes;
    int32_t previous = -1;  // the last row before it with its key
    int64_t died = kAlive;

    bool LivesIn(const Snapshot& table) const { return std::cmp_greater(died, table.version); }
  };

  explicit Ledger(store::Charge charge) : charge_(std::move(charge)) {}

  Row At(int64_t row) const {
    const std::lock_guard lock(mutex_);
    return rows_[row];
  }

  // The first of the leading `rows` whose order is greater, or else `rows`.
  int64_t FirstAfter(int64_t order, int64_t rows) const {
    const std::lock_guard lock(mutex_);
    const auto first = rows_.begin();
    return std::ranges::upper_bound(first, first + rows, order, {}, &Row::order) - first;
  }

  // These two give only a row that is live in `table`.
  std::optional<int64_t> RowOfOrder(const Snapshot& table, int64_t order) const {
    const int64_t row = FirstAfter(order, table.rows) - 1;
    if (row < 0) return std::nullopt;
    const Row found = At(row);
    return found.order == order && found.LivesIn(table) ? std::optional(row) : std::nullopt;
  }

  std::optional<int64_t> RowOfKey(const Snapshot& table, int64_t key) const {
    const std::lock_guard lock(mutex_);
    const auto latest = latest_.find(key);
    int64_t row = latest == latest_.end() ? -1 : latest->second;
    while (row >= table.rows) row = rows_[row].previous;
    return row >= 0 && rows_[row].LivesIn(table) ? std::optional(row) : std::nullopt;
  }

  // The first `limit` of the rows from `first` on that are live in `table`.
  std::vector<int64_t> LiveRows(const Snapshot& table, int64_t first = 0,
                                int64_t limit = INT64_MAX) const {
    std::vector<int64_t> live;
    for (int64_t row = first; row < table.rows && std::ssize(live) < limit; ++row) {
      if (At(row).LivesIn(table)) live.push_back(row);
    }
    return live;
  }

  // The rest is the writer's.

  // All that the table counts against --max_resident_bytes. It lasts as long as any snapshot does.
  store::Charge& charge() { return charge_; }
  // The dead rows, in the order in which they died.
  const std::vector<int32_t>& deaths() const { return deaths_; }

  void Add(Row row) {
    const std::lock_guard lock(mutex_);
    int32_t& latest = latest_.try_emplace(row.key, -1).first->second;
    row.previous = std::exchange(latest, static_cast<int32_t>(rows_.size()));
    rows_.push_back(row);
  }

  void Kill(int64_t row, uint64_t version) {
    deaths_.push_back(static_cast<int32_t>(row));
    const std::lock_guard lock(mutex_);
    rows_[row].died = static_cast<int64_t>(version);
  }

  // Forgets the rows of a write that failed.
  void Truncate(int64_t rows) {
    const std::lock_guard lock(mutex_);
    for (; std::ssize(rows_) > rows; rows_.pop_back()) {
      const Row& last = rows_.back();
      latest_[last.key] = last.previous;
      if (last.previous < 0) latest_.erase(last.key);
    }
  }

 private:
  store::Charge charge_;
  std::vector<int32_t> deaths_;
  mutable std::mutex mutex_;  // guards the next two
  std::deque<Row> rows_;
  absl::flat_hash_map<int64_t, int32_t> latest_;  // the last row with each key
};

}  // namespace vecreduce::table
