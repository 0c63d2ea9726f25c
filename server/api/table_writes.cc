#include <algorithm>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "base/status_macros.h"
#include "server/api/column_codec.h"
#include "server/api/condition.h"
#include "server/api/row_finder.h"
#include "server/api/table_calls.h"
#include "server/api/tensor_codec.h"
#include "server/store/store.h"
#include "server/table/plan.h"
#include "server/table/tables.h"

namespace vecreduce::api {
namespace {

using ColumnMap = google::protobuf::Map<std::string, v1::Column>;

// What a block's values need beside their own bytes, until the write has committed.
constexpr int64_t kBytesPerBlockColumn = 256;
constexpr int64_t kBytesPerBlockRow = 128;

void Describe(const table::Info& table, v1::TableInfo& info) {
  info.set_name(table.name);
  info.set_rows(table.rows);
  info.set_size_bytes(table.size_bytes);
  info.set_persistent(table.persistent);
  info.set_version(table.version);
  for (const table::Field& field : table.fields) {
    v1::ColumnInfo& column = *info.add_columns();
    column.set_name(field.name);
    column.set_type(static_cast<v1::ColumnType>(field.type));
    column.set_provisional(field.provisional);
    if (field.type != table::Type::kVector) continue;
    column.set_dtype(static_cast<v1::DataType>(field.dtype));
    column.set_width(field.width);
  }
}

template <typename Request>
absl::StatusOr<table::Write> BeginWrite(const Request& request, table::Verb verb) {
  VR_RETURN_IF_ERROR(store::CheckName("table", request.table()));
  VR_RETURN_IF_ERROR(store::CheckWriteId("write_id", request.write_id()));
  return table::Write{request.table(), verb, request.write_id()};
}

absl::StatusOr<table::Outcome> Commit(table::Write& write, const v1::Condition& where,
                                      const SessionContext& context) {
  OwnRows own(context.store);
  RowFinder& finder = context.finder ? *context.finder : own;
  write.find = [&](const table::Pin& table, const table::Question& question) {
    return finder.Find(table, where, question);
  };
  write.check_room = [&](std::span<const table::Growth> growth) {
    return finder.CheckRoom(write.table, growth);
  };
  return context.store.tables().Commit(write, context.cancelled);
}

// The id, and then the other columns by name, since a map has no order.
absl::StatusOr<table::Block> DecodeBlock(const ColumnMap& columns) {
  if (std::cmp_greater(columns.size(), table::kMaxColumns)) {
    return Invalid("there are %d columns; a table may have %d", columns.size(), table::kMaxColumns);
  }
  const auto ids = columns.find("id");
  if (ids == columns.end()) return Invalid("the column \"id\" is missing; every row needs an id");
  std::vector<const ColumnMap::value_type*> others;
  for (const auto& column : columns) {
    const std::string& name = column.first;
    if (name.empty() || std::ssize(name) > table::kMaxColumnNameBytes) {
      return Invalid("the column name %s has %d bytes; it may have from 1 to %d",
                     table::Quoted(name), name.size(), table::kMaxColumnNameBytes);
    }
    if (name != "id") others.push_back(&column);
  }
  std::ranges::sort(others, [](const auto* a, const auto* b) { return a->first < b->first; });

  table::Block block;
  block.reserve(columns.size());
  VR_ASSIGN_OR_RETURN(block.emplace_back(), DecodeIds(ids->second));
  for (const auto* column : others) {
    VR_ASSIGN_OR_RETURN(table::Values values,
                        DecodeColumn(column->second, column->first, block.data()));
    if (values.rows != block.front().rows) {
      return Invalid("the column %s has %d values, but there are %d ids; send one for each",
                     table::Quoted(column->first), values.rows, block.front().rows);
    }
    block.push_back(std::move(values));
  }
  return block;
}

// Gathers its blocks on the host and holds no lock, so a stalled one delays nobody.
template <typename Request, typename Response>
class WriteRows final : public Session {
 public:
  explicit WriteRows(const SessionContext& context)
      : context_(context), charge_(context.store.NewStagingCharge()) {}

  absl::Status Take(const google::protobuf::Message& message) override {
    const auto& request = static_cast<const Request&>(message);
    VR_RETURN_IF_ERROR(write_ ? CheckAgrees(request) : Begin(request));
    if (IsRepeat()) return absl::OkStatus();
    const absl::Status status = Gather(request.columns());
    return status.ok() || IsRepeat() ? absl::OkStatus() : status;
  }

  absl::StatusOr<bool> Reply(google::protobuf::Message& response) override {
    if (!write_) return Invalid("the stream is empty; send a message with table and columns");
    VR_ASSIGN_OR_RETURN(const table::Outcome outcome,
                        Commit(*write_, v1::Condition::default_instance(), context_));
    Describe(outcome.info, *static_cast<Response&>(response).mutable_info());
    return false;
  }

 private:
  static constexpr bool kUpserts = std::is_same_v<Request, v1::UpsertRequest>;

  absl::Status Begin(const Request& request) {
    VR_ASSIGN_OR_RETURN(
        write_, BeginWrite(request, kUpserts ? table::Verb::kUpsert : table::Verb::kUpdate));
    if constexpr (kUpserts) {
      if (request.has_persist()) write_->persist = request.persist();
      write_->only_new = request.only_new();
    }
    return absl::OkStatus();
  }

  absl::Status CheckAgrees(const Request& later) const {
    const char* field = nullptr;
    if (!later.table().empty() && later.table() != write_->table) field = "table";
    if (!later.write_id().empty() && later.write_id() != write_->id) field = "write_id";
    if constexpr (kUpserts) {
      if (later.has_persist() && later.persist() != write_->persist) field = "persist";
      if (later.only_new() && !write_->only_new) field = "only_new";
    }
    if (field == nullptr) return absl::OkStatus();
    return Invalid(
        "%s in a later message differs from the first message's; set it in the first only", field);
  }

  // Of a write that has been applied, so its rows are passed over.
  bool IsRepeat() {
    if (!context_.store.CheckNotApplied(write_->id).ok()) {
      write_->known_repeat = true;
      write_->blocks.clear();
    }
    return write_->known_repeat;
  }

  // Refuses at once what could not be committed now. The commit checks again.
  absl::Status Gather(const ColumnMap& columns) {
    const absl::StatusOr<table::Pin> found = context_.store.tables().Find(write_->table);
    if (!found.ok() && !(kUpserts && absl::IsNotFound(found.status()))) return found.status();
    if (columns.empty()) return absl::OkStatus();
    VR_ASSIGN_OR_RETURN(table::Block block, DecodeBlock(columns));

    const uint64_t first_version = found.ok() ? (*found)->first_version : 0;
    if (!schema_ || first_version != first_version_) {
      schema_.emplace(found.ok() ? found->get() : nullptr);
      first_version_ = first_version;
    }
    VR_RETURN_IF_ERROR(schema_->Take(block).status());

    int64_t bytes = block.front().rows * kBytesPerBlockRow;
    for (const table::Values& values : block) bytes += values.memory_bytes() + kBytesPerBlockColumn;
    VR_RETURN_IF_ERROR(context_.store.Stage(charge_, charge_.bytes() + bytes));
    write_->blocks.push_back(std::move(block));
    return absl::OkStatus();
  }

  const SessionContext context_;
  store::Charge charge_;
  std::optional<table::Write> write_;
  std::optional<table::Schema> schema_;
  uint64_t first_version_ = 0;  // of the table that `schema_` began with
};

}  // namespace

std::unique_ptr<Session> OpenUpsert(const SessionContext& context) {
  return std::make_unique<WriteRows<v1::UpsertRequest, v1::UpsertResponse>>(context);
}

std::unique_ptr<Session> OpenUpdate(const SessionContext& context) {
  return std::make_unique<WriteRows<v1::UpdateRequest, v1::UpdateResponse>>(context);
}

absl::StatusOr<v1::DeleteRowsResponse> DeleteRows(const v1::DeleteRowsRequest& request,
                                                  const SessionContext& context) {
  VR_ASSIGN_OR_RETURN(table::Write write, BeginWrite(request, table::Verb::kDelete));
  if (request.has_ids()) {
    VR_ASSIGN_OR_RETURN(write.ids, DecodeIds(request.ids()));
  } else if (IsEmpty(request.where())) {
    return Invalid("a delete needs ids, or a where that names a column; DropTable deletes all");
  }
  VR_ASSIGN_OR_RETURN(const table::Outcome outcome, Commit(write, request.where(), context));
  v1::DeleteRowsResponse response;
  Describe(outcome.info, *response.mutable_info());
  response.set_deleted(outcome.deleted);
  return response;
}

absl::StatusOr<v1::DropTableResponse> DropTable(const v1::DropTableRequest& request,
                                                const SessionContext& context) {
  VR_ASSIGN_OR_RETURN(const table::Write write, BeginWrite(request, table::Verb::kDrop));
  VR_RETURN_IF_ERROR(context.store.tables().Commit(write, context.cancelled).status());
  return v1::DropTableResponse();
}

absl::StatusOr<v1::ListTablesResponse> ListTables(const v1::ListTablesRequest& request,
                                                  const SessionContext& context) {
  v1::ListTablesResponse response;
  for (const table::Info& table :
       context.store.tables().List({request.names().begin(), request.names().end()})) {
    Describe(table, *response.add_tables());
  }
  return response;
}

}  // namespace vecreduce::api
