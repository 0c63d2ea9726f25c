#include "server/table/registry.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/namespaces.h"

namespace vecreduce {

table::Tables& store::Store::tables() { return static_cast<table::Tables&>(*table_set()); }

namespace table {

using Kind = store::TableEdit::Kind;

std::unique_ptr<store::TableSet> Tables::Make(store::Store& store) {
  return std::make_unique<Registry>(store);
}

Registry::Registry(store::Store& store) : store_(store) {}

Registry::~Registry() { stopping_ = true; }

absl::Status Registry::NoSuchTable(absl::string_view name) {
  return absl::NotFoundError(absl::StrCat("there is no table named ", Quoted(name),
                                          "; ListTables shows those that exist"));
}

store::Catalog::Claim Registry::Claim(const std::string& name) {
  const std::atomic<bool> never = false;
  return store_.catalog().Acquire({KeyOf(name)}, &never);
}

Registry::TablePtr Registry::Lookup(absl::string_view name) const {
  const std::string key(name);
  const std::lock_guard lock(mutex_);
  const auto found = tables_.find(key);
  return found == tables_.end() ? nullptr : found->second;
}

std::vector<Registry::TablePtr> Registry::All() const {
  const std::lock_guard lock(mutex_);
  std::vector<TablePtr> all;
  all.reserve(tables_.size());
  for (const auto& [name, table] : tables_) all.push_back(table);
  return all;
}

// One that is loaded anew may be replaced between the two steps.
absl::StatusOr<Pin> Registry::Find(absl::string_view name, uint64_t version) {
  while (const TablePtr table = Lookup(name)) {
    absl::StatusOr<Pin> pin = table->versions.Find(version);
    if (!absl::IsNotFound(pin.status()) || Lookup(name) == table) return pin;
  }
  return NoSuchTable(name);
}

absl::StatusOr<Pin> Registry::Hold(absl::string_view name, uint64_t version) {
  while (const TablePtr table = Lookup(name)) {
    absl::StatusOr<Pin> pin = table->versions.Hold(version);
    if (!absl::IsNotFound(pin.status()) || Lookup(name) == table) return pin;
  }
  return NoSuchTable(name);
}

absl::Status Registry::Lease(absl::string_view name, uint64_t version) {
  const TablePtr table = Lookup(name);
  if (!table) return NoSuchTable(name);
  VR_RETURN_IF_ERROR(table->versions.Lease(version));
  Touch(table);
  return absl::OkStatus();
}

std::vector<Info> Registry::List(const std::set<std::string>& names) {
  std::vector<TablePtr> tables;
  if (names.empty()) tables = All();
  for (const std::string& name : names) tables.push_back(Lookup(name));
  std::vector<Info> infos;
  for (const TablePtr& table : tables) {
    if (!table) continue;
    if (std::optional<Info> info = table->Describe()) infos.push_back(*std::move(info));
  }
  return infos;
}

void Registry::Replace(const std::string& name, TablePtr table) {
  {
    const std::lock_guard lock(mutex_);
    const auto place = tables_.try_emplace(name).first;
    place->second.swap(table);
    if (!place->second) tables_.erase(place);
  }
  if (!table) return;
  table->versions.SetAbsent(NoSuchTable(name));
  table->contents.reset();
}

void Registry::SetAbsent(const std::string& name, absl::Status why,
                         const store::TableRecord* record) {
  const auto absent = std::make_shared<Table>();
  if (record != nullptr) {
    const std::vector<Field> fields = ParseSchema(record->schema).value_or(std::vector<Field>());
    absent->absent = {name,
                      record->rows,
                      fields,
                      CostOf(fields, record->rows, record->text_bytes),
                      /*persistent=*/true,
                      record->version};
  } else if (const TablePtr old = Lookup(name)) {
    absent->absent = old->Describe();
  }
  absent->versions.SetAbsent(std::move(why));
  const store::Catalog::Claim claim = Claim(name);
  Replace(name, absent);
}

void Registry::Fail(Table& table, const std::string& name, const absl::Status& why) {
  const absl::Status status = absl::UnavailableError(absl::StrCat(
      "the table \"", name, "\" is out of use until the server restarts: ", why.message()));
  spdlog::error("{}", std::string(status.message()));
  table.versions.SetAbsent(status);
  table.contents.reset();
}

absl::Status Registry::Apply(const store::TableEdit& edit) {
  const std::string& name = edit.table.name;
  const auto apply = [&] {
    const store::Catalog::Claim claim = Claim(name);
    const TablePtr table = Lookup(name);
    const bool held = table && table->contents;
    const bool durable = held && table->contents->persistent();
    if (edit.kind == Kind::kDrop && (durable || !held)) Replace(name, nullptr);
    if (edit.kind == Kind::kDrop || (edit.kind == Kind::kChange && !durable)) {
      return absl::OkStatus();
    }
    return Change(
        table, edit, /*persistent=*/true, /*despite_quota=*/true,
        [](Contents&, Contents::Allowance, int64_t) { return absl::OkStatus(); },
        [&] { return edit.table; });
  };
  if (absl::Status status = apply(); !absl::IsResourceExhausted(status)) return status;
  Reclaim(0);
  return apply();
}

// All that can fail on a sound device comes before the disk, and the disk before anything that a
// reader can see.
absl::Status Registry::Change(TablePtr table, const store::TableEdit& edit, bool persistent,
                              bool despite_quota, Reserve reserve,
                              absl::FunctionRef<absl::StatusOr<store::TableRecord>()> commit) {
  const std::string& name = edit.table.name;
  const bool creates = edit.kind == Kind::kCreate;
  if (creates) {
    table = std::make_shared<Table>();
    VR_ASSIGN_OR_RETURN(table->contents, Contents::Make(store_, persistent));
  }
  if (edit.born && !Settle(*table, kPatience)) {
    return absl::UnavailableError(absl::StrCat(
        "the table \"", name, "\" gets no rows until earlier calls on it have ended; retry"));
  }
  Contents next = *table->contents;
  const std::vector<int64_t> dying = next.RowsOf(edit.died);
  const int64_t freed = std::min(kMaxOverdraft, next.CostOfRows(dying));
  const int64_t waste = std::max<int64_t>(next.waste(), 0);
  const Contents::Allowance allowance = {std::min(kMaxOverdraft, freed + waste), despite_quota};

  absl::Status status = reserve(next, allowance, freed);
  if (status.ok()) status = next.Prepare(edit, store_.shared().share(), allowance);
  const absl::StatusOr<store::TableRecord> record = status.ok() ? commit() : status;
  if (!record.ok()) {
    table->contents->Abandon();
    if (edit.born) table->contents->Trim();
    table->versions.NoteUsage(*table->contents);
    if (!creates) Touch(table);
    return record.status();
  }

  if (status = next.Complete(*record, dying); !status.ok()) {
    Fail(*table, name, status);
    return table->versions.Find().status();
  }
  table->contents = std::move(next);
  table->versions.Publish(*table->contents);
  creates ? Replace(name, table) : Touch(table);
  return absl::OkStatus();
}

}  // namespace table
}  // namespace vecreduce
