#include "server/plan/transfer.h"

#include "base/status_macros.h"
#include "server/engine/job.h"
#include "server/plan/host_elements.h"

namespace vecreduce::ops {
namespace {

// Inputs reports bad values to a job. This one also holds the lease that a batch would.
class Errand final : public Job {
 public:
  explicit Errand(const Operand& operand) {
    for (const Operand* part = &operand; part && part->resident; part = part->take.get()) {
      pins.push_back(part->resident);
    }
    lease_.emplace(pins);
    for (const Operand* part = &operand; part && part->resident; part = part->take.get()) {
      Fail(store::CheckVersion(part->field + ".version", part->version, part->resident->number));
    }
  }

  batch::Demand Describe() const override { return {}; }
  Fields ReplyFields() const override { return {}; }
  void RunBatch(Batch& /*batch*/) const override {}

 private:
  std::optional<store::ReadLease> lease_;
};

}  // namespace

absl::Status Transfer(device::Workspace& workspace, const Operand& operand, DType dtype,
                      std::byte* to) {
  Errand errand(operand);
  Inputs inputs(workspace);
  const std::byte* from = inputs.RowMajor(errand, operand, dtype);
  inputs.Prepare();
  if (errand.ok() && operand.elements() > 0) {
    workspace.Copy(to, from, operand.elements() * SizeOf(dtype));
  }
  workspace.Wait();
  return errand.status;
}

absl::StatusOr<std::vector<int64_t>> FetchIndices(device::Workspace& workspace,
                                                  const Operand& operand, IndexRule rule) {
  if (!operand.resident) return ReadIndices(operand, rule);
  Errand errand(operand);
  Inputs inputs(workspace);
  const int64_t* on_device = inputs.Indices(errand, operand, rule);
  inputs.Prepare();
  const auto indices = workspace.Read(on_device, errand.ok() ? operand.elements() : 0);
  workspace.Wait();
  VR_RETURN_IF_ERROR(errand.status);
  return std::vector<int64_t>(indices.begin(), indices.end());
}

}  // namespace vecreduce::ops
