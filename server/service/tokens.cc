#include "server/service/tokens.h"

#include <openssl/sha.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <filesystem>
#include <span>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_macros.h"
#include "server/service/byte_count.h"
#include "server/store/file.h"
#include "server/store/namespaces.h"

namespace vecreduce::service {
namespace {

using Words = std::vector<absl::string_view>;

// Reading the file, and not asking for its time, also sees a rename and a swap of symbolic links.
constexpr std::chrono::milliseconds kPollPeriod{250};

constexpr absl::string_view kForm = "`TOKEN read`, `TOKEN write` or `TOKEN admin`";

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::string_view Bare(absl::string_view value) {
  absl::ConsumeSuffix(&value, ",");
  const bool quoted =
      value.size() > 1 && value.front() == value.back() && (value[0] == '"' || value[0] == '\'');
  return quoted ? value.substr(1, value.size() - 2) : value;
}

// Quotes count neither in the file nor in a header, so a token works however it was copied.
Digest DigestOf(absl::string_view written) {
  const absl::string_view token = Bare(written);
  Digest digest{};
  SHA256(reinterpret_cast<const uint8_t*>(token.data()), token.size(), digest.data());
  return digest;
}

Access AccessNamed(absl::string_view word) {
  if (absl::EqualsIgnoreCase(word, "read")) return Access::kRead;
  if (absl::EqualsIgnoreCase(word, "write")) return Access::kWrite;
  return absl::EqualsIgnoreCase(word, "admin") ? Access::kAdmin : Access::kNone;
}

// The words before any comment.
Words WordsOf(absl::string_view line) {
  Words words = absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  words.erase(std::ranges::find_if(words, [](absl::string_view word) { return word[0] == '#'; }),
              words.end());
  return words;
}

struct Line {
  Access access = Access::kNone;
  std::optional<std::string> space;  // as it is spelled
  std::optional<int64_t> quota;
};

absl::Status ReadSetting(absl::string_view spelled, absl::string_view value, Line& line) {
  const std::string key = absl::StrReplaceAll(absl::AsciiStrToLower(spelled), {{"-", "_"}});
  if (key != "namespace" && key != "max_bytes") {
    return Invalid("has a setting other than namespace= and max_bytes=");
  }
  if (key == "namespace" ? line.space.has_value() : line.quota.has_value()) {
    return Invalid("has ", key, "= twice");
  }
  if (key == "namespace") {
    line.space = std::string(value);
    if (store::CheckName(key, value).ok()) return absl::OkStatus();
    return Invalid(
        "has a namespace= that is not 1 to 128 letters, digits, '.', '_' and '-', with a letter or "
        "digit first");
  }
  line.quota = ParseByteCount(value);
  if (line.quota.value_or(0) > 0) return absl::OkStatus();
  return Invalid("has a max_bytes= that is no size above 0, such as 2GiB; omit it for no quota");
}

absl::StatusOr<Line> ReadLine(const Words& words) {
  for (const absl::string_view word : words) {
    if (std::ranges::all_of(word, absl::ascii_isgraph)) continue;
    return Invalid(
        "has a character other than printable ASCII; save the file as UTF-8, with plain spaces");
  }
  Line line{words.size() < 2 ? Access::kNone : AccessNamed(absl::StripSuffix(words[1], ","))};
  if (line.access == Access::kNone) return Invalid("does not begin with ", kForm);
  if (Bare(words[0]).empty()) return Invalid("has an empty token");

  // A value runs up to the word before the next "=", so "max_bytes = 2 GiB" is one setting.
  const std::string settings =
      absl::StrReplaceAll(absl::StrJoin(words.begin() + 2, words.end(), " "), {{"=", " = "}});
  const Words parts = absl::StrSplit(settings, ' ', absl::SkipEmpty());
  for (auto key = parts.begin(); key != parts.end();) {
    if (key + 1 == parts.end() || key[1] != "=") {
      return Invalid("has a word after its right that is not namespace=NAME or max_bytes=SIZE");
    }
    auto end = std::find(key + 2, parts.end(), "=");
    if (end != parts.end() && end != key + 2) --end;
    VR_RETURN_IF_ERROR(ReadSetting(*key, Bare(absl::StrJoin(key + 2, end, " ")), line));
    key = end;
  }
  return line;
}

}  // namespace

absl::StatusOr<TokenList> TokenList::FromText(absl::string_view text) {
  const std::string lines =
      absl::StrReplaceAll(absl::StripPrefix(text, "\xEF\xBB\xBF"), {{"\r\n", "\n"}, {"\r", "\n"}});
  TokenList list;
  std::map<std::string, std::string> spellings;
  const auto add = [&](const Words& words) -> absl::Status {
    VR_ASSIGN_OR_RETURN(const Line line, ReadLine(words));
    std::string space = absl::AsciiStrToLower(line.space.value_or(""));
    if (line.space && spellings.emplace(space, *line.space).first->second != *line.space) {
      return Invalid(
          "has a namespace that differs from an earlier line's only in letter case; spell it the "
          "same, or give it another name");
    }
    if (space == SpokenName("")) space.clear();
    const Rights rights{line.access, space};
    if (list.tokens.emplace(DigestOf(words[0]), rights).first->second != rights) {
      return Invalid("gives an earlier line's token other rights; list each token once");
    }
    std::set<int64_t>& quotas = list.quotas[space];
    if (line.quota) quotas.insert(*line.quota);
    return absl::OkStatus();
  };
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    const Words words = WordsOf(line);
    const absl::Status status = words.empty() ? absl::OkStatus() : add(words);
    if (!status.ok()) return Invalid("line ", number, " ", status.message());
  }
  if (list.tokens.empty()) return Invalid("has no tokens; write lines of ", kForm);
  return list;
}

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Open(const std::string& path) {
  absl::StatusOr<std::string> text = store::ReadSmallFile(path);
  absl::StatusOr<TokenList> list = text.ok() ? TokenList::FromText(*text) : text.status();
  if (!list.ok()) return Invalid("--token_file=", path, ": ", list.status().message());
  return absl::WrapUnique(new Tokens(path, *std::move(text), *std::move(list)));
}

Tokens::Tokens(std::string path, std::string text, TokenList list)
    : path_(std::move(path)),
      rereadable_([this] {
        std::error_code error;
        return std::filesystem::is_regular_file(path_, error);
      }()),
      adopted_(std::move(text)),
      list_(std::move(list)) {}

void Tokens::Enforce(store::Namespaces& namespaces, batch::Admission& admission,
                     metrics::Metrics& metrics) {
  const std::lock_guard lock(file_mutex_);
  namespaces_ = &namespaces;
  admission_ = &admission;
  metrics_ = &metrics;
  metrics.AddGauge("vecreduce_token_file_damaged",
                   "1 while --token_file cannot be used, and its earlier tokens hold.", {},
                   [damaged = damaged_] { return damaged->load(); });
  Apply();
  if (!rereadable_) return;
  watcher_.emplace([this] {
    const std::lock_guard polling(file_mutex_);
    Poll();
    return Clock::Steady().Now() + kPollPeriod;
  });
  watcher_->Wake();
}

Identity Tokens::Identify(absl::string_view header) const {
  constexpr absl::string_view kScheme = "bearer ";
  if (!absl::StartsWithIgnoreCase(header, kScheme)) return {Access::kNone};
  const absl::string_view token = absl::StripAsciiWhitespace(header.substr(kScheme.size()));
  const Digest digest = DigestOf(token);
  const std::shared_lock lock(holders_mutex_);
  const auto found = holders_.find(digest);
  if (found == holders_.end()) return {Access::kNone};
  const Holder& holder = found->second;
  Identity identity = {*holder.access, holder.access, holder.store, holder.store->number()};
  // Not the header as it came: gRPC ends the process if one that it sends is not printable.
  identity.authorization = absl::StrCat("Bearer ", token);
  return identity;
}

void Tokens::Reload() {
  if (!rereadable_) return spdlog::warn("--token_file={} is a pipe, and is read only once", path_);
  const std::lock_guard lock(file_mutex_);
  Adopt(store::ReadSmallFile(path_));
}

// A change counts once two polls agree. Half of a file that is being written would revoke the
// tokens in its other half, and half of a line might put a token in another namespace.
void Tokens::Poll() {
  const absl::StatusOr<std::string> text = store::ReadSmallFile(path_);
  if (std::exchange(seen_, text) == text && text != adopted_) Adopt(text);
  AddGauges();
}

void Tokens::Adopt(const absl::StatusOr<std::string>& text) {
  adopted_ = text;
  absl::StatusOr<TokenList> list = text.ok() ? TokenList::FromText(*text) : text.status();
  *damaged_ = !list.ok();
  if (!list.ok()) {
    return spdlog::error("keeping the earlier tokens, since --token_file={} cannot be used: {}",
                         path_, std::string(list.status().message()));
  }
  list_ = *std::move(list);
  Apply();
  spdlog::info("reloaded --token_file={}: tokens={} namespaces={}", path_, list_.tokens.size(),
               list_.quotas.size());
}

void Tokens::Apply() {
  for (const auto& [space, quotas] : list_.quotas) {
    const int64_t quota = quotas.empty() ? store::kUnlimited : *quotas.begin();
    namespaces_->Of(space).set_quota(quota);
    if (quotas.size() < 2) continue;
    spdlog::warn("the lines of the namespace {} differ in max_bytes, so the least counts: {}",
                 std::string(SpokenName(space)), quota);
  }
  admission_->SetSeveralNamespaces(list_.quotas.size() > 1);
  AddGauges();

  std::map<Digest, Holder> holders;
  for (const auto& [digest, rights] : list_.tokens) {
    holders[digest].store = &namespaces_->Of(rights.space);
  }
  const std::lock_guard lock(holders_mutex_);
  for (const auto& [digest, old] : holders_) {
    const auto kept = holders.find(digest);
    if (kept != holders.end() && kept->second.store == old.store) {
      kept->second.access = old.access;
    } else {
      *old.access = Access::kNone;
    }
  }
  for (auto& [digest, holder] : holders) {
    if (!holder.access) holder.access = std::make_shared<std::atomic<Access>>();
    *holder.access = list_.tokens.at(digest).access;
  }
  holders_.swap(holders);
}

// Also for namespaces that have data and no token.
void Tokens::AddGauges() {
  for (const store::Store* store : namespaces_->All()) {
    if (!gauged_.insert(store).second) continue;
    const metrics::Metrics::Labels labels = {{"space", std::string(SpokenName(store->name()))}};
    metrics_->AddGauge("vecreduce_namespace_bytes", "Resident memory of each namespace.", labels,
                       [store] { return store->resident_bytes(); });
    metrics_->AddGauge("vecreduce_namespace_limit_bytes",
                       "Its quota, or --max_resident_bytes if that is less.", labels,
                       [store] { return std::min(store->quota(), store->max_resident_bytes()); });
  }
}

}  // namespace vecreduce::service
