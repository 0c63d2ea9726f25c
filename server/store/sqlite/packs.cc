#include "server/store/sqlite/packs.h"

#include <algorithm>
#include <cstring>
#include <future>
#include <optional>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/sqlite/chunks.h"

namespace vecreduce::store {
namespace {

// A pack is a head, its rows, each behind a head of its own, and zeros. Its key is its last order.
struct PackHead {
  uint32_t checksum;  // of all that follows it, but for the zeros
  uint32_t bytes;     // with this head, and without the zeros
};
struct RowHead {
  int64_t order;
  uint32_t id_hash;
  uint32_t bytes;
};

// What a record can keep in each of its overflow pages, after kChunkBytes in its first page.
constexpr int64_t kOverflowBytes = kPageBytes - 4;
// A pack takes rows up to this size, or a single larger one. Changing a row rewrites its pack.
constexpr int64_t kPackBytes = kChunkBytes + 7 * kOverflowBytes;

template <typename Head>
Head HeadOf(absl::string_view bytes) {
  Head head;
  std::memcpy(&head, bytes.data(), sizeof(head));
  return head;
}

std::string SqlTable(const StoredTable& table) { return absl::StrCat("packs_", table.id); }

int64_t ChecksumOf(const StoredTable& table) {
  const TableRecord& record = table.record;
  const std::string text =
      absl::StrCat(table.id, " ", record.name, " ", record.version, " ", record.first_version, " ",
                   record.rows, " ", record.text_bytes, " ", record.next_order, record.schema);
  return Checksum(0, std::as_bytes(std::span(text)));
}

// A sound pack in the wrong place fails it too.
uint32_t ChecksumOf(const StoredTable& table, int64_t key, absl::string_view pack) {
  return Checksum(static_cast<uint32_t>((table.id << 20) + key),
                  std::as_bytes(std::span(pack)).subspan(sizeof(PackHead::checksum)));
}

// The rows of a pack, with their heads.
absl::StatusOr<absl::string_view> CheckedRows(Sqlite& sqlite, const StoredTable& table, int64_t key,
                                              absl::string_view pack) {
  const PackHead head = pack.size() < sizeof(PackHead) ? PackHead() : HeadOf<PackHead>(pack);
  if (head.bytes >= sizeof(head) && head.bytes <= pack.size() &&
      head.checksum == ChecksumOf(table, key, pack.substr(0, head.bytes))) {
    const absl::string_view rows = pack.substr(sizeof(head), head.bytes - sizeof(head));
    size_t end = 0;
    while (end + sizeof(RowHead) <= rows.size()) {
      end += sizeof(RowHead) + HeadOf<RowHead>(rows.substr(end)).bytes;
    }
    if (end == rows.size()) return rows;
  }
  return sqlite.Damaged(
      absl::StrCat("pack ", key, " of the table ", table.record.name, " fails its checks"));
}

absl::Status PassRows(absl::string_view rows, RowSink sink) {
  while (!rows.empty()) {
    const auto head = HeadOf<RowHead>(rows);
    VR_RETURN_IF_ERROR(sink({head.order, head.id_hash, rows.substr(sizeof(head), head.bytes)}));
    rows.remove_prefix(sizeof(head) + head.bytes);
  }
  return absl::OkStatus();
}

absl::string_view BlobIn(const Sqlite::Row& row, int column) {
  const std::span<const std::byte> blob = row.Blob(column);
  return {reinterpret_cast<const char*>(blob.data()), blob.size()};
}

// Makes packs of rows that come by rising order, from a write or out of old packs.
class Packer {
 public:
  Packer(Sqlite& sqlite, const StoredTable& table)
      : sqlite_(sqlite),
        table_(table),
        name_(SqlTable(table)),
        insert_("INSERT INTO " + name_ + " VALUES (?, ?)") {}

  absl::Status Append(const RowSource& rows) {
    bool first = true;
    VR_RETURN_IF_ERROR(rows([&](const TableRow& row) {
      if (std::exchange(first, false)) {
        VR_ASSIGN_OR_RETURN(const auto last, Fetch("<= ? ORDER BY last_order DESC", INT64_MAX));
        if (last && std::ssize(last->bytes) + std::ssize(row.bytes) < kPackBytes) {
          VR_RETURN_IF_ERROR(Repack(*last));
        }
      }
      return Add(row);
    }));
    return Flush();
  }

  absl::Status Remove(std::span<const int64_t> orders) {
    dying_ = orders;
    while (!dying_.empty()) {
      const size_t before = dying_.size();
      VR_ASSIGN_OR_RETURN(auto pack, Fetch(">= ? ORDER BY last_order", dying_.front()));
      if (pack) VR_RETURN_IF_ERROR(Repack(*pack));
      if (dying_.size() == before) {
        return sqlite_.Damaged(absl::StrCat("the table ", table_.record.name, " lacks a row"));
      }
      // Little that is left joins the next pack, so that deletes do not leave pages nearly empty.
      while (pack && !open_.empty() && std::ssize(open_) < kPackBytes / 4) {
        VR_ASSIGN_OR_RETURN(pack, Fetch("> ? ORDER BY last_order", pack->key));
        if (!pack) break;
        const bool fits = std::ssize(open_) + std::ssize(pack->bytes) <= kPackBytes;
        if (!fits && (dying_.empty() || dying_.front() > pack->key)) break;
        VR_RETURN_IF_ERROR(Repack(*pack));
      }
      VR_RETURN_IF_ERROR(Flush());
    }
    return absl::OkStatus();
  }

 private:
  struct Pack {
    int64_t key;
    std::string bytes;
  };

  absl::StatusOr<std::optional<Pack>> Fetch(const char* which, int64_t order) {
    std::optional<Pack> pack;
    VR_RETURN_IF_ERROR(sqlite_.Run(absl::StrCat("SELECT last_order, data FROM ", name_,
                                                " WHERE last_order ", which, " LIMIT 1"),
                                   {order}, [&](const Sqlite::Row& row) {
                                     pack = {row.Integer(0), row.Text(1)};
                                     return absl::OkStatus();
                                   }));
    return pack;
  }

  // Deletes a pack, and adds those of its rows that do not die.
  absl::Status Repack(const Pack& pack) {
    VR_RETURN_IF_ERROR(sqlite_.Run("DELETE FROM " + name_ + " WHERE last_order = ?", {pack.key}));
    VR_ASSIGN_OR_RETURN(const auto rows, CheckedRows(sqlite_, table_, pack.key, pack.bytes));
    return PassRows(rows, [this](const TableRow& row) {
      if (dying_.empty() || dying_.front() != row.order) return Add(row);
      dying_ = dying_.subspan(1);
      return absl::OkStatus();
    });
  }

  absl::Status Add(const TableRow& row) {
    if (open_.size() + sizeof(RowHead) + row.bytes.size() > kPackBytes) VR_RETURN_IF_ERROR(Flush());
    if (open_.empty()) open_.resize(sizeof(PackHead));
    const RowHead head{row.order, row.id_hash, static_cast<uint32_t>(row.bytes.size())};
    open_.append(reinterpret_cast<const char*>(&head), sizeof(head));
    open_.append(row.bytes.data(), row.bytes.size());
    last_order_ = row.order;
    return absl::OkStatus();
  }

  absl::Status Flush() {
    if (open_.empty()) return absl::OkStatus();
    PackHead head{0, static_cast<uint32_t>(open_.size())};
    std::memcpy(open_.data(), &head, sizeof(head));
    head.checksum = ChecksumOf(table_, last_order_, open_);
    std::memcpy(open_.data(), &head, sizeof(head));
    const int64_t overflow = std::max<int64_t>(std::ssize(open_) - kChunkBytes, 0);
    open_.resize(kChunkBytes + (overflow + kOverflowBytes - 1) / kOverflowBytes * kOverflowBytes);
    VR_RETURN_IF_ERROR(sqlite_.Run(insert_, {last_order_, std::as_bytes(std::span(open_))}));
    open_.clear();
    return absl::OkStatus();
  }

  Sqlite& sqlite_;
  const StoredTable& table_;
  const std::string name_;
  const std::string insert_;
  std::span<const int64_t> dying_;  // the orders that are still to be removed
  std::string open_;                // the pack that is being made
  int64_t last_order_ = 0;
};

}  // namespace

absl::StatusOr<StoredTables> ReadStoredTables(Sqlite& sqlite) {
  StoredTables tables;
  VR_RETURN_IF_ERROR(sqlite.Run(
      "SELECT id, name, schema, version, first_version, row_count, text_bytes, next_order, "
      "checksum FROM tables",
      {}, [&](const Sqlite::Row& row) {
        const StoredTable table{row.Integer(0),
                                {row.Text(1), row.Text(2), static_cast<uint64_t>(row.Integer(3)),
                                 static_cast<uint64_t>(row.Integer(4)), row.Integer(5),
                                 row.Integer(6), row.Integer(7)}};
        tables.emplace(table.record.name, table);
        if (row.Integer(8) == ChecksumOf(table) && table.id > 0) return absl::OkStatus();
        return sqlite.Damaged(absl::StrCat("the entry of table ", table.id, " fails its checks"));
      }));
  VR_ASSIGN_OR_RETURN(
      const int64_t held,
      sqlite.QueryInteger("SELECT count(*) FROM sqlite_master WHERE name GLOB 'packs_*'"));
  if (held == std::ssize(tables)) return tables;
  return sqlite.Damaged(absl::StrCat("it lists ", tables.size(), " tables but holds ", held));
}

// Reading and checking take about as long as the sink does, so it runs beside them.
absl::Status ReadPacks(Sqlite& sqlite, const StoredTable& table, RowSink sink) {
  constexpr size_t kBatchBytes = size_t{8} << 20;
  int64_t rows = 0;
  const auto count = [&](const TableRow& row) {
    ++rows;
    return sink(row);
  };
  std::string filling;
  std::string full;
  std::future<absl::Status> passed;  // of `full`
  const auto read = [&](const Sqlite::Row& row) {
    VR_ASSIGN_OR_RETURN(const auto more,
                        CheckedRows(sqlite, table, row.Integer(0), BlobIn(row, 1)));
    absl::StrAppend(&filling, more);
    if (filling.size() < kBatchBytes) return absl::OkStatus();
    if (passed.valid()) VR_RETURN_IF_ERROR(passed.get());
    filling.swap(full);
    filling.clear();
    passed = std::async(std::launch::async, [&] { return PassRows(full, count); });
    return absl::OkStatus();
  };
  VR_RETURN_IF_ERROR(sqlite.Run(
      "SELECT last_order, data FROM " + SqlTable(table) + " ORDER BY last_order", {}, read));
  if (passed.valid()) VR_RETURN_IF_ERROR(passed.get());
  VR_RETURN_IF_ERROR(PassRows(filling, count));
  if (rows == table.record.rows) return absl::OkStatus();
  return sqlite.Damaged(absl::StrCat("the table ", table.record.name, " should have ",
                                     table.record.rows, " rows but has ", rows));
}

absl::Status WriteTable(Sqlite& sqlite, const StoredTable& table, const TableEdit& edit) {
  if (edit.kind == TableEdit::Kind::kCreate) {
    VR_RETURN_IF_ERROR(sqlite.Execute("CREATE TABLE " + SqlTable(table) +
                                      " (last_order INTEGER PRIMARY KEY, data BLOB)"));
  }
  // In this order, or the new rows would reuse the old pages and copy each to the journal first.
  Packer packer(sqlite, table);
  if (edit.born) VR_RETURN_IF_ERROR(packer.Append(edit.born));
  VR_RETURN_IF_ERROR(packer.Remove(edit.died));
  const TableRecord& record = table.record;
  return sqlite.Run(
      "REPLACE INTO tables VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
      {table.id, record.name, std::as_bytes(std::span(record.schema)),
       static_cast<int64_t>(record.version), static_cast<int64_t>(record.first_version),
       record.rows, record.text_bytes, record.next_order, ChecksumOf(table)});
}

absl::Status DropTable(Sqlite& sqlite, const StoredTable& table) {
  VR_RETURN_IF_ERROR(sqlite.Run("DELETE FROM tables WHERE id = ?", {table.id}));
  return sqlite.Execute("DROP TABLE " + SqlTable(table));
}

}  // namespace vecreduce::store
