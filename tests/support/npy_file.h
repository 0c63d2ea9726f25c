#pragma once

#include <string>
#include <vector>

namespace vecreduce::test {

template <typename T>
std::string BytesOf(const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const char*>(values.data());
  return {bytes, bytes + values.size() * sizeof(T)};
}

inline std::string NpyWithHeader(std::string header, const std::string& elements, int version = 1) {
  const size_t length_bytes = version == 1 ? 2 : 4;
  header.append(63 - (8 + length_bytes + header.size()) % 64, ' ') += '\n';
  std::string file = std::string("\x93NUMPY") + static_cast<char>(version) + '\0';
  for (size_t i = 0; i < length_bytes; ++i) file += static_cast<char>(header.size() >> (8 * i));
  return file + header + elements;
}

// As numpy.save writes it. `shape` is a Python tuple.
inline std::string NpyFile(const std::string& descr, const std::string& shape,
                           const std::string& elements, bool fortran_order = false,
                           int version = 1) {
  return NpyWithHeader("{'descr': '" + descr + "', 'fortran_order': " +
                           (fortran_order ? "True" : "False") + ", 'shape': " + shape + ", }",
                       elements, version);
}

}  // namespace vecreduce::test
