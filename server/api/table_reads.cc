#include <algorithm>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"
#include "server/api/column_codec.h"
#include "server/api/condition.h"
#include "server/api/row_finder.h"
#include "server/api/table_calls.h"
#include "server/api/tensor_codec.h"
#include "server/table/contents.h"
#include "server/table/plan.h"
#include "server/table/tables.h"

namespace vecreduce::api {
namespace {

using table::Found;
using table::Question;
using table::Snapshot;
using table::Values;

// At most, for a column's type, shape and framing, and for a value's.
constexpr int64_t kColumnOverhead = 64;
constexpr int64_t kValueOverhead = 24;
// How many rows a download looks for at a time.
constexpr int64_t kListedRows = int64_t{1} << 20;

// The live rows that have the question's ids or orders, rising, from row `first` on.
std::vector<int64_t> NamedRows(const Snapshot& table, const Question& question, int64_t first) {
  std::vector<int64_t> rows;
  const auto add = [&](std::optional<int64_t> row) {
    if (row && *row >= first) rows.push_back(*row);
  };
  if (question.ids == nullptr) {
    for (const int64_t order : *question.orders) add(table.ledger->RowOfOrder(table, order));
    return rows;
  }
  if (question.ids->field.type != table.ids().type) return rows;  // the table has never had a row
  for (int64_t i = 0; i < question.ids->rows; ++i) {
    const absl::string_view id = *question.ids->At(i);
    if (!table.ids().dictionary) {
      add(table.ledger->RowOfKey(table, table::NumberIn<int64_t>(id)));
    } else if (const std::optional<int32_t> code = table.ids().dictionary->Find(id)) {
      add(table.ledger->RowOfKey(table, *code));
    }
  }
  std::ranges::sort(rows);
  rows.erase(std::unique(rows.begin(), rows.end()), rows.end());
  if (question.orders) {
    std::erase_if(rows, [&](int64_t row) {
      return !std::ranges::binary_search(*question.orders, table.ledger->At(row).order);
    });
  }
  return rows;
}

void KeepMatches(device::Workspace& workspace, const table::Filter& filter,
                 std::vector<int64_t>& rows) {
  if (rows.empty()) return;
  table::WantedBitmap wanted = {&filter, filter.table->rows};
  table::MakeBitmaps(workspace, {&wanted, 1});
  const auto words = workspace.Read(wanted.bits, rows.back() / 32 + 1);
  workspace.Wait();
  std::erase_if(rows, [&](int64_t row) { return (words[row / 32] >> (row % 32) & 1U) == 0; });
}

absl::StatusOr<std::vector<int64_t>> MatchingRows(store::Store& store, const table::Pin& table,
                                                  const v1::Condition& where,
                                                  const Question& question) {
  const int64_t first = table->ledger->FirstAfter(question.after_order, table->rows);
  const bool named = question.ids != nullptr || question.orders;
  std::vector<int64_t> rows;
  if (named) rows = NamedRows(*table, question, first);
  if (!IsEmpty(where)) {
    VR_ASSIGN_OR_RETURN(const table::Filter filter, DecodeCondition(where, table));
    VR_RETURN_IF_ERROR(store.OnDevice([&](device::Workspace& workspace) {
      if (named) {
        KeepMatches(workspace, filter, rows);
      } else {
        rows = table::ListRows(workspace, filter, first, question.limit);
      }
      return absl::OkStatus();
    }));
  } else if (!named) {
    rows = table->ledger->LiveRows(*table, first, question.limit);
  }
  rows.resize(std::min(std::ssize(rows), question.limit));
  return rows;
}

class GetRows final : public Session {
 public:
  explicit GetRows(const SessionContext& context)
      : context_(context), own_(context.store), charge_(context.store.NewStagingCharge()) {}

  absl::Status Take(const google::protobuf::Message& message) override {
    const auto& request = static_cast<const v1::GetRowsRequest&>(message);
    VR_RETURN_IF_ERROR(store::CheckName("table", request.table()));
    if (request.limit() < 0) return Invalid("limit is %d; it may not be negative", request.limit());
    VR_ASSIGN_OR_RETURN(table_, context_.store.tables().Hold(request.table()));
    if (request.has_limit()) rows_left_ = request.limit();
    raw_ = request.raw();
    by_ids_ = request.has_ids();
    VR_RETURN_IF_ERROR(ChooseColumns(request));
    VR_RETURN_IF_ERROR(ReadToken(request.page_token()));
    if (by_ids_) return ListByIds(request);
    where_ = request.where();
    return ListMore();
  }

  absl::StatusOr<bool> Reply(google::protobuf::Message& message) override {
    auto& response = static_cast<v1::GetRowsResponse&>(message);
    response.set_version(table_->version);
    const std::span<const Listed> rows = NextBlock();
    VR_RETURN_IF_ERROR(Fill(rows, response));
    if (!rows.empty()) cursor_ = rows.back().cursor;
    next_ += rows.size();
    rows_left_ -= std::ssize(rows);
    if (next_ == listed_.size() && more_to_list_) VR_RETURN_IF_ERROR(ListMore());
    if (next_ == listed_.size()) return false;
    if (rows_left_ > 0) return true;
    response.set_next_page_token(absl::StrCat(table_->first_version, by_ids_ ? "i" : "r", cursor_));
    return false;
  }

 private:
  struct Listed {
    int64_t order;
    int64_t
        cursor;  // where a page that ends with it leaves off: its order, or its place in the ids
    int64_t text_bytes;
  };

  RowFinder& finder() { return context_.finder ? *context_.finder : own_; }

  absl::Status ChooseColumns(const v1::GetRowsRequest& request) {
    std::vector<bool> wanted(table_->columns.size(), request.columns().empty());
    wanted.front() = true;
    for (const std::string& name : request.columns()) {
      VR_ASSIGN_OR_RETURN(const table::Column* column, FindColumn(*table_, name, "columns"));
      wanted[column - table_->columns.data()] = true;
    }
    for (int place = 0; place < std::ssize(wanted); ++place) {
      if (!wanted[place]) continue;
      const table::Field& field = table_->columns[place];
      columns_.push_back(place);
      block_overhead_ += kColumnOverhead + std::ssize(field.name);
      const int size = SizeOf(field.dtype);
      const int widest = IsFloat(field.dtype) ? std::max(size, 4) : 10;  // in a list
      row_bytes_ += kValueOverhead + field.width * (raw_ ? size : widest);
      has_text_ = has_text_ || table::HasText(field.type);
    }
    return absl::OkStatus();
  }

  absl::Status ReadToken(const std::string& token) {
    if (token.empty()) return absl::OkStatus();
    const std::vector<std::string> parts = absl::StrSplit(token, by_ids_ ? 'i' : 'r');
    uint64_t first_version = 0;
    if (parts.size() != 2 || !absl::SimpleAtoi(parts[0], &first_version) ||
        !absl::SimpleAtoi(parts[1], &cursor_) || cursor_ < -1) {
      return Invalid("page_token is %s; pass the next_page_token of a call like this one",
                     table::Quoted(token));
    }
    if (first_version == table_->first_version) return absl::OkStatus();
    return absl::NotFoundError(absl::StrCat(
        "page_token is not of the table that is now named \"", table_->name,
        "\", which may have been dropped and made anew since; start again without it"));
  }

  // One more than the page has room for, which tells whether another follows.
  absl::Status ListMore() {
    const int64_t limit = std::min(rows_left_, kListedRows) + 1;
    VR_ASSIGN_OR_RETURN(const Found found,
                        finder().Find(table_, where_, {.after_order = cursor_, .limit = limit}));
    VR_RETURN_IF_ERROR(context_.store.Stage(charge_, found.rows() * int64_t{sizeof(Listed)}));
    more_to_list_ = found.rows() == limit;
    next_ = 0;
    listed_.clear();
    for (int64_t i = 0; i < found.rows(); ++i) {
      listed_.push_back({found.orders[i], found.orders[i], found.text_bytes[i]});
    }
    return absl::OkStatus();
  }

  absl::Status ListByIds(const v1::GetRowsRequest& request) {
    VR_ASSIGN_OR_RETURN(const Values ids, DecodeIds(request.ids()));
    VR_RETURN_IF_ERROR(table::CheckIds(*table_, ids));
    VR_RETURN_IF_ERROR(context_.store.Stage(charge_, ids.rows * int64_t{sizeof(Listed)}));
    VR_ASSIGN_OR_RETURN(const Found found,
                        finder().Find(table_, request.where(), {.ids = &ids, .columns = {0}}));
    absl::flat_hash_map<absl::string_view, int64_t> places;
    for (int64_t i = 0; i < found.rows(); ++i) places.emplace(*found.columns.front().At(i), i);
    for (int64_t i = std::min(cursor_, ids.rows) + 1; i < ids.rows; ++i) {
      const auto place = places.find(*ids.At(i));
      if (place == places.end()) continue;
      listed_.push_back({found.orders[place->second], i, found.text_bytes[place->second]});
    }
    return absl::OkStatus();
  }

  std::span<const Listed> NextBlock() const {
    const auto rest = std::span(listed_).subspan(next_);
    const int64_t room = std::min(kBlockBytes, context_.max_reply_bytes - block_overhead_);
    int64_t count = 0;
    for (int64_t bytes = 0; count < std::min(std::ssize(rest), rows_left_); ++count) {
      bytes += row_bytes_ + (has_text_ ? rest[count].text_bytes : 0);
      if (bytes > room && count > 0) break;
    }
    return rest.first(count);
  }

  absl::Status Fill(std::span<const Listed> rows, v1::GetRowsResponse& response) {
    std::vector<int64_t> orders(rows.size());
    std::ranges::transform(rows, orders.begin(), &Listed::order);
    std::ranges::sort(orders);
    orders.erase(std::unique(orders.begin(), orders.end()), orders.end());
    VR_ASSIGN_OR_RETURN(Found found, finder().Find(table_, v1::Condition::default_instance(),
                                                   {.orders = orders, .columns = columns_}));
    if (found.orders != orders) return absl::InternalError("rows went missing from one version");
    for (Values& values : found.columns) {
      if (by_ids_) {
        Values arranged{values.field};
        for (const Listed& row : rows) {
          arranged.Add(values.At(std::ranges::lower_bound(orders, row.order) - orders.begin()));
        }
        values = std::move(arranged);
      }
      EncodeColumn(values, raw_, (*response.mutable_columns())[values.field.name]);
    }
    return absl::OkStatus();
  }

  const SessionContext context_;
  OwnRows own_;
  store::Charge charge_;
  table::Pin table_;
  v1::Condition where_;
  bool raw_ = false;
  bool by_ids_ = false;
  std::vector<int> columns_;
  // What a block and each of its rows take at most, but for their texts.
  int64_t block_overhead_ = kColumnOverhead;
  int64_t row_bytes_ = 0;
  bool has_text_ = false;

  std::vector<Listed> listed_;
  size_t next_ = 0;
  bool more_to_list_ = false;
  int64_t cursor_ = -1;  // of the last row that has been sent
  int64_t rows_left_ = std::numeric_limits<int64_t>::max();
};

}  // namespace

absl::StatusOr<Found> OwnRows::Find(const table::Pin& table, const v1::Condition& where,
                                    const Question& question) {
  VR_ASSIGN_OR_RETURN(const std::vector<int64_t> rows,
                      MatchingRows(store_, table, where, question));
  Found found;
  for (const int64_t row : rows) {
    const table::Ledger::Row entry = table->ledger->At(row);
    found.orders.push_back(entry.order);
    found.text_bytes.push_back(entry.text_bytes);
  }
  for (const int place : question.columns) found.columns.push_back({table->columns[place]});
  for (std::span<const int64_t> rest = rows; !rest.empty() && !found.columns.empty();) {
    const auto some = rest.first(table::SliceOf(*table, rest));
    rest = rest.subspan(some.size());
    VR_RETURN_IF_ERROR(store_.OnDevice([&](device::Workspace& workspace) {
      for (size_t i = 0; i < found.columns.size(); ++i) {
        table::ReadColumn(workspace, table->columns[question.columns[i]], some, found.columns[i]);
      }
      return absl::OkStatus();
    }));
  }
  return found;
}

absl::StatusOr<int64_t> OwnRows::Count(const table::Pin& table, const v1::Condition& where) {
  VR_ASSIGN_OR_RETURN(const table::Filter filter, DecodeCondition(where, table));
  int64_t count = 0;
  VR_RETURN_IF_ERROR(store_.OnDevice([&](device::Workspace& workspace) {
    count = table::CountRows(workspace, filter);
    return absl::OkStatus();
  }));
  return count;
}

std::unique_ptr<Session> OpenGetRows(const SessionContext& context) {
  return std::make_unique<GetRows>(context);
}

absl::StatusOr<v1::CountRowsResponse> CountRows(const v1::CountRowsRequest& request,
                                                const SessionContext& context) {
  VR_RETURN_IF_ERROR(store::CheckName("table", request.table()));
  VR_ASSIGN_OR_RETURN(const table::Pin table, context.store.tables().Hold(request.table()));
  OwnRows own(context.store);
  RowFinder& finder = context.finder ? *context.finder : own;
  VR_ASSIGN_OR_RETURN(const int64_t count, finder.Count(table, request.where()));
  v1::CountRowsResponse response;
  response.set_count(count);
  response.set_version(table->version);
  return response;
}

}  // namespace vecreduce::api
