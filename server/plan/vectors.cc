#include "server/plan/vectors.h"

#include <algorithm>
#include <utility>

namespace vecreduce::ops {
namespace {

using Layout = kernels::SegmentedTask::Weights;

int64_t Product(const Shape& shape, int begin, int end) {
  return ElementsOf(Shape(shape.begin() + begin, shape.begin() + end));
}

// A column-major tensor is the row-major one with its axes reversed. That reverses the axes of the
// results too, which is harmless as long as only one of them is longer than 1.
bool ReadsTransposed(const Vectors& vectors, Vectors::Order order) {
  if (!vectors.input.column_major || order == Vectors::Order::kRowMajor) return false;
  return vectors.axis ? !OrderMatters(vectors.ResultShape()) : order == Vectors::Order::kAny;
}

Vectors Transposed(const Vectors& vectors) {
  Vectors transposed = {.input = vectors.input.Transposed()};
  if (vectors.weights) transposed.weights = vectors.weights->Transposed();
  if (vectors.axis) transposed.axis = vectors.input.rank() - 1 - *vectors.axis;
  return transposed;
}

// The smallest shape that a task can read the weights in, and how it then does.
std::pair<Shape, Layout> WeightsLayout(const Vectors& vectors) {
  const Shape& given = vectors.weights->shape;
  Shape shape = vectors.input.shape;
  if (!vectors.axis || Product(given, *vectors.axis + 1, vectors.input.rank()) != 1) {
    return {shape, Layout::kPerElement};
  }
  std::fill(shape.begin() + *vectors.axis + 1, shape.end(), 1);
  if (Product(given, 0, *vectors.axis) != 1) return {shape, Layout::kPerRow};
  std::fill_n(shape.begin(), *vectors.axis, 1);
  return {shape, Layout::kPerPosition};
}

}  // namespace

Shape Vectors::ResultShape() const {
  if (offsets) return {offsets->elements() - 1};
  if (ResultIsScalar()) return {1};
  Shape shape = input.shape;
  shape.erase(shape.begin() + *axis);
  return shape;
}

kernels::SegmentedTask Vectors::Task(Job& job, Inputs& inputs, const Form& form) const {
  if (ReadsTransposed(*this, form.order)) return Transposed(*this).Task(job, inputs, form);

  kernels::SegmentedTask task = {.input = inputs.RowMajor(job, input, form.dtype),
                                 .dtype = form.dtype};
  if (offsets) {
    task.rows = input.elements();
    task.segments = offsets->elements() - 1;
    task.offsets = inputs.Indices(job, *offsets, IndexRule::Offsets(task.rows));
  } else {
    task.length = length();
    task.segments = axis ? Product(input.shape, 0, *axis) : 1;
    task.inner = axis ? Product(input.shape, *axis + 1, input.rank()) : 1;
    task.rows = task.segments * task.length;
  }
  if (weights) {
    task.weights = Weights(job, inputs, form);
    task.weights_layout = WeightsLayout(*this).second;
  }
  return task;
}

const void* Vectors::Weights(Job& job, Inputs& inputs, const Form& form) const {
  if (ReadsTransposed(*this, form.order)) return Transposed(*this).Weights(job, inputs, form);
  return inputs.Broadcast(job, *weights, form.weights_dtype, WeightsLayout(*this).first);
}

batch::Demand Vectors::Demand(const Form& form) const {
  if (ReadsTransposed(*this, form.order)) return Transposed(*this).Demand(form);

  int64_t scratch = Inputs::ScratchBytes(input, form.dtype);
  int64_t read = input.elements() * SizeOf(form.dtype);
  if (weights) {
    scratch += Inputs::ScratchBytes(*weights, form.weights_dtype);
    const Shape shape = WeightsLayout(*this).first;
    const int64_t bytes = ElementsOf(shape) * SizeOf(form.weights_dtype);
    read += bytes;
    if (shape != weights->shape) scratch += bytes;
  }
  if (offsets) {
    scratch += Inputs::ScratchBytes(*offsets, DType::kInt64);
    read += offsets->elements() * SizeOf(DType::kInt64);
  }
  // Long vectors keep a few partial results for each of their chunks.
  constexpr int64_t kBytesReadPerPartialByte = 64;
  return {.scratch_bytes = scratch + read / kBytesReadPerPartialByte,
          .work_bytes = read + 2 * scratch + count() * SizeOf(form.weights_dtype)};
}

}  // namespace vecreduce::ops
