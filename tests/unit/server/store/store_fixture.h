// A store on the backend under test, and plain ways to write and read it.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/device/device.h"
#include "server/store/namespaces.h"
#include "server/store/reader.h"
#include "server/store/writer.h"
#include "tests/support/faulty_driver.h"
#include "tests/support/manual_clock.h"
#include "tests/support/temp_folder.h"

namespace vecreduce::store {

// FLOAT32 rows on the host.
struct Matrix {
  int64_t width = 1;
  std::vector<float> values;

  // Counts up from `first`.
  static Matrix Counting(int64_t rows, int64_t width, float first = 0);
  static Matrix Filled(int64_t rows, int64_t width, float value);

  int64_t rows() const { return std::ssize(values) / width; }
  void Append(const Matrix& more);
  void Overwrite(const std::vector<int64_t>& at, const Matrix& with);

  bool operator==(const Matrix& other) const;
};

void PrintTo(const Matrix& matrix, std::ostream* out);

testing::AssertionResult Ok(const absl::Status& status);
testing::AssertionResult Refused(const absl::Status& status, absl::StatusCode code,
                                 const std::string& words);

// For what a thread of the store does by itself. False after a minute.
bool Eventually(const std::function<bool()>& condition);

class StoreFixture : public testing::Test {
 protected:
  void SetUp() override;

  // Closes the store, and opens it with `options_`.
  absl::Status Reopen();

  std::unique_ptr<Writer> Begin(Change change);
  static absl::Status Add(Writer& writer, const Matrix& block);
  static absl::Status Commit(Writer& writer);
  absl::Status Put(Change change, const Matrix& block);

  // As a batch reads it. Fails the test unless each row's statistics match the row.
  Matrix Read(const Pin& pin);
  std::optional<Matrix> Read(const std::string& name);
  // As Get reads it.
  static absl::StatusOr<Matrix> Read(Reader& reader, int64_t rows, int64_t width);

  // A result, as the engine makes it.
  absl::StatusOr<Change> Produce(const std::string& name, const Matrix& result);

  test::TempFolder folder_;
  test::ManualClock clock_;
  Options options_{.max_resident_bytes = int64_t{1} << 30, .clock = &clock_};
  std::shared_ptr<test::Faults> faults_ = std::make_shared<test::Faults>();
  std::unique_ptr<device::Device> device_;
  std::unique_ptr<Namespaces> namespaces_;
  Store* store_ = nullptr;  // the default one
};

}  // namespace vecreduce::store
