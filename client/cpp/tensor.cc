#include "vecreduce/tensor.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/dtype.h"
#include "base/status_macros.h"

namespace vecreduce::client {
namespace {

static_assert(std::endian::native == std::endian::little, "tensors travel little-endian");

// Whether `value` can become a To without turning into another number than its rounding.
template <typename To, typename From>
bool Fits(From value) {
  if constexpr (!std::is_integral_v<To>) {
    return !std::isinf(Cast<double>(Cast<To>(value))) || std::isinf(Cast<double>(value));
  } else if constexpr (std::is_integral_v<From>) {
    return std::in_range<To>(value);
  } else {
    const auto wide = Cast<double>(value);
    return wide == std::trunc(wide) &&
           wide >= static_cast<double>(std::numeric_limits<To>::min()) &&
           wide < std::ldexp(1.0, std::numeric_limits<To>::digits);
  }
}

[[gnu::cold]] absl::Status DoesNotFit(size_t index, double value, DType dtype) {
  return absl::InvalidArgumentError(
      absl::StrFormat("element %d is %.17g, which %s cannot hold", index, value, NameOf(dtype)));
}

template <typename To, typename From>
absl::Status ConvertElements(std::span<const std::byte> in, DType dtype, std::byte* out) {
  for (size_t i = 0; i < in.size() / sizeof(From); ++i) {
    From value;  // copied, since the bytes of a message may lie at any address
    std::memcpy(&value, in.data() + (i * sizeof(From)), sizeof(From));
    if (!Fits<To>(value)) return DoesNotFit(i, Cast<double>(value), dtype);
    const To converted = Cast<To>(value);
    std::memcpy(out + (i * sizeof(To)), &converted, sizeof(To));
  }
  return absl::OkStatus();
}

absl::Status CheckKnown(v1::DataType dtype) {
  if (ElementSize(dtype) > 0) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "dtype is %d; choose one such as DATA_TYPE_FLOAT32", static_cast<int>(dtype)));
}

// Everything but the elements.
v1::Tensor Describe(const TensorView& view, v1::DataType dtype) {
  v1::Tensor tensor;
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Add(view.shape.begin(), view.shape.end());
  tensor.set_column_major(view.column_major);
  return tensor;
}

template <typename List>
TensorView ViewOfList(const List& list) {
  return View(std::span(list.data(), list.size()));
}

TensorView ViewOfElements(const v1::Tensor& tensor) {
  if (!tensor.floats().empty()) return ViewOfList(tensor.floats());
  if (!tensor.doubles().empty()) return ViewOfList(tensor.doubles());
  if (!tensor.ints().empty()) return ViewOfList(tensor.ints());
  return {.dtype = tensor.dtype(), .bytes = std::as_bytes(std::span(tensor.data()))};
}

}  // namespace

int ElementSize(v1::DataType dtype) {
  const bool known = dtype != v1::DATA_TYPE_UNSPECIFIED && v1::DataType_IsValid(dtype);
  return known ? SizeOf(static_cast<DType>(dtype)) : 0;
}

absl::StatusOr<int64_t> CountElements(const TensorView& view) {
  VR_RETURN_IF_ERROR(CheckKnown(view.dtype));
  const int size = ElementSize(view.dtype);
  const int64_t count = std::ssize(view.bytes) / size;
  int64_t product = view.shape.empty() ? count : 1;
  bool fits = std::ssize(view.bytes) % size == 0;
  for (const int64_t extent : view.shape) {
    fits = fits && extent >= 0 && !__builtin_mul_overflow(product, extent, &product);
  }
  if (fits && product == count) return count;
  return absl::InvalidArgumentError(
      absl::StrFormat("shape [%s] does not fit %d bytes of %s, which hold %d elements",
                      absl::StrJoin(view.shape, ", "), view.bytes.size(),
                      NameOf(static_cast<DType>(view.dtype)), count));
}

v1::Tensor MakeTensor(const TensorView& view) {
  v1::Tensor tensor = Describe(view, view.dtype);
  if (!view.bytes.empty()) {
    tensor.mutable_data()->assign(reinterpret_cast<const char*>(view.bytes.data()),
                                  view.bytes.size());
  }
  return tensor;
}

v1::Tensor Resident(std::string name) {
  v1::Tensor tensor;
  tensor.set_name(std::move(name));
  return tensor;
}

v1::Tensor Resident(std::string name, std::span<const int64_t> take) {
  v1::Tensor tensor = Resident(std::move(name));
  *tensor.mutable_take() = MakeTensor(take, {std::ssize(take)});
  return tensor;
}

v1::Tensor ResidentAsOf(const v1::TensorInfo& info) {
  v1::Tensor tensor = Resident(info.name());
  tensor.set_version(info.version());
  return tensor;
}

absl::StatusOr<v1::Tensor> Convert(const TensorView& view, v1::DataType dtype) {
  VR_RETURN_IF_ERROR(CheckKnown(dtype));
  VR_ASSIGN_OR_RETURN(const int64_t count, CountElements(view));
  v1::Tensor tensor = Describe(view, dtype);
  tensor.mutable_data()->resize(count * ElementSize(dtype));
  VR_RETURN_IF_ERROR(internal::ConvertInto(view, dtype, tensor.mutable_data()->data()));
  return tensor;
}

absl::StatusOr<TensorView> ViewOf(const v1::Tensor& tensor) {
  if (!tensor.name().empty()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the elements are on the server, as \"%s\"; fetch them with Client::Get", tensor.name()));
  }
  if (tensor.ByteSizeLong() == 0) {
    return absl::InvalidArgumentError("the tensor is not set; this reply may lack that field");
  }
  TensorView view = ViewOfElements(tensor);
  view.shape.assign(tensor.shape().begin(), tensor.shape().end());
  view.column_major = tensor.column_major();
  VR_RETURN_IF_ERROR(CountElements(view).status());
  return view;
}

absl::Status internal::ConvertInto(const TensorView& view, v1::DataType dtype, void* out) {
  if (view.dtype == dtype) {
    if (!view.bytes.empty()) std::memcpy(out, view.bytes.data(), view.bytes.size());
    return absl::OkStatus();
  }
  const auto target = static_cast<DType>(dtype);
  return VisitDType(static_cast<DType>(view.dtype), [&]<typename From>(From) {
    return VisitDType(target, [&]<typename To>(To) {
      return ConvertElements<To, From>(view.bytes, target, static_cast<std::byte*>(out));
    });
  });
}

}  // namespace vecreduce::client
