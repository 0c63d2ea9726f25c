#include "server/store/memory/rows.h"

#include <algorithm>
#include <utility>

#include "kernels/core/copy_rows.h"
#include "kernels/score/row_stats.h"

namespace vecreduce::store {
namespace {

// For a tensor's bookkeeping, so that even empty ones are limited in number.
constexpr int64_t kLeastCost = 512;

// How much of an append is held twice at a time.
constexpr int64_t kMoveBytes = int64_t{256} << 20;

// The statistics of a narrower row take longer to fetch than to compute, and rival its own size.
constexpr int64_t kLeastWidthWithStats = 32;

int64_t StatsBytes(DType dtype, const Shape& shape) {
  const bool kept = IsFloat(dtype) && shape.size() == 2 && shape[1] >= kLeastWidthWithStats;
  return kept ? sizeof(kernels::RowStats) : 0;
}

int64_t RowBytes(DType dtype, const Shape& shape) {
  return ElementsOf(Shape(shape.begin() + 1, shape.end())) * SizeOf(dtype);
}

}  // namespace

int64_t DeviceRows::Cost(DType dtype, const Shape& shape) {
  return std::max(kLeastCost, shape[0] * (RowBytes(dtype, shape) + StatsBytes(dtype, shape)));
}

DeviceRows::DeviceRows(Allocator& allocator, DType dtype, Shape shape)
    : allocator_(&allocator), dtype_(dtype), shape_(std::move(shape)) {
  arrays_.push_back({RowBytes(dtype_, shape_)});
  // A GPU's kernels sum the squares of a row as they read it.
  if (const int64_t stats = StatsBytes(dtype_, shape_); stats > 0 && !allocator.on_gpu())
    arrays_.push_back({stats});
  for (Array& array : arrays_) {
    array.extent = allocator.Allocate(count() * array.row_bytes);
    allocator_->Grow(array.extent, count() * array.row_bytes);
  }
}

// Pooled arrays double as they move, so that many small appends cost a constant each.
void DeviceRows::MakeRoom(device::Workspace& workspace, Array& array, int64_t more) const {
  const int64_t used = count() * array.row_bytes;
  const int64_t needed = used + more * array.row_bytes;
  if (std::cmp_less_equal(needed, array.extent->capacity())) return;
  auto larger = allocator_->Allocate(std::max(needed, std::min(2 * used, kMaxPooledBytes)));
  allocator_->Grow(larger, used);
  if (used > 0) {
    workspace.Copy(larger->data(), array.extent->data(), used);
    workspace.Wait();
  }
  array.extent = std::move(larger);
}

void DeviceRows::Grow(device::Workspace& workspace, int64_t more) {
  for (Array& array : arrays_) {
    MakeRoom(workspace, array, more);
    allocator_->Grow(array.extent, (count() + more) * array.row_bytes);
  }
  shape_[0] += more;
}

void DeviceRows::Absorb(device::Workspace& workspace, const DeviceRows& source) {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    Array& array = arrays_[i];
    MakeRoom(workspace, array, source.count());
    device::Region& from = *source.arrays_[i].extent;
    const int64_t used = count() * array.row_bytes;
    const int64_t added = source.count() * array.row_bytes;
    for (int64_t done = 0; done < added; done += kMoveBytes) {
      const int64_t bytes = std::min(kMoveBytes, added - done);
      from.DiscardFront(done);
      allocator_->Grow(array.extent, used + done + bytes);
      workspace.Copy(array.extent->data() + used + done, from.data() + done, bytes);
      workspace.Wait();
    }
  }
  shape_[0] += source.count();
}

void DeviceRows::Trim() const {
  for (const Array& array : arrays_) array.extent->Shrink(count() * array.row_bytes);
}

void DeviceRows::Measure(device::Workspace& workspace, int64_t first) const {
  if (stats() == nullptr || first == count()) return;
  workspace.LaunchOnCpu(
      kernels::ComputeRowStats{.matrix = data(),
                               .dtype = dtype_,
                               .width = shape_[1],
                               .count = count() - first,
                               .first_row = first,
                               .stats = reinterpret_cast<kernels::RowStats*>(stats())});
}

void DeviceRows::Scatter(device::Workspace& workspace, const DeviceRows& source,
                         const int64_t* at) const {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    workspace.Launch(kernels::CopyRowsArgs{.from = source.arrays_[i].extent->data(),
                                           .to = arrays_[i].extent->data(),
                                           .to_rows = at,
                                           .rows = source.count(),
                                           .row_bytes = arrays_[i].row_bytes});
  }
}

std::span<const std::byte> DeviceRows::Download(device::Workspace& workspace, int64_t offset,
                                                int64_t bytes) const {
  const auto host = workspace.Read(data() + offset, bytes);
  workspace.Wait();
  return host;
}

std::span<const std::byte> DeviceRows::Gather(device::Workspace& workspace,
                                              std::span<const int64_t> rows) const {
  const int64_t bytes = std::ssize(rows) * row_bytes();
  std::byte* gathered = workspace.ScratchBytes(bytes);
  workspace.Launch(kernels::CopyRowsArgs{
      .from = data(),
      .from_rows = reinterpret_cast<const int64_t*>(workspace.UploadBytes(std::as_bytes(rows))),
      .to = gathered,
      .rows = std::ssize(rows),
      .row_bytes = row_bytes()});
  const auto host = workspace.Read(gathered, bytes);
  workspace.Wait();
  return host;
}

}  // namespace vecreduce::store
