#pragma once

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <string>
#include <system_error>

#include "absl/status/statusor.h"

namespace vecreduce::store {

// "`what`: No such file or directory"
inline absl::Status FileError(const std::string& what,
                              std::error_code error = {errno, std::generic_category()}) {
  return absl::FailedPreconditionError(what + ": " + error.message());
}

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

// A file or a folder, for reading.
inline absl::StatusOr<File> OpenFile(const std::string& path) {
  File file(fopen(path.c_str(), "re"), fclose);
  if (!file) return FileError("cannot open " + path);
  return file;
}

// All of a file that a flag names, such as a key. An error does not repeat the path.
inline absl::StatusOr<std::string> ReadSmallFile(const std::string& path) {
  constexpr size_t kMaxBytes = 4 << 20;
  const File file(fopen(path.c_str(), "re"), fclose);
  std::string text;
  std::array<char, 4096> block{};
  while (file && feof(file.get()) == 0 && ferror(file.get()) == 0) {
    text.append(block.data(), fread(block.data(), 1, block.size(), file.get()));
    if (text.size() > kMaxBytes) {
      return absl::InvalidArgumentError("larger than 4 MiB; is it the right file?");
    }
  }
  if (file && ferror(file.get()) == 0) return text;
  return absl::InvalidArgumentError(std::generic_category().message(errno));
}

}  // namespace vecreduce::store
