// Reads text files into paragraphs of words.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace vecreduce::demo {

// Shorter paragraphs are headings and the like, and are left out.
inline constexpr size_t kMinWords = 8;
inline constexpr size_t kMaxParagraphs = 10'000;
inline constexpr uintmax_t kMaxTextBytes = uintmax_t{16} << 20;

struct Paragraph {
  std::string place;           // FILE:LINE of its first appearance
  std::wstring text;           // on one line, without control characters
  std::vector<int32_t> words;  // numbered as in Library::vocabulary
  std::vector<size_t> starts;  // of each word in `text`
};

struct Library {
  std::vector<Paragraph> paragraphs;     // no two have the same sequence of words
  std::vector<std::wstring> vocabulary;  // in lower case
  int files = 0;
  int repeats = 0;  // paragraphs left out because an earlier one has the same words
};

// Reads UTF-8 files, and the files directly inside folders. Blank lines separate paragraphs. A file
// that is reached twice, as through a link, is read once. Needs a UTF-8 locale.
absl::StatusOr<Library> ReadLibrary(const std::vector<std::string>& paths);

std::string ToUtf8(const std::wstring& text);

}  // namespace vecreduce::demo
