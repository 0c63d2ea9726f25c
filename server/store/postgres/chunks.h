// A tensor's bytes in PostgreSQL: numbered chunks. One that is overwritten stays for a while,
// marked with the version at which it died.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/store/database.h"
#include "server/store/postgres/connection.h"

namespace vecreduce::store::postgres {

// Part of the format. A chunk just fills a page of 8,192 bytes.
inline constexpr int64_t kChunkBytes = 8064;

struct Range {
  int64_t begin;
  int64_t end;
};

inline int64_t RowBytesOf(const TensorInfo& tensor) {
  return ElementsOf(Shape(tensor.shape.begin() + 1, tensor.shape.end())) * SizeOf(tensor.dtype);
}

// Used within one transaction.
class Chunks {
 public:
  Chunks(Connection& connection, int64_t tensor) : connection_(connection), tensor_(tensor) {}

  // Adds bytes to a tensor that has `end` of them.
  absl::Status Extend(int64_t end, const ByteSource& bytes);
  absl::Status Overwrite(std::span<const int64_t> at_rows, int64_t row_bytes,
                         const ByteSource& rows, uint64_t version);

  // Passes on the bytes that `ranges` had at `version`. They rise and do not overlap. DATA_LOSS if
  // any is missing.
  absl::Status Read(std::span<const Range> ranges, uint64_t version, ByteSink sink);

 private:
  // Bytes for one place in one chunk.
  struct Patch {
    int64_t offset;  // in the tensor
    int64_t from;    // in the bytes that go with a list of patches
    int64_t size;
  };

  absl::Status Apply(std::vector<Patch>& patches, std::span<const std::byte> bytes,
                     uint64_t version);
  absl::Status Damaged() const;

  Connection& connection_;
  const int64_t tensor_;
};

}  // namespace vecreduce::store::postgres
