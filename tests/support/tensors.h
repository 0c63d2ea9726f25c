// Builds and reads Tensor messages, sharing no code with the server's decoder.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "vecreduce/v1/tensor.pb.h"

namespace vecreduce::test {

inline constexpr DType kFloatDTypes[] = {DType::kFloat32, DType::kFloat64, DType::kFloat16,
                                         DType::kBFloat16};
inline constexpr DType kIntegerDTypes[] = {DType::kInt32, DType::kInt64, DType::kUint8,
                                           DType::kInt8};
inline constexpr DType kAllDTypes[] = {DType::kFloat32,  DType::kFloat64, DType::kFloat16,
                                       DType::kBFloat16, DType::kInt32,   DType::kInt64,
                                       DType::kUint8,    DType::kInt8};

// Lists with no dtype, and no shape unless given.
v1::Tensor Floats(const std::vector<float>& values, const Shape& shape = {});
v1::Tensor Doubles(const std::vector<double>& values, const Shape& shape = {});
v1::Tensor Ints(const std::vector<int64_t>& values, const Shape& shape = {});

// Row-major `data`. Values are cast to `dtype`: read them back with ToDoubles for a reference.
v1::Tensor Raw(DType dtype, const Shape& shape, const std::vector<double>& values);
v1::Tensor RawInts(DType dtype, const Shape& shape, const std::vector<int64_t>& values);

// Row-major `data`. Floats are bell-shaped around `mean` with a deviation of 1 and full mantissas;
// integers lie in [-100, 100], or [0, 200] for UINT8.
v1::Tensor Random(DType dtype, const Shape& shape, uint64_t seed, double mean = 0);
// From `low` up to but not including `high`.
std::vector<int64_t> RandomInts(int64_t count, int64_t low, int64_t high, uint64_t seed);

// The same array in another form.
v1::Tensor AsList(const v1::Tensor& tensor);
v1::Tensor AsColumnMajor(const v1::Tensor& tensor);

v1::Tensor Named(const std::string& name);

// Puts `tensor` on the shared test server under a new name, and returns Named(that name).
v1::Tensor Resident(const v1::Tensor& tensor);

// Of a tensor that carries its elements, in any form. Elements come in row-major order.
DType DTypeOf(const v1::Tensor& tensor);
Shape ShapeOf(const v1::Tensor& tensor);
std::vector<double> ToDoubles(const v1::Tensor& tensor);
std::vector<int64_t> ToInts(const v1::Tensor& tensor);
std::vector<uint64_t> ToBits(const v1::Tensor& tensor);

// "FLOAT32 [2, 3]", for failure messages.
std::string Describe(const v1::Tensor& tensor);

// For EXPECT_TRUE. Failures name the first position that differs and how many do.
testing::AssertionResult SameBits(const v1::Tensor& actual, const v1::Tensor& expected);
// Within atol + rtol * |expected|. NaN matches NaN, and an infinity itself.
testing::AssertionResult Near(const v1::Tensor& actual, const std::vector<double>& expected,
                              double rtol = 0, double atol = 0);
// The same with a tolerance for each element.
testing::AssertionResult Within(const v1::Tensor& actual, const std::vector<double>& expected,
                                const std::vector<double>& tolerances);

testing::AssertionResult IsOk(const absl::Status& status);
// Whether `status` has `code` and its message has each of `words`.
testing::AssertionResult Fails(const absl::Status& status, absl::StatusCode code,
                               const std::vector<std::string>& words = {});

template <typename T>
testing::AssertionResult IsOk(const absl::StatusOr<T>& reply) {
  return IsOk(reply.status());
}

template <typename T>
testing::AssertionResult Fails(const absl::StatusOr<T>& reply, absl::StatusCode code,
                               const std::vector<std::string>& words = {}) {
  return Fails(reply.status(), code, words);
}

}  // namespace vecreduce::test
