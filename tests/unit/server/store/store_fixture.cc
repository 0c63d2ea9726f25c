#include "tests/unit/server/store/store_fixture.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <thread>

#include "base/status_macros.h"
#include "kernels/score/row_stats.h"
#include "server/device/workspace.h"
#include "tests/support/test_device.h"

namespace vecreduce::store {
namespace {

void Upload(device::Workspace& workspace, const Matrix& matrix, std::byte* to) {
  if (matrix.values.empty()) return;
  workspace.Copy(to, workspace.Upload(matrix.values), matrix.values.size() * sizeof(float));
}

// Every row of a small matrix, and a spread of a large one's.
void ExpectNorms(const Matrix& matrix, const kernels::RowStats* stats) {
  const int64_t step = 1 + std::ssize(matrix.values) / 100'000;
  for (int64_t row = matrix.rows() - 1; row >= 0; row -= step) {
    const float* values = matrix.values.data() + row * matrix.width;
    double squares = 0;
    for (int64_t i = 0; i < matrix.width; ++i) squares += double{values[i]} * values[i];
    ASSERT_NEAR(stats[row].norm, std::sqrt(squares), 2e-6 * std::sqrt(squares)) << "row " << row;
  }
}

}  // namespace

Matrix Matrix::Counting(int64_t rows, int64_t width, float first) {
  Matrix matrix{width, std::vector<float>(rows * width)};
  std::iota(matrix.values.begin(), matrix.values.end(), first);
  return matrix;
}

Matrix Matrix::Filled(int64_t rows, int64_t width, float value) {
  return {width, std::vector<float>(rows * width, value)};
}

void Matrix::Append(const Matrix& more) {
  values.insert(values.end(), more.values.begin(), more.values.end());
}

void Matrix::Overwrite(const std::vector<int64_t>& at, const Matrix& with) {
  for (size_t i = 0; i < at.size(); ++i) {
    std::copy_n(with.values.data() + i * width, width, values.data() + at[i] * width);
  }
}

bool Matrix::operator==(const Matrix& other) const {
  return width == other.width && values.size() == other.values.size() &&
         (values.empty() ||
          std::memcmp(values.data(), other.values.data(), values.size() * sizeof(float)) == 0);
}

void PrintTo(const Matrix& matrix, std::ostream* out) {
  *out << matrix.rows() << " x " << matrix.width << " " << testing::PrintToString(matrix.values);
}

testing::AssertionResult Ok(const absl::Status& status) {
  return status.ok() ? testing::AssertionSuccess() : testing::AssertionFailure() << status;
}

testing::AssertionResult Refused(const absl::Status& status, absl::StatusCode code,
                                 const std::string& words) {
  if (status.code() == code && std::string(status.message()).find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << status << " is not " << code << " with \"" << words << "\"";
}

bool Eventually(const std::function<bool()>& condition) {
  for (int i = 0; i < 60'000; ++i) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return false;
}

void StoreFixture::SetUp() {
  device::DeviceOptions options = test::TestDeviceOptions();
  faults_->separate_memory = true;
  options.wrap_driver = test::WithFaults(faults_);
  device_ = test::OpenTestDevice(options);
  ASSERT_TRUE(Ok(Reopen()));
}

absl::Status StoreFixture::Reopen() {
  namespaces_.reset();
  VR_ASSIGN_OR_RETURN(namespaces_, Namespaces::Open(options_, *device_));
  store_ = &namespaces_->Of("");
  return absl::OkStatus();
}

std::unique_ptr<Writer> StoreFixture::Begin(Change change) {
  return Writer::Open(*store_, std::move(change)).value();
}

absl::Status StoreFixture::Add(Writer& writer, const Matrix& block) {
  return writer.AddSent(DType::kFloat32, {block.rows(), block.width},
                        std::as_bytes(std::span(block.values)));
}

absl::Status StoreFixture::Commit(Writer& writer) { return writer.Commit(false).status(); }

absl::Status StoreFixture::Put(Change change, const Matrix& block) {
  VR_ASSIGN_OR_RETURN(const auto writer, Writer::Open(*store_, std::move(change)));
  VR_RETURN_IF_ERROR(Add(*writer, block));
  return Commit(*writer);
}

Matrix StoreFixture::Read(const Pin& pin) {
  Matrix matrix{pin->shape[1], std::vector<float>(ElementsOf(pin->shape))};
  if (matrix.values.empty()) return matrix;
  const ReadLease lease({&pin, 1});
  EXPECT_TRUE(Ok(store_->OnDevice([&](device::Workspace& workspace) {
    const size_t bytes = matrix.values.size() * sizeof(float);
    const std::byte* values = workspace.ReadBytes(pin->data, bytes);
    const bool wide = matrix.width >= 32 && !workspace.on_gpu();
    EXPECT_EQ(pin->row_stats != nullptr, wide);
    const auto stats = workspace.Read(pin->row_stats, wide ? pin->shape[0] : 0);
    workspace.Wait();
    std::memcpy(matrix.values.data(), values, bytes);
    if (wide) ExpectNorms(matrix, stats.data());
    return absl::OkStatus();
  })));
  return matrix;
}

std::optional<Matrix> StoreFixture::Read(const std::string& name) {
  const Pin pin = store_->Find(name);
  return pin ? std::optional(Read(pin)) : std::nullopt;
}

absl::StatusOr<Matrix> StoreFixture::Read(Reader& reader, int64_t rows, int64_t width) {
  VR_ASSIGN_OR_RETURN(const std::vector<std::byte> bytes, reader.Next(rows));
  const auto* values = reinterpret_cast<const float*>(bytes.data());
  return Matrix{width, {values, values + bytes.size() / sizeof(float)}};
}

absl::StatusOr<Change> StoreFixture::Produce(const std::string& name, const Matrix& result) {
  VR_ASSIGN_OR_RETURN(const auto draft,
                      store_->Reserve(name, DType::kFloat32, {result.rows(), result.width}));
  VR_RETURN_IF_ERROR(store_->OnDevice([&](device::Workspace& workspace) {
    Upload(workspace, result, draft->rows.data());
    draft->rows.Measure(workspace, 0);
    return absl::OkStatus();
  }));
  return Change{.name = name, .verb = Verb::kStore, .draft = draft};
}

}  // namespace vecreduce::store
