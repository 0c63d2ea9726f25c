#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "server/store/store.h"

namespace vecreduce::store {

// Gathers the rows of one Change, block by block, in device memory of their own. It holds no lock,
// so a stalled one delays nobody and a dropped one changes nothing. After a failure, only drop it.
class Writer {
 public:
  // Enqueues writing a block's elements to `to`, row-major. May throw device::Error.
  using Fill = absl::FunctionRef<absl::Status(device::Workspace& workspace, std::byte* to)>;

  // Refuses at once what could not be committed now. Commit checks again.
  static absl::StatusOr<std::unique_ptr<Writer>> Open(Store& store, Change change);

  // What to convert a block of `sent` elements to: the stored tensor's dtype if rows are being
  // added to it or overwritten, and otherwise the first block's.
  DType DTypeFor(DType sent) const { return dtype_.value_or(sent); }

  // A block from the host, row-major, or one that `fill` makes once there is room. `dtype` comes
  // from DTypeFor.
  absl::Status AddSent(DType dtype, const Shape& shape, std::span<const std::byte> elements);
  absl::Status Add(DType dtype, const Shape& shape, Fill fill);

  // Call once: Store::Commit, of this change alone. `read_version` is as in Draft.
  absl::StatusOr<TensorInfo> Commit(const std::atomic<bool>& cancelled, std::string write_id = "",
                                    uint64_t read_version = 0);

 private:
  Writer(Store& store, Change change) : store_(store), change_(std::move(change)) {}

  absl::Status Grow(DType dtype, const Shape& shape, Fill fill);

  Store& store_;
  Change change_;
  // What blocks must be like, once that is known. The shape's first axis does not count.
  std::optional<DType> dtype_;
  Shape shape_;
  std::optional<Draft::Sent> sent_;  // while it holds every block of a durable write
};

}  // namespace vecreduce::store
