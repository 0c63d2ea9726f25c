// A write to a table as its caller asks for it. Tables::Commit makes a store::TableEdit of it.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/table/values.h"

namespace vecreduce::table {

// Asks for live rows of one version of a whole table. They must pass all that is set.
struct Question {
  const Values* ids = nullptr;  // of the type of the table's ids, none missing. They may repeat
  std::optional<std::span<const int64_t>> orders;  // rising
  int64_t after_order = -1;
  int64_t limit = std::numeric_limits<int64_t>::max();  // the first so many, by order
  std::vector<int> columns;                             // places in Snapshot::columns
};

// The answer: each row once, by rising order. It means the same on every server.
struct Found {
  int64_t rows() const { return std::ssize(orders); }

  std::vector<int64_t> orders;
  std::vector<int32_t> text_bytes;  // each row's part of store::TableRecord::text_bytes
  std::vector<Values> columns;      // those that were asked for
  std::vector<int32_t> shards;      // that hold the rows. Empty on a server that holds them all
};

// By how much a write changes what one server's share of a table counts against its limits.
struct Growth {
  int64_t bytes = 0;
  int64_t bytes_per_row = 0;  // more for each row that it had, since every row has every column
};

// Equally long columns with different names, the id first.
using Block = std::vector<Values>;

// Receipts on disk hold these letters.
enum class Verb : char { kUpsert = 'u', kUpdate = 'c', kDelete = 'x', kDrop = 'd' };

struct Write {
  std::string table;
  Verb verb = Verb::kUpsert;
  std::string id;  // if set, a later write with the same id changes nothing

  std::vector<Block> blocks;  // of upserts and updates
  bool known_repeat = false;  // its id had a receipt, so its blocks were passed over
  std::optional<bool> persist;
  bool only_new = false;
  std::optional<Values> ids;  // of a delete

  // How it finds the rows that it kills, with a delete's condition if there is one. It is called
  // once at most, in the write's turn.
  std::function<absl::StatusOr<Found>(const Pin&, const Question&)> find;
  // How a shard makes sure, in that turn, that the others have room. It passes one for each shard.
  std::function<absl::Status(std::span<const Growth>)> check_room;
};

// As in v1::TableInfo.
struct Info {
  std::string name;
  int64_t rows = 0;
  std::vector<Field> fields;
  int64_t size_bytes = 0;
  bool persistent = false;
  uint64_t version = 0;
};

struct Outcome {
  Info info;
  int64_t deleted = 0;
};

}  // namespace vecreduce::table
