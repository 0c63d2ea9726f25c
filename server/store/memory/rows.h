#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "server/device/workspace.h"
#include "server/store/memory/allocator.h"
#include "server/store/memory/budget.h"

namespace vecreduce::store {

// A tensor's elements on the device and, for a wide float matrix on the CPU, its row statistics.
// Copies share their memory, and growing one leaves the others as they were. Methods that take an
// allocator or a workspace may throw device::Error.
class DeviceRows {
 public:
  // What such a tensor counts against --max_resident_bytes.
  static int64_t Cost(DType dtype, const Shape& shape);

  // Uninitialized.
  DeviceRows(Allocator& allocator, DType dtype, Shape shape);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t count() const { return shape_[0]; }
  int64_t row_bytes() const { return arrays_[0].row_bytes; }
  int64_t bytes() const { return count() * row_bytes(); }
  std::byte* data() const { return arrays_[0].extent->data(); }
  // Null unless this is a float matrix of 32 columns or more on the CPU backend.
  std::byte* stats() const { return arrays_.size() > 1 ? arrays_[1].extent->data() : nullptr; }

  // Adds uninitialized rows.
  void Grow(device::Workspace& workspace, int64_t more);

  // Adds the rows of `source` and ruins it: its memory is freed as it is copied, so that a large
  // append does not need room twice.
  void Absorb(device::Workspace& workspace, const DeviceRows& source);

  // Gives back the memory that a longer copy took.
  void Trim() const;

  // Enqueues the statistics of the rows from `first` on.
  void Measure(device::Workspace& workspace, int64_t first) const;

  // Enqueues overwriting rows with those of `source`. `at` is on the device. Takes no memory.
  void Scatter(device::Workspace& workspace, const DeviceRows& source, const int64_t* at) const;

  // Host copies, which last until the workspace is reset. Both wait for the device.
  std::span<const std::byte> Download(device::Workspace& workspace, int64_t offset,
                                      int64_t bytes) const;
  std::span<const std::byte> Gather(device::Workspace& workspace,
                                    std::span<const int64_t> rows) const;

 private:
  struct Array {
    int64_t row_bytes;
    Extent extent;
  };

  void MakeRoom(device::Workspace& workspace, Array& array, int64_t more) const;

  Allocator* allocator_;
  DType dtype_;
  Shape shape_;
  absl::InlinedVector<Array, 2> arrays_;  // elements, then statistics
};

// Rows that nobody can see yet, and what they count against --max_resident_bytes. Dropping it gives
// the memory back, so keep it until the device has finished writing.
struct Draft {
  // The same elements as they were sent, so that the disk need not get them back from the device.
  struct Sent {
    Charge charge;
    std::vector<std::vector<std::byte>> blocks;
  };

  Charge charge;
  DeviceRows rows;
  std::optional<Sent> sent;
  // If the call that made these rows read the very tensor that they are for, the version that it
  // read, and otherwise 0. Committing them onto any other version would undo someone's write.
  uint64_t read_version = 0;
};

}  // namespace vecreduce::store
