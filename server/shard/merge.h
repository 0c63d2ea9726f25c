// How the shards' answers become that of one server which holds all their rows. Nothing here knows
// of threads or connections.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/table/values.h"
#include "server/table/write.h"
#include "vecreduce/v1/peer.pb.h"

namespace vecreduce::shard {

// A serialized v1::Part for each shard, or null for one that is not asked.
using Round = std::vector<std::shared_ptr<const std::string>>;
// One for each shard, and empty for one that was not asked.
using Answers = std::vector<v1::PartAnswer>;

// One call, at one version of one table.
class Merge {
 public:
  // It keeps no reference to `table`.
  Merge(const table::Snapshot& table, int shards)
      : table_(table.name), version_(table.version), shards_(shards) {}
  virtual ~Merge() = default;

  // Takes the answers to the round that it gave last, or none at first. An empty round is the end.
  virtual absl::StatusOr<Round> Next(Answers answers) = 0;

  // These name the table and its version in the part.
  std::shared_ptr<const std::string> Seal(v1::Part& part) const;
  Round ToAll(v1::Part part) const { return Round(shards_, Seal(part)); }

 protected:
  int shards() const { return shards_; }
  // Makes a column of the table one of that version, unless it names another.
  void Fix(v1::Tensor& column) const {
    if (column.version() == 0) column.set_version(version_);
  }

 private:
  const std::string table_;
  const uint64_t version_;
  const int shards_;
};

using NewMerge = absl::StatusOr<std::unique_ptr<Merge>>;

// Each fills its last argument, which must outlive it, and refuses what does not merge exactly.
// Every column in the request is one of `table`, and the queries of a search are sent with it.
NewMerge MergeOf(const v1::SimilarityRequest& request, const table::Snapshot& table, int shards,
                 v1::SimilarityResponse& response);
NewMerge MergeOf(const v1::ArgMaxRequest& request, const table::Snapshot& table, int shards,
                 v1::ArgMaxResponse& response);
NewMerge MergeOf(const v1::ReduceByKeyRequest& request, const table::Snapshot& table, int shards,
                 v1::ReduceByKeyResponse& response);
// These two keep references to all but `table`. No part grows past `part_bytes` for its ids.
std::unique_ptr<Merge> MergeOf(const v1::Condition& where, const table::Question& question,
                               int64_t part_bytes, const table::Snapshot& table, int shards,
                               table::Found& found);
std::unique_ptr<Merge> MergeOf(const v1::Condition& where, const table::Snapshot& table, int shards,
                               int64_t& count);
// Asks each shard whose share would grow whether it has room. Null if there is none.
std::unique_ptr<Merge> MergeOf(const std::string& table, std::span<const table::Growth> growth);
// What a part of that merge asks about, and nothing for any other part.
std::optional<table::Growth> GrowthIn(const v1::Part& part);

// For the merges themselves.

// FAILED_PRECONDITION: "`what` is not answered for a sharded table; `instead`".
absl::Status Refused(absl::string_view what, absl::string_view instead);

// A result in an answer, which must outlive it.
struct Array {
  int64_t size() const { return ElementsOf(shape); }
  absl::string_view At(int64_t i) const { return data.substr(i * SizeOf(dtype), SizeOf(dtype)); }
  int64_t IntegerAt(int64_t i) const { return table::NumberIn<int64_t>(At(i)); }
  // As kernels::RankKey: a lower one ranks earlier.
  uint64_t RankKeyAt(int64_t i, bool smallest) const;

  DType dtype = DType::kInt64;
  Shape shape;
  absl::string_view data;
};

absl::Status Garbled();
// These give Garbled() unless the answer has what is asked for, whole. -1 stands for any size.
absl::StatusOr<Array> ArrayIn(const v1::PartAnswer& answer, const std::string& name,
                              int64_t size = -1);
absl::StatusOr<Array> IntegersIn(const v1::PartAnswer& answer, const std::string& name,
                                 int64_t size = -1);
absl::StatusOr<std::vector<table::Cell>> CellsIn(const v1::PartAnswer& answer,
                                                 const std::string& name, const table::Field& field,
                                                 int64_t size);
// -1 where no row was found.
absl::StatusOr<std::vector<int64_t>> OrdersIn(const v1::PartAnswer& answer, absl::string_view key,
                                              int64_t size);

// A reply names a row by its place among all the rows that the call reads. That takes one more
// round, in which each shard counts its own rows that were written earlier.
class Places {
 public:
  // The call reads the rows that match `where`, and have a value in each column.
  Places(const v1::Condition& where, const std::vector<std::string>& columns);

  void Want(std::span<const int64_t> orders);
  bool wanted() const { return part_.counts().before_size() > 0; }
  v1::Part Ask();
  absl::Status Take(const Answers& answers);
  // The place of each order that was wanted, as INT64 bytes. -1 stays.
  std::string Of(std::span<const int64_t> orders) const;

 private:
  v1::Part part_;
  std::vector<int64_t> places_;
};

void PutTensor(DType dtype, const Shape& shape, absl::string_view bytes, bool raw,
               v1::Tensor& tensor);

}  // namespace vecreduce::shard
