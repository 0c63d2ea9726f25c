// A table's memory, and the steps by which writes and compaction change it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/store/table_edit.h"
#include "server/table/arrays.h"
#include "server/table/ledger.h"

namespace vecreduce::table {

// What a table counts against --max_resident_bytes, for its memory on the device and on the host.
// Each text counts wherever it occurs, so the sum depends on the rows alone, and any server with
// the same limit can hold what one has accepted.
int64_t CostOf(std::span<const Field> fields, int64_t rows, int64_t text_bytes);
int64_t RowCost(std::span<const Field> fields);
int64_t TextBytes(Type type, absl::string_view cell);

// How many of the leading `rows`, at least one, are worth handling at a time.
size_t SliceOf(const Snapshot& table, std::span<const int64_t> rows);

// Copies share their memory. A write changes a copy, behind the rows that snapshots see, and keeps
// that if it commits. One thread at a time may change any of the copies.
class Contents {
 public:
  // How far past the limits a write may go for now.
  struct Allowance {
    int64_t overdraft = 0;
    bool despite_quota = false;
  };

  // Without columns or rows.
  static absl::StatusOr<Contents> Make(store::Store& store, bool persistent);

  const store::TableRecord& record() const { return record_; }
  const std::vector<Field>& fields() const { return fields_; }
  bool persistent() const { return persistent_; }
  // These are of this server's share.
  int64_t rows() const { return died_.rows.count(); }
  int64_t live_rows() const { return rows() - std::ssize(ledger_->deaths()); }
  int64_t live_cost() const { return CostOf(fields_, live_rows(), live_text_bytes_); }
  int64_t waste() const { return ledger_->charge().bytes() - live_cost(); }

  // The live rows that have these orders, and what they count.
  std::vector<int64_t> RowsOf(std::span<const int64_t> orders) const;
  int64_t CostOfRows(std::span<const int64_t> rows) const;

  // Takes the budget for a table of `fields` with so much more in it.
  absl::Status Afford(const std::string& name, std::span<const Field> fields, int64_t more_rows,
                      int64_t more_text_bytes, Allowance allowance);
  // Adds the edit's columns and those of its rows that are in `share`.
  absl::Status Prepare(const store::TableEdit& edit, store::Share share, Allowance allowance);
  // Undoes what a copy of this has prepared.
  void Abandon();
  // Completes a prepared edit. Fails only if the device does.
  absl::Status Complete(const store::TableRecord& record, std::span<const int64_t> dying_rows);

  // All its arrays keep `token` alive.
  Pin MakeSnapshot(std::shared_ptr<const void> token) const;

  // Compaction by a copy: first of the live `rows` of a snapshot, while writes go on, and then of
  // what those did. CatchUp says whether it could.
  static absl::StatusOr<Contents> Copy(store::Store& store, const Snapshot& from,
                                       std::span<const int64_t> rows, int64_t cost,
                                       const std::atomic<bool>& cancelled);
  bool CatchUp(const Snapshot& from, std::span<const int64_t> rows, const Contents& now,
               const Snapshot& current);

  // Compaction without room for a copy. `current` must be the only snapshot in use, and stays
  // valid. Until it has gone, the result must neither get rows nor be trimmed. DATA_LOSS if the
  // device failed half way.
  absl::StatusOr<Contents> SlideDown(const Snapshot& current);
  // Gives back the memory behind its rows.
  void Trim() const;

 private:
  Contents(store::Store& store, bool persistent);

  template <typename Visit>
  void ForEachArray(Visit visit) const;
  int64_t TextHeld() const;

  absl::Status SetFields(const std::string& name, std::vector<Field> fields, Allowance allowance);
  absl::Status AddRows(const store::TableEdit& edit, store::Share share, Allowance allowance);
  // Once the columns have their values. It fills in the keys.
  void Enter(device::Workspace& workspace, const Values& ids, std::span<Ledger::Row> rows);
  absl::Status CopyRows(const Snapshot& from, std::span<const int64_t> rows, bool texts_only);
  absl::Status SlideRows(std::span<const int64_t> rows, int64_t to, int64_t vacant_until);

  store::Store* store_;
  bool persistent_;
  store::TableRecord record_;
  std::vector<Field> fields_;
  std::vector<ColumnArrays> columns_;
  Array died_;
  Array order_;
  std::shared_ptr<Ledger> ledger_;
  int64_t text_bytes_ = 0;  // of dead rows too
  int64_t live_text_bytes_ = 0;
};

}  // namespace vecreduce::table
