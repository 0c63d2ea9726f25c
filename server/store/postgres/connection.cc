#include "server/store/postgres/connection.h"

#include <endian.h>
#include <libpq-fe.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"

namespace vecreduce::store::postgres {
namespace {

// The ids of types in PostgreSQL's catalog.
constexpr Oid kBytea = 17, kBigint = 20, kText = 25, kBigints = 1016;

constexpr int kBinary = 1;
constexpr int kDefaultPatienceSeconds = 10;

// A COPY is sent in messages of the first size. It is cut into statements of the second, by whose
// coming and going other servers can tell that its sender is alive.
constexpr size_t kCopyMessageBytes = size_t{64} << 10;
constexpr size_t kCopyStatementBytes = size_t{8} << 20;

template <typename T>
void AppendBytesOf(T value, std::string& to) {
  to.append(reinterpret_cast<const char*>(&value), sizeof value);
}

absl::Status Ignore(const Row& /*row*/) { return absl::OkStatus(); }

std::string OneLine(const char* text) {
  return absl::StrJoin(
      absl::StrSplit(text == nullptr ? "" : text, absl::ByAnyChar(" \t\n"), absl::SkipEmpty()),
      " ");
}

// By the classes of SQLSTATE. An error without one is libpq's own, about the connection.
absl::Status Failure(const PGresult* result) {
  const char* state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
  if (state == nullptr) return absl::UnavailableError(OneLine(PQresultErrorMessage(result)));
  const auto among = [&](std::initializer_list<absl::string_view> starts) {
    return std::ranges::any_of(starts, [&](auto start) { return absl::StartsWith(state, start); });
  };
  absl::StatusCode code = absl::StatusCode::kFailedPrecondition;
  if (among({"08", "25", "40", "53", "57", "58"})) code = absl::StatusCode::kUnavailable;
  if (among({"53100", "54"})) code = absl::StatusCode::kResourceExhausted;
  if (among({"55P03"})) code = absl::StatusCode::kAborted;
  if (among({"XX"})) code = absl::StatusCode::kDataLoss;
  return {code, absl::StrCat("PostgreSQL says: ",
                             OneLine(PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY)))};
}

template <typename Call>
auto WithSettings(const Address& address, Call call) {
  std::vector<const char*> keywords;
  std::vector<const char*> values;
  for (const auto& [keyword, value] : address.settings) {
    keywords.push_back(keyword.c_str());
    values.push_back(value.c_str());
  }
  keywords.push_back(nullptr);
  values.push_back(nullptr);
  return call(keywords.data(), values.data(), /*expand_dbname=*/0);
}

// libpq would take part of a password with a bare '@' or '/' for a host or a port, and quote it.
bool HasStrayAt(absl::string_view url) {
  const size_t scheme = url.find("://");
  if (scheme == absl::string_view::npos || url.find('=') < scheme) return false;
  url.remove_prefix(scheme + 3);
  const size_t last = url.rfind('@');
  return last != absl::string_view::npos && url.find_first_of("@/?") != last;
}

}  // namespace

absl::StatusOr<Address> Address::Parse(const std::string& url) {
  using Options = std::unique_ptr<PQconninfoOption, void (*)(PQconninfoOption*)>;
  const Options given(PQconninfoParse(url.c_str(), nullptr), PQconninfoFree);
  Address address;
  std::map<std::string, std::string>& settings = address.settings;
  for (const PQconninfoOption* it = given.get(); it != nullptr && it->keyword != nullptr; ++it) {
    if (it->val != nullptr) settings[it->keyword] = it->val;
  }
  const auto port = settings.find("port");
  if (!given || HasStrayAt(url) ||
      (port != settings.end() && port->second.find_first_not_of("0123456789,") != url.npos)) {
    return absl::InvalidArgumentError(
        "--database is not a URL that libpq can read, and is not shown here since it may hold a "
        "password; write postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTION=VALUE, with %40 for "
        "each other '@', and %2F, %3F and %25 for any '/', '?' and '%' in the password");
  }

  const Options inherited(PQconndefaults(), PQconninfoFree);
  for (const auto* it = inherited.get(); it != nullptr && it->keyword != nullptr; ++it) {
    if (it->val != nullptr && absl::string_view(it->keyword) == "connect_timeout") {
      settings.emplace(it->keyword, it->val);
    }
  }
  int seconds = 0;
  if (!absl::SimpleAtoi(settings["connect_timeout"], &seconds) || seconds <= 0) {
    seconds = kDefaultPatienceSeconds;
  }
  address.patience = std::chrono::seconds(std::clamp(seconds, 2, 3600));  // libpq's least is 2
  settings["connect_timeout"] = absl::StrCat(address.patience.count());
  // A standby may lack acknowledged writes.
  settings["target_session_attrs"] = "read-write";
  settings["client_encoding"] = "UTF8";
  settings.insert({{"fallback_application_name", "vecreduce"},
                   {"keepalives_idle", "10"},
                   {"keepalives_interval", "5"},
                   {"keepalives_count", "3"}});
  return address;
}

Value::Value(int64_t integer) : Value(static_cast<uint64_t>(integer)) {}
Value::Value(uint64_t integer) : type_(kBigint) { AppendBytesOf(htobe64(integer), own_); }
Value::Value(const std::string& text) : type_(kText), borrowed_(text) {}
Value::Value(std::span<const std::byte> bytes)
    : type_(kBytea), borrowed_(reinterpret_cast<const char*>(bytes.data()), bytes.size()) {}

Value::Value(std::span<const int64_t> integers) : type_(kBigints) {
  // Dimensions, whether there are nulls, the elements' type, the length and the first index.
  for (const uint32_t word : {1U, 0U, kBigint, static_cast<uint32_t>(integers.size()), 1U}) {
    AppendBytesOf(htobe32(word), own_);
  }
  for (const int64_t integer : integers) {
    AppendBytesOf(htobe32(sizeof integer), own_);
    AppendBytesOf(htobe64(integer), own_);
  }
}

std::span<const std::byte> Row::Bytes(int column) const {
  return {reinterpret_cast<const std::byte*>(PQgetvalue(result_, 0, column)),
          static_cast<size_t>(PQgetlength(result_, 0, column))};
}

int64_t Row::Integer(int column) const {
  uint64_t integer = 0;
  const std::span<const std::byte> bytes = Bytes(column);
  if (bytes.size() == sizeof integer) std::memcpy(&integer, bytes.data(), sizeof integer);
  return static_cast<int64_t>(be64toh(integer));
}

std::string Row::Text(int column) const {
  return {PQgetvalue(result_, 0, column), Bytes(column).size()};
}

Connection::Connection(const Address& address) : address_(address), session_(nullptr, PQfinish) {}

bool Connection::Listens() const { return WithSettings(address_, PQpingParams) == PQPING_OK; }

absl::Status Connection::Lost() const {
  return absl::UnavailableError(OneLine(PQerrorMessage(session_.get())));
}

absl::Status Connection::Connect() {
  silences_ = *address_.silences;
  session_.reset(WithSettings(address_, PQconnectdbParams));
  return Exchange([&] {
    if (PQstatus(session_.get()) != CONNECTION_OK || PQsetnonblocking(session_.get(), 1) != 0) {
      return Lost();
    }
    PQsetNoticeProcessor(session_.get(), [](void*, const char*) {}, nullptr);
    return absl::OkStatus();
  });
}

absl::Status Connection::Exchange(absl::FunctionRef<absl::Status()> exchange) {
  if (!open()) return absl::UnavailableError("the connection to PostgreSQL was lost");
  absl::Status status = exchange();
  if (!status.ok()) Close();
  return status;
}

// A session that has stood idle may have died unnoticed.
absl::Status Connection::Connected(absl::FunctionRef<absl::Status()> exchange) {
  if (open() && silences_ == *address_.silences) {
    absl::Status status = exchange();
    if (!absl::IsUnavailable(status)) return status;
  }
  VR_RETURN_IF_ERROR(Connect());
  return exchange();
}

absl::Status Connection::Await(bool writing) {
  pollfd socket{PQsocket(session_.get()), static_cast<int16_t>(POLLIN | (writing ? POLLOUT : 0))};
  if (socket.fd < 0) return Lost();
  const auto milliseconds = std::chrono::milliseconds(address_.patience).count();
  int ready = 0;
  do {
    ready = poll(&socket, 1, static_cast<int>(milliseconds));
  } while (ready < 0 && errno == EINTR);
  if (ready <= 0) {
    ++*address_.silences;
    return absl::UnavailableError(
        absl::StrCat("PostgreSQL was silent for ", address_.patience.count(), " s"));
  }
  return PQconsumeInput(session_.get()) == 1 ? absl::OkStatus() : Lost();
}

// `sent` is what libpq returned on being given something to send.
absl::Status Connection::Flush(int sent) {
  if (sent != 1) return Lost();
  for (int left = 0; (left = PQflush(session_.get())) != 0;) {
    VR_RETURN_IF_ERROR(left < 0 ? Lost() : Await(/*writing=*/true));
  }
  return absl::OkStatus();
}

// Null after the last.
absl::StatusOr<Connection::Result> Connection::Next() {
  while (PQisBusy(session_.get()) == 1) VR_RETURN_IF_ERROR(Await(/*writing=*/false));
  Result result(PQgetResult(session_.get()), PQclear);
  if (result && PQresultStatus(result.get()) == PGRES_FATAL_ERROR) return Failure(result.get());
  return result;
}

absl::Status Connection::Drain(RowReader sink) {
  while (true) {
    VR_ASSIGN_OR_RETURN(const Result result, Next());
    if (!result) return absl::OkStatus();
    if (PQresultStatus(result.get()) != PGRES_SINGLE_TUPLE) continue;
    VR_RETURN_IF_ERROR(sink(Row(result.get())));
  }
}

absl::Status Connection::Begin(const std::string& sql) {
  return Connected([&] {
    return Exchange([&] {
      VR_RETURN_IF_ERROR(Flush(PQsendQuery(session_.get(), sql.c_str())));
      return Drain(Ignore);
    });
  });
}

absl::Status Connection::Ask(const std::string& sql, RowReader sink) {
  return Connected([&] { return Run(sql, {}, sink); });
}

absl::Status Connection::Run(const std::string& sql, Values parameters, RowReader sink) {
  std::vector<Oid> types;
  std::vector<const char*> values;
  std::vector<int> lengths;
  for (const Value& value : parameters) {
    types.push_back(value.type());
    values.push_back(value.bytes().data());
    lengths.push_back(static_cast<int>(value.bytes().size()));
  }
  const std::vector<int> formats(parameters.size(), kBinary);
  return Exchange([&] {
    const int sent =
        PQsendQueryParams(session_.get(), sql.c_str(), static_cast<int>(parameters.size()),
                          types.data(), values.data(), lengths.data(), formats.data(), kBinary);
    PQsetSingleRowMode(session_.get());
    VR_RETURN_IF_ERROR(Flush(sent));
    return Drain(sink);
  });
}

absl::Status Connection::Run(const std::string& sql, Values parameters) {
  return Run(sql, parameters, Ignore);
}

absl::StatusOr<int64_t> Connection::Integer(const std::string& sql, Values parameters) {
  int64_t integer = 0;
  VR_RETURN_IF_ERROR(Run(sql, parameters, [&](const Row& row) {
    integer = row.Integer(0);
    return absl::OkStatus();
  }));
  return integer;
}

absl::Status Connection::Copy(const std::string& target,
                              absl::FunctionRef<absl::Status(AddRow)> source) {
  using namespace std::string_view_literals;
  const std::string sql = "COPY " + target + " FROM STDIN (FORMAT binary)";
  std::string message;
  size_t statement_bytes = 0;  // 0: none is open
  const auto send = [&] {
    const int sent =
        PQputCopyData(session_.get(), message.data(), static_cast<int>(message.size()));
    message.clear();
    return Flush(sent);
  };
  const auto end_statement = [&] {
    statement_bytes = 0;
    AppendBytesOf(int16_t{-1}, message);
    VR_RETURN_IF_ERROR(send());
    VR_RETURN_IF_ERROR(Flush(PQputCopyEnd(session_.get(), nullptr)));
    return Drain(Ignore);
  };
  const auto add = [&](Values fields) {
    if (statement_bytes == 0) {
      VR_RETURN_IF_ERROR(Flush(PQsendQuery(session_.get(), sql.c_str())));
      VR_RETURN_IF_ERROR(Next().status());
      message = "PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0"sv;  // no flags and no extension
    }
    const size_t before = message.size();
    AppendBytesOf(htobe16(fields.size()), message);
    for (const Value& field : fields) {
      AppendBytesOf(htobe32(field.bytes().size()), message);
      message.append(field.bytes().data(), field.bytes().size());
    }
    statement_bytes += message.size() - before;
    if (statement_bytes >= kCopyStatementBytes) return end_statement();
    return message.size() >= kCopyMessageBytes ? send() : absl::OkStatus();
  };
  return Exchange([&] {
    VR_RETURN_IF_ERROR(source(add));
    return statement_bytes > 0 ? end_statement() : absl::OkStatus();
  });
}

}  // namespace vecreduce::store::postgres
