#include "server/service/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace vecreduce::service {
namespace {

std::array<uint8_t, 32> Digest(absl::string_view token) {
  std::array<uint8_t, 32> digest{};
  SHA256(reinterpret_cast<const uint8_t*>(token.data()), token.size(), digest.data());
  return digest;
}

Access AccessNamed(absl::string_view word) {
  if (absl::EqualsIgnoreCase(word, "read")) return Access::kRead;
  return absl::EqualsIgnoreCase(word, "write") ? Access::kWrite : Access::kNone;
}

// The words before any comment.
std::vector<absl::string_view> WordsOf(absl::string_view line) {
  std::vector<absl::string_view> words =
      absl::StrSplit(line, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  words.erase(std::ranges::find_if(words, [](absl::string_view word) { return word[0] == '#'; }),
              words.end());
  return words;
}

}  // namespace

absl::StatusOr<Tokens> Tokens::FromText(absl::string_view text) {
  const std::string lines =
      absl::StrReplaceAll(absl::StripPrefix(text, "\xEF\xBB\xBF"), {{"\r\n", "\n"}, {"\r", "\n"}});
  Tokens tokens;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    const auto refuse = [&](absl::string_view why) {
      return absl::InvalidArgumentError(absl::StrCat("line ", number, " ", why));
    };
    const std::vector<absl::string_view> words = WordsOf(line);
    if (words.empty()) continue;
    for (const absl::string_view word : words) {
      if (!std::ranges::all_of(word, absl::ascii_isgraph)) {
        return refuse(
            "has a character other than printable ASCII; save the file as UTF-8, with "
            "plain spaces");
      }
    }
    if (words.size() != 2 || AccessNamed(words[1]) == Access::kNone) {
      return refuse("is not `TOKEN read` or `TOKEN write`");
    }
    const Entry entry{Digest(words[0]), AccessNamed(words[1])};
    for (const Entry& earlier : tokens.entries_) {
      if (earlier.digest == entry.digest && earlier.access != entry.access) {
        return refuse("gives an earlier line's token other rights; list each token once");
      }
    }
    tokens.entries_.push_back(entry);
  }
  if (tokens.entries_.empty()) {
    return absl::InvalidArgumentError(
        "has no tokens; write lines of `TOKEN read` or `TOKEN write`");
  }
  return tokens;
}

Access Tokens::Check(absl::string_view header) const {
  constexpr absl::string_view kScheme = "bearer ";
  if (!absl::StartsWithIgnoreCase(header, kScheme)) return Access::kNone;
  const auto digest = Digest(absl::StripAsciiWhitespace(header.substr(kScheme.size())));
  unsigned access = 0;
  for (const Entry& entry : entries_) {
    const bool equal = CRYPTO_memcmp(digest.data(), entry.digest.data(), digest.size()) == 0;
    access |= static_cast<unsigned>(equal) * static_cast<unsigned>(entry.access);
  }
  return static_cast<Access>(access);
}

}  // namespace vecreduce::service
