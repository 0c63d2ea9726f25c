#include <gtest/gtest.h>

#include <cstdint>
#include <span>
#include <vector>

#include "server/engine/batch.h"
#include "server/ops/score_features/score_features.h"
#include "tests/support/test_device.h"

namespace vecreduce::ops::score_features_plan_test {
namespace {

// Cancels its job when the plan first asks whether to go on.
class CancellingBatch final : public Batch {
 public:
  CancellingBatch(Job& job, device::Device& device) : job_(&job), workspace_(device) {}

  device::Workspace& workspace() override { return workspace_; }
  metrics::Metrics& metrics() override { throw std::logic_error("the plan counts nothing"); }
  std::byte* Emit(Job& /*job*/, absl::string_view /*field*/, DType dtype, Shape shape) override {
    return workspace_.ScratchBytes(ElementsOf(shape) * SizeOf(dtype));
  }
  bool Charge(Job& /*job*/, int64_t /*bytes*/) override { return true; }
  void DoneReading() override {}
  bool Continue() override {
    workspace_.Wait();
    job_->Fail(absl::CancelledError());
    return false;
  }

 private:
  std::span<Job* const> jobs() const override { return {&job_, 1}; }

  Job* job_;
  device::Workspace workspace_;
};

TEST(ScoreFeaturesPlanTest, LargeJobStopsAfterTheSliceInWhichItIsCancelled) {
  constexpr int64_t kSamples = 1'000'000;
  constexpr int64_t kFeatures = 100'000;
  const std::vector<uint8_t> zeros(kSamples);
  const auto column = [&](int64_t rows) {
    return Operand{.dtype = DType::kUint8,
                   .shape = {rows, 1},
                   .sent = std::as_bytes(std::span(zeros).first(rows))};
  };
  ScoreFeaturesJob job;
  job.samples = column(kSamples);
  job.high = job.low = column(kFeatures);

  const auto device = test::OpenTestDevice();
  CancellingBatch batch(job, *device);
  job.RunBatch(batch);
  EXPECT_EQ(job.status.code(), absl::StatusCode::kCancelled);
  EXPECT_LE(batch.workspace().launches(), 5);  // two to check the features, and one slice
  EXPECT_LT(job.Describe().scratch_bytes, kSamples * kFeatures / 500);
}

}  // namespace
}  // namespace vecreduce::ops::score_features_plan_test
