// Named tensors in device memory.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "server/store/budget.h"
#include "server/store/pin.h"

namespace vecreduce::device {
class Device;
class Workspace;
}  // namespace vecreduce::device

namespace vecreduce::store {

struct Draft;
struct Internals;

// Each is set by the flag of its name.
struct Options {
  int64_t max_resident_bytes = 0;  // positive: the caller works out the flag's default
  std::string data_dir;            // empty: nothing persists
  std::string preload_dir;

  // Without a flag: host memory for the overwritten rows that Gets under way still need.
  int64_t max_saved_row_bytes = int64_t{256} << 20;
};

struct TensorInfo {
  std::string name;
  DType dtype;
  Shape shape;
  bool persistent = false;
};

// INVALID_ARGUMENT, naming `field`, unless `name` matches [A-Za-z0-9][A-Za-z0-9._-]{0,127}.
absl::Status CheckName(absl::string_view field, absl::string_view name);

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

// Device memory for a result that will become a tensor. Dropping it gives the memory back, so
// keep it until the device has finished writing.
class PendingTensor {
 public:
  PendingTensor(PendingTensor&&) noexcept;
  PendingTensor& operator=(PendingTensor&&) noexcept;
  ~PendingTensor();

  // Where kernels write the elements, row-major. Aligned to 256 bytes, and never null.
  std::byte* data() const;

  // Call once the writes are enqueued on `workspace`. Enqueues the row statistics of a float
  // matrix, and does nothing for other tensors. May throw device::Error.
  void Seal(device::Workspace& workspace);

 private:
  friend class Store;
  PendingTensor(std::string name, std::unique_ptr<Draft> draft);

  std::string name_;
  std::unique_ptr<Draft> draft_;
};

// Thread-safe. It must outlive every pin, lease, pending tensor, Writer and Reader, and its
// device must outlive it. No method throws. writer.h and reader.h have Put and Get.
class Store {
 public:
  // Returns once the tensors of `data_dir` and `preload_dir` are in device memory.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const Options& options,
                                                     device::Device& device);
  ~Store();

  // The current version, or null. Counts as a use of the tensor. Never waits for a device, a disk
  // or a write. Drop pins as soon as their job has run: overwriting rows may wait for them.
  Pin Find(absl::string_view name);

  // FAILED_PRECONDITION if a result may not replace `name`. As cheap as Find; Commit checks again.
  absl::Status CheckStorable(absl::string_view name) const;

  // RESOURCE_EXHAUSTED past --max_resident_bytes or the device's memory.
  absl::StatusOr<PendingTensor> Reserve(std::string name, DType dtype, const Shape& shape);

  // Publishes all of one job's sealed results at once, or none if a name is protected. The device
  // must have finished writing them. Never waits for a write, so a ReadLease may be held.
  absl::Status Commit(std::span<PendingTensor> tensors, std::chrono::nanoseconds ttl);

  // Sorted by name.
  std::vector<TensorInfo> List() const;

  // Succeeds on a missing name. May wait for a write and for the disk. If `cancelled` is set before
  // its turn comes, it has no effect.
  absl::Status Delete(const std::string& name, const std::atomic<bool>& cancelled = false);

  // What counts against --max_resident_bytes: tensors with their row statistics, uploads under
  // way, and old versions that calls still read.
  int64_t resident_bytes() const;
  int64_t max_resident_bytes() const;

  // Accounts for the host memory of a Get's `take` or a Put's `at_rows`. A short request can name a
  // long list, and a slow caller keeps it. UNAVAILABLE if other calls have the room for now.
  absl::StatusOr<Charge> HoldRowNumbers(absl::string_view field, int64_t count);

  // Runs `work` on one of the store's own workspaces and waits for the device. A device::Error
  // becomes the status.
  absl::Status OnDevice(absl::FunctionRef<absl::Status(device::Workspace&)> work);

  // For the rest of this folder.
  Internals& internals() { return *internals_; }

 private:
  explicit Store(std::unique_ptr<Internals> internals);

  std::unique_ptr<Internals> internals_;
};

}  // namespace vecreduce::store
