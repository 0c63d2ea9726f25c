// Any bytes as a .npy file. One that is accepted must yield as many bytes as its shape says, and
// the same ones however they are sliced.
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/store/npy.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace vecreduce::store {
namespace {

std::vector<std::byte> Elements(const NpyArray& array, size_t slice_bytes) {
  std::vector<std::byte> elements;
  ReadNpy(array, slice_bytes, [&](std::span<const std::byte> slice) {
    elements.insert(elements.end(), slice.begin(), slice.end());
  });
  return elements;
}

// Gives the fuzzer somewhere to start from. Its dimensions may be huge if one of them is 0.
std::string WellFormedFile(std::mt19937_64& random) {
  constexpr std::array kTypes = {"f2", "f4", "f8", "i1", "i4", "i8", "u1", "b1"};
  const char* type = kTypes[random() % kTypes.size()];
  const bool empty = random() % 8 == 0;
  uint64_t bytes = empty ? 0 : type[1] - '0';
  std::string shape = empty ? "0, " : "";
  for (uint64_t rank = random() % 5; rank > 0; --rank) {
    const uint64_t size = empty ? random() >> (random() % 64) : 1 + (random() % 4);
    shape = random() % 2 == 0 ? absl::StrCat(shape, size, ", ") : absl::StrCat(size, ", ", shape);
    bytes *= size;
  }
  const std::string header =
      absl::StrCat("{'descr': '", random() % 2 == 0 ? "<" : ">", type,
                   "', 'fortran_order': ", random() % 2 == 0 ? "True" : "False", ", 'shape': (",
                   shape, "), }\n");
  const auto version = static_cast<char>(1 + (random() % 3));
  std::string file = {
      '\x93', 'N', 'U', 'M', 'P', 'Y', version, 0, static_cast<char>(header.size())};
  file.append(version == 1 ? 1 : 3, 0).append(header);
  for (; bytes > 0; --bytes) file.push_back(static_cast<char>(random()));
  return file;
}

}  // namespace
}  // namespace vecreduce::store

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using vecreduce::store::Elements;
  const auto array = vecreduce::store::ParseNpy(std::as_bytes(std::span(data, size)));
  if (!array.ok()) return 0;
  const std::vector<std::byte> whole = Elements(*array, 1 << 20);
  if (std::ssize(whole) != vecreduce::ElementsOf(array->shape) * SizeOf(array->dtype) ||
      whole != Elements(*array, 24)) {
    std::abort();
  }
  return 0;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  if (seed % 16 != 0) return LLVMFuzzerMutate(data, size, max_size);
  std::mt19937_64 random(seed);
  const std::string file = vecreduce::store::WellFormedFile(random).substr(0, max_size);
  std::ranges::copy(file, data);
  return file.size();
}
