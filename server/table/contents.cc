#include "server/table/contents.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/core/copy_rows.h"

namespace vecreduce::table {
namespace {

using device::Workspace;

constexpr int64_t kBytesPerColumn = 2048;  // its smallest arrays, and their bookkeeping
constexpr int64_t kBytesPerRow = 80;       // Snapshot::died and order, and the ledger

// New rows pass through the host's cache in slices of the first size. Rows that are read or moved
// take a wait for the device, or for batches, with each slice of the second.
constexpr int64_t kAddedSliceBytes = int64_t{2} << 20;
constexpr int64_t kSliceBytes = int64_t{32} << 20;

// Compaction has made sure of its room before it starts.
constexpr Contents::Allowance kAnyOverdraft = {store::kUnlimited / 4};

int64_t RowCost(const Field& field) {
  constexpr int64_t kMany = 1024;  // so that the least cost of a tensor plays no part
  const Shape shape = {kMany, std::max<int64_t>(field.width, 1)};
  return store::DeviceRows::Cost(field.dtype, shape) / kMany + 1;
}

// For a step that cannot be given up, and needs only a little scratch, which batches give back.
absl::Status Insist(store::Store& store, absl::FunctionRef<absl::Status(Workspace&)> work) {
  absl::Status status = store.OnDevice(work);
  for (int tries = 0; tries < 3000 && absl::IsResourceExhausted(status); ++tries) {
    std::this_thread::sleep_for(store::kPollPeriod);
    status = store.OnDevice(work);
  }
  return status;
}

void MarkDead(Workspace& workspace, const Array& died, std::span<const int64_t> rows,
              int64_t version) {
  if (!workspace.on_gpu()) {
    auto* marks = reinterpret_cast<int64_t*>(died.rows.data());
    for (const int64_t row : rows) {
      std::atomic_ref(marks[row]).store(version, std::memory_order_relaxed);
    }
    return;
  }
  const std::vector<int64_t> marks(rows.size(), version);
  workspace.Launch(kernels::CopyRowsArgs{
      .from = workspace.UploadBytes(std::as_bytes(std::span(marks))),
      .to = died.rows.data(),
      .to_rows = reinterpret_cast<const int64_t*>(workspace.UploadBytes(std::as_bytes(rows))),
      .rows = std::ssize(rows),
      .row_bytes = sizeof(version)});
}

}  // namespace

int64_t RowCost(std::span<const Field> fields) {
  int64_t cost = kBytesPerRow;
  for (const Field& field : fields) cost += RowCost(field);
  return cost;
}

int64_t CostOf(std::span<const Field> fields, int64_t rows, int64_t text_bytes) {
  return (std::ssize(fields) + 1) * kBytesPerColumn + rows * RowCost(fields) + text_bytes;
}

int64_t TextBytes(Type type, absl::string_view cell) {
  if (type == Type::kText) return std::ssize(cell) + Dictionary::kBytesPerText;
  int64_t bytes = 0;
  if (type != Type::kTextList) return bytes;
  while (const Cell text = TakeCell(cell)) bytes += TextBytes(Type::kText, *text) + sizeof(int32_t);
  return bytes;
}

size_t SliceOf(const Snapshot& table, std::span<const int64_t> rows) {
  int64_t row_cost = kBytesPerRow;
  for (const Column& column : table.columns) row_cost += RowCost(column);
  size_t count = 0;
  for (int64_t bytes = 0; count < rows.size() && bytes < kSliceBytes; ++count) {
    bytes += row_cost + table.ledger->At(rows[count]).text_bytes;
  }
  return count;
}

Contents::Contents(store::Store& store, bool persistent)
    : store_(&store),
      persistent_(persistent),
      died_(store, DType::kInt64),
      order_(store, DType::kInt64),
      ledger_(std::make_shared<Ledger>(store.NewCharge())) {}

absl::StatusOr<Contents> Contents::Make(store::Store& store, bool persistent) {
  std::optional<Contents> contents;
  VR_RETURN_IF_ERROR(store.OnDevice([&](Workspace& /*workspace*/) {
    contents = Contents(store, persistent);
    return absl::OkStatus();
  }));
  return *std::move(contents);
}

template <typename Visit>
void Contents::ForEachArray(Visit visit) const {
  visit(died_);
  visit(order_);
  for (const ColumnArrays& column : columns_) {
    visit(column.values);
    if (column.present) visit(*column.present);
    if (column.items) visit(*column.items);
  }
}

// Writes that failed may have left texts in the dictionaries that no row counts.
int64_t Contents::TextHeld() const {
  int64_t kept = 0;
  for (const ColumnArrays& column : columns_) {
    if (column.dictionary) kept += column.dictionary->bytes();
  }
  return std::max(kept, text_bytes_);
}

std::vector<int64_t> Contents::RowsOf(std::span<const int64_t> orders) const {
  const Snapshot now{.version = record_.version, .rows = rows()};
  std::vector<int64_t> found;
  for (const int64_t order : orders) {
    if (const std::optional<int64_t> row = ledger_->RowOfOrder(now, order)) found.push_back(*row);
  }
  return found;
}

int64_t Contents::CostOfRows(std::span<const int64_t> rows) const {
  int64_t cost = std::ssize(rows) * RowCost(fields_);
  for (const int64_t row : rows) cost += ledger_->At(row).text_bytes;
  return cost;
}

absl::Status Contents::Afford(const std::string& name, std::span<const Field> fields,
                              int64_t more_rows, int64_t more_text_bytes, Allowance allowance) {
  const auto crowded = [](const ColumnArrays& column) {
    return column.dictionary && column.dictionary->size() > kMaxRows;
  };
  if (more_rows > 0 && (rows() + more_rows > kMaxRows || std::ranges::any_of(columns_, crowded))) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the table \"", name, "\" may have ", kMaxRows,
        " rows on one server, and as many different texts in a column; use shards or more tables"));
  }
  const int64_t cost = CostOf(fields, rows() + more_rows, TextHeld() + more_text_bytes);
  const auto afford = [&](int64_t overdraft) {
    return store_->Afford(ledger_->charge(), cost, overdraft,
                          [&] { return absl::StrCat("the table \"", name, "\""); });
  };
  if (cost <= ledger_->charge().bytes()) return absl::OkStatus();
  const absl::Status status = afford(allowance.overdraft);
  return !status.ok() && allowance.despite_quota ? afford(store::kDespiteQuota) : status;
}

absl::Status Contents::Prepare(const store::TableEdit& edit, store::Share share,
                               Allowance allowance) {
  if (fields_.empty() || edit.table.schema != record_.schema) {
    std::optional<std::vector<Field>> fields = ParseSchema(edit.table.schema);
    if (!fields || fields->size() < fields_.size()) {
      return absl::DataLossError(absl::StrCat("the stored columns of the table \"", edit.table.name,
                                              "\" are damaged; restore it from a backup"));
    }
    VR_RETURN_IF_ERROR(SetFields(edit.table.name, *std::move(fields), allowance));
  }
  return edit.born ? AddRows(edit, share, allowance) : absl::OkStatus();
}

absl::Status Contents::SetFields(const std::string& name, std::vector<Field> fields,
                                 Allowance allowance) {
  VR_RETURN_IF_ERROR(Afford(name, fields, 0, 0, allowance));
  fields_ = std::move(fields);
  return store_->OnDevice([&](Workspace& workspace) {
    for (size_t i = 0; i < fields_.size(); ++i) {
      const Field& field = fields_[i];
      if (i == columns_.size()) columns_.emplace_back(*store_, workspace, field, rows());
      columns_[i].field.provisional = field.provisional;
      if (columns_[i].field != field) columns_[i] = {*store_, workspace, field, rows()};
    }
    return absl::OkStatus();
  });
}

absl::Status Contents::AddRows(const store::TableEdit& edit, store::Share share,
                               Allowance allowance) {
  std::vector<Values> slice;
  slice.reserve(fields_.size());
  for (const Field& field : fields_) slice.push_back({field});
  std::vector<Ledger::Row> entries;
  int64_t slice_text = 0;
  const auto flush = [&] {
    if (entries.empty()) return absl::OkStatus();
    VR_RETURN_IF_ERROR(
        Afford(edit.table.name, fields_, std::ssize(entries), slice_text, allowance));
    VR_RETURN_IF_ERROR(store_->OnDevice([&](Workspace& workspace) {
      for (size_t i = 0; i < slice.size(); ++i) columns_[i].Append(*store_, workspace, slice[i]);
      Enter(workspace, slice.front(), entries);
      return absl::OkStatus();
    }));
    for (Values& values : slice) values.Clear();
    entries.clear();
    slice_text = 0;
    return absl::OkStatus();
  };
  const int64_t row_cost = RowCost(fields_);
  VR_RETURN_IF_ERROR(edit.born([&](const store::TableRow& row) {
    if (!share.Holds(row.id_hash)) return absl::OkStatus();
    int64_t text = 0;
    absl::string_view run = row.bytes;
    for (Values& values : slice) {
      const Cell cell = TakeCell(run);
      const Field& field = values.field;
      if (cell ? !HasText(field.type) && std::ssize(*cell) != ValueBytes(field)
               : &values == slice.data()) {
        return absl::DataLossError(absl::StrCat("a stored row of the table \"", edit.table.name,
                                                "\" is damaged; restore it from a backup"));
      }
      if (cell) text += TextBytes(field.type, *cell);
      values.Add(cell);
    }
    entries.push_back({.order = row.order, .text_bytes = static_cast<int32_t>(text)});
    slice_text += text;
    const bool full = std::ssize(entries) * row_cost + slice_text >= kAddedSliceBytes;
    return full ? flush() : absl::OkStatus();
  }));
  return flush();
}

void Contents::Enter(Workspace& workspace, const Values& ids, std::span<Ledger::Row> rows) {
  std::vector<int64_t> numbers(rows.size(), kAlive);
  died_.Append(workspace, std::as_bytes(std::span(numbers)));
  std::ranges::transform(rows, numbers.begin(), &Ledger::Row::order);
  order_.Append(workspace, std::as_bytes(std::span(numbers)));
  Dictionary* texts = columns_.front().dictionary.get();
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    rows[i].key = texts != nullptr ? texts->Add(*ids.At(i)) : NumberIn<int64_t>(*ids.At(i));
    ledger_->Add(rows[i]);
    text_bytes_ += rows[i].text_bytes;
    live_text_bytes_ += rows[i].text_bytes;
  }
}

void Contents::Abandon() {
  ledger_->Truncate(rows());
  store::Charge& charge = ledger_->charge();
  const int64_t excess = charge.bytes() - CostOf(fields_, rows(), TextHeld());
  if (excess > 0) store_->NewCharge().GrowFrom(charge, excess);
}

void Contents::Trim() const {
  ForEachArray([](const Array& array) { array.rows.Trim(); });
}

absl::Status Contents::Complete(const store::TableRecord& record,
                                std::span<const int64_t> dying_rows) {
  record_ = record;
  for (std::span<const int64_t> rest = dying_rows; !rest.empty();) {
    const auto some = rest.first(std::min<size_t>(rest.size(), 1 << 18));
    VR_RETURN_IF_ERROR(Insist(*store_, [&](Workspace& workspace) {
      MarkDead(workspace, died_, some, static_cast<int64_t>(record.version));
      return absl::OkStatus();
    }));
    rest = rest.subspan(some.size());
  }
  for (const int64_t row : dying_rows) {
    ledger_->Kill(row, record.version);
    live_text_bytes_ -= ledger_->At(row).text_bytes;
  }
  return absl::OkStatus();
}

Pin Contents::MakeSnapshot(std::shared_ptr<const void> token) const {
  struct Parts {
    std::shared_ptr<const void> token;  // goes last
    std::shared_ptr<const Ledger> ledger;
    std::deque<store::Snapshot> arrays;
  };
  const auto parts = std::make_shared<Parts>();
  parts->token = std::move(token);
  parts->ledger = ledger_;
  const auto pin = [&](const Array& array) {
    return store::Pin(parts,
                      &parts->arrays.emplace_back(array.storage, array.rows, record_.version));
  };
  auto snapshot = std::make_shared<Snapshot>(Snapshot{.name = record_.name,
                                                      .version = record_.version,
                                                      .first_version = record_.first_version,
                                                      .persistent = persistent_,
                                                      .rows = rows(),
                                                      .live_rows = live_rows(),
                                                      .died = pin(died_),
                                                      .order = pin(order_),
                                                      .ledger = {parts, ledger_.get()}});
  snapshot->columns.reserve(columns_.size());
  for (const ColumnArrays& column : columns_) {
    snapshot->columns.push_back({column.field, pin(column.values),
                                 column.present ? pin(*column.present) : nullptr,
                                 column.items ? pin(*column.items) : nullptr, column.dictionary});
  }
  return snapshot;
}

absl::Status Contents::CopyRows(const Snapshot& from, std::span<const int64_t> rows,
                                bool texts_only) {
  while (!rows.empty()) {
    const auto some = rows.first(SliceOf(from, rows));
    rows = rows.subspan(some.size());
    std::vector<Ledger::Row> entries;
    for (const int64_t row : some) entries.emplace_back(from.ledger->At(row)).died = kAlive;
    VR_RETURN_IF_ERROR(store_->OnDevice([&](Workspace& workspace) {
      for (size_t i = 0; i < columns_.size(); ++i) {
        if (texts_only && !columns_[i].dictionary) continue;
        columns_[i].Append(*store_, workspace, from.columns[i], some);
      }
      Values ids;
      ReadColumn(workspace, from.ids(), some, ids);
      Enter(workspace, ids, entries);
      return absl::OkStatus();
    }));
  }
  return absl::OkStatus();
}

absl::StatusOr<Contents> Contents::Copy(store::Store& store, const Snapshot& from,
                                        std::span<const int64_t> rows, int64_t cost,
                                        const std::atomic<bool>& cancelled) {
  VR_ASSIGN_OR_RETURN(Contents copy, Make(store, from.persistent));
  VR_RETURN_IF_ERROR(copy.Afford(from.name, {}, 0, cost, kAnyOverdraft));
  VR_RETURN_IF_ERROR(
      copy.SetFields(from.name, {from.columns.begin(), from.columns.end()}, kAnyOverdraft));
  while (!rows.empty()) {
    if (cancelled) return absl::CancelledError("the server is stopping");
    const size_t count = SliceOf(from, rows);
    VR_RETURN_IF_ERROR(copy.CopyRows(from, rows.first(count), /*texts_only=*/false));
    rows = rows.subspan(count);
  }
  return copy;
}

bool Contents::CatchUp(const Snapshot& from, std::span<const int64_t> rows, const Contents& now,
                       const Snapshot& current) {
  if (now.ledger_ != from.ledger || now.fields_ != fields_) return false;
  std::vector<int64_t> dying;
  for (const int32_t row : std::span(now.ledger_->deaths()).subspan(from.rows - from.live_rows)) {
    if (row < from.rows) dying.push_back(std::ranges::lower_bound(rows, row) - rows.begin());
  }
  if (!CopyRows(current, now.ledger_->LiveRows(current, from.rows), /*texts_only=*/false).ok() ||
      !Complete(now.record_, dying).ok() || !Afford(from.name, fields_, 0, 0, kAnyOverdraft).ok()) {
    return false;
  }
  Abandon();  // whatever its charge has to spare
  return true;
}

// Texts are copied, since their dictionaries are made anew. They slide as well, for `current`.
absl::StatusOr<Contents> Contents::SlideDown(const Snapshot& current) {
  const std::vector<int64_t> live = ledger_->LiveRows(current);
  VR_ASSIGN_OR_RETURN(Contents slid, Make(*store_, persistent_));
  slid.record_ = record_;
  slid.fields_ = fields_;
  VR_RETURN_IF_ERROR(store_->OnDevice([&](Workspace& workspace) {
    for (const ColumnArrays& old : columns_) {
      ColumnArrays& column = slid.columns_.emplace_back(*store_, workspace, old.field);
      if (old.dictionary) continue;
      column.values = Array(*store_, workspace, old.values, std::ssize(live));
      if (old.present) column.present = Array(*store_, workspace, *old.present, std::ssize(live));
    }
    return absl::OkStatus();
  }));
  VR_RETURN_IF_ERROR(slid.CopyRows(current, live, /*texts_only=*/true));

  int64_t to = 0;
  while (to < std::ssize(live) && live[to] == to) ++to;
  while (to < std::ssize(live)) {
    const auto rest = std::span(live).subspan(to);
    const auto some = rest.first(SliceOf(current, rest));
    if (const absl::Status status = SlideRows(some, to, to == 0 ? 0 : live[to - 1] + 1);
        !status.ok()) {
      return absl::DataLossError(status.message());
    }
    to += std::ssize(some);
  }
  slid.ledger_->charge().GrowFrom(ledger_->charge(), slid.live_cost());
  return slid;
}

// Batches wait for one such step, and then find the same live rows in the same order.
absl::Status Contents::SlideRows(std::span<const int64_t> rows, int64_t to, int64_t vacant_until) {
  std::vector<store::Storage*> storages;
  ForEachArray([&](const Array& array) { storages.push_back(array.storage.get()); });
  std::ranges::sort(storages);  // as leases do
  std::vector<int64_t> places(rows.size());
  std::iota(places.begin(), places.end(), to);
  return Insist(*store_, [&](Workspace& workspace) {
    Slide slide(workspace, rows, to);
    slide.Add(died_);
    slide.Add(order_);
    for (const ColumnArrays& column : columns_) slide.Add(column);
    workspace.Wait();

    for (store::Storage* storage : storages) storage->lock();
    const absl::Cleanup unlock = [&] {
      for (store::Storage* storage : storages) storage->unlock();
    };
    for (store::Storage* storage : storages) store_->derived().NoteOverwrite(*storage, places);
    slide.Finish();
    const int64_t first_vacated = std::max(places.back() + 1, vacant_until);
    workspace.Fill(died_.rows.data() + first_vacated * sizeof(int64_t), 0,
                   (rows.back() + 1 - first_vacated) * sizeof(int64_t));
    workspace.Wait();
    return absl::OkStatus();
  });
}

}  // namespace vecreduce::table
