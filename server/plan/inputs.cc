#include "server/plan/inputs.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kernels/core/convert.h"
#include "kernels/core/index_check.h"
#include "kernels/core/materialize.h"
#include "server/plan/host_elements.h"

namespace vecreduce::ops {
namespace {

// Device elements, which are there after `rounds` rounds of Materialize.
struct Placed {
  const std::byte* data;
  int rounds = 0;
};

struct PendingMove {
  Job* job;
  std::string field;
  int round;
  kernels::MaterializeTask task;
};

struct PendingCheck {
  Job* job;
  std::string field;
  IndexRule rule;
  const int64_t* values;
  int64_t count;
};

bool MayFail(const PendingMove& move) {
  return kernels::ConversionMayFail(move.task.from_dtype, move.task.to_dtype);
}

}  // namespace

struct Inputs::State {
  device::Workspace& workspace;
  std::vector<PendingMove> moves;
  std::vector<PendingCheck> checks;

  Placed Place(Job& job, const Operand& operand, DType dtype) {
    if (operand.resident) return PlaceResident(job, operand, dtype);
    if (dtype == operand.dtype && !operand.column_major) return {workspace.Borrow(operand.sent)};
    const device::Workspace::Mirror staged = workspace.Stage(operand.elements() * SizeOf(dtype));
    job.Fail(CopyRowMajor(operand, dtype, staged.host));
    return {staged.device};
  }

  // The first step that has to copy also converts.
  Placed PlaceResident(Job& job, const Operand& operand, DType dtype) {
    Placed placed = {operand.resident->data};
    DType placed_dtype = operand.dtype;
    const auto add_move = [&](kernels::MaterializeTask task) {
      std::byte* to = workspace.ScratchBytes(operand.elements() * SizeOf(dtype));
      task.from = placed.data;
      task.from_dtype = std::exchange(placed_dtype, dtype);
      task.to = to;
      task.to_dtype = dtype;
      task.elements = operand.elements();
      moves.push_back({&job, operand.field, placed.rounds, task});
      placed = {to, placed.rounds + 1};
    };

    if (operand.take) {
      const Shape& stored = operand.resident->shape;
      const Placed take = PlaceIndices(job, *operand.take, IndexRule::Range(0, stored[0]));
      // The gather need not wait for the verdict on `take`: it passes over rows that do not exist.
      placed.rounds = take.rounds;
      add_move({.take = reinterpret_cast<const int64_t*>(take.data),
                .row_elements = ElementsOf(Shape(stored.begin() + 1, stored.end())),
                .from_rows = stored[0]});
    }
    if (operand.column_major) {
      kernels::MaterializeTask transpose = {.rank = operand.rank()};
      std::copy(operand.shape.begin(), operand.shape.end(), transpose.shape.begin());
      add_move(transpose);
    }
    if (placed_dtype != dtype) add_move({});
    return placed;
  }

  Placed PlaceIndices(Job& job, const Operand& operand, IndexRule rule) {
    if (rule.kind == IndexRule::Kind::kAny) return Place(job, operand, DType::kInt64);
    const int64_t count = operand.elements();
    if (operand.resident) {
      const Placed placed = PlaceResident(job, operand, DType::kInt64);
      checks.push_back(
          {&job, operand.field, rule, reinterpret_cast<const int64_t*>(placed.data), count});
      return placed;
    }
    const device::Workspace::Mirror staged = workspace.Stage(count * sizeof(int64_t));
    job.Fail(CopyRowMajor(operand, DType::kInt64, staged.host));
    const std::span values(reinterpret_cast<const int64_t*>(staged.host), count);
    job.Fail(CheckIndices(values, rule, operand.field));
    return {staged.device};
  }

  // `faults` has a place for each move, or is null.
  void LaunchMoves(uint64_t* faults) {
    std::vector<kernels::MaterializeTask> tasks;
    for (int round = 0;; ++round, tasks.clear()) {
      for (size_t i = 0; i < moves.size(); ++i) {
        if (moves[i].round != round) continue;
        tasks.push_back(moves[i].task);
        if (faults != nullptr) tasks.back().first_fault = faults + i;
      }
      if (tasks.empty()) return;
      workspace.Launch(kernels::Materialize{tasks});
    }
  }

  void LaunchChecks(uint64_t* faults) {
    std::vector<kernels::IndexCheckTask> tasks;
    tasks.reserve(checks.size());
    for (const PendingCheck& check : checks) {
      tasks.push_back({check.values, check.count, check.rule.low, check.rule.high,
                       check.rule.kind == IndexRule::Kind::kOffsets, faults++});
    }
    workspace.Launch(kernels::IndexCheck{tasks});
  }

  // Fetches the values at fault, all in one wait, so that the errors can quote them.
  void FailJobs(std::span<const uint64_t> faults) {
    std::vector<const std::byte*> values(faults.size());
    for (size_t i = 0; i < faults.size(); ++i) {
      if (faults[i] == kernels::kNoFault) continue;
      const bool is_move = i < moves.size();
      const void* array = is_move ? moves[i].task.from : checks[i - moves.size()].values;
      const int size = SizeOf(is_move ? moves[i].task.from_dtype : DType::kInt64);
      values[i] =
          workspace.ReadBytes(static_cast<const std::byte*>(array) + faults[i] * size, size);
    }
    workspace.Wait();
    for (size_t i = 0; i < faults.size(); ++i) {
      if (faults[i] == kernels::kNoFault) continue;
      const auto position = static_cast<int64_t>(faults[i]);
      if (i < moves.size()) {
        const PendingMove& move = moves[i];
        move.job->Fail(ConversionError(move.field, position, values[i], move.task.from_dtype,
                                       move.task.to_dtype));
      } else {
        const PendingCheck& check = checks[i - moves.size()];
        int64_t value = 0;
        std::memcpy(&value, values[i], sizeof(value));
        check.job->Fail(IndexError(check.field, check.rule, position, check.count, value));
      }
    }
  }

  void LaunchAndCheck() {
    const int64_t count = std::ssize(moves) + std::ssize(checks);
    auto* faults = workspace.Scratch<uint64_t>(count);
    workspace.Fill(faults, 0xff, count * sizeof(uint64_t));
    LaunchMoves(faults);
    LaunchChecks(faults + moves.size());
    const std::span<const uint64_t> found = workspace.Read(faults, count);
    workspace.Wait();
    if (std::ranges::count(found, kernels::kNoFault) != count) FailJobs(found);
  }
};

Inputs::Inputs(device::Workspace& workspace) : state_(new State{workspace}) {}

Inputs::~Inputs() = default;

const std::byte* Inputs::RowMajor(Job& job, const Operand& operand, DType dtype) {
  return state_->Place(job, operand, dtype).data;
}

const std::byte* Inputs::InOwnOrder(Job& job, const Operand& operand, DType dtype) {
  return operand.column_major ? RowMajor(job, operand.Transposed(), dtype)
                              : RowMajor(job, operand, dtype);
}

const int64_t* Inputs::Indices(Job& job, const Operand& operand, IndexRule rule) {
  return reinterpret_cast<const int64_t*>(state_->PlaceIndices(job, operand, rule).data);
}

void Inputs::Prepare() {
  State& state = *state_;
  const auto failed = [](const auto& pending) { return !pending.job->ok(); };
  std::erase_if(state.moves, failed);
  std::erase_if(state.checks, failed);
  if (state.checks.empty() && std::ranges::none_of(state.moves, MayFail)) {
    state.LaunchMoves(nullptr);
  } else {
    state.LaunchAndCheck();
  }
  state.moves.clear();
  state.checks.clear();
}

int64_t Inputs::ScratchBytes(const Operand& operand, DType dtype) {
  const int64_t copy = operand.elements() * SizeOf(dtype);
  if (operand.take) {
    return ScratchBytes(*operand.take, DType::kInt64) + (operand.column_major ? 2 : 1) * copy;
  }
  return operand.column_major || dtype != operand.dtype ? copy : 0;
}

}  // namespace vecreduce::ops
