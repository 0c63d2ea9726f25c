#include "server/plan/inputs.h"

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/core/convert.h"
#include "server/table/view.h"

namespace vecreduce::ops {
namespace {

absl::Status IndexError(absl::string_view field, const Shape& shape, IndexRule rule,
                        int64_t position, int64_t value) {
  const int64_t width = shape.size() == 2 ? shape[1] : 1;
  const std::string place =
      width > 1 ? absl::StrCat(position / width, ", ", position % width) : absl::StrCat(position);
  std::string remedy;
  if (rule.kind == IndexRule::Kind::kRange) {
    remedy = rule.low < rule.high
                 ? absl::StrCat("it must be from ", rule.low, " to ", rule.high - 1)
                 : "there is nothing for it to refer to";
  } else if (position == 0 && value != 0) {
    remedy = "offsets must start at 0";
  } else if (position == ElementsOf(shape) - 1 || value > rule.high) {
    remedy = absl::StrCat("offsets must end at ", rule.high, ", the length of what they divide");
  } else {
    remedy = "offsets must never fall, and the one before it is greater";
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s[%s] is %d; %s", field, place, value, remedy));
}

// `value` is the element at `position`.
absl::Status ConversionError(absl::string_view field, int64_t position, const std::byte* value,
                             const kernels::MaterializeTask& task) {
  const DType to = task.to_dtype;
  const std::string text = VisitDType(task.from_dtype, [&]<typename T>(T element) {
    std::memcpy(&element, value, sizeof(T));
    if constexpr (std::is_integral_v<T>) {
      return absl::StrCat(int64_t{element});
    } else {
      return absl::StrFormat("%.*g", sizeof(T) == 8 ? 15 : 8, Cast<double>(element));
    }
  });
  return absl::InvalidArgumentError(absl::StrFormat(
      "element %d of %s is %s, which %s cannot hold; use %s that it can, or a wider dtype",
      position, field, text, NameOf(to), IsFloat(to) ? "magnitudes" : "whole numbers"));
}

absl::Status CopyIndices(const Operand& operand, IndexRule rule, int64_t* out) {
  VR_RETURN_IF_ERROR(CopyRowMajor(operand, DType::kInt64, reinterpret_cast<std::byte*>(out)));
  if (rule.kind == IndexRule::Kind::kAny) return absl::OkStatus();
  const kernels::IndexCheckTask check = rule.CheckOf(out, operand.elements());
  for (int64_t i = 0; i < check.count; ++i) {
    if (!check.Obeys(i)) return IndexError(operand.field, operand.shape, rule, i, out[i]);
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CopyRowMajor(const Operand& operand, DType dtype, std::byte* out) {
  const std::byte* from = operand.sent.data();
  uint64_t fault = kernels::kNoFault;
  kernels::MaterializeTask task = {.from = from,
                                   .from_dtype = operand.dtype,
                                   .to = out,
                                   .to_dtype = dtype,
                                   .elements = operand.elements(),
                                   .first_fault = &fault};
  if (operand.column_major) {
    task.rank = operand.rank();
    std::copy(operand.shape.begin(), operand.shape.end(), task.shape.begin());
  }
  kernels::MaterializeOnHost(task);
  if (fault == kernels::kNoFault) return absl::OkStatus();
  return ConversionError(operand.field, fault, from + fault * SizeOf(operand.dtype), task);
}

absl::StatusOr<std::vector<int64_t>> ReadIndices(const Operand& operand, IndexRule rule) {
  std::vector<int64_t> indices(operand.elements());
  VR_RETURN_IF_ERROR(CopyIndices(operand, rule, indices.data()));
  return indices;
}

const std::byte* Inputs::RowMajor(Job& job, const Operand& operand, DType dtype) {
  if (operand.resident || operand.take) return PlaceResident(job, operand, dtype).data;
  if (dtype == operand.dtype && !operand.column_major) return workspace_.Borrow(operand.sent);
  const device::Workspace::Mirror staged = workspace_.Stage(operand.elements() * SizeOf(dtype));
  job.Fail(CopyRowMajor(operand, dtype, staged.host));
  return staged.device;
}

const std::byte* Inputs::Broadcast(Job& job, const Operand& operand, DType dtype,
                                   const Shape& shape) {
  const std::byte* from = RowMajor(job, operand, dtype);
  if (shape == operand.shape) return from;
  std::byte* to = workspace_.ScratchBytes(ElementsOf(shape) * SizeOf(dtype));
  kernels::BroadcastTask task{from, to, SizeOf(dtype), ElementsOf(shape), operand.rank()};
  std::ranges::copy(operand.shape, task.from_shape.begin());
  std::ranges::copy(shape, task.to_shape.begin());
  broadcasts_.emplace_back(&job, task);
  return to;
}

const int64_t* Inputs::Indices(Job& job, const Operand& operand, IndexRule rule) {
  return reinterpret_cast<const int64_t*>(PlaceIndices(job, operand, rule).data);
}

// The first step that has to copy also converts.
Inputs::Placed Inputs::PlaceResident(Job& job, const Operand& operand, DType dtype) {
  Placed placed = {operand.resident ? operand.resident->data : workspace_.Borrow(operand.sent)};
  DType placed_dtype = operand.dtype;
  const auto add_move = [&](kernels::MaterializeTask task) {
    std::byte* to = workspace_.ScratchBytes(operand.elements() * SizeOf(dtype));
    task.from = placed.data;
    task.from_dtype = std::exchange(placed_dtype, dtype);
    task.to = to;
    task.to_dtype = dtype;
    task.elements = operand.elements();
    moves_.push_back({&job, operand.field, placed.rounds, task});
    placed = {to, placed.rounds + 1};
  };

  if (operand.take) {
    const Shape stored = operand.resident ? operand.resident->shape
                                          : Shape{std::ssize(operand.sent) / SizeOf(operand.dtype)};
    const Placed take = PlaceIndices(job, *operand.take, IndexRule::Range(0, stored[0]));
    // The gather need not wait for the verdict on `take`: it passes over rows that do not exist.
    placed.rounds = take.rounds;
    add_move({.take = reinterpret_cast<const int64_t*>(take.data),
              .row_elements = ElementsOf(Shape(stored.begin() + 1, stored.end())),
              .from_rows = stored[0]});
  }
  if (operand.column_major) {
    kernels::MaterializeTask transpose = {.rank = operand.rank()};
    std::ranges::copy(operand.shape, transpose.shape.begin());
    add_move(transpose);
  }
  if (placed_dtype != dtype) add_move({});
  return placed;
}

Inputs::Placed Inputs::PlaceIndices(Job& job, const Operand& operand, IndexRule rule) {
  if (operand.view != nullptr && operand.column == nullptr) {
    return {reinterpret_cast<const std::byte*>(operand.view->rows)};
  }
  // Only a `take` needs to know its rounds, and it always has a rule.
  if (rule.kind == IndexRule::Kind::kAny) return {RowMajor(job, operand, DType::kInt64)};
  const int64_t count = operand.elements();
  if (operand.resident) {
    const Placed placed = PlaceResident(job, operand, DType::kInt64);
    checks_.push_back({&job, operand.field, operand.shape, rule,
                       rule.CheckOf(reinterpret_cast<const int64_t*>(placed.data), count)});
    return placed;
  }
  const device::Workspace::Mirror staged = workspace_.Stage(count * sizeof(int64_t));
  job.Fail(CopyIndices(operand, rule, reinterpret_cast<int64_t*>(staged.host)));
  return {staged.device};
}

void Inputs::Prepare() {
  Start();
  Judge();
}

void Inputs::Start() {
  const auto failed = [](const auto& pending) { return !pending.job->ok(); };
  std::erase_if(moves_, failed);
  std::erase_if(checks_, failed);
  const bool may_fail = !checks_.empty() || std::ranges::any_of(moves_, [](const Move& move) {
    return kernels::ConversionMayFail(move.task.from_dtype, move.task.to_dtype);
  });
  if (may_fail) {
    faults_ = workspace_.StageFilled<uint64_t>(0xff, std::ssize(moves_) + std::ssize(checks_));
    uint64_t* next = faults_;
    for (Move& move : moves_) move.task.first_fault = next++;
    for (Check& check : checks_) check.task.first_fault = next++;
  }
  LaunchMoves();
  std::vector<kernels::BroadcastTask> tasks;
  for (const auto& [job, task] : std::exchange(broadcasts_, {})) {
    if (job->ok()) tasks.push_back(task);
  }
  if (!tasks.empty()) workspace_.Launch(kernels::ForEach<kernels::BroadcastTask>{tasks});
}

void Inputs::LaunchMoves() {
  std::vector<kernels::MaterializeTask> tasks;
  for (int round = 0;; ++round, tasks.clear()) {
    for (const Move& move : moves_) {
      if (move.round == round) tasks.push_back(move.task);
    }
    if (tasks.empty()) return;
    workspace_.Launch(kernels::Materialize{tasks});
  }
}

void Inputs::Judge() {
  const std::vector<Move> moves = std::exchange(moves_, {});
  const std::vector<Check> checks = std::exchange(checks_, {});
  if (faults_ == nullptr) return;
  std::vector<kernels::IndexCheckTask> tasks;
  tasks.reserve(checks.size());
  for (const Check& check : checks) tasks.push_back(check.task);
  workspace_.Launch(kernels::IndexCheck{tasks});
  const uint64_t* found = workspace_
                              .ReadWithSmallResults(std::exchange(faults_, nullptr),
                                                    std::ssize(moves) + std::ssize(checks))
                              .data();

  // Errors quote the value at fault.
  const auto fetch = [&](const void* array, uint64_t position, int size) {
    const std::byte* value =
        workspace_.ReadBytes(static_cast<const std::byte*>(array) + position * size, size);
    workspace_.Wait();
    return value;
  };
  for (const auto& [job, field, round, task] : moves) {
    if (const uint64_t at = *found++; at != kernels::kNoFault) {
      job->Fail(ConversionError(field, at, fetch(task.from, at, SizeOf(task.from_dtype)), task));
    }
  }
  for (const auto& [job, field, shape, rule, task] : checks) {
    if (const uint64_t at = *found++; at != kernels::kNoFault) {
      const auto* value = reinterpret_cast<const int64_t*>(fetch(task.values, at, sizeof(int64_t)));
      job->Fail(IndexError(field, shape, rule, at, *value));
    }
  }
}

int64_t Inputs::ScratchBytes(const Operand& operand, DType dtype) {
  const int64_t copy = operand.elements() * SizeOf(dtype);
  if (operand.take) {
    return ScratchBytes(*operand.take, DType::kInt64) + (operand.column_major ? 2 : 1) * copy;
  }
  return operand.column_major || dtype != operand.dtype ? copy : 0;
}

}  // namespace vecreduce::ops
