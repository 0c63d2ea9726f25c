#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "base/dtype.h"
#include "base/shape.h"
#include "server/batch/admission.h"
#include "server/batch/task.h"
#include "server/store/pin.h"
#include "server/store/write.h"

namespace vecreduce::metrics {
struct Operation;
}

namespace vecreduce::store {
class Store;
}

namespace vecreduce::table {
struct View;
}

namespace vecreduce::ops {

class Batch;

// Where finished jobs go, such as one thread of a transport.
class Receiver {
 public:
  // The tags of jobs that the engine has let go of: all of one batch that came from this receiver,
  // so that one wake-up serves them. Each job has its status and, if that is OK, its results.
  //
  // It is called on any thread, perhaps from inside Submit, with no lock held. It should only hand
  // the tags on.
  virtual void Finished(std::span<void* const> tags) = 0;

 protected:
  ~Receiver() = default;
};

// Whose a job is, while the engine has it.
struct Submission {
  metrics::Operation* operation;  // jobs share a batch only if this is equal
  batch::Ticket* ticket;          // covers Task::bytes, and grows by what the data turn out to need
  Receiver* receiver;
  void* tag;
};

// A field that a job's reply will have.
struct Field {
  absl::string_view name;  // as in the response message
  DType dtype;
  // 0 where the data decide. Batch::Emit then checks the size against the limits.
  int64_t elements;
};
using Fields = absl::InlinedVector<Field, 3>;

// What is known of a stored field's columns and rows, as in store::Change.
struct Labels {
  std::vector<std::string> columns;
  bool keeps_rows = false;
};

struct OutputOptions {
  bool raw = false;
  // Reply fields to keep on the server, each with its tensor's name.
  std::vector<std::pair<std::string, std::string>> store;
  std::map<std::string, Labels> labels;  // of some of those fields
  std::optional<std::chrono::nanoseconds> ttl;
  std::string write_id;
  int64_t max_reply_bytes = 0;

  // What elements count against that limit. Lists hold floats in at least 4 bytes, integers in 8.
  int64_t ReplyBytes(DType dtype, int64_t elements) const {
    return elements * (raw ? SizeOf(dtype) : std::max(SizeOf(dtype), IsFloat(dtype) ? 4 : 8));
  }
  // The memory that they take on their way out: as they are, in a message unless raw, and
  // serialized, where a listed integer may need 2 bytes more.
  int64_t EncodingBytes(DType dtype, int64_t elements) const {
    const int64_t varints = raw || IsFloat(dtype) ? 0 : 2 * elements;
    return elements * SizeOf(dtype) + (raw ? 1 : 2) * ReplyBytes(dtype, elements) + varints;
  }
};

struct Result {
  absl::string_view field;
  DType dtype;
  Shape shape;
  std::shared_ptr<const std::byte> host;  // row-major elements, unless stored
  std::string stored_as;
  uint64_t version = 0;               // of that tensor
  const std::byte* device = nullptr;  // the elements, while the batch runs
};

// A checked request. Each operation derives from this, adding its inputs and options.
class Job : public batch::Task {
 public:
  virtual ~Job() = default;

  virtual batch::Demand Describe() const = 0;
  virtual Fields ReplyFields() const = 0;

  // The operation's plan, called on one job for the whole batch, whose jobs have equal keys. It
  // may be called again for the same jobs, so it changes nothing in them but their status.
  virtual void RunBatch(Batch& batch) const = 0;

  // Keeps the first failure. The rest of the batch goes on.
  void Fail(const absl::Status& why) { status.Update(why); }
  bool ok() const { return status.ok(); }
  // If the job was cancelled or its deadline has passed.
  void FailIfDead(batch::Clock::time_point now) {
    if (!Dead(now)) return;
    Fail(now >= deadline
             ? absl::DeadlineExceededError("the deadline passed before the call was answered")
             : absl::CancelledError("the call was cancelled"));
  }

  store::Store* store = nullptr;  // of its caller's namespace, which gets its stored results
  OutputOptions output;
  int64_t encoding_bytes = 0;    // of its reply, but for fields whose size the data decide
  std::vector<store::Pin> pins;  // every resident tensor that the job reads
  std::vector<std::pair<store::Pin, uint64_t>> versions;  // those that it must find at a version
  absl::InlinedVector<std::shared_ptr<table::View>, 1> views;  // of the tables that it reads
  Submission submission{};

  absl::Status status;
  absl::InlinedVector<Result, 3> results;
  int64_t lookup_bytes = 0;  // what the views' lookups add to its reply
  store::Write write;  // its stored results, from the end of its batch until they are committed
  std::chrono::nanoseconds kernel_time{0};  // of its batch, from the first launch to the last's end
};

}  // namespace vecreduce::ops
