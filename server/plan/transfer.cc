#include "server/plan/transfer.h"

#include <span>

#include "base/status_macros.h"
#include "server/engine/job.h"
#include "server/plan/host_elements.h"
#include "server/store/store.h"

namespace vecreduce::ops {
namespace {

// Inputs reports bad values to a job.
class Errand final : public Job {
 public:
  explicit Errand(const Operand& operand) {
    for (const Operand* part = &operand; part != nullptr; part = part->take.get()) {
      if (part->resident) pins.push_back(part->resident);
    }
  }

  batch::Demand Describe() const override { return {}; }
  Fields ReplyFields() const override { return {}; }
  void RunBatch(Batch& /*batch*/) const override {}
};

}  // namespace

absl::Status Transfer(device::Workspace& workspace, const Operand& operand, DType dtype,
                      std::byte* to) {
  Errand errand(operand);
  const store::ReadLease lease(errand.pins);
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
  auto* on_device = workspace.Scratch<int64_t>(operand.elements());
  VR_RETURN_IF_ERROR(
      Transfer(workspace, operand, DType::kInt64, reinterpret_cast<std::byte*>(on_device)));
  const std::span<const int64_t> indices = workspace.Read(on_device, operand.elements());
  workspace.Wait();
  VR_RETURN_IF_ERROR(CheckIndices(indices, rule, operand.field));
  return std::vector<int64_t>(indices.begin(), indices.end());
}

}  // namespace vecreduce::ops
