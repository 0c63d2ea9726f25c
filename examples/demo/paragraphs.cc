#include "examples/demo/paragraphs.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cwctype>
#include <filesystem>
#include <fstream>
#include <set>
#include <unordered_map>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status_macros.h"

namespace vecreduce::demo {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::vector<fs::path>> ListFiles(const std::vector<std::string>& paths) {
  std::vector<fs::path> files;
  for (const std::string& path : paths) {
    std::error_code error;
    if (!fs::is_directory(path, error)) {
      files.emplace_back(path);
      continue;
    }
    std::set<std::pair<bool, fs::path>> inside;  // links last, so that files keep their own names
    for (const auto& entry : fs::directory_iterator(path, error)) {
      std::error_code dangling;
      if (entry.is_regular_file(dangling) && !entry.path().filename().string().starts_with('.')) {
        inside.emplace(entry.is_symlink(), entry.path());
      }
    }
    if (error) return absl::ErrnoToStatus(error.value(), "cannot read " + path);
    for (const auto& [is_link, file] : inside) files.push_back(file);
  }
  return files;
}

bool IsBlank(wchar_t c) {
  return std::iswspace(c) != 0 || std::iswcntrl(c) != 0 || c == L'\u00a0' || c == L'\ufeff';
}

// An accent may be stored as a mark of its own, after its letter.
bool IsInWord(wchar_t c) { return std::iswalnum(c) != 0 || (c >= L'\u0300' && c <= L'\u036f'); }

class Reader {
 public:
  absl::Status Read(const fs::path& path) {
    std::error_code error;
    const fs::path real = fs::canonical(path, error);  // a pipe has none
    if (!error && !seen_files_.insert(real).second) return absl::OkStatus();
    VR_ASSIGN_OR_RETURN(const std::string bytes, Load(path));
    ++library_.files;
    int number = 0;
    const std::string text = absl::StrReplaceAll(bytes, {{"\r\n", "\n"}, {"\r", "\n"}});
    for (const auto line : absl::StrSplit(text, '\n')) {
      const std::string place = absl::StrCat(path.string(), ":", ++number);
      VR_RETURN_IF_ERROR(AddLine(std::string(line), place));
    }
    return EndParagraph();
  }

  Library Finish() && { return std::move(library_); }

 private:
  absl::StatusOr<std::string> Load(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    if (!file) return absl::ErrnoToStatus(errno, "cannot read " + path.string());
    std::string bytes;
    for (char c = 0; file.get(c); bytes += c) {
      if (++bytes_read_ > kMaxTextBytes) {
        return absl::ResourceExhaustedError(absl::StrCat(
            path.string(), " takes the text past the demo's ", kMaxTextBytes >> 20, " MiB"));
      }
    }
    return bytes;
  }

  absl::Status AddLine(const std::string& bytes, const std::string& place) {
    std::wstring line(bytes.size(), L'\0');
    const size_t length = std::mbstowcs(line.data(), bytes.c_str(), line.size());
    if (length == static_cast<size_t>(-1) || absl::StrContains(bytes, '\0')) {
      return absl::InvalidArgumentError(place + " is not UTF-8 text; save the file as UTF-8");
    }
    line.resize(length);
    if (std::ranges::all_of(line, IsBlank)) return EndParagraph();
    std::wstring& text = open_.text;
    if (text.empty()) open_.place = place;
    for (const wchar_t c : line + L' ') {
      if (!IsBlank(c)) {
        text += c;
      } else if (!text.empty() && text.back() != L' ') {
        text += L' ';
      }
    }
    return absl::OkStatus();
  }

  // The text ends in a space, which ends its last word.
  void FindWords(Paragraph& paragraph) {
    std::wstring word;
    for (size_t i = 0; i < paragraph.text.size(); ++i) {
      if (const wchar_t c = paragraph.text[i]; IsInWord(c)) {
        word += static_cast<wchar_t>(std::towlower(c));
      } else if (!word.empty()) {
        const auto [entry, added] = numbers_.try_emplace(word, numbers_.size());
        if (added) library_.vocabulary.push_back(word);
        paragraph.words.push_back(entry->second);
        paragraph.starts.push_back(i - word.size());
        word.clear();
      }
    }
  }

  absl::Status EndParagraph() {
    Paragraph paragraph = std::exchange(open_, {});
    FindWords(paragraph);
    if (paragraph.words.size() < kMinWords) return absl::OkStatus();
    if (!seen_paragraphs_.insert(paragraph.words).second) {
      ++library_.repeats;
      return absl::OkStatus();
    }
    if (library_.paragraphs.size() == kMaxParagraphs) {
      return absl::ResourceExhaustedError(
          absl::StrCat(paragraph.place, " is past the demo's ", kMaxParagraphs, " paragraphs"));
    }
    paragraph.text.pop_back();
    library_.paragraphs.push_back(std::move(paragraph));
    return absl::OkStatus();
  }

  Library library_;
  Paragraph open_;
  uintmax_t bytes_read_ = 0;
  std::unordered_map<std::wstring, int32_t> numbers_;
  std::set<fs::path> seen_files_;
  std::set<std::vector<int32_t>> seen_paragraphs_;
};

}  // namespace

absl::StatusOr<Library> ReadLibrary(const std::vector<std::string>& paths) {
  VR_ASSIGN_OR_RETURN(const std::vector<fs::path> files, ListFiles(paths));
  Reader reader;
  for (const fs::path& file : files) VR_RETURN_IF_ERROR(reader.Read(file));
  Library library = std::move(reader).Finish();
  if (library.paragraphs.size() >= 2) return library;
  return absl::InvalidArgumentError(
      absl::StrCat("found ", library.paragraphs.size(), " distinct paragraphs of ", kMinWords,
                   " words or more, and need two; blank lines separate paragraphs"));
}

std::string ToUtf8(const std::wstring& text) {
  std::string bytes(text.size() * MB_CUR_MAX, '\0');
  bytes.resize(std::wcstombs(bytes.data(), text.c_str(), bytes.size()));
  return bytes;
}

}  // namespace vecreduce::demo
