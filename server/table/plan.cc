#include "server/table/plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/namespaces.h"
#include "server/table/contents.h"

namespace vecreduce::table {
namespace {

absl::Status Unsuited(const Field& column, absl::string_view id, absl::string_view value) {
  return absl::InvalidArgumentError(absl::StrCat("the column ", Quoted(column.name), " holds ",
                                                 Describe(column), ", but the id ", id, " has ",
                                                 value, " there"));
}

bool AllFit(const Values& values, const Field& column) {
  std::string room;
  for (int64_t row = 0; row < values.rows; ++row) {
    Cell cell = values.At(row);
    if (cell && !ConvertCell(values.field, column, *cell, room)) return false;
  }
  return true;
}

}  // namespace

Schema::Schema(const Snapshot* table) {
  if (table == nullptr) {
    fields_.emplace_back(ScalarField("id", Type::kText)).provisional = true;
  } else {
    fields_.assign(table->columns.begin(), table->columns.end());
  }
  for (const Field& field : fields_) {
    places_.emplace(field.name, origins_.size());
    origins_.push_back(field.provisional ? Origin::kDeclared : Origin::kSettled);
  }
}

absl::StatusOr<std::vector<int>> Schema::Take(const Block& block) {
  std::vector<int> places;
  for (const Values& values : block) {
    const auto [entry, is_new] = places_.try_emplace(values.field.name, fields_.size());
    if (is_new) {
      fields_.push_back(values.field);
      origins_.push_back(Origin::kNew);
    }
    if (std::ssize(fields_) > kMaxColumns) {
      return absl::InvalidArgumentError(absl::StrCat("the column ", Quoted(values.field.name),
                                                     " is one too many; a table may have ",
                                                     kMaxColumns));
    }
    VR_RETURN_IF_ERROR(Fit(places.emplace_back(entry->second), values, block.front()));
  }
  int64_t bytes = 0;
  for (const Field& field : fields_) bytes += ValueBytes(field);
  if (bytes <= kMaxRowBytes) return places;
  return absl::InvalidArgumentError(absl::StrCat("each row of these columns would have ", bytes,
                                                 " bytes; a row may have ", kMaxRowBytes));
}

absl::Status Schema::Fit(int place, const Values& values, const Values& ids) {
  Field& field = fields_[place];
  const Field& sent = values.field;
  if (sent.provisional) {  // it has no value, so it suits any column
    if (field.provisional && field.type == Type::kText) field = sent;
    return absl::OkStatus();
  }
  const Origin origin = origins_[place];
  const bool widens =
      field.type == Type::kInteger && sent.type == Type::kNumber &&
      (origin == Origin::kNew || (origin == Origin::kDeclared && !AllFit(values, field)));
  if (widens || (field.provisional && !Suits(sent, field))) {
    field = sent;
    origins_[place] = Origin::kNew;
  }
  field.provisional = false;
  if (Suits(sent, field)) return absl::OkStatus();
  int64_t row = 0;
  while (!values.At(row)) ++row;
  return Unsuited(field, DescribeId(ids.field.type, *ids.At(row)),
                  absl::StrCat("a value for a column of ", Describe(sent)));
}

absl::Status CheckIds(const Snapshot& table, const Values& ids) {
  const Field& column = table.ids();
  if (ids.rows == 0 || column.provisional || ids.field.type == column.type) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      "the ids of the table \"", table.name, "\" are ", Describe(column), ", and ",
      DescribeId(ids.field.type, *ids.At(0)), " is not; send ids of the table's own type"));
}

Plan::Plan(store::Store& store, std::span<const Write* const> writes, Pin table,
           store::TableRecord record)
    : store_(store),
      writes_(writes),
      write_(*writes.front()),
      table_(std::move(table)),
      schema_(table_.get()),
      edit_{table_ ? store::TableEdit::Kind::kChange : store::TableEdit::Kind::kCreate,
            std::move(record)},
      found_charge_(store.NewStagingCharge()),
      born_(store.shared().share().count) {}

absl::Status Plan::Make() {
  for (const Write* write : writes_) {
    for (const Block& block : write->blocks) {
      VR_ASSIGN_OR_RETURN(places_.emplace_back(), schema_.Take(block));
      blocks_.push_back(&block);
    }
  }
  VR_RETURN_IF_ERROR(write_.verb == Verb::kDelete ? FindDeleted() : FindReplaced());
  VR_RETURN_IF_ERROR(Measure());

  store::TableRecord& record = edit_.table;
  record.name = write_.table;
  record.schema = EncodeSchema(fields());
  record.rows += born_rows() - found_.rows();
  for (const Born& born : born_) record.text_bytes += born.text_bytes;
  for (const int32_t bytes : found_.text_bytes) record.text_bytes -= bytes;
  record.next_order += born_rows();
  edit_.died = found_.orders;
  if (born_rows() > 0) edit_.born = [this](store::RowSink sink) { return PassRows(sink); };
  return absl::OkStatus();
}

std::vector<Growth> Plan::GrowthOfShards() const {
  const int64_t row_cost = RowCost(fields());
  Growth columns = {.bytes = CostOf(fields(), 0, 0)};
  if (table_) {
    const std::vector<Field> old(table_->columns.begin(), table_->columns.end());
    columns = {columns.bytes - CostOf(old, 0, 0), row_cost - RowCost(old)};
  }
  std::vector<Growth> growth(born_.size(), columns);
  for (size_t shard = 0; shard < born_.size(); ++shard) {
    growth[shard].bytes += born_[shard].rows * row_cost + born_[shard].text_bytes;
  }
  for (size_t i = 0; i < found_.shards.size(); ++i) {
    growth[found_.shards[i]].bytes -= row_cost + found_.text_bytes[i];
  }
  return growth;
}

absl::Status Plan::FindDeleted() {
  if (write_.ids) VR_RETURN_IF_ERROR(CheckIds(*table_, *write_.ids));
  VR_ASSIGN_OR_RETURN(found_, write_.find(table_, {.ids = write_.ids ? &*write_.ids : nullptr}));
  return absl::OkStatus();
}

absl::Status Plan::FindReplaced() {
  absl::flat_hash_map<absl::string_view, int64_t> latest;  // mention of each id
  ids_.field = fields().front();
  for (int32_t block = 0; block < std::ssize(blocks_); ++block) {
    const Values& ids = blocks_[block]->front();
    for (int32_t row = 0; row < ids.rows; ++row) {
      const auto [entry, is_new] = latest.try_emplace(*ids.At(row), -1);
      if (is_new) {
        ids_.Add(entry->first);
      } else {
        mentions_[entry->second].last = false;
      }
      const int64_t previous = std::exchange(entry->second, std::ssize(mentions_));
      mentions_.push_back({block, row, previous});
    }
  }

  const bool updates = write_.verb == Verb::kUpdate;
  if (const store::TableRecord& old = edit_.table; old.rows > 0 && ids_.rows > 0) {
    Question question{.ids = &ids_};
    question.columns.resize(updates ? table_->columns.size() : write_.only_new ? 1 : 0);
    std::iota(question.columns.begin(), question.columns.end(), 0);
    if (updates) {
      const int64_t row_bytes = RowCost(fields()) + old.text_bytes / old.rows;
      VR_RETURN_IF_ERROR(store_.Stage(found_charge_, std::min(ids_.rows, old.rows) * row_bytes));
    }
    VR_ASSIGN_OR_RETURN(found_, write_.find(table_, question));
  }
  if (write_.only_new && found_.rows() > 0) {
    return absl::AlreadyExistsError(
        absl::StrCat("the table \"", write_.table, "\" has the id ",
                     DescribeId(ids_.field.type, *found_.columns.front().At(0)),
                     ", and only_new is set; nothing was changed"));
  }
  if (!updates) return absl::OkStatus();
  for (int64_t i = 0; i < found_.rows(); ++i) {
    mentions_[latest.at(*found_.columns.front().At(i))].stored = i;
  }
  for (const Mention& mention : mentions_) {
    if (!mention.last || mention.stored >= 0) continue;
    return absl::NotFoundError(
        absl::StrCat("the table \"", write_.table, "\" has no id ",
                     DescribeId(ids_.field.type, *blocks_[mention.block]->front().At(mention.row)),
                     " to update; nothing was changed; Upsert adds rows"));
  }
  return absl::OkStatus();
}

// An upsert's last row stands alone. An update's lies over its earlier ones, and the stored row.
void Plan::Locate(const Mention& mention, std::vector<Source>& sources) const {
  sources.assign(fields().size(), {});
  for (const Mention* each = &mention;; each = &mentions_[each->previous]) {
    const Block& block = *blocks_[each->block];
    for (size_t i = 0; i < block.size(); ++i) {
      Source& source = sources[places_[each->block][i]];
      if (source.values == nullptr) source = {&block[i], each->row};
    }
    if (mention.stored < 0) return;
    if (each->previous < 0) break;
  }
  for (size_t i = 0; i < found_.columns.size(); ++i) {
    if (sources[i].values == nullptr) sources[i] = {&found_.columns[i], mention.stored};
  }
}

absl::Status Plan::Measure() {
  std::vector<Source> sources;
  for (const Mention& mention : mentions_) {
    if (!mention.last) continue;
    Locate(mention, sources);
    // As store::Share has it.
    Born& born = born_[born_.size() == 1 ? 0 : HashOfId(*sources.front().cell()) % born_.size()];
    ++born.rows;
    int64_t bytes = 0;
    for (size_t i = 0; i < sources.size(); ++i) {
      const Cell cell = sources[i].cell();
      if (!cell) continue;
      const Field& field = fields()[i];
      bytes += HasText(field.type) ? std::ssize(*cell) : ValueBytes(field);
      born.text_bytes += TextBytes(field.type, *cell);
    }
    if (bytes <= kMaxRowBytes) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("the row of the id ", DescribeId(ids_.field.type, *sources.front().cell()),
                     " would have ", bytes, " bytes; a row may have ", kMaxRowBytes));
  }
  return absl::OkStatus();
}

absl::Status Plan::PassRows(store::RowSink sink) const {
  int64_t order = edit_.table.next_order - born_rows();
  std::vector<Source> sources;
  std::string run;
  std::string converted;
  for (const Mention& mention : mentions_) {
    if (!mention.last) continue;
    Locate(mention, sources);
    const absl::string_view id = *sources.front().cell();
    run.clear();
    for (size_t i = 0; i < sources.size(); ++i) {
      Cell cell = sources[i].cell();
      if (cell && !ConvertCell(sources[i].values->field, fields()[i], *cell, converted)) {
        return Unsuited(fields()[i], DescribeId(ids_.field.type, id),
                        DescribeValue(sources[i].values->field, *cell));
      }
      AppendCell(run, cell);
    }
    VR_RETURN_IF_ERROR(sink({order++, HashOfId(id), run}));
  }
  return absl::OkStatus();
}

}  // namespace vecreduce::table
