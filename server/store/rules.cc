#include "server/store/rules.h"

#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"

namespace vecreduce::store {
namespace {

// Of a result that is stored under a new name.
constexpr std::chrono::minutes kResultTtl{10};

constexpr size_t kMaxNameBytes = 128;
constexpr size_t kMaxWriteIdBytes = 64;
constexpr size_t kMaxColumnBytes = 1024;
constexpr size_t kMaxBytesOfColumns = size_t{1} << 20;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status Unmet(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

absl::Status CheckDistinct(std::vector<int64_t> rows) {
  std::ranges::sort(rows);
  const auto twice = std::ranges::adjacent_find(rows);
  if (twice == rows.end()) return absl::OkStatus();
  return Invalid("at_rows lists row ", *twice, " more than once; list each row once");
}

absl::Status CheckColumnSizes(const std::vector<std::string>& columns) {
  size_t bytes = 0;
  for (const std::string& column : columns) {
    bytes += std::max<size_t>(column.size(), 1);
    if (column.size() <= kMaxColumnBytes && bytes <= kMaxBytesOfColumns) continue;
    return Invalid("columns is too long; a name may have ", kMaxColumnBytes,
                   " bytes, and all of them together ", kMaxBytesOfColumns);
  }
  return absl::OkStatus();
}

absl::Status CheckStillAsRead(const Change& change, const Entry& old) {
  const uint64_t read = change.draft ? change.draft->read_version : 0;
  const uint64_t now = old.version ? old.version->number.load() : 0;
  if (read == 0 || read == now) return absl::OkStatus();
  const std::string since = old.version ? absl::StrCat("another write made it version ", now)
                                        : std::string("it was deleted or expired");
  return absl::AbortedError(absl::StrCat(
      "this call read \"", change.name, "\" at version ", read, ", and ", since,
      " before the call could write to it; the call changed nothing, so make it again if it "
      "still applies"));
}

bool NeedsOldTensor(const Change& change) {
  return (change.verb != Verb::kReplace && change.verb != Verb::kDelete) || change.if_rows ||
         change.if_exists || change.if_not_replaced_since != 0;
}

absl::Status CheckConditions(const Change& change, const Entry& old) {
  const std::string& name = change.name;
  if (old.origin == Origin::kPreloaded) {
    return Unmet("name \"", name,
                 "\" was loaded from --preload_dir and is read-only; use another name");
  }
  if (!old.version && (change.if_exists || change.verb == Verb::kOverwrite)) {
    return absl::NotFoundError(absl::StrCat("name \"", name, "\" is not a tensor on this server; ",
                                            change.if_exists ? "if_exists" : "at_rows",
                                            " needs one"));
  }
  if (const uint64_t since = change.if_not_replaced_since;
      since != 0 && (!old.version || since < old.first_version || since > old.version->number)) {
    return absl::NotFoundError(absl::StrCat(
        "the tensor \"", name, "\" of version ", since, " is no longer on this server",
        old.version ? "; another has taken its name, and its row numbers may differ" : ""));
  }
  const int64_t rows = old.version ? old.version->shape[0] : 0;
  if (change.if_rows && *change.if_rows != rows) {
    return Unmet("if_rows is ", *change.if_rows, ", but \"", name, "\" has ", rows, " rows");
  }
  for (size_t i = 0; i < change.at_rows.size(); ++i) {
    if (change.at_rows[i] >= 0 && change.at_rows[i] < rows) continue;
    return Invalid("at_rows[", i, "] is ", change.at_rows[i], "; the tensor has ", rows,
                   " rows, numbered from 0, and append adds more");
  }
  return absl::OkStatus();
}

absl::Status CheckSameColumns(const Change& change, const Entry& old) {
  if (change.columns.empty() || !old.columns) return absl::OkStatus();
  VR_RETURN_IF_ERROR(CheckColumnCount(change, old.version->shape));
  const auto [given, own] = std::ranges::mismatch(change.columns, *old.columns);
  if (given == change.columns.end()) return absl::OkStatus();
  return Unmet("columns[", given - change.columns.begin(), "] is \"",
               absl::Utf8SafeCHexEscape(*given), "\", but in \"", change.name,
               "\" that column is \"", absl::Utf8SafeCHexEscape(*own),
               "\"; send the tensor's own columns, in the order that List shows");
}

// The tensor may have been replaced since the blocks were checked and converted.
absl::Status CheckRowsFit(const Change& change, const Version& old) {
  const DeviceRows& rows = change.draft->rows;
  if (change.verb == Verb::kOverwrite && rows.count() != std::ssize(change.at_rows)) {
    return Invalid("at_rows has ", change.at_rows.size(), " entries, but the stream has ",
                   rows.count(), " rows; give one for each row");
  }
  VR_RETURN_IF_ERROR(CheckRowShape(rows.shape(), old.shape));
  if (rows.dtype() == old.dtype) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("\"", change.name, "\" became ", NameOf(old.dtype), " while ",
                   NameOf(rows.dtype()), " rows were on their way; nothing was changed, so retry"));
}

absl::StatusOr<Entry> PlanAmendment(const Change& change, const Entry& old) {
  const bool persistent = old.persistent();
  if (change.persist.value_or(persistent && !change.ttl) != persistent) {
    return Unmet(change.ttl ? "ttl" : "persist", " is set, but \"", change.name, "\" is ",
                 persistent ? "" : "not ", "persistent; replace the whole tensor to change that");
  }
  VR_RETURN_IF_ERROR(CheckSameColumns(change, old));
  if (change.draft) VR_RETURN_IF_ERROR(CheckRowsFit(change, *old.version));
  return Entry{nullptr, old.origin, change.ttl ? change.ttl : old.ttl, old.columns,
               old.first_version};
}

absl::StatusOr<Entry> PlanResult(const Change& change, const Entry& old) {
  if (change.draft) VR_RETURN_IF_ERROR(CheckColumnCount(change, change.draft->rows.shape()));
  Entry entry{.ttl = change.ttl.value_or(kResultTtl)};
  if (old.version && !change.ttl) entry = {.origin = old.origin, .ttl = old.ttl};
  entry.columns = ShareColumns(change.columns);
  if (change.keeps_rows) entry.first_version = old.first_version;
  return entry;
}

}  // namespace

absl::Status CheckName(absl::string_view field, absl::string_view name) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '.' || c == '_' || c == '-';
  };
  if (!name.empty() && name.size() <= kMaxNameBytes && absl::ascii_isalnum(name[0]) &&
      std::all_of(name.begin(), name.end(), allowed)) {
    return absl::OkStatus();
  }
  return Invalid(field, " is \"", absl::CHexEscape(name.substr(0, kMaxNameBytes)),
                 name.size() > kMaxNameBytes ? "..." : "",
                 "\"; a name has 1 to 128 letters, digits, '.', '_' and '-', and starts with a "
                 "letter or digit");
}

bool IsQualifiedName(absl::string_view name) {
  const size_t slash = name.find('/');  // npos + 1 is 0
  return CheckName("", name.substr(0, slash)).ok() && CheckName("", name.substr(slash + 1)).ok();
}

bool IsPossible(const Shape& shape) {
  int64_t product = 1;
  for (const int64_t size : shape) {
    if (size < 0 || size > kMaxElements / product) return false;
    product *= std::max<int64_t>(size, 1);
  }
  return shape.size() <= kMaxRank;
}

absl::Status CheckWriteId(absl::string_view field, absl::string_view id) {
  if (id.size() <= kMaxWriteIdBytes) return absl::OkStatus();
  return Invalid(field, " has ", id.size(), " bytes; it may have ", kMaxWriteIdBytes);
}

absl::Status CheckVersion(absl::string_view field, uint64_t wanted, uint64_t number) {
  if (wanted == 0 || wanted == number) return absl::OkStatus();
  return absl::AbortedError(absl::StrCat(field, " is ", wanted, ", but the tensor is at version ",
                                         number, "; start again, or leave the version out"));
}

Columns ShareColumns(std::vector<std::string> names) {
  return names.empty() ? nullptr
                       : std::make_shared<const std::vector<std::string>>(std::move(names));
}

absl::Status ReceiptHasGone() {
  return absl::UnavailableError(
      "the first attempt with this write_id was forgotten while this one was being sent, and this "
      "one changed nothing; send it again");
}

absl::Status CheckChange(const Change& change) {
  VR_RETURN_IF_ERROR(CheckName("name", change.name));
  if (change.persist == true && change.ttl) {
    return Invalid("persist and ttl are both set; a persistent tensor stays until it is deleted");
  }
  if (change.if_rows && *change.if_rows < 0) {
    return Invalid("if_rows is ", *change.if_rows, "; it must be 0 or more");
  }
  VR_RETURN_IF_ERROR(CheckColumnSizes(change.columns));
  return CheckDistinct(change.at_rows);
}

absl::StatusOr<Entry> Plan(const Change& change, const Entry& old, bool has_database) {
  if (change.persist == true && !has_database) {
    return Unmet(
        "persist is set, but the server keeps no data folder; start it with --data_dir, and "
        "without --in_memory");
  }
  if (old.absence && NeedsOldTensor(change)) return old.absence->why;
  VR_RETURN_IF_ERROR(CheckStillAsRead(change, old));
  VR_RETURN_IF_ERROR(CheckConditions(change, old));
  if (change.verb == Verb::kDelete) return Entry();
  if (change.verb == Verb::kStore) return PlanResult(change, old);
  if (old.version && change.amends()) return PlanAmendment(change, old);
  const bool persistent = change.persist.value_or(has_database && !change.ttl);
  return Entry{nullptr, persistent ? Origin::kPersistent : Origin::kMemory, change.ttl,
               ShareColumns(change.columns)};
}

absl::Status CheckRowShape(const Shape& block, const Shape& before) {
  if (!std::equal(block.begin() + 1, block.end(), before.begin() + 1, before.end())) {
    return Invalid("rows has the shape ", ToString(block), ", but the tensor's is ",
                   ToString(before), "; they must be the same after the first axis");
  }
  Shape both = block;
  both[0] += before[0];
  if (IsPossible(both)) return absl::OkStatus();
  return Invalid("rows of the shape ", ToString(block), " after ", ToString(before),
                 " make a tensor whose dimensions multiply past 2^48");
}

absl::Status CheckColumnCount(const Change& change, const Shape& shape) {
  const int64_t names = std::ssize(change.columns);
  if (names == 0 || (shape.size() <= 2 && names == (shape.size() == 2 ? shape[1] : 1))) {
    return absl::OkStatus();
  }
  return Invalid("columns has ", names, " names for the shape ", ToString(shape),
                 "; give one for each column of a matrix, or one for a vector");
}

}  // namespace vecreduce::store
