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

// Not std::ranges::copy, which in GCC 12 moves one byte at a time.
inline void CopyFragment(Fragment from, std::byte* to) {
  std::copy_n(from.data(), from.size(), to);
}

class FragmentReader {
 public:
  explicit FragmentReader(Fragments fragments) : later_(fragments) {}

  // Copies the next `size` bytes, which must exist.
  void Read(std::byte* to, size_t size, void (*copy)(Fragment, std::byte*) = CopyFragment) {
    while (size > 0) {
      if (current_.empty()) {
        current_ = later_.front();
        later_ = later_.subspan(1);
      }
      const size_t some = std::min(size, current_.size());
      copy(current_.first(some), to);
      to += some;
      current_ = current_.subspan(some);
      size -= some;
    }
  }

 private:
  Fragment current_;
  Fragments later_;
};

}  // namespace vecreduce
