#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <vector>

#include "server/engine/batch.h"
#include "server/ops/cluster/cluster.h"
#include "tests/support/test_device.h"

namespace vecreduce::test::cluster_plan_test {
namespace {

// Cancels its job when the plan has asked to continue a given number of times.
class ImpatientBatch final : public ops::Batch {
 public:
  ImpatientBatch(device::Device& device, ops::Job& job, int patience)
      : workspace_(device), job_(&job), patience_(patience) {}

  device::Workspace& workspace() override { return workspace_; }
  metrics::Metrics& metrics() override { throw std::logic_error("the plan counts nothing"); }

  std::byte* Emit(ops::Job& /*job*/, absl::string_view /*field*/, DType dtype,
                  Shape shape) override {
    emitted = true;
    return workspace_.ScratchBytes(ElementsOf(shape) * SizeOf(dtype));
  }

  bool Charge(ops::Job& /*job*/, int64_t /*bytes*/) override { return true; }

  bool Continue() override {
    EXPECT_TRUE(done_reading) << "writers would wait for the whole job";
    EXPECT_TRUE(job_->ok()) << "the plan went on after it was cancelled";
    workspace_.Wait();
    launches_when_asked = workspace_.launches();
    if (++slices == patience_) job_->Fail(absl::CancelledError());
    return job_->ok();
  }

  void DoneReading() override { done_reading = true; }

  int slices = 0;
  int64_t launches_when_asked = 0;
  bool done_reading = false;
  bool emitted = false;

 private:
  std::span<ops::Job* const> jobs() const override { return {&job_, 1}; }

  device::Workspace workspace_;
  ops::Job* job_;
  int patience_;
};

TEST(ClusterPlanTest, StopsAtAnySliceWhenCancelled) {
  constexpr int64_t kRows = 1100;
  std::mt19937 random(1);
  std::vector<float> values(kRows * 2);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  const auto device = OpenTestDevice();
  // Returns the number of slices that ran.
  const auto run = [&](int patience) {
    ops::ClusterJob job;
    job.input = {.field = "input", .shape = {kRows, 2}, .sent = std::as_bytes(std::span(values))};
    ImpatientBatch batch(*device, job, patience);
    job.RunBatch(batch);
    EXPECT_EQ(batch.emitted, job.ok());
    EXPECT_EQ(batch.workspace().launches(), batch.launches_when_asked);
    return batch.slices;
  };
  const int slices = run(/*patience=*/-1);
  EXPECT_GE(slices, 3);
  for (const int patience : {1, slices / 2, slices}) EXPECT_EQ(run(patience), patience);
}

TEST(ClusterPlanTest, DeclaresItsMatrix) {
  ops::ClusterJob job;
  job.input = {.dtype = DType::kFloat16, .shape = {20'000, 768}};
  EXPECT_NEAR(job.Describe().scratch_bytes, 1.6e9, 1e7);
  job.input.dtype = DType::kFloat64;
  EXPECT_NEAR(job.Describe().scratch_bytes, 3.2e9, 1e7);
}

}  // namespace
}  // namespace vecreduce::test::cluster_plan_test
