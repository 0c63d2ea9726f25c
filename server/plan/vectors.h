// A tensor seen as many vectors: what Normalize, Reduce and ArgMax work on.
#pragma once

#include <cstdint>
#include <optional>

#include "base/dtype.h"
#include "base/shape.h"
#include "kernels/reduce/segmented.h"
#include "server/engine/job.h"
#include "server/plan/inputs.h"
#include "server/plan/operand.h"

namespace vecreduce::ops {

struct Vectors {
  // How much of the row-major order a plan relies on. The less, the more often a column-major
  // input is read in place. Results are row-major in every case.
  enum class Order : uint8_t {
    kAny,        // only which elements make up each vector
    kPositions,  // also their positions within it
    kRowMajor,   // the layout of the whole input
  };

  // How a plan wants the elements.
  struct Form {
    DType dtype;
    DType weights_dtype;
    Order order;
  };

  Operand input;
  // Of the same rank as `input`. Each axis has its size, or 1.
  std::optional<Operand> weights;
  // At most one of these. With neither, the whole input is one vector.
  std::optional<int> axis;  // from 0
  std::optional<Operand> offsets;

  // With one element for each vector: [1] for a scalar.
  Shape ResultShape() const;
  // Whether ResultShape's [1] stands for no axis at all.
  bool ResultIsScalar() const { return !offsets && (!axis || input.rank() == 1); }
  // Whether a position within a vector is a row of the input.
  bool RunsDownRows() const { return axis ? *axis == 0 : !offsets && input.rank() == 1; }
  int64_t count() const { return ElementsOf(ResultShape()); }
  // Of each vector; with `offsets`, of all together.
  int64_t length() const { return axis ? input.shape[*axis] : input.elements(); }

  // Asks `inputs` for the operands and describes them: a task with all but its fold and outputs.
  // If count() is 0, the task must not be launched.
  kernels::SegmentedTask Task(Job& job, Inputs& inputs, const Form& form) const;

  // The `weights` of that task alone, for a form that differs only in their dtype.
  const void* Weights(Job& job, Inputs& inputs, const Form& form) const;

  // What Task and one walk over it cost; the caller sets the key.
  batch::Demand Demand(const Form& form) const;
};

}  // namespace vecreduce::ops
