#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "base/dtype.h"
#include "base/shape.h"

namespace vecreduce::kernels {
struct RowStats;  // kernels/score/row_stats.h
}

namespace vecreduce::store {

class Storage;

// One version of a resident tensor: row-major, in one range of device addresses. Appends,
// replacement and deletion leave it as it is. Rows are overwritten in place, so its elements may
// be read only under a ReadLease, which the engine holds while a batch runs.
struct Version {
  DType dtype;
  Shape shape;
  const std::byte* data;
  // One for each row if the tensor is a float matrix of 32 columns or more on the CPU backend;
  // otherwise null.
  const kernels::RowStats* row_stats;
  std::shared_ptr<Storage> storage;
  // TensorInfo.version. Overwriting rows raises it, so it holds still only under a ReadLease.
  mutable std::atomic<uint64_t> number;
};

using Pin = std::shared_ptr<const Version>;

// ABORTED unless `wanted`, the version that `field` asks for, is 0 or `number`.
absl::Status CheckVersion(absl::string_view field, uint64_t wanted, uint64_t number);

// Keeps the rows of some pinned tensors from being overwritten. It waits for a write under way,
// which takes as long as a copy on the device. Hold at most one on a thread, and release it only
// once the device has finished reading. Pins may repeat, and may be dropped meanwhile.
class ReadLease {
 public:
  explicit ReadLease(std::span<const Pin> pins);
  ~ReadLease() { Release(); }
  ReadLease(const ReadLease&) = delete;
  ReadLease& operator=(const ReadLease&) = delete;

  // Does nothing the second time.
  void Release();

 private:
  std::vector<std::shared_ptr<Storage>> held_;
};

}  // namespace vecreduce::store
