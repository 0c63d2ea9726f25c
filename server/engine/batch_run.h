#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "server/device/workspace.h"
#include "server/engine/batch.h"
#include "server/store/store.h"

namespace vecreduce::engine {

// One try at running some jobs together. It holds all that the device may be touching, and waits
// for the device before it lets go.
class BatchRun final : public ops::Batch {
 public:
  // Waits until the jobs' resident tensors may be read.
  BatchRun(std::span<ops::Job* const> jobs, device::Workspace& workspace,
           store::DerivedCache& cache, metrics::Metrics& metrics);
  // Unless Execute returned, puts the jobs' results and tickets back as they were.
  ~BatchRun();

  // Runs the plan, and downloads what it emitted or makes it the jobs' writes. May throw.
  void Execute();

  device::Workspace& workspace() override { return workspace_; }
  metrics::Metrics& metrics() override { return metrics_; }
  std::byte* Emit(ops::Job& job, absl::string_view field, DType dtype, Shape shape) override;
  bool Charge(ops::Job& job, int64_t bytes) override;
  bool ChargeIfRoom(ops::Job& job, int64_t bytes) override;
  store::Derived Derive(const store::Pin& tensor, const store::DerivedKind& kind) override;
  void DeclareCurrent(const store::Derived& derived) override;
  bool Continue() override;
  void DoneReading() override;

 private:
  struct Member {
    int64_t admitted_bytes;
    store::Write write;
    // If it stores results, its resident inputs' versions by name, as they are under the lease.
    std::map<std::string, uint64_t> read_versions;
  };

  std::span<ops::Job* const> jobs() const override { return jobs_; }
  Member& MemberOf(const ops::Job& job);
  std::byte* EmitStored(ops::Job& job, ops::Result result);
  std::byte* EmitReplied(ops::Job& job, ops::Result result);

  device::Workspace& workspace_;
  store::DerivedCache& cache_;
  metrics::Metrics& metrics_;
  const std::span<ops::Job* const> jobs_;
  std::vector<Member> members_;  // one for each job
  store::ReadLease lease_;
  std::vector<std::unique_ptr<store::DerivedCache::Use>> derived_;  // dropped before the lease
  bool executed_ = false;
};

}  // namespace vecreduce::engine
