// NumPy's .npy format, versions 1 to 3. Any bytes at all are safe to pass.
#pragma once

#include <cstddef>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "base/dtype.h"
#include "base/shape.h"

namespace vecreduce::store {

struct NpyArray {
  DType dtype;
  Shape shape;  // a scalar is [1]
  bool big_endian = false;
  bool fortran_order = false;
  std::span<const std::byte> elements;  // within the file
};

// Checks a whole file, reading only its header. Errors give the cause, without the file's name.
absl::StatusOr<NpyArray> ParseNpy(std::span<const std::byte> file);

// Passes the elements to `sink`, row-major and little-endian, in slices of about `slice_bytes`.
// A slice in Fortran order is at least one row.
void ReadNpy(const NpyArray& array, size_t slice_bytes,
             absl::FunctionRef<void(std::span<const std::byte>)> sink);

}  // namespace vecreduce::store
