#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "base/dtype.h"
#include "base/shape.h"
#include "server/store/pin.h"

namespace vecreduce::table {
struct Column;
struct View;
}  // namespace vecreduce::table

namespace vecreduce::ops {

// Whether row-major and column-major order differ for `shape`.
inline bool OrderMatters(const Shape& shape) {
  int long_axes = 0;
  for (const int64_t size : shape) long_axes += size > 1 ? 1 : 0;
  return long_axes > 1 && ElementsOf(shape) > 0;
}

// An input of a call, sent with it or resident.
struct Operand {
  std::string field;  // for messages, such as "along.offsets"
  DType dtype = DType::kFloat32;
  Shape shape;                // as the call sees it, after `take`; never empty
  bool column_major = false;  // only where OrderMatters

  // Sent elements, in `dtype`. They lie in the request, which outlives the job, or in `converted`.
  std::span<const std::byte> sent;
  std::shared_ptr<const std::byte[]> converted;

  // Or a resident tensor.
  store::Pin resident;
  uint64_t version = 0;  // that it must be at, unless 0

  std::shared_ptr<const Operand> take;  // which rows of either

  // Of a table's column, whose values are `resident`. Unless the view has all their rows, `take` is
  // the list of those that it has: an operand with a `view` and no `column`. The job owns the view.
  const table::Column* column = nullptr;
  table::View* view = nullptr;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t elements() const { return ElementsOf(shape); }
  int64_t bytes() const { return elements() * SizeOf(dtype); }

  // The same memory, with the axes in reverse order.
  Operand Transposed() const {
    Operand transposed = *this;
    transposed.shape.assign(shape.rbegin(), shape.rend());
    transposed.column_major = !column_major && OrderMatters(shape);
    return transposed;
  }
};

}  // namespace vecreduce::ops
