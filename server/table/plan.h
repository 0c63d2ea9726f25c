// What a write does to a table. Nothing here has effects.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "server/store/store.h"
#include "server/store/table_edit.h"
#include "server/table/write.h"

namespace vecreduce::table {

// A table's columns, as the blocks of a write add to them.
class Schema {
 public:
  explicit Schema(const Snapshot* table);  // null for a new one

  // Checks a block's types, and gives the place of each of its columns.
  absl::StatusOr<std::vector<int>> Take(const Block& block);

  const std::vector<Field>& fields() const { return fields_; }

 private:
  // Of a column's type: values of an earlier write, an earlier write without any, or this one.
  enum class Origin : uint8_t { kSettled, kDeclared, kNew };

  absl::Status Fit(int place, const Values& values, const Values& ids);

  std::vector<Field> fields_;
  std::vector<Origin> origins_;
  absl::flat_hash_map<std::string, int> places_;
};

// INVALID_ARGUMENT unless `ids` could be those of `table`.
absl::Status CheckIds(const Snapshot& table, const Values& ids);

// It points into its writes, and the edit into it.
class Plan {
 public:
  // Several writes must be upserts, which count as one. `table` is null if they make it.
  Plan(store::Store& store, std::span<const Write* const> writes, Pin table,
       store::TableRecord record);
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;

  // Call it once, before the rest. A value that its column cannot hold fails the edit's `born`.
  absl::Status Make();

  store::TableEdit& edit() { return edit_; }
  const std::vector<Field>& fields() const { return schema_.fields(); }
  // What is born on one shard. A server that holds everything is shard 0.
  struct Born {
    int64_t rows = 0;
    int64_t text_bytes = 0;
  };
  const Born& born(uint32_t shard) const { return born_[shard]; }
  // One for each of several shards.
  std::vector<Growth> GrowthOfShards() const;

 private:
  // A row of a block.
  struct Mention {
    int32_t block;
    int32_t row;
    int64_t previous = -1;  // the last before it with its id
    int64_t stored = -1;    // of an update: its place in `found_`
    bool last = true;       // with its id
  };
  // Where a new row's value in some column comes from.
  struct Source {
    const Values* values = nullptr;
    int64_t row = 0;

    Cell cell() const { return values == nullptr ? std::nullopt : values->At(row); }
  };

  int64_t born_rows() const { return ids_.rows; }
  absl::Status FindDeleted();
  absl::Status FindReplaced();
  absl::Status Measure();
  void Locate(const Mention& mention, std::vector<Source>& sources) const;
  absl::Status PassRows(store::RowSink sink) const;

  store::Store& store_;
  const std::span<const Write* const> writes_;
  const Write& write_;  // the first
  const Pin table_;
  Schema schema_;
  store::TableEdit edit_;
  std::vector<const Block*> blocks_;
  std::vector<std::vector<int>> places_;  // of each block's columns
  std::vector<Mention> mentions_;
  Values ids_;  // each once
  store::Charge found_charge_;
  Found found_;
  std::vector<Born> born_;  // by shard
};

}  // namespace vecreduce::table
