#include "server/api/column_reader.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/api/column_codec.h"
#include "server/api/condition.h"
#include "server/api/names.h"
#include "server/api/tensor_codec.h"
#include "server/store/store.h"
#include "server/table/tables.h"

namespace vecreduce::api {
namespace {

using google::protobuf::Message;
using table::Column;
using table::Type;

absl::Status CheckForm(const v1::Tensor& tensor, absl::string_view field) {
  if (tensor.table().empty() || tensor.column().empty()) {
    return Invalid("%s has only one of table and column; a column of a table needs both", field);
  }
  const std::pair<const char*, bool> others[] = {
      {"name", !tensor.name().empty()},
      {"elements", !tensor.floats().empty() || !tensor.doubles().empty() ||
                       !tensor.ints().empty() || !tensor.data().empty()},
      {"shape", !tensor.shape().empty()},
      {"column_major", tensor.column_major()},
      {"take", tensor.has_take()}};
  for (const auto& [other, set] : others) {
    if (!set) continue;
    return Invalid("%s is a column of a table, so it takes no %s; choose its rows with where",
                   field, other);
  }
  return absl::OkStatus();
}

// With all its rows.
absl::StatusOr<ops::Operand> OperandOf(const v1::Tensor& tensor, const table::Snapshot& table,
                                       absl::string_view field, Takes takes) {
  VR_ASSIGN_OR_RETURN(const Column* column, FindColumn(table, tensor.column(), field));
  const Takes least = table::HasText(column->type)       ? Takes::kAnything
                      : column->type == Type::kTimestamp ? Takes::kTimestampsToo
                                                         : Takes::kNumbers;
  if (takes < least && column->provisional) {
    return Invalid(
        "%s is the column \"%s\", which has never had a value; upsert one, or declare its type "
        "with an upsert of no rows, such as vectors shaped [0, width]",
        field, column->name);
  }
  if (takes < least) {
    return Invalid("%s is the column \"%s\", which holds %s; it must hold numbers or vectors",
                   field, column->name, table::Describe(*column));
  }
  const auto dtype = static_cast<DType>(tensor.dtype());
  if (tensor.dtype() != v1::DATA_TYPE_UNSPECIFIED && dtype != column->dtype) {
    return Invalid("%s.dtype is %s, but the column \"%s\" is %s; leave the dtype out", field,
                   NameOf(dtype), column->name, NameOf(column->dtype));
  }
  return ops::Operand{.field = std::string(field),
                      .dtype = column->dtype,
                      .shape = column->values->shape,
                      .resident = column->values,
                      .column = column};
}

v1::Column& ColumnOf(Message& response, const table::Lookup& lookup) {
  const google::protobuf::Descriptor* type = response.GetDescriptor();
  const std::string key(lookup.key);
  if (type == v1::SimilarityResponse::descriptor() && lookup.field == "columns") {
    return (*static_cast<v1::SimilarityResponse&>(response).mutable_columns())[key];
  }
  if (type == v1::ReduceResponse::descriptor()) {
    return (*static_cast<v1::ReduceResponse&>(response).mutable_ids())[key];
  }
  if (type == v1::ReduceByKeyResponse::descriptor()) {
    auto& groups = static_cast<v1::ReduceByKeyResponse&>(response);
    return lookup.key_column ? *groups.add_key_values() : (*groups.mutable_ids())[key];
  }
  return static_cast<v1::Column&>(*response.GetReflection()->MutableMessage(
      &response, type->FindFieldByName(std::string(lookup.field))));
}

}  // namespace

absl::StatusOr<ColumnReader::Table*> ColumnReader::Pin(const v1::Tensor& tensor) {
  if (named_.empty()) {
    ForEachTensor(request_, [&](const v1::Tensor& each, absl::string_view field) {
      if (IsColumn(each)) named_.push_back({&each, field});
    });
    for (const Named& each : named_) VR_RETURN_IF_ERROR(CheckForm(*each.tensor, each.field));
  }
  const std::string& name = tensor.table();
  if (const auto known = std::ranges::find(tables_, name, &Table::name); known != tables_.end()) {
    return &*known;
  }
  uint64_t version = 0;
  for (const Named& each : named_) {
    const uint64_t own = each.tensor->table() == name ? each.tensor->version() : 0;
    if (own != 0 && version != 0 && own != version) {
      return Invalid(
          "%s.version differs from that of another column of its table; a call reads one",
          each.field);
    }
    version = std::max(version, own);
  }
  VR_ASSIGN_OR_RETURN(table::Pin snapshot, context_.store.tables().Find(name, version));
  return &tables_.emplace_back(Table{name, std::move(snapshot)});
}

absl::StatusOr<table::View*> ColumnReader::NewView(const Table& table) {
  const auto is_own = [&](const Named& each) { return each.tensor->table() == table.name; };
  bool has_where = !IsEmpty(where_);
  if (chosen_ != nullptr && IsColumn(*chosen_)) {
    has_where = has_where && chosen_->table() == table.name;
  } else if (has_where && !std::ranges::all_of(named_, is_own)) {
    return Invalid(
        "where is set and the inputs are columns of several tables; it applies to only one");
  }
  auto view = std::make_shared<table::View>();
  VR_ASSIGN_OR_RETURN(view->filter,
                      DecodeCondition(has_where ? where_ : v1::Condition::default_instance(),
                                      table.snapshot, context_.may_block));
  absl::InlinedVector<const Column*, 4> required;
  for (const Named& each : named_) {
    if (!is_own(each)) continue;
    VR_ASSIGN_OR_RETURN(const Column* column,
                        FindColumn(*table.snapshot, each.tensor->column(), each.field));
    if (std::ranges::count(required, column) > 0) continue;
    required.push_back(column);
    view->filter.RequireValue(*column);
  }
  return views_.emplace_back(std::move(view)).get();
}

absl::StatusOr<ops::Operand> ColumnReader::Read(const v1::Tensor& tensor, absl::string_view field,
                                                Takes takes) {
  VR_ASSIGN_OR_RETURN(Table* const table, Pin(tensor));
  VR_ASSIGN_OR_RETURN(ops::Operand operand, OperandOf(tensor, *table->snapshot, field, takes));
  if (table->counted == nullptr) {
    VR_ASSIGN_OR_RETURN(table::View* const view, NewView(*table));
    view->count = table->snapshot->live_rows;
    if (!view->filter.steps.empty()) {
      if (!context_.may_block) return WouldBlock();
      VR_RETURN_IF_ERROR(context_.store.OnDevice([&](device::Workspace& workspace) {
        const store::ReadLease lease({&view->table().died, 1});
        view->count = table::CountRows(workspace, view->filter);
        return absl::OkStatus();
      }));
    }
    table->counted = view;
  }
  operand.view = table->counted;
  if (!operand.view->listed()) return operand;
  operand.shape[0] = *operand.view->count;
  operand.take = std::make_shared<const ops::Operand>(ops::Operand{.field = operand.field,
                                                                   .dtype = DType::kInt64,
                                                                   .shape = {operand.shape[0]},
                                                                   .view = operand.view});
  return operand;
}

absl::StatusOr<ops::Operand> ColumnReader::ReadWhole(const v1::Tensor& tensor,
                                                     absl::string_view field,
                                                     const v1::Tensor* mask) {
  VR_ASSIGN_OR_RETURN(const Table* const table, Pin(tensor));
  const table::Snapshot& snapshot = *table->snapshot;
  VR_ASSIGN_OR_RETURN(ops::Operand operand, OperandOf(tensor, snapshot, field, Takes::kNumbers));
  VR_ASSIGN_OR_RETURN(operand.view, NewView(*table));
  if (mask == nullptr) return operand;
  VR_ASSIGN_OR_RETURN(const ops::Operand flags,
                      OperandOf(*mask, snapshot, "mask", Takes::kNumbers));
  if (flags.column->type == Type::kVector) {
    return Invalid(
        "mask is the column \"%s\", which holds vectors; it must hold booleans or numbers",
        flags.column->name);
  }
  operand.view->filter.RequireNonzero(*flags.column);
  return operand;
}

absl::Status ColumnReader::Finish(ops::Job& job) {
  if (views_.empty() && !IsEmpty(where_)) {
    return Invalid("where is set, but no input is a column of a table, whose rows it would choose");
  }
  for (const auto& view : views_) {
    // A bitmap, and to list its rows, a count for each of its words.
    const int64_t rows = view->table().rows;
    const int64_t scratch = rows / 8 + (view->listed() ? rows / 4 + 8 * *view->count : 0);
    job.demand.scratch_bytes += scratch + 2 * view->filter.bytes();
    job.demand.work_bytes += scratch + view->filter.work_bytes();
  }
  job.views = std::move(views_);
  return absl::OkStatus();
}

absl::Status CheckGroups(const Column& column, absl::string_view field) {
  if (column.type != Type::kVector && column.type != Type::kNumber &&
      column.type != Type::kTextList) {
    return absl::OkStatus();
  }
  return Invalid(
      "%s is the column \"%s\", which holds %s; groups need text, integers, booleans or timestamps",
      field, column.name, table::Describe(column));
}

absl::StatusOr<std::shared_ptr<const table::TextOrder>> RankTexts(ops::Operand& operand,
                                                                  const DecodeContext& context) {
  constexpr int64_t kQuickTexts = 512;  // an event loop has time to sort these
  const table::Dictionary& texts = *operand.column->dictionary;
  if (!context.may_block && texts.size() > kQuickTexts) return WouldBlock();
  std::shared_ptr<const table::TextOrder> order = texts.Order();
  auto codes = std::make_shared<const ops::Operand>(operand);
  operand.resident = nullptr;
  operand.sent = std::as_bytes(std::span(order->ranks));
  operand.converted = {order, operand.sent.data()};
  operand.take = std::move(codes);
  return order;
}

void ReplyWithIds(const ops::Operand& input, absl::string_view field, absl::string_view source,
                  absl::string_view key) {
  if (input.view == nullptr) return;
  input.view->lookups.push_back(
      {.field = field, .key = key, .column = &input.view->table().ids(), .source = source});
}

void EncodeLookups(const ops::Job& job, Message& response) {
  for (const auto& view : job.views) {
    for (const table::Lookup& lookup : view->lookups) {
      EncodeColumn(table::ValuesOf(*lookup.column, lookup.cells.gathered()), job.output.raw,
                   ColumnOf(response, lookup));
    }
  }
}

}  // namespace vecreduce::api
