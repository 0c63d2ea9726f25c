// A write as a value. Put, Delete and Output.store each make one, and Store::Commit checks it,
// makes it durable and applies it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "base/dtype.h"
#include "base/shape.h"

namespace vecreduce::store {

struct Draft;  // memory/rows.h

// Takes the next bytes of some rows, row-major and little-endian. They last until it returns.
using ByteSink = absl::FunctionRef<absl::Status(std::span<const std::byte>)>;
// Passes all the bytes of some rows to a sink, in pieces of any size, as often as it is called.
using ByteSource = std::function<absl::Status(ByteSink)>;

// INVALID_ARGUMENT, naming `field`, unless `name` matches [A-Za-z0-9][A-Za-z0-9._-]{0,127}.
absl::Status CheckName(absl::string_view field, absl::string_view name);
// Likewise unless `id` has at most 64 bytes.
absl::Status CheckWriteId(absl::string_view field, absl::string_view id);

// The names of a tensor's columns, or null.
using Columns = std::shared_ptr<const std::vector<std::string>>;
Columns ShareColumns(std::vector<std::string> names);

struct TensorInfo {
  std::string name;
  DType dtype = DType::kFloat32;
  Shape shape;  // empty once it is deleted
  bool persistent = false;
  uint64_t version = 0;
  std::optional<std::chrono::nanoseconds> ttl;
  Columns columns;
  uint64_t first_version = 0;  // that of the write which created or last replaced it
};

// Receipts on disk hold these letters.
enum class Verb : char {
  kReplace = 'R',    // or create
  kAppend = 'A',     // or create
  kOverwrite = 'O',  // the rows `at_rows`
  kStore = 'S',      // like kReplace, but the tensor keeps its lifetime unless there is a `ttl`
  kDelete = 'D',     // if it exists
};

// What a write does to one tensor. PutRequest describes the fields.
struct Change {
  std::string name;
  Verb verb = Verb::kReplace;
  std::optional<bool> persist;
  std::optional<std::chrono::nanoseconds> ttl;
  std::vector<int64_t> at_rows;
  std::optional<int64_t> if_rows;
  bool if_exists = false;
  std::vector<std::string> columns;
  uint64_t if_not_replaced_since = 0;
  // For kStore: each new row stands for the old row of its number, so this is no replacement.
  bool keeps_rows = false;
  // The new rows, with their statistics. The device has finished writing them.
  std::shared_ptr<Draft> draft;

  // Whether it keeps the rest of a tensor that exists.
  bool amends() const { return verb == Verb::kAppend || verb == Verb::kOverwrite; }
};

// All of it takes effect, under one version, or none does.
struct Write {
  std::vector<Change> changes;  // to different tensors
  // If set, a later write with the same id changes nothing.
  std::string id;
  // Stands for the data that the caller's reply was computed from. A repeat with another basis is
  // refused, since its reply would not describe what was stored.
  uint64_t basis = 0;
  bool known_repeat = false;  // its id had a receipt, so its rows were passed over
};

// What is remembered of a write that had an id.
struct Receipt {
  std::string id;
  std::string what;   // such as "A docs;0": verbs, names and basis. A true repeat has the same
  TensorInfo tensor;  // its first, as the write left it, without columns
};

// How many receipts of durable writes are kept, and as many again of the others.
inline constexpr int64_t kMaxReceipts = 100'000;

}  // namespace vecreduce::store
