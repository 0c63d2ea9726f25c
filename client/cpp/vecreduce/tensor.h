// Builds tensors for requests and reads the tensors of replies.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <ranges>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "vecreduce/v1/tensor.pb.h"

namespace vecreduce::client {

// The dtype of each C++ element type. Specialize it for a 16-bit float type of your own.
template <typename T>
inline constexpr v1::DataType kDataTypeOf = v1::DATA_TYPE_UNSPECIFIED;
template <>
inline constexpr v1::DataType kDataTypeOf<float> = v1::DATA_TYPE_FLOAT32;
template <>
inline constexpr v1::DataType kDataTypeOf<double> = v1::DATA_TYPE_FLOAT64;
template <>
inline constexpr v1::DataType kDataTypeOf<int32_t> = v1::DATA_TYPE_INT32;
template <>
inline constexpr v1::DataType kDataTypeOf<int64_t> = v1::DATA_TYPE_INT64;
template <>
inline constexpr v1::DataType kDataTypeOf<uint8_t> = v1::DATA_TYPE_UINT8;
template <>
inline constexpr v1::DataType kDataTypeOf<int8_t> = v1::DATA_TYPE_INT8;

template <typename T>
concept Element = (kDataTypeOf<T> != v1::DATA_TYPE_UNSPECIFIED);

// A std::vector, std::array, std::span or C array of elements.
template <typename Range>
concept Elements = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
                   Element<std::ranges::range_value_t<Range>>;

// An array in the caller's memory, which must outlive the view.
struct TensorView {
  v1::DataType dtype = v1::DATA_TYPE_UNSPECIFIED;
  std::vector<int64_t> shape;  // empty: one dimension
  std::span<const std::byte> bytes;
  bool column_major = false;
};

template <Elements Range>
// NOLINTNEXTLINE(performance-unnecessary-value-param): `shape` is moved
TensorView View(const Range& elements, std::vector<int64_t> shape = {}) {
  return {.dtype = kDataTypeOf<std::ranges::range_value_t<Range>>,
          .shape = std::move(shape),
          .bytes = std::as_bytes(std::span(elements))};
}

// Copies elements into a tensor. A shape that does not fit them is reported by the call it goes to.
//
//   MakeTensor(embeddings, {rows, 768})
//   MakeTensor({3.0F, 4.0F})
v1::Tensor MakeTensor(const TensorView& view);

template <Elements Range>
v1::Tensor MakeTensor(const Range& elements, std::vector<int64_t> shape = {}) {
  return MakeTensor(View(elements, std::move(shape)));
}

template <Element T>
v1::Tensor MakeTensor(std::initializer_list<T> elements, std::vector<int64_t> shape = {}) {
  return MakeTensor(View(elements, std::move(shape)));
}

// A tensor that the server holds, or only some of its rows. It goes wherever a sent one does.
v1::Tensor Resident(std::string name);
v1::Tensor Resident(std::string name, std::span<const int64_t> take);

// Only the very contents that Put or List described. A call fails with ABORTED once they have
// changed, and so does one to a server that has another tensor of that name.
v1::Tensor ResidentAsOf(const v1::TensorInfo& info);

// The same elements as `dtype`: the way to make FLOAT16 and BFLOAT16 tensors. Floats round to
// nearest. A value that an integer dtype cannot hold, or that would become infinite, is refused.
absl::StatusOr<v1::Tensor> Convert(const TensorView& view, v1::DataType dtype);

// The elements of `tensor` as they lie in it: a list is viewed as the list's own type.
// Fails for a tensor whose elements stayed on the server.
absl::StatusOr<TensorView> ViewOf(const v1::Tensor& tensor);

// Bytes in one element; 0 for a dtype that this library does not know.
int ElementSize(v1::DataType dtype);

// The number of elements in `view`, after checking that its dtype, shape and bytes agree.
absl::StatusOr<int64_t> CountElements(const TensorView& view);

namespace internal {
// `view` has been checked, and `out` has room for its elements as `dtype`.
absl::Status ConvertInto(const TensorView& view, v1::DataType dtype, void* out);
}  // namespace internal

// The elements of a reply's tensor, raw or in a list, converted to T by the rules of Convert.
template <Element T>
absl::StatusOr<std::vector<T>> ToVector(const v1::Tensor& tensor) {
  const absl::StatusOr<TensorView> view = ViewOf(tensor);
  if (!view.ok()) return view.status();
  std::vector<T> elements(view->bytes.size() / ElementSize(view->dtype));
  absl::Status status = internal::ConvertInto(*view, kDataTypeOf<T>, elements.data());
  if (!status.ok()) return status;
  return elements;
}

}  // namespace vecreduce::client
