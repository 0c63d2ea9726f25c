// Reads the database as it was at one moment.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/store/database.h"
#include "server/store/postgres/schema.h"

namespace vecreduce::store::postgres {

// A tensor and a table may have the same name.
struct Key {
  enum class Kind : uint8_t { kTensor, kTable };

  Kind kind;
  std::string name;  // qualified

  auto operator<=>(const Key&) const = default;
};

// A tensor or a table. Only the description of its kind is set.
struct Item {
  int64_t id = 0;
  uint64_t version = 0;
  uint64_t rewritten = 0;  // no changes lead to it from an earlier version than this
  TensorInfo tensor;
  TableRecord table;
};

// One thread uses it at a time, for one snapshot after another. A failure may end the snapshot.
class Snapshot {
 public:
  // An append, or with `at_rows` an overwrite. `tensor` is as it leaves it.
  using TensorChange = absl::FunctionRef<absl::Status(
      const TensorInfo& tensor, std::vector<int64_t> at_rows, int64_t rows, const ByteSource&)>;

  Snapshot(const Address& address, Share share) : connection_(address), share_(share) {}

  absl::Status Begin();
  void End();
  // For a load of everything, which may take longer than the history goes back. It would otherwise
  // have to begin again, for as long as others write.
  absl::Status KeepHistory() { return HoldOffPurges(connection_); }
  bool open() const { return connection_.open(); }

  const std::string& store_id() const { return store_id_; }
  Head head() const { return head_; }
  // What has happened since this version is known in full.
  uint64_t horizon() const { return horizon_; }
  absl::StatusOr<bool> Has(Head commit) { return HasCommit(connection_, commit); }

  // Those that were written, dropped or committed after a version. Receipts come oldest first.
  absl::StatusOr<std::map<Key, Item>> Items(uint64_t after);
  absl::StatusOr<std::set<Key>> Dropped(uint64_t after);
  absl::StatusOr<std::vector<Receipt>> Receipts(uint64_t after);

  // All of a tensor's bytes, and this server's share of a table's live rows.
  absl::Status Read(const Item& tensor, ByteSink sink);
  absl::Status Read(const Item& table, RowSink sink);

  // Each write after a version, in turn, just as it was made.
  absl::Status Replay(const Item& tensor, uint64_t after, TensorChange apply);
  absl::Status Replay(const Item& table, uint64_t after,
                      absl::FunctionRef<absl::Status(const TableEdit&)> apply);

 private:
  absl::Status ReadRows(int64_t id, int64_t first, int64_t end, uint64_t version, RowSink sink);

  Connection connection_;
  const Share share_;
  std::string store_id_;
  Head head_;
  uint64_t horizon_ = 0;
};

}  // namespace vecreduce::store::postgres
