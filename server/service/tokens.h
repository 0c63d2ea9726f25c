// The bearer tokens of --token_file.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace vecreduce::service {

enum class Access : uint8_t { kNone = 0, kRead = 1, kWrite = 3 };

class Tokens {
 public:
  // Lines of `TOKEN read` or `TOKEN write`. An error names a line by number and never quotes it.
  static absl::StatusOr<Tokens> FromText(absl::string_view text);

  // What the value of an `authorization` header allows. The time taken says nothing about the
  // tokens: digests are compared, all of them and in full.
  Access Check(absl::string_view header) const;

 private:
  struct Entry {
    std::array<uint8_t, 32> digest;
    Access access;
  };

  std::vector<Entry> entries_;
};

}  // namespace vecreduce::service
