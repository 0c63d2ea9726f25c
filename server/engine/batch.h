#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/strings/string_view.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "server/device/workspace.h"
#include "server/engine/job.h"
#include "server/store/derived.h"

namespace vecreduce::metrics {
class Metrics;
}

namespace vecreduce::ops {

// What a plan works with. The engine implements it, and when the plan returns it downloads or
// stores what was emitted and answers each job.
class Batch {
 public:
  virtual device::Workspace& workspace() = 0;
  virtual metrics::Metrics& metrics() = 0;

  // Device memory for a field of the job's reply, which the plan must write whole, row-major. If
  // that is past a limit, the job fails and gets none: check job.ok() before using it.
  virtual std::byte* Emit(Job& job, absl::string_view field, DType dtype, Shape shape) = 0;

  // Charges memory that Demand::scratch_bytes could not foresee. If there is no room, it fails
  // the job and returns false.
  virtual bool Charge(Job& job, int64_t bytes) = 0;
  // The same for memory that the plan can do without, so the job does not fail. It is granted only
  // while memory is plentiful.
  virtual bool ChargeIfRoom(Job& /*job*/, int64_t /*bytes*/) { return false; }

  // The block of a kind for one of the jobs' pinned tensors, or none if there is no room or the
  // tensor has no rows. It is the plan's to use until it returns or calls DoneReading. If the block
  // needs filling, enqueue that and call DeclareCurrent at once: other batches wait for it.
  virtual store::Derived Derive(const store::Pin& /*tensor*/, const store::DerivedKind& /*kind*/) {
    return {};
  }

  // Waits for the device, and records that all of its `rows` are current. A plan that throws or
  // returns before then leaves them to the next batch. Free if nothing needed filling.
  virtual void DeclareCurrent(const store::Derived& /*derived*/) {}

  // For long plans, between slices: waits for the device, fails jobs that were cancelled or ran
  // out of time, and says whether any is left.
  virtual bool Continue() = 0;

  // For long plans that have copied their inputs: waits for the device, and lets resident rows be
  // overwritten again.
  virtual void DoneReading() = 0;

  // The jobs that have not failed so far.
  template <typename JobType>
  std::vector<JobType*> Live() const {
    std::vector<JobType*> live;
    live.reserve(jobs().size());
    for (Job* job : jobs()) {
      if (job->ok()) live.push_back(static_cast<JobType*>(job));
    }
    return live;
  }

 protected:
  ~Batch() = default;
  virtual std::span<Job* const> jobs() const = 0;
};

}  // namespace vecreduce::ops
