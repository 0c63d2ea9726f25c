#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "base/dtype.h"
#include "kernels/core/broadcast.h"
#include "kernels/core/index_check.h"
#include "kernels/core/materialize.h"
#include "server/device/workspace.h"
#include "server/engine/job.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

// What the integers of an operand must be before they may address anything.
struct IndexRule {
  enum class Kind : uint8_t { kAny, kRange, kOffsets };
  Kind kind = Kind::kAny;
  int64_t low = 0;
  int64_t high = 0;

  static IndexRule Any() { return {}; }
  // From `low` up to but not including `high`.
  static IndexRule Range(int64_t low, int64_t high) { return {Kind::kRange, low, high}; }
  // Never falling, from 0 to `total`.
  static IndexRule Offsets(int64_t total) { return {Kind::kOffsets, 0, total}; }

  kernels::IndexCheckTask CheckOf(const int64_t* values, int64_t count) const {
    return {values, count, low, high, kind == Kind::kOffsets};
  }
};

// Writes the elements of a sent operand to `out` on the host: row-major, in `dtype`. A value that
// `dtype` cannot hold is INVALID_ARGUMENT, and leaves `out` partly written.
absl::Status CopyRowMajor(const Operand& operand, DType dtype, std::byte* out);
// The row-major integers of a sent operand, if they obey `rule`.
absl::StatusOr<std::vector<int64_t>> ReadIndices(const Operand& operand, IndexRule rule);

// Brings a batch's operands to the device in the form that its kernels read.
//
// Sent operands are converted and checked on the host as they are packed, with no launch.
// Resident ones are read in place where possible, and otherwise gathered, converted and checked on
// the device in launches that the whole batch shares. A bad value fails its own job.
//
// Addresses are known at once; they hold their elements after Prepare, for jobs that are still ok.
class Inputs {
 public:
  explicit Inputs(device::Workspace& workspace) : workspace_(workspace) {}

  // Row-major elements of `dtype`.
  const std::byte* RowMajor(Job& job, const Operand& operand, DType dtype);
  // The same, repeated along the operand's axes of size 1 to fill `shape`, which has its rank.
  // `dtype` has 4 or 8 bytes.
  const std::byte* Broadcast(Job& job, const Operand& operand, DType dtype, const Shape& shape);
  // Row-major integers that obey `rule`.
  const int64_t* Indices(Job& job, const Operand& operand, IndexRule rule);

  // Waits for the device only if something had to be checked there.
  void Prepare();

  // Prepare in two halves, for a plan whose kernels come to no harm from any value. It runs between
  // them, which saves a wait. Until Judge has failed their jobs, bad operands may hold anything.
  void Start();
  void Judge();

  // At most this much scratch goes into making `operand` row-major in `dtype`.
  static int64_t ScratchBytes(const Operand& operand, DType dtype);

 private:
  // Device elements, which are there after `rounds` rounds of Materialize.
  struct Placed {
    const std::byte* data;
    int rounds = 0;
  };
  struct Move {
    Job* job;
    std::string field;
    int round;
    kernels::MaterializeTask task;
  };
  struct Check {
    Job* job;
    std::string field;
    Shape shape;
    IndexRule rule;
    kernels::IndexCheckTask task;
  };

  Placed PlaceResident(Job& job, const Operand& operand, DType dtype);
  Placed PlaceIndices(Job& job, const Operand& operand, IndexRule rule);
  void LaunchMoves();

  device::Workspace& workspace_;
  std::vector<Move> moves_;
  std::vector<Check> checks_;
  uint64_t* faults_ = nullptr;  // on the device: one for each move and check, if any may fail
  std::vector<std::pair<Job*, kernels::BroadcastTask>> broadcasts_;
};

}  // namespace vecreduce::ops
