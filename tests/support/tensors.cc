#include "tests/support/tensors.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <type_traits>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace vecreduce::test {
namespace {

v1::Tensor Shaped(const Shape& shape) {
  v1::Tensor tensor;
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  return tensor;
}

template <typename From>
std::string Pack(DType dtype, const std::vector<From>& values) {
  std::string data(values.size() * SizeOf(dtype), '\0');
  VisitDType(dtype, [&]<typename T>(T) {
    for (size_t i = 0; i < values.size(); ++i) {
      const T element = Cast<T>(values[i]);
      std::memcpy(&data[i * sizeof(T)], &element, sizeof(T));
    }
  });
  return data;
}

v1::Tensor WithData(DType dtype, const Shape& shape, std::string data) {
  v1::Tensor tensor = Shaped(shape);
  tensor.set_dtype(static_cast<v1::DataType>(dtype));
  tensor.set_data(std::move(data));
  return tensor;
}

// Column-major elements of `size` bytes into row-major order.
std::string ReverseAxes(const std::string& data, const Shape& shape, int size) {
  std::string reversed(data.size(), '\0');
  for (size_t from = 0; from < data.size() / size; ++from) {
    size_t rest = from;
    size_t to = 0;
    for (const int64_t length : shape) {
      to = to * length + rest % length;
      rest /= length;
    }
    std::memcpy(&reversed[to * size], &data[from * size], size);
  }
  return reversed;
}

template <typename T>
std::string Pack(DType dtype, const google::protobuf::RepeatedField<T>& list) {
  return Pack(dtype, std::vector<T>(list.begin(), list.end()));
}

std::string RowMajorData(const v1::Tensor& tensor) {
  const DType dtype = DTypeOf(tensor);
  std::string data = tensor.data() + Pack(dtype, tensor.floats()) + Pack(dtype, tensor.doubles()) +
                     Pack(dtype, tensor.ints());
  return tensor.column_major() ? ReverseAxes(data, ShapeOf(tensor), SizeOf(dtype)) : data;
}

template <typename To>
std::vector<To> Unpack(const v1::Tensor& tensor) {
  const std::string data = RowMajorData(tensor);
  std::vector<To> values(data.size() / SizeOf(DTypeOf(tensor)));
  VisitDType(DTypeOf(tensor), [&]<typename T>(T element) {
    for (size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&element, &data[i * sizeof(T)], sizeof(T));
      values[i] = Cast<To>(element);
    }
  });
  return values;
}

// "FLOAT32 [2, 3] differs in 1 of 6 elements, first at 4 = [1, 1] and last at 4"
testing::AssertionResult Differences(const v1::Tensor& tensor, const std::vector<int64_t>& at) {
  const Shape shape = ShapeOf(tensor);
  Shape index = shape;
  int64_t rest = at.front();
  for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis])
    index[axis] = rest % shape[axis];
  return testing::AssertionFailure() << Describe(tensor) << " differs in " << at.size() << " of "
                                     << ElementsOf(shape) << " elements, last at " << at.back()
                                     << " and first at " << at.front() << " = " << ToString(index);
}

}  // namespace

v1::Tensor Floats(const std::vector<float>& values, const Shape& shape) {
  v1::Tensor tensor = Shaped(shape);
  tensor.mutable_floats()->Assign(values.begin(), values.end());
  return tensor;
}

v1::Tensor Doubles(const std::vector<double>& values, const Shape& shape) {
  v1::Tensor tensor = Shaped(shape);
  tensor.mutable_doubles()->Assign(values.begin(), values.end());
  return tensor;
}

v1::Tensor Ints(const std::vector<int64_t>& values, const Shape& shape) {
  v1::Tensor tensor = Shaped(shape);
  tensor.mutable_ints()->Assign(values.begin(), values.end());
  return tensor;
}

v1::Tensor Raw(DType dtype, const Shape& shape, const std::vector<double>& values) {
  return WithData(dtype, shape, Pack(dtype, values));
}

v1::Tensor RawInts(DType dtype, const Shape& shape, const std::vector<int64_t>& values) {
  return WithData(dtype, shape, Pack(dtype, values));
}

v1::Tensor Random(DType dtype, const Shape& shape, uint64_t seed, double mean) {
  if (!IsFloat(dtype)) {
    const int64_t low = dtype == DType::kUint8 ? 0 : -100;
    return RawInts(dtype, shape, RandomInts(ElementsOf(shape), low, low + 201, seed));
  }
  std::mt19937_64 random(seed);
  const auto uniform = [&] {
    return static_cast<double>(static_cast<int64_t>(random())) * 0x1p-63;
  };
  std::vector<double> values(ElementsOf(shape));
  for (double& value : values) {
    value = mean;
    for (int term = 0; term < 3; ++term) value += uniform();
  }
  return Raw(dtype, shape, values);
}

std::vector<int64_t> RandomInts(int64_t count, int64_t low, int64_t high, uint64_t seed) {
  std::mt19937_64 random(seed);
  const uint64_t range = static_cast<uint64_t>(high) - static_cast<uint64_t>(low);
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = static_cast<int64_t>(low + random() % range);
  return values;
}

v1::Tensor AsList(const v1::Tensor& tensor) {
  const DType dtype = DTypeOf(tensor);
  v1::Tensor list = dtype == DType::kFloat64 ? Doubles(ToDoubles(tensor), ShapeOf(tensor))
                    : IsFloat(dtype)         ? Floats(Unpack<float>(tensor), ShapeOf(tensor))
                                             : Ints(ToInts(tensor), ShapeOf(tensor));
  list.set_dtype(static_cast<v1::DataType>(dtype));
  return list;
}

v1::Tensor AsColumnMajor(const v1::Tensor& tensor) {
  const DType dtype = DTypeOf(tensor);
  const Shape shape = ShapeOf(tensor);
  const Shape reversed(shape.rbegin(), shape.rend());
  v1::Tensor result =
      WithData(dtype, shape, ReverseAxes(RowMajorData(tensor), reversed, SizeOf(dtype)));
  result.set_column_major(true);
  return result;
}

v1::Tensor Named(const std::string& name) {
  v1::Tensor tensor;
  tensor.set_name(name);
  return tensor;
}

DType DTypeOf(const v1::Tensor& tensor) {
  if (tensor.dtype() != v1::DATA_TYPE_UNSPECIFIED) return static_cast<DType>(tensor.dtype());
  if (!tensor.ints().empty()) return DType::kInt64;
  return tensor.doubles().empty() ? DType::kFloat32 : DType::kFloat64;
}

Shape ShapeOf(const v1::Tensor& tensor) {
  if (tensor.shape_size() > 0) return {tensor.shape().begin(), tensor.shape().end()};
  return {tensor.floats_size() + tensor.doubles_size() + tensor.ints_size() +
          std::ssize(tensor.data()) / SizeOf(DTypeOf(tensor))};
}

std::vector<double> ToDoubles(const v1::Tensor& tensor) { return Unpack<double>(tensor); }

std::vector<int64_t> ToInts(const v1::Tensor& tensor) { return Unpack<int64_t>(tensor); }

std::vector<uint64_t> ToBits(const v1::Tensor& tensor) {
  const std::string data = RowMajorData(tensor);
  const int size = SizeOf(DTypeOf(tensor));
  std::vector<uint64_t> bits(data.size() / size);
  for (size_t i = 0; i < bits.size(); ++i) std::memcpy(&bits[i], &data[i * size], size);
  return bits;
}

std::string Describe(const v1::Tensor& tensor) {
  if (!tensor.name().empty()) return absl::StrCat("\"", tensor.name(), "\"");
  return absl::StrCat(NameOf(DTypeOf(tensor)), " ", ToString(ShapeOf(tensor)),
                      tensor.column_major() ? " column-major" : "");
}

testing::AssertionResult SameBits(const v1::Tensor& actual, const v1::Tensor& expected) {
  const std::vector<uint64_t> bits = ToBits(actual);
  const std::vector<uint64_t> expected_bits = ToBits(expected);
  if (DTypeOf(actual) != DTypeOf(expected) || bits.size() != expected_bits.size()) {
    return testing::AssertionFailure() << Describe(actual) << " is not " << Describe(expected);
  }
  std::vector<int64_t> at;
  for (int64_t i = 0; i < std::ssize(bits); ++i) {
    if (bits[i] != expected_bits[i]) at.push_back(i);
  }
  if (at.empty()) return testing::AssertionSuccess();
  return Differences(actual, at) << absl::StrFormat(
             ": %.17g (0x%x) instead of %.17g (0x%x)", ToDoubles(actual)[at[0]], bits[at[0]],
             ToDoubles(expected)[at[0]], expected_bits[at[0]]);
}

testing::AssertionResult Near(const v1::Tensor& actual, const std::vector<double>& expected,
                              double rtol, double atol) {
  std::vector<double> tolerances = expected;
  for (double& tolerance : tolerances) tolerance = atol + rtol * std::abs(tolerance);
  return Within(actual, expected, tolerances);
}

testing::AssertionResult Within(const v1::Tensor& actual, const std::vector<double>& expected,
                                const std::vector<double>& tolerances) {
  const std::vector<double> values = ToDoubles(actual);
  if (values.size() != expected.size()) {
    return testing::AssertionFailure() << Describe(actual) << " has " << values.size()
                                       << " elements instead of " << expected.size();
  }
  std::vector<int64_t> at;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const bool same =
        values[i] == expected[i] || (std::isnan(values[i]) && std::isnan(expected[i]));
    const bool close =
        std::isfinite(expected[i]) && std::abs(values[i] - expected[i]) <= tolerances[i];
    if (!same && !close) at.push_back(i);
  }
  if (at.empty()) return testing::AssertionSuccess();
  return Differences(actual, at) << absl::StrFormat(": %.17g instead of %.17g, within %g",
                                                    values[at[0]], expected[at[0]],
                                                    tolerances[at[0]]);
}

testing::AssertionResult IsOk(const absl::Status& status) {
  return status.ok() ? testing::AssertionSuccess()
                     : testing::AssertionFailure() << status.ToString();
}

testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                               const std::vector<std::string>& words) {
  if (status.code() != code) {
    return testing::AssertionFailure()
           << "expected " << absl::StatusCodeToString(code) << ", got " << status.ToString();
  }
  for (const std::string& word : words) {
    if (absl::StrContains(status.message(), word)) continue;
    return testing::AssertionFailure() << "\"" << word << "\" is not in " << status.ToString();
  }
  return testing::AssertionSuccess();
}

}  // namespace vecreduce::test
