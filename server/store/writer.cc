#include "server/store/writer.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/internals.h"

namespace vecreduce::store {
namespace {

// Overwriting rows adds nothing in the end, so even a full store lends it this much on the way.
constexpr int64_t kOverwriteOverdraft = int64_t{64} << 20;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

template <typename... Parts>
absl::Status Unmet(const Parts&... parts) {
  return absl::FailedPreconditionError(absl::StrCat(parts...));
}

absl::Status Cancelled() { return absl::CancelledError("the Put was cancelled and had no effect"); }

absl::Status CheckDistinct(std::vector<int64_t> rows) {
  std::ranges::sort(rows);
  const auto twice = std::ranges::adjacent_find(rows);
  if (twice == rows.end()) return absl::OkStatus();
  return Invalid("at_rows lists row ", *twice, " more than once; list each row once");
}

absl::Status CheckInRange(const std::vector<int64_t>& at_rows, int64_t rows) {
  for (size_t i = 0; i < at_rows.size(); ++i) {
    if (at_rows[i] >= 0 && at_rows[i] < rows) continue;
    return Invalid("at_rows[", i, "] is ", at_rows[i], "; the tensor has ", rows,
                   " rows, numbered from 0, and append adds more");
  }
  return absl::OkStatus();
}

absl::Status CheckOptions(const WriteOptions& options, bool has_database) {
  VR_RETURN_IF_ERROR(CheckName("name", options.name));
  if (options.append && options.at_rows) {
    return Invalid("append and at_rows are both set; choose one");
  }
  if (options.persist && options.ttl) {
    return Invalid("persist and ttl are both set; a persistent tensor stays until it is deleted");
  }
  if (options.if_rows && *options.if_rows < 0) {
    return Invalid("if_rows is ", *options.if_rows, "; it must be 0 or more");
  }
  if (options.persist && !has_database) {
    return Unmet("persist is set, but the server was started without --data_dir");
  }
  return options.at_rows ? CheckDistinct(*options.at_rows) : absl::OkStatus();
}

// Whether `block` can follow the rows of `before`.
absl::Status CheckRowShape(const Shape& block, const Shape& before) {
  if (!std::equal(block.begin() + 1, block.end(), before.begin() + 1, before.end())) {
    return Invalid("rows has the shape ", ToString(block), ", but the tensor's is ",
                   ToString(before), "; they must be the same after the first axis");
  }
  int64_t product = block[0] + before[0];
  for (size_t axis = 1; axis < block.size(); ++axis) {
    product = CappedProduct(product, std::max<int64_t>(block[axis], 1));
  }
  if (product < kMaxElements) return absl::OkStatus();
  return Invalid("rows of the shape ", ToString(block), " after ", ToString(before),
                 " make a tensor whose dimensions multiply past 2^48");
}

// Calls `write` with the bytes of `rows` from row `first` on, downloaded slice by slice.
absl::Status Save(Workspaces& workspaces, const Rows& rows, int64_t first,
                  absl::FunctionRef<absl::Status(Database::Source)> write) {
  // Once `write` has succeeded the change is on disk, and must be published come what may.
  bool written = false;
  const absl::Status status = workspaces.Run([&](device::Workspace& workspace) {
    absl::Status result = write([&](int64_t offset, int64_t bytes) {
      workspace.Reset();
      return rows.Download(workspace, first * rows.row_bytes() + offset, bytes);
    });
    written = result.ok();
    return result;
  });
  return written ? absl::OkStatus() : status;
}

}  // namespace

Writer::Writer(Internals& store, WriteOptions options)
    : store_(store), options_(std::move(options)) {}

Writer::~Writer() = default;

absl::StatusOr<std::unique_ptr<Writer>> Writer::Open(Store& store, WriteOptions options) {
  Internals& internals = store.internals();
  VR_RETURN_IF_ERROR(CheckOptions(options, internals.database != nullptr));
  auto writer = absl::WrapUnique(new Writer(internals, std::move(options)));
  const Entry entry = internals.catalog.Use(writer->options_.name);
  VR_RETURN_IF_ERROR(writer->CheckAgainst(entry));
  if (entry.version && !writer->replaces()) {
    writer->dtype_ = entry.version->dtype;
    writer->shape_ = entry.version->shape;
  }
  return writer;
}

absl::Status Writer::CheckAgainst(const Entry& entry) const {
  const std::string& name = options_.name;
  VR_RETURN_IF_ERROR(CheckWritable(name, entry.origin));
  const bool persistent = entry.origin == Origin::kPersistent;
  if (replaces() && persistent && !options_.persist) {
    return Unmet("name \"", name,
                 "\" is persistent; set persist to replace it, or Delete it first");
  }
  if (!replaces() && entry.version && !persistent && options_.persist) {
    return Unmet("persist is set, but \"", name,
                 "\" is not persistent; replace the whole tensor to make it so");
  }
  const int64_t rows = entry.version ? entry.version->shape[0] : 0;
  if (options_.if_rows && *options_.if_rows != rows) {
    return Unmet("if_rows is ", *options_.if_rows, ", but \"", name, "\" has ", rows, " rows");
  }
  if (!options_.at_rows) return absl::OkStatus();
  if (!entry.version) {
    return absl::NotFoundError(
        absl::StrCat("name \"", name, "\" is not a tensor on this server; at_rows needs one"));
  }
  return CheckInRange(*options_.at_rows, rows);
}

absl::Status Writer::CheckBlock(const Shape& shape) const {
  if (dtype_) VR_RETURN_IF_ERROR(CheckRowShape(shape, shape_));
  const int64_t rows = shape[0] + (draft_ ? draft_->rows.count() : 0);
  if (options_.at_rows && rows > std::ssize(*options_.at_rows)) {
    return Invalid("at_rows has ", options_.at_rows->size(), " entries, but the stream has ", rows,
                   " rows or more; give one for each row");
  }
  return absl::OkStatus();
}

absl::Status Writer::Add(DType dtype, const Shape& shape, Fill fill) {
  VR_RETURN_IF_ERROR(CheckBlock(shape));
  store_.catalog.Use(options_.name);  // so that the tensor does not expire during a long upload
  const int64_t overdraft = options_.at_rows ? kOverwriteOverdraft : 0;
  const int64_t first = draft_ ? draft_->rows.count() : 0;
  if (draft_) {
    Shape longer = shape;
    longer[0] += first;
    VR_RETURN_IF_ERROR(store_.Afford(draft_->charge, options_.name, dtype, longer, overdraft));
  } else {
    VR_ASSIGN_OR_RETURN(draft_, store_.NewDraft(options_.name, dtype, shape, overdraft));
  }
  if (!dtype_) {
    dtype_ = dtype;
    shape_ = shape;
  } else if (!options_.at_rows) {
    shape_[0] += shape[0];
  }
  return store_.workspaces.Run([&](device::Workspace& workspace) {
    Rows& rows = draft_->rows;
    rows.Grow(store_.allocator, workspace, first + shape[0] - rows.count());
    VR_RETURN_IF_ERROR(fill(workspace, rows.data() + first * rows.row_bytes()));
    rows.Measure(workspace, first);
    return absl::OkStatus();
  });
}

// The tensor may have been replaced since the blocks were checked and converted.
absl::Status Writer::CheckDraftFits(const Entry& entry) const {
  const Rows& rows = draft_->rows;
  if (options_.at_rows && rows.count() != std::ssize(*options_.at_rows)) {
    return Invalid("at_rows has ", options_.at_rows->size(), " entries, but the stream has ",
                   rows.count(), " rows; give one for each row");
  }
  VR_RETURN_IF_ERROR(CheckRowShape(rows.shape(), entry.version->shape));
  if (rows.dtype() == entry.version->dtype) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrCat("\"", options_.name, "\" became ", NameOf(entry.version->dtype), " while ",
                   NameOf(rows.dtype()), " rows were on their way; nothing was changed, so retry"));
}

absl::StatusOr<TensorInfo> Writer::Commit(const std::atomic<bool>& cancelled) {
  if (!draft_) {
    return Invalid("rows is missing; send at least one block, which may have no rows");
  }
  const auto claim = store_.catalog.Acquire(options_.name, options_.persist, cancelled);
  if (!claim) return Cancelled();
  const Entry& old = claim->entry();
  VR_RETURN_IF_ERROR(CheckAgainst(old));

  Entry entry;
  if (replaces() || !old.version) {
    VR_ASSIGN_OR_RETURN(entry, Replace());
  } else {
    VR_RETURN_IF_ERROR(CheckDraftFits(old));
    VR_ASSIGN_OR_RETURN(
        entry, options_.at_rows ? Overwrite(old, *options_.at_rows, cancelled) : Append(old));
  }
  claim->Publish(entry);
  draft_.reset();
  return InfoOf(options_.name, entry);
}

absl::StatusOr<Entry> Writer::Replace() {
  if (options_.persist) {
    const Rows& rows = draft_->rows;
    VR_RETURN_IF_ERROR(Save(store_.workspaces, rows, 0, [&](Database::Source source) {
      return store_.database->Replace({options_.name, rows.dtype(), rows.shape(), true}, source);
    }));
  }
  return Entry{std::move(*draft_).Finish(),
               options_.persist ? Origin::kPersistent : Origin::kMemory, options_.ttl};
}

// The new rows go behind the current version, where no reader looks.
absl::StatusOr<Entry> Writer::Append(const Entry& old) {
  if (draft_->rows.count() == 0) return old;
  const Rows& shorter = old.version->rows;
  Rows rows = shorter;
  absl::Status status = store_.workspaces.Run([&](device::Workspace& workspace) {
    rows.Absorb(store_.allocator, workspace, draft_->rows);
    return absl::OkStatus();
  });
  if (status.ok() && old.origin == Origin::kPersistent) {
    status = Save(store_.workspaces, rows, shorter.count(), [&](Database::Source source) {
      return store_.database->Append(options_.name, rows.count(), source);
    });
  }
  if (!status.ok()) {
    shorter.Trim();
    return status;
  }
  const std::shared_ptr<Storage>& storage = old.version->storage;
  storage->charge().GrowFrom(draft_->charge, Rows::Cost(rows.dtype(), rows.shape()));
  return Entry{std::make_shared<Snapshot>(storage, std::move(rows)), old.origin, old.ttl};
}

// All that can fail on a sound device comes before the disk, and the disk before the rows in
// memory. Readers wait only for the last step.
absl::StatusOr<Entry> Writer::Overwrite(const Entry& old, const std::vector<int64_t>& at_rows,
                                        const std::atomic<bool>& cancelled) {
  if (at_rows.empty()) return old;
  Storage& storage = *old.version->storage;
  if (!storage.AwaitOldVersions(cancelled)) return Cancelled();
  VR_RETURN_IF_ERROR(store_.workspaces.Run([&](device::Workspace& workspace) {
    const int64_t* at = workspace.Upload(at_rows);
    workspace.Wait();
    if (old.origin == Origin::kPersistent) {
      VR_RETURN_IF_ERROR(Save(store_.workspaces, draft_->rows, 0, [&](Database::Source source) {
        return store_.database->Overwrite(options_.name, at_rows, source);
      }));
    }
    const std::lock_guard lock(storage);
    for (Watcher* watcher : storage.watchers()) watcher->BeforeOverwrite(at_rows);
    old.version->rows.Scatter(workspace, draft_->rows, at);
    workspace.Wait();
    return absl::OkStatus();
  }));
  return old;
}

}  // namespace vecreduce::store
