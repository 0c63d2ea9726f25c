// Consecutive bytes that lie in several places, as gRPC receives them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace vecreduce {

using Fragment = std::span<const std::byte>;
using Fragments = std::span<const Fragment>;

inline size_t TotalSize(Fragments fragments) {
  size_t size = 0;
  for (const Fragment fragment : fragments) size += fragment.size();
  return size;
}

class FragmentReader {
 public:
  explicit FragmentReader(Fragments fragments) : later_(fragments) {}

  // Copies the next `size` bytes, which must exist.
  void Read(std::byte* to, size_t size) {
    while (size > 0) {
      if (current_.empty()) {
        current_ = later_.front();
        later_ = later_.subspan(1);
      }
      const size_t some = std::min(size, current_.size());
      to = std::copy_n(current_.data(), some, to);  // GCC 12's ranges::copy goes byte by byte
      current_ = current_.subspan(some);
      size -= some;
    }
  }

 private:
  Fragment current_;
  Fragments later_;
};

}  // namespace vecreduce
