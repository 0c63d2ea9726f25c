#include "server/table/arrays.h"

#include <algorithm>
#include <utility>

#include "kernels/core/copy_rows.h"
#include "server/store/namespaces.h"

namespace vecreduce::table {
namespace {

using device::Workspace;

template <typename List>
std::span<const std::byte> BytesIn(const List& list) {
  return std::as_bytes(std::span(list));
}

// The table as a whole holds the charge, and no tensor has the name.
std::shared_ptr<store::Storage> NewStorage(store::Store& store) {
  return std::make_shared<store::Storage>("a table's column", store.NewCharge());
}

// Into `to`, or if that is null into scratch.
std::byte* Pick(Workspace& workspace, const std::byte* from, int64_t row_bytes,
                std::span<const int64_t> rows, std::byte* to = nullptr) {
  if (rows.empty()) return to;
  if (to == nullptr) to = workspace.ScratchBytes(rows.size() * row_bytes);
  workspace.Launch(kernels::CopyRowsArgs{
      .from = from,
      .from_rows = reinterpret_cast<const int64_t*>(workspace.UploadBytes(std::as_bytes(rows))),
      .to = to,
      .rows = std::ssize(rows),
      .row_bytes = row_bytes});
  return to;
}

// The same on the host, after the next Wait.
template <typename T>
const T* Fetch(Workspace& workspace, const std::byte* from, std::span<const int64_t> rows,
               int64_t row_bytes = sizeof(T)) {
  if (rows.empty()) return nullptr;
  return reinterpret_cast<const T*>(
      workspace.ReadBytes(Pick(workspace, from, row_bytes, rows), rows.size() * row_bytes));
}

// Where the items of some rows' lists lie, and where each list ends among those.
struct Lists {
  Lists(Workspace& workspace, const std::byte* all_ends, std::span<const int64_t> rows) {
    std::vector<int64_t> bounds;
    for (const int64_t row : rows)
      bounds.insert(bounds.end(), {std::max<int64_t>(row - 1, 0), row});
    const auto* read = Fetch<int64_t>(workspace, all_ends, bounds);
    workspace.Wait();
    for (size_t i = 0; i < rows.size(); ++i) {
      for (int64_t at = rows[i] == 0 ? 0 : read[2 * i]; at < read[2 * i + 1]; ++at) {
        places.push_back(at);
      }
      ends.push_back(std::ssize(places));
    }
  }

  std::vector<int64_t> places;
  std::vector<int64_t> ends;
};

}  // namespace

Array::Array(store::Store& store, DType dtype, int64_t width)
    : rows(store.shared().allocator(), dtype, width > 0 ? Shape{0, width} : Shape{0}),
      storage(NewStorage(store)) {}

Array::Array(store::Store& store, Workspace& workspace, const Array& longer, int64_t count)
    : rows(longer.rows), storage(NewStorage(store)) {
  rows.Grow(workspace, count - rows.count());
}

std::byte* Array::Extend(Workspace& workspace, int64_t count) {
  const int64_t end = rows.bytes();
  rows.Grow(workspace, count);
  return rows.data() + end;
}

void Array::Append(Workspace& workspace, std::span<const std::byte> from_host) {
  if (from_host.empty()) return;
  std::byte* to = Extend(workspace, std::ssize(from_host) / rows.row_bytes());
  workspace.Copy(to, workspace.Borrow(from_host), from_host.size());
}

void Array::AppendFilled(Workspace& workspace, uint8_t byte, int64_t count) {
  workspace.Fill(Extend(workspace, count), byte, count * rows.row_bytes());
}

ColumnArrays::ColumnArrays(store::Store& store, Workspace& workspace, Field of, int64_t missing)
    : field(std::move(of)), values(store, field.dtype, field.width) {
  if (HasText(field.type)) dictionary = std::make_shared<Dictionary>();
  if (field.type == Type::kTextList) items.emplace(store, DType::kInt32);
  if (missing == 0) return;
  // All memory comes first: if taking some throws, the device must not be writing to the rest.
  std::byte* zeros = values.Extend(workspace, missing);
  present.emplace(store, DType::kUint8).AppendFilled(workspace, 0, missing);
  workspace.Fill(zeros, 0, values.rows.bytes());
  values.rows.Measure(workspace, 0);
}

void ColumnArrays::Append(store::Store& store, Workspace& workspace, const Values& more) {
  const int64_t first = values.rows.count();
  if (!more.present.empty()) {
    if (!present) present.emplace(store, DType::kUint8).AppendFilled(workspace, 1, first);
    present->Append(workspace, BytesIn(more.present));
  } else if (present) {
    present->AppendFilled(workspace, 1, more.rows);
  }
  if (!dictionary) {
    values.Append(workspace, BytesIn(more.bytes));
    return values.rows.Measure(workspace, first);
  }
  std::vector<int32_t> codes;
  std::vector<int64_t> ends;
  for (int64_t row = 0; row < more.rows; ++row) {
    const Cell cell = more.At(row);
    if (!items) {
      codes.push_back(cell ? dictionary->Add(*cell) : 0);
      continue;
    }
    for (absl::string_view run = cell.value_or(""); const Cell text = TakeCell(run);) {
      codes.push_back(dictionary->Add(*text));
    }
    ends.push_back(items->rows.count() + std::ssize(codes));
  }
  (items ? *items : values).Append(workspace, BytesIn(codes));
  values.Append(workspace, BytesIn(ends));
}

void ColumnArrays::Append(store::Store& store, Workspace& workspace, const Column& from,
                          std::span<const int64_t> rows) {
  if (field.type != Type::kVector) {
    Values more{field};
    ReadColumn(workspace, from, rows, more);
    return Append(store, workspace, more);
  }
  const int64_t first = values.rows.count();
  if (from.present) {
    if (!present) present.emplace(store, DType::kUint8).AppendFilled(workspace, 1, first);
    Pick(workspace, from.present->data, 1, rows, present->Extend(workspace, std::ssize(rows)));
  }
  Pick(workspace, from.values->data, ValueBytes(field), rows,
       values.Extend(workspace, std::ssize(rows)));
  values.rows.Measure(workspace, first);
}

void ReadColumn(Workspace& workspace, const Column& column, std::span<const int64_t> rows,
                Values& values) {
  Gathered gathered{std::ssize(rows)};
  if (column.present) gathered.present = Fetch<uint8_t>(workspace, column.present->data, rows);
  std::optional<Lists> lists;
  if (column.items) {
    lists.emplace(workspace, column.values->data, rows);
    gathered.values = BytesIn(lists->ends).data();
    gathered.items = Fetch<int32_t>(workspace, column.items->data, lists->places);
  } else {
    gathered.values = Fetch<std::byte>(workspace, column.values->data, rows, ValueBytes(column));
  }
  workspace.Wait();
  Values read = ValuesOf(column, gathered);
  if (values.rows == 0) {
    values = std::move(read);
  } else {
    for (int64_t row = 0; row < read.rows; ++row) values.Add(read.At(row));
  }
}

void Slide::Add(const Array& array) {
  const int64_t row_bytes = array.rows.row_bytes();
  copies_.push_back({array.rows.data() + to_ * row_bytes,
                     Pick(workspace_, array.rows.data(), row_bytes, rows_),
                     std::ssize(rows_) * row_bytes});
  if (array.rows.stats() == nullptr) return;
  with_stats_.emplace_back(array.rows)
      .Grow(workspace_, to_ + std::ssize(rows_) - array.rows.count());
}

void Slide::Add(const ColumnArrays& column) {
  if (column.present) Add(*column.present);
  if (!column.items) return Add(column.values);
  auto* ends = reinterpret_cast<int64_t*>(column.values.rows.data());
  const int64_t* last_end = to_ == 0 ? nullptr : workspace_.Read(ends + to_ - 1, 1).data();
  Lists lists(workspace_, column.values.rows.data(), rows_);
  const int64_t first_item = last_end == nullptr ? 0 : *last_end;
  for (int64_t& end : lists.ends) end += first_item;
  copies_.push_back({reinterpret_cast<std::byte*>(ends + to_),
                     workspace_.UploadBytes(BytesIn(lists.ends)), std::ssize(BytesIn(lists.ends))});
  if (lists.places.empty()) return;
  const store::DeviceRows& items = column.items->rows;
  copies_.push_back({items.data() + first_item * items.row_bytes(),
                     Pick(workspace_, items.data(), items.row_bytes(), lists.places),
                     std::ssize(lists.places) * items.row_bytes()});
}

void Slide::Finish() {
  for (const Copy& copy : copies_) workspace_.Copy(copy.to, copy.from, copy.bytes);
  for (const store::DeviceRows& rows : with_stats_) rows.Measure(workspace_, to_);
}

}  // namespace vecreduce::table
