#include "server/store/postgres/schema.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "base/status_macros.h"
#include "server/store/database.h"

namespace vecreduce::store::postgres {
namespace {

using namespace std::chrono_literals;

// Advisory locks. They only save work, and no answer depends on them.
constexpr int64_t kSetUpLock = 0x5652'4544'0001;  // "VRED"
constexpr int64_t kPurgeLock = 0x5652'4544'0002;

constexpr int64_t kMaxBatch = 8192;

// Bytes are never compressed, and stay in their row while it fits a page.
constexpr const char* kSchema = R"sql(
  DO $$ BEGIN
    IF to_regnamespace('vecreduce') IS NULL THEN CREATE SCHEMA vecreduce; END IF;
    IF to_regclass('vecreduce.store') IS NOT NULL THEN RETURN; END IF;

    CREATE TABLE vecreduce.store (format bigint PRIMARY KEY, id text, keep interval);
    INSERT INTO vecreduce.store VALUES (1, replace(gen_random_uuid()::text, '-', ''), '5 minutes');
    CREATE TABLE vecreduce.commits (version bigint PRIMARY KEY, tag bigint, made timestamptz);
    INSERT INTO vecreduce.commits VALUES (1, (random() * 9e18)::bigint, now());
    CREATE SEQUENCE vecreduce.ids;

    CREATE TABLE vecreduce.tensors (
      name text PRIMARY KEY, id bigint, version bigint, first_version bigint, rewritten bigint,
      dtype bigint, shape text, columns bytea);
    CREATE INDEX ON vecreduce.tensors (version);
    CREATE TABLE vecreduce.tensor_changes (
      version bigint, id bigint, first_row bigint, row_count bigint, at_rows bytea,
      PRIMARY KEY (id, version));
    CREATE INDEX ON vecreduce.tensor_changes (version);
    CREATE TABLE vecreduce.chunks (
      id bigint, number bigint, died bigint DEFAULT 9223372036854775807, data bytea,
      PRIMARY KEY (id, number, died));
    ALTER TABLE vecreduce.chunks ALTER data SET STORAGE PLAIN;
    CREATE INDEX ON vecreduce.chunks (died) WHERE died < 9223372036854775807;

    CREATE TABLE vecreduce.tables (
      name text PRIMARY KEY, id bigint, version bigint, first_version bigint, schema bytea,
      row_count bigint, text_bytes bigint, next_order bigint);
    CREATE INDEX ON vecreduce.tables (version);
    CREATE TABLE vecreduce.table_changes (
      version bigint, id bigint, schema bytea, row_count bigint, text_bytes bigint,
      next_order bigint, first_order bigint, deaths bigint, PRIMARY KEY (id, version));
    CREATE INDEX ON vecreduce.table_changes (version);
    CREATE TABLE vecreduce.rows (
      id bigint, number bigint, hash bigint, died bigint DEFAULT 9223372036854775807, data bytea,
      PRIMARY KEY (id, number)) WITH (toast_tuple_target = 8160);
    ALTER TABLE vecreduce.rows ALTER data SET STORAGE EXTERNAL;
    CREATE INDEX ON vecreduce.rows (died, number) WHERE died < 9223372036854775807;

    CREATE TABLE vecreduce.dropped (
      id bigint PRIMARY KEY, version bigint, kind text, name text,
      remaining bigint DEFAULT 9223372036854775807);
    CREATE INDEX ON vecreduce.dropped (version);
    CREATE INDEX ON vecreduce.dropped (id) WHERE remaining > 0;
    CREATE TABLE vecreduce.receipts (
      committed bigint, number bigint, write_id bytea, what bytea, name text, dtype bigint,
      shape text, version bigint, persistent bigint, ttl bigint, PRIMARY KEY (committed, number));
  END $$;
)sql";

// The oldest commit that is left is the horizon. A server that has reached it needs nothing that
// died or was dropped by then. Each statement deletes at most $1 rows, and says how many.
std::string Deleting(const char* table, const std::string& condition) {
  return absl::Substitute(
      "WITH gone AS (DELETE FROM vecreduce.$0 WHERE ctid = ANY(ARRAY("
      "SELECT ctid FROM vecreduce.$0 WHERE $1 LIMIT $$1)) RETURNING 1) SELECT count(*) FROM gone",
      table, condition);
}

// Nobody reads what has been dropped, so that goes at once, from its last number down.
std::string DeletingDropped(const char* table, const char* kind) {
  return absl::Substitute(R"sql(
    WITH next AS (SELECT id, remaining FROM vecreduce.dropped
                  WHERE remaining > 0 AND kind = '$1' ORDER BY id LIMIT 256),
    gone AS (DELETE FROM vecreduce.$0 WHERE ctid = ANY(ARRAY(
      SELECT place FROM next, LATERAL (
        SELECT ctid AS place FROM vecreduce.$0 WHERE id = next.id AND number < remaining
        ORDER BY number DESC LIMIT $$1) AS found LIMIT $$1)) RETURNING id, number)
    UPDATE vecreduce.dropped SET remaining = CASE WHEN (SELECT count(*) FROM gone) < $$1 THEN 0
      ELSE coalesce((SELECT min(number) FROM gone WHERE gone.id = dropped.id), remaining) END
    WHERE id = ANY(ARRAY(SELECT id FROM next)) RETURNING $$1
  )sql",
                          table, kind);
}

}  // namespace

std::string Numbered(const char* table) {
  return absl::StrCat("ctid = ANY(ARRAY(SELECT (SELECT ctid FROM vecreduce.", table,
                      " WHERE id = $1 AND number = wanted AND died = ", kAlive,
                      ") FROM unnest($2) AS wanted))");
}

absl::StatusOr<Head> ReadHead(Connection& connection, bool in_transaction) {
  Head head;
  const auto read = [&](const Row& row) {
    head = {static_cast<uint64_t>(row.Integer(0)), row.Integer(1)};
    return absl::OkStatus();
  };
  VR_RETURN_IF_ERROR(in_transaction ? connection.Run(kHeadQuery, {}, read)
                                    : connection.Ask(kHeadQuery, read));
  if (head.version == 0) return absl::UnavailableError("vecreduce.commits is empty");
  return head;
}

absl::StatusOr<bool> HasCommit(Connection& connection, Head commit) {
  VR_ASSIGN_OR_RETURN(
      const int64_t count,
      connection.Integer("SELECT count(*) FROM vecreduce.commits WHERE version = $1 AND tag = $2",
                         {commit.version, commit.tag}));
  return count > 0;
}

absl::Status HoldOffPurges(Connection& connection) {
  return connection.Run("SELECT pg_try_advisory_xact_lock_shared($1)", {kPurgeLock});
}

absl::StatusOr<std::string> ReadStoreId(Connection& connection) {
  int64_t format = 0;
  std::string id;
  VR_RETURN_IF_ERROR(
      connection.Run("SELECT format, id FROM vecreduce.store", {}, [&](const Row& row) {
        format = row.Integer(0);
        id = row.Text(1);
        return absl::OkStatus();
      }));
  if (format == kSchemaFormat) return id;
  if (format < kSchemaFormat) {
    return absl::DataLossError("vecreduce.store is empty; restore the database from a backup");
  }
  return absl::FailedPreconditionError(absl::StrCat(
      "the database has format version ", format, ", newer than this server's version ",
      kSchemaFormat, ", and was left as it is; run a newer vecreduce-server"));
}

absl::Status SetUp(Connection& connection, const Address& address) {
  const std::string sql =
      absl::StrCat("BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(",
                   kSetUpLock, ");", kSchema, "COMMIT");
  const auto deadline = std::chrono::steady_clock::now() + 3 * address.patience;
  for (bool first = true;; first = false) {
    absl::Status status = connection.Begin(sql);
    if (status.ok()) return ReadStoreId(connection).status();
    if (!absl::IsUnavailable(status) || std::chrono::steady_clock::now() >= deadline) return status;
    // One that listens has refused this server, unless it came up just now.
    if (connection.Listens()) {
      VR_RETURN_IF_ERROR(connection.Begin(sql));
      continue;
    }
    if (first) spdlog::warn("waiting for --database: {}", std::string(status.message()));
    std::this_thread::sleep_for(100ms);
  }
}

// Returns whether there is more to do.
absl::StatusOr<bool> Purger::Step() {
  const std::string horizon = "(SELECT min(version) FROM vecreduce.commits)";
  const std::string dead = absl::StrCat("died <= ", horizon, " AND died < ", kAlive);
  const std::array statements = {
      // The last commit that is old enough stays, as the state in which all later ones begin.
      Deleting("commits",
               "version < (SELECT max(version) FROM (SELECT version, made FROM vecreduce.commits"
               "  ORDER BY version LIMIT $1 + 1) AS oldest"
               "  WHERE made < now() - (SELECT keep FROM vecreduce.store))"),
      DeletingDropped("chunks", "tensor"),
      DeletingDropped("rows", "table"),
      Deleting("chunks", dead),
      Deleting("rows", dead),
      Deleting("tensor_changes", "version <= " + horizon),
      Deleting("table_changes", "version <= " + horizon),
      Deleting("dropped", "remaining = 0 AND version <= " + horizon)};

  VR_RETURN_IF_ERROR(
      connection_.Begin(absl::StrCat("BEGIN ISOLATION LEVEL READ COMMITTED;", kPlanning,
                                     "SET LOCAL synchronous_commit = off; SET LOCAL "
                                     "idle_in_transaction_session_timeout = '1min'")));
  VR_RETURN_IF_ERROR(ReadStoreId(connection_).status());
  VR_ASSIGN_OR_RETURN(
      const int64_t alone,
      connection_.Integer("SELECT pg_try_advisory_xact_lock($1)::int::bigint", {kPurgeLock}));
  bool more = false;
  for (const std::string& statement : statements) {
    if (alone == 0) break;
    VR_ASSIGN_OR_RETURN(const int64_t count, connection_.Integer(statement, {batch_}));
    more = more || count == batch_;
  }
  if (alone != 0 && !more) {
    VR_ASSIGN_OR_RETURN(
        const int64_t count,
        connection_.Integer(
            Deleting("receipts", absl::StrCat("committed <= ", horizon,
                                              " AND committed < (SELECT committed FROM "
                                              "vecreduce.receipts ORDER BY committed DESC OFFSET ",
                                              kMaxReceipts, " LIMIT 1)")),
            {batch_}));
    more = count == batch_;
  }
  VR_RETURN_IF_ERROR(connection_.Run("COMMIT"));
  return more;
}

absl::StatusOr<std::chrono::milliseconds> Purger::Run(const std::atomic<bool>& stopping) {
  for (bool more = true; more && !stopping;) {
    const absl::StatusOr<bool> step = Step();
    batch_ = step.ok() ? std::min(2 * batch_, kMaxBatch) : std::max<int64_t>(batch_ / 8, 1);
    if (!step.ok()) connection_.Close();
    VR_ASSIGN_OR_RETURN(more, step);
  }
  VR_ASSIGN_OR_RETURN(
      const int64_t keep,
      connection_.Integer("SELECT (1000 * extract(epoch FROM keep))::bigint FROM vecreduce.store"));
  return std::clamp<std::chrono::milliseconds>(keep * 1ms, 200ms, kScrubPeriod);
}

}  // namespace vecreduce::store::postgres
