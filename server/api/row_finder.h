// How writes, GetRows and CountRows come by a table's rows.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/table/write.h"
#include "vecreduce/v1/table.pb.h"

namespace vecreduce::store {
class Store;
}

namespace vecreduce::api {

// Answers for the whole table, at the version of `table`, which comes from Tables::Hold or from a
// write's turn. An empty `where` keeps every row. All methods may wait.
class RowFinder {
 public:
  virtual ~RowFinder() = default;

  virtual absl::StatusOr<table::Found> Find(const table::Pin& table, const v1::Condition& where,
                                            const table::Question& question) = 0;
  virtual absl::StatusOr<int64_t> Count(const table::Pin& table, const v1::Condition& where) = 0;
  // As table::Write::check_room.
  virtual absl::Status CheckRoom(const std::string& /*table*/,
                                 std::span<const table::Growth> /*growth*/) {
    return absl::OkStatus();
  }
};

// Answers from the rows that this server holds.
class OwnRows final : public RowFinder {
 public:
  explicit OwnRows(store::Store& store) : store_(store) {}

  absl::StatusOr<table::Found> Find(const table::Pin& table, const v1::Condition& where,
                                    const table::Question& question) override;
  absl::StatusOr<int64_t> Count(const table::Pin& table, const v1::Condition& where) override;

 private:
  store::Store& store_;
};

}  // namespace vecreduce::api
