// What merges share, and the merges of counts and of rows.
#include "server/shard/merge.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/core/rank.h"
#include "server/api/tensor_codec.h"

namespace vecreduce::shard {
namespace {

using table::Cell;
using table::NumberIn;

// The sums of the shards' "counts".
absl::StatusOr<std::vector<int64_t>> AddCounts(const Answers& answers, int64_t size) {
  std::vector<int64_t> sums(size);
  for (const v1::PartAnswer& answer : answers) {
    VR_ASSIGN_OR_RETURN(const Array counts, IntegersIn(answer, "counts", size));
    for (int64_t i = 0; i < size; ++i) sums[i] += counts.IntegerAt(i);
  }
  return sums;
}

class CountMerge final : public Merge {
 public:
  CountMerge(const v1::Condition& where, const table::Snapshot& table, int shards, int64_t& count)
      : Merge(table, shards), where_(where), count_(count) {}

  absl::StatusOr<Round> Next(Answers answers) override {
    if (answers.empty()) {
      v1::Part part;
      *part.mutable_counts()->mutable_where() = where_;
      part.mutable_counts()->add_before(std::numeric_limits<int64_t>::max());
      return ToAll(std::move(part));
    }
    VR_ASSIGN_OR_RETURN(const auto sums, AddCounts(answers, 1));
    count_ = sums.front();
    return Round();
  }

 private:
  const v1::Condition& where_;
  int64_t& count_;
};

bool Grows(const table::Growth& growth) { return growth.bytes > 0 || growth.bytes_per_row > 0; }

// Its parts name no version, so a shard first catches up. One without room fails, which ends the
// run.
class RoomMerge final : public Merge {
 public:
  RoomMerge(const std::string& table, std::span<const table::Growth> growth)
      : Merge({.name = table}, static_cast<int>(growth.size())) {
    for (const table::Growth& each : growth) {
      v1::Part part;
      part.mutable_room()->set_bytes(each.bytes);
      part.mutable_room()->set_bytes_per_row(each.bytes_per_row);
      round_.push_back(Grows(each) ? Seal(part) : nullptr);
    }
  }

  absl::StatusOr<Round> Next(Answers /*answers*/) override { return std::exchange(round_, {}); }

 private:
  Round round_;
};

// Each shard works through a list of parts, a page at a time. An id goes only to its own shard.
class RowsMerge final : public Merge {
 public:
  RowsMerge(const v1::Condition& where, const table::Question& question, int64_t part_bytes,
            const table::Snapshot& table, int shards, table::Found& found)
      : Merge(table, shards), where_(where), question_(question), found_(found), lists_(shards) {
    found_ = {};
    for (const int place : question.columns) found_.columns.push_back({table.columns[place]});
    if (question.ids != nullptr) {
      // A table that has never had a row may have another type of id.
      if (question.ids->field.type == table.ids().type) ListIds(part_bytes);
      // Some shard must check the condition.
      if (std::ranges::all_of(lists_, &List::empty)) Add(lists_.front()).set_ids("");
    } else if (question.orders) {
      const auto most = static_cast<size_t>(std::max<int64_t>(part_bytes / 10, 1));
      for (auto left = *question.orders; !left.empty();) {
        const auto some = left.first(std::min(most, left.size()));
        for (auto& list : lists_) SetOrders(some, Add(list));
        left = left.subspan(some.size());
      }
    } else {
      // Hashes spread the rows evenly, so a little more than its share will nearly always do.
      constexpr int64_t kSpareRows = 64;
      const int64_t share = question.limit / shards;
      page_rows_ = std::min(question.limit, share + share / 8 + kSpareRows);
      for (auto& list : lists_) Add(list);
    }
  }

  absl::StatusOr<Round> Next(Answers answers) override {
    for (size_t shard = 0; shard < answers.size(); ++shard) {
      if (lists_[shard].empty()) continue;
      VR_RETURN_IF_ERROR(Take(static_cast<int32_t>(shard), std::move(answers[shard])));
    }
    StopAtLimit();
    if (std::ranges::all_of(lists_, &List::empty)) {
      Finish();
      return Round();
    }
    Round round;
    for (List& list : lists_) round.push_back(list.empty() ? nullptr : Seal(list.front()));
    return round;
  }

 private:
  using List = std::deque<v1::Part>;
  struct Page {
    int32_t shard;
    v1::PartAnswer answer;
    Array text_bytes;
    std::vector<std::vector<Cell>> columns;
  };
  struct Row {
    int64_t order;
    const Page* page;
    int64_t place;
  };

  static void SetOrders(std::span<const int64_t> orders, v1::Part::Rows& rows) {
    rows.mutable_orders()->mutable_orders()->Add(orders.begin(), orders.end());
  }

  v1::Part::Rows& Add(List& list) const {
    v1::Part::Rows& rows = *list.emplace_back().mutable_rows();
    *rows.mutable_where() = where_;
    rows.set_after_order(question_.after_order);
    rows.set_limit(page_rows_);
    rows.mutable_columns()->Add(question_.columns.begin(), question_.columns.end());
    return rows;
  }

  void ListIds(int64_t part_bytes) {
    for (int64_t i = 0; i < question_.ids->rows; ++i) {
      const Cell id = question_.ids->At(i);
      List& list = lists_[table::HashOfId(*id) % shards()];  // as store::Share has it
      if (list.empty() || std::ssize(list.back().rows().ids()) >= part_bytes) {
        v1::Part::Rows& rows = Add(list);
        if (question_.orders) SetOrders(*question_.orders, rows);
      }
      table::AppendCell(*list.back().mutable_rows()->mutable_ids(), id);
    }
  }

  absl::Status Take(int32_t shard, v1::PartAnswer answer) {
    List& list = lists_[shard];
    Page& page = pages_.emplace_back(Page{shard, std::move(answer)});
    VR_ASSIGN_OR_RETURN(const Array orders, IntegersIn(page.answer, "orders"));
    const int64_t count = orders.size();
    VR_ASSIGN_OR_RETURN(page.text_bytes, ArrayIn(page.answer, "text_bytes", count));
    for (size_t i = 0; i < found_.columns.size(); ++i) {
      VR_ASSIGN_OR_RETURN(
          page.columns.emplace_back(),
          CellsIn(page.answer, absl::StrCat("columns/", i), found_.columns[i].field, count));
    }
    for (int64_t i = 0; i < count; ++i) rows_.push_back({orders.IntegerAt(i), &page, i});
    if (count > 0 && (page.answer.more() || count == page_rows_)) {
      list.front().mutable_rows()->set_after_order(rows_.back().order);
    } else {
      list.pop_front();
    }
    return absl::OkStatus();
  }

  // Drops the parts whose further rows would all come after the limit. With ids, a row may have
  // been found twice, and they bound the work anyway.
  void StopAtLimit() {
    if (question_.ids != nullptr || question_.limit == 0 || std::ssize(rows_) < question_.limit) {
      return;
    }
    const auto last = rows_.begin() + question_.limit - 1;
    std::ranges::nth_element(rows_, last, {}, &Row::order);
    for (List& list : lists_) {
      if (!list.empty() && list.front().rows().after_order() >= last->order) list.pop_front();
    }
  }

  void Finish() {
    std::ranges::stable_sort(rows_, {}, &Row::order);
    for (const auto& [order, page, place] : rows_) {
      if (found_.rows() == question_.limit) break;
      if (found_.rows() > 0 && found_.orders.back() == order) continue;  // its id came twice
      found_.orders.push_back(order);
      found_.shards.push_back(page->shard);
      found_.text_bytes.push_back(NumberIn<int32_t>(page->text_bytes.At(place)));
      for (size_t i = 0; i < found_.columns.size(); ++i) {
        found_.columns[i].Add(page->columns[i][place]);
      }
    }
  }

  const v1::Condition& where_;
  const table::Question& question_;
  table::Found& found_;
  int64_t page_rows_ = question_.limit;  // that a part asks for
  std::vector<List> lists_;              // by shard
  std::deque<Page> pages_;
  std::vector<Row> rows_;
};

}  // namespace

std::unique_ptr<Merge> MergeOf(const v1::Condition& where, const table::Question& question,
                               int64_t part_bytes, const table::Snapshot& table, int shards,
                               table::Found& found) {
  return std::make_unique<RowsMerge>(where, question, part_bytes, table, shards, found);
}

std::unique_ptr<Merge> MergeOf(const v1::Condition& where, const table::Snapshot& table, int shards,
                               int64_t& count) {
  return std::make_unique<CountMerge>(where, table, shards, count);
}

std::unique_ptr<Merge> MergeOf(const std::string& table, std::span<const table::Growth> growth) {
  if (std::ranges::none_of(growth, Grows)) return nullptr;
  return std::make_unique<RoomMerge>(table, growth);
}

std::optional<table::Growth> GrowthIn(const v1::Part& part) {
  if (!part.has_room()) return std::nullopt;
  // Any caller may send a part. No write comes near these bounds, within which nothing overflows.
  constexpr int64_t kMostBytes = int64_t{1} << 56;
  constexpr int64_t kMostPerRow = 2 * table::kMaxRowBytes;
  return table::Growth{std::clamp<int64_t>(part.room().bytes(), -kMostBytes, kMostBytes),
                       std::clamp<int64_t>(part.room().bytes_per_row(), -kMostPerRow, kMostPerRow)};
}

std::shared_ptr<const std::string> Merge::Seal(v1::Part& part) const {
  part.set_table(table_);
  part.set_version(version_);
  return std::make_shared<const std::string>(part.SerializeAsString());
}

absl::Status Refused(absl::string_view what, absl::string_view instead) {
  return absl::FailedPreconditionError(
      absl::StrCat(what, " is not answered for a sharded table; ", instead));
}

absl::Status Garbled() { return absl::InternalError("a shard's answer does not fit its question"); }

uint64_t Array::RankKeyAt(int64_t i, bool smallest) const {
  if (dtype == DType::kFloat32) return kernels::RankKey(NumberIn<float>(At(i)), smallest);
  if (dtype == DType::kFloat64) return kernels::RankKey(NumberIn<double>(At(i)), smallest);
  return kernels::RankKey(IntegerAt(i), smallest);
}

absl::StatusOr<Array> ArrayIn(const v1::PartAnswer& answer, const std::string& name, int64_t size) {
  const auto found = answer.results().find(name);
  if (found == answer.results().end()) return Garbled();
  const v1::Tensor& tensor = found->second;
  Array array = {static_cast<DType>(tensor.dtype()),
                 Shape(tensor.shape().begin(), tensor.shape().end()), tensor.data()};
  constexpr DType kDTypes[] = {DType::kFloat32, DType::kFloat64, DType::kInt32, DType::kInt64};
  if (std::ranges::count(kDTypes, array.dtype) == 0 || array.shape.empty() ||
      std::ssize(array.data) != array.size() * SizeOf(array.dtype) ||
      (size >= 0 && array.size() != size)) {
    return Garbled();
  }
  return array;
}

absl::StatusOr<Array> IntegersIn(const v1::PartAnswer& answer, const std::string& name,
                                 int64_t size) {
  absl::StatusOr<Array> array = ArrayIn(answer, name, size);
  if (array.ok() && array->dtype != DType::kInt64) return Garbled();
  return array;
}

absl::StatusOr<std::vector<Cell>> CellsIn(const v1::PartAnswer& answer, const std::string& name,
                                          const table::Field& field, int64_t size) {
  const auto found = answer.cells().find(name);
  if (found == answer.cells().end()) return Garbled();
  const bool fixed = !table::HasText(field.type);
  const int64_t bytes = table::ValueBytes(field);
  std::vector<Cell> cells;
  cells.reserve(size);
  for (absl::string_view run = found->second; !run.empty();) {
    const Cell& cell = cells.emplace_back(table::TakeCell(run));
    if (cell && fixed && std::ssize(*cell) != bytes) return Garbled();
  }
  if (std::ssize(cells) != size) return Garbled();
  return cells;
}

absl::StatusOr<std::vector<int64_t>> OrdersIn(const v1::PartAnswer& answer, absl::string_view key,
                                              int64_t size) {
  VR_ASSIGN_OR_RETURN(const auto cells,
                      CellsIn(answer, absl::StrCat("orders/", key),
                              table::ScalarField("", table::Type::kInteger), size));
  std::vector<int64_t> orders;
  orders.reserve(size);
  for (const Cell& cell : cells) orders.push_back(cell ? NumberIn<int64_t>(*cell) : -1);
  return orders;
}

Places::Places(const v1::Condition& where, const std::vector<std::string>& columns) {
  *part_.mutable_counts()->mutable_where() = where;
  for (const std::string& column : columns) part_.mutable_counts()->add_columns(column);
}

void Places::Want(std::span<const int64_t> orders) {
  for (const int64_t order : orders) {
    if (order >= 0) part_.mutable_counts()->add_before(order);
  }
}

v1::Part Places::Ask() {
  auto& before = *part_.mutable_counts()->mutable_before();
  std::sort(before.begin(), before.end());
  before.erase(std::unique(before.begin(), before.end()), before.end());
  return part_;
}

absl::Status Places::Take(const Answers& answers) {
  VR_ASSIGN_OR_RETURN(places_, AddCounts(answers, part_.counts().before_size()));
  return absl::OkStatus();
}

std::string Places::Of(std::span<const int64_t> orders) const {
  const auto& before = part_.counts().before();
  std::string bytes;
  for (const int64_t order : orders) {
    const auto at = std::lower_bound(before.begin(), before.end(), order) - before.begin();
    const int64_t place = order < 0 ? -1 : places_[at];
    absl::StrAppend(&bytes, table::BytesOf(place));
  }
  return bytes;
}

void PutTensor(DType dtype, const Shape& shape, absl::string_view bytes, bool raw,
               v1::Tensor& tensor) {
  api::EncodeTensor(dtype, shape, reinterpret_cast<const std::byte*>(bytes.data()), raw, tensor);
}

}  // namespace vecreduce::shard
