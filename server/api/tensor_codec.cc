#include "server/api/tensor_codec.h"

#include <algorithm>
#include <bit>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/unknown_field_set.h"
#include "kernels/core/materialize.h"
#include "server/plan/inputs.h"
#include "vecreduce/v1/reduction.pb.h"

namespace vecreduce::api {
namespace {

static_assert(std::endian::native == std::endian::little, "Tensor.data is read in place");

// Such as ".input.take has field number 9", or empty. It never loops over numbers or strings, which
// is what data are.
std::string FirstUnknown(const google::protobuf::Message& message) {
  const google::protobuf::Reflection& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    return absl::StrCat(" has field number ", unknown.field(0).number());
  }
  const google::protobuf::Descriptor& type = *message.GetDescriptor();
  for (int i = 0; i < type.field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = type.field(i);
    const google::protobuf::EnumDescriptor* values = field->enum_type();
    if (values == nullptr && (field->message_type() == nullptr || field->is_map())) continue;
    const bool list = field->is_repeated();
    const int count =
        list ? reflection.FieldSize(message, field) : int{reflection.HasField(message, field)};
    for (int j = 0; j < count; ++j) {
      std::string found;
      if (values == nullptr) {
        found = FirstUnknown(list ? reflection.GetRepeatedMessage(message, field, j)
                                  : reflection.GetMessage(message, field));
      } else if (const int value = list ? reflection.GetRepeatedEnumValue(message, field, j)
                                        : reflection.GetEnumValue(message, field);
                 values->FindValueByNumber(value) == nullptr) {
        found = absl::StrCat(" has the value ", value);
      }
      if (!found.empty()) return absl::StrCat(".", field->name(), found);
    }
  }
  return "";
}

absl::Status CheckOneForm(const v1::Tensor& tensor, absl::string_view field) {
  const std::pair<const char*, bool> forms[] = {{"floats", !tensor.floats().empty()},
                                                {"doubles", !tensor.doubles().empty()},
                                                {"ints", !tensor.ints().empty()},
                                                {"data", !tensor.data().empty()},
                                                {"name", !tensor.name().empty()}};
  const char* first = nullptr;
  for (const auto& [form, set] : forms) {
    if (!set) continue;
    if (first != nullptr) {
      return Invalid("%s sets both %s and %s; set only one of floats, doubles, ints, data and name",
                     field, first, form);
    }
    first = form;
  }
  return absl::OkStatus();
}

absl::Status CheckSize(const Shape& shape, absl::string_view field) {
  int64_t product = 1;
  for (const int64_t size : shape) {
    if (size < 0) {
      return Invalid("%s.shape is %s; no dimension may be negative", field, ToString(shape));
    }
    if (size > kMaxElements / product) {
      return Invalid(
          "%s would have the shape %s; its nonzero dimensions must multiply to %d or less", field,
          ToString(shape), kMaxElements);
    }
    product *= std::max<int64_t>(size, 1);
  }
  return absl::OkStatus();
}

// Gives `operand` the tensor's shape and order. Its present shape is the default, and says how
// many elements there are.
absl::Status Reshape(const v1::Tensor& tensor, ops::Operand& operand) {
  if (tensor.shape_size() > kMaxRank) {
    return Invalid("%s.shape has %d dimensions; at most %d are allowed", operand.field,
                   tensor.shape_size(), kMaxRank);
  }
  if (tensor.shape_size() > 0) {
    Shape shape(tensor.shape().begin(), tensor.shape().end());
    VR_RETURN_IF_ERROR(CheckSize(shape, operand.field));
    if (ElementsOf(shape) != operand.elements()) {
      return Invalid("%s.shape is %s, which needs %d elements, but there are %d", operand.field,
                     ToString(shape), ElementsOf(shape), operand.elements());
    }
    operand.shape = std::move(shape);
  }
  operand.column_major = tensor.column_major() && ops::OrderMatters(operand.shape);
  return absl::OkStatus();
}

template <typename T>
void PointAt(const google::protobuf::RepeatedField<T>& list, DType dtype, ops::Operand& operand) {
  operand.dtype = dtype;
  operand.shape = {list.size()};
  operand.sent = std::as_bytes(std::span(list.data(), list.size()));
}

absl::Status PointAtData(const v1::Tensor& tensor, ops::Operand& operand) {
  if (tensor.dtype() == v1::DATA_TYPE_UNSPECIFIED) {
    return Invalid("%s has data but no dtype; set one, such as DATA_TYPE_FLOAT32", operand.field);
  }
  operand.dtype = static_cast<DType>(tensor.dtype());
  operand.sent = std::as_bytes(std::span(tensor.data()));
  const auto bytes = static_cast<int64_t>(operand.sent.size());
  const int size = SizeOf(operand.dtype);
  if (bytes % size != 0) {
    return Invalid("%s.data has %d bytes; for %s that must be a multiple of %d", operand.field,
                   bytes, NameOf(operand.dtype), size);
  }
  operand.shape = {bytes / size};
  return absl::OkStatus();
}

template <typename T>
void FillList(DType dtype, const std::byte* elements, int64_t count, DType list_dtype,
              google::protobuf::RepeatedField<T>& list) {
  list.Reserve(static_cast<int>(count));
  kernels::MaterializeOnHost({.from = elements,
                              .from_dtype = dtype,
                              .to = list.AddNAlreadyReserved(static_cast<int>(count)),
                              .to_dtype = list_dtype,
                              .elements = count});
}

}  // namespace

v1::Tensor& TensorNamed(google::protobuf::Message& response, absl::string_view name) {
  const google::protobuf::Descriptor* type = response.GetDescriptor();
  const std::string key(name);
  if (const auto* field = type->FindFieldByName(key)) {
    return static_cast<v1::Tensor&>(*response.GetReflection()->MutableMessage(&response, field));
  }
  auto* aggregates = type == v1::ReduceResponse::descriptor()
                         ? static_cast<v1::ReduceResponse&>(response).mutable_aggregates()
                         : static_cast<v1::ReduceByKeyResponse&>(response).mutable_aggregates();
  return (*aggregates)[key];
}

absl::Status CheckKnown(const google::protobuf::Message& message) {
  const std::string found = FirstUnknown(message);
  if (found.empty()) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat(found[0] == '.' ? found.substr(1) : "the request" + found,
                   ", which this server does not know; leave it out or upgrade the server"));
}

absl::StatusOr<ops::Operand> DecodeSent(const v1::Tensor& tensor, absl::string_view field,
                                        DType if_empty) {
  VR_RETURN_IF_ERROR(CheckOneForm(tensor, field));
  if (tensor.has_take()) {
    return Invalid("%s.take is set without a name; it picks rows of a resident tensor", field);
  }

  ops::Operand operand = {.field = std::string(field), .dtype = if_empty, .shape = {0}};
  if (!tensor.floats().empty()) PointAt(tensor.floats(), DType::kFloat32, operand);
  if (!tensor.doubles().empty()) PointAt(tensor.doubles(), DType::kFloat64, operand);
  if (!tensor.ints().empty()) PointAt(tensor.ints(), DType::kInt64, operand);
  if (!tensor.data().empty()) VR_RETURN_IF_ERROR(PointAtData(tensor, operand));

  // While the operand is still flat, so that the elements keep their order.
  const auto dtype = static_cast<DType>(tensor.dtype());
  if (tensor.dtype() != v1::DATA_TYPE_UNSPECIFIED) VR_RETURN_IF_ERROR(ConvertSent(dtype, operand));
  VR_RETURN_IF_ERROR(Reshape(tensor, operand));
  return operand;
}

absl::StatusOr<ops::Operand> DecodeView(const v1::Tensor& tensor, absl::string_view field,
                                        store::Pin stored,
                                        std::shared_ptr<const ops::Operand> take) {
  VR_RETURN_IF_ERROR(CheckOneForm(tensor, field));
  const auto dtype = static_cast<DType>(tensor.dtype());
  if (tensor.dtype() != v1::DATA_TYPE_UNSPECIFIED && dtype != stored->dtype) {
    return Invalid("%s.dtype is %s, but the tensor \"%s\" is %s; leave the dtype out", field,
                   NameOf(dtype), tensor.name(), NameOf(stored->dtype));
  }

  ops::Operand operand = {
      .field = std::string(field), .dtype = stored->dtype, .shape = stored->shape};
  if (take) {
    operand.shape[0] = take->elements();
    VR_RETURN_IF_ERROR(CheckSize(operand.shape, field));
  }
  operand.resident = std::move(stored);
  operand.version = tensor.version();
  operand.take = std::move(take);
  VR_RETURN_IF_ERROR(Reshape(tensor, operand));
  return operand;
}

absl::Status ConvertSent(DType dtype, ops::Operand& operand) {
  if (dtype == operand.dtype && !operand.column_major) return absl::OkStatus();
  const size_t bytes = operand.elements() * SizeOf(dtype);
  auto converted = std::make_unique_for_overwrite<std::byte[]>(bytes);
  VR_RETURN_IF_ERROR(ops::CopyRowMajor(operand, dtype, converted.get()));
  operand.dtype = dtype;
  operand.column_major = false;
  operand.sent = {converted.get(), bytes};
  operand.converted = std::move(converted);
  return absl::OkStatus();
}

absl::Status RequireVector(ops::Operand& operand) {
  if (operand.rank() == 2 && operand.shape[1] == 1) operand.shape.pop_back();
  if (operand.rank() == 1) return absl::OkStatus();
  return Invalid("%s has the shape %s; it must be [n] or [n, 1]", operand.field,
                 ToString(operand.shape));
}

absl::StatusOr<std::chrono::nanoseconds> DecodeTtl(const google::protobuf::Duration& ttl,
                                                   absl::string_view field) {
  if (ttl.seconds() < 0 || ttl.nanos() < 0 || ttl.nanos() >= std::nano::den ||
      (ttl.seconds() == 0 && ttl.nanos() == 0)) {
    return Invalid("%s is %d seconds and %d nanoseconds; it must be a positive duration", field,
                   ttl.seconds(), ttl.nanos());
  }
  constexpr std::chrono::seconds kLongest = std::chrono::years(100);
  return std::min(std::chrono::seconds(ttl.seconds()), kLongest) +
         std::chrono::nanoseconds(ttl.nanos());
}

void EncodeTensor(DType dtype, const Shape& shape, const std::byte* elements, bool raw,
                  v1::Tensor& tensor) {
  tensor.set_dtype(static_cast<v1::DataType>(dtype));
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  const int64_t count = ElementsOf(shape);
  if (count == 0 || elements == nullptr) return;
  if (raw) {
    tensor.mutable_data()->assign(reinterpret_cast<const char*>(elements), count * SizeOf(dtype));
  } else if (dtype == DType::kFloat64) {
    FillList(dtype, elements, count, DType::kFloat64, *tensor.mutable_doubles());
  } else if (IsFloat(dtype)) {
    FillList(dtype, elements, count, DType::kFloat32, *tensor.mutable_floats());
  } else {
    FillList(dtype, elements, count, DType::kInt64, *tensor.mutable_ints());
  }
}

}  // namespace vecreduce::api
