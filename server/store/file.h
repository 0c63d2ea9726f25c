#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace vecreduce::store {

// "`what`: No such file or directory"
inline absl::Status FileError(const std::string& what,
                              std::error_code error = {errno, std::generic_category()}) {
  return absl::FailedPreconditionError(what + ": " + error.message());
}

// A file or a folder, open for reading.
class File {
 public:
  static absl::StatusOr<File> Open(const std::string& path) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return FileError("cannot open " + path);
    return File(descriptor);
  }

  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int descriptor() const { return descriptor_; }

 private:
  explicit File(int descriptor) : descriptor_(descriptor) {}

  int descriptor_;
};

}  // namespace vecreduce::store
