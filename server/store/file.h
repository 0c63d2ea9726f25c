#pragma once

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

}  // namespace vecreduce::store
