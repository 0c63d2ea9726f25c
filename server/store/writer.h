#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "server/store/store.h"

namespace vecreduce::store {

struct Entry;

// The fields of PutRequest.
struct WriteOptions {
  std::string name;
  bool append = false;
  bool persist = false;
  std::optional<std::chrono::nanoseconds> ttl;
  std::optional<std::vector<int64_t>> at_rows;
  std::optional<int64_t> if_rows;
};

// One Put. Its rows gather in device memory of their own and it holds no lock before Commit, so a
// stalled one delays nobody and a dropped one changes nothing. After a failure, only drop it.
class Writer {
 public:
  // Enqueues writing a block's elements to `to`, row-major. May throw device::Error.
  using Fill = absl::FunctionRef<absl::Status(device::Workspace& workspace, std::byte* to)>;

  // Refuses at once what could not be committed now. Commit checks again.
  static absl::StatusOr<std::unique_ptr<Writer>> Open(Store& store, WriteOptions options);
  ~Writer();

  // What to convert a block of `sent` elements to: the stored tensor's dtype if rows are being
  // added to it or overwritten, and otherwise the first block's.
  DType DTypeFor(DType sent) const { return dtype_.value_or(sent); }

  // `dtype` comes from DTypeFor. `fill` is called only once there is room.
  absl::Status Add(DType dtype, const Shape& shape, Fill fill);

  // Call once. When it returns OK, every later Find sees the change, and a persistent tensor's is
  // on disk. It gives up if `cancelled` is set before it has changed anything.
  absl::StatusOr<TensorInfo> Commit(const std::atomic<bool>& cancelled);

 private:
  Writer(Internals& store, WriteOptions options);

  bool replaces() const { return !options_.append && !options_.at_rows; }
  absl::Status CheckAgainst(const Entry& entry) const;
  absl::Status CheckBlock(const Shape& shape) const;
  absl::Status CheckDraftFits(const Entry& entry) const;

  absl::StatusOr<Entry> Replace();
  absl::StatusOr<Entry> Append(const Entry& old);
  absl::StatusOr<Entry> Overwrite(const Entry& old, const std::vector<int64_t>& at_rows,
                                  const std::atomic<bool>& cancelled);

  Internals& store_;
  const WriteOptions options_;
  // What blocks must be like, once that is known. The shape's first axis does not count.
  std::optional<DType> dtype_;
  Shape shape_;
  std::unique_ptr<Draft> draft_;
};

}  // namespace vecreduce::store
