#include "server/store/writer.h"

#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/store/namespaces.h"
#include "server/store/rules.h"

namespace vecreduce::store {

absl::StatusOr<std::unique_ptr<Writer>> Writer::Open(Store& store, Change change) {
  VR_ASSIGN_OR_RETURN(const Entry planned, store.Check(change));
  const Pin old = change.amends() ? store.Find(change.name) : nullptr;
  auto writer = absl::WrapUnique(new Writer(store, std::move(change)));
  if (old) {
    writer->dtype_ = old->dtype;
    writer->shape_ = old->shape;
  }
  if (planned.persistent() && !store.shared().device().driver().properties().shares_host_memory) {
    writer->sent_.emplace(Draft::Sent{Charge(store.shared().sent_rows_)});
  }
  return writer;
}

absl::Status Writer::AddSent(DType dtype, const Shape& shape, std::span<const std::byte> elements) {
  VR_RETURN_IF_ERROR(Grow(dtype, shape, [&](device::Workspace& workspace, std::byte* to) {
    if (!elements.empty()) workspace.Copy(to, workspace.Borrow(elements), elements.size());
    return absl::OkStatus();
  }));
  constexpr int64_t kBytesPerBlock = 128;
  if (sent_ &&
      sent_->charge.GrowTo(sent_->charge.bytes() + std::ssize(elements) + kBytesPerBlock)) {
    sent_->blocks.emplace_back(elements.begin(), elements.end());
  } else {
    sent_.reset();  // a card may have far more memory than its host can spare
  }
  return absl::OkStatus();
}

absl::Status Writer::Add(DType dtype, const Shape& shape, Fill fill) {
  sent_.reset();
  return Grow(dtype, shape, fill);
}

absl::Status Writer::Grow(DType dtype, const Shape& shape, Fill fill) {
  std::shared_ptr<Draft>& draft = change_.draft;
  const bool overwrites = change_.verb == Verb::kOverwrite;
  const int64_t first = draft ? draft->rows.count() : 0;
  Shape longer = shape;
  longer[0] += first;
  if (dtype_) VR_RETURN_IF_ERROR(CheckRowShape(shape, shape_));
  if (overwrites && longer[0] > std::ssize(change_.at_rows)) {
    return absl::InvalidArgumentError(absl::StrCat("at_rows has ", change_.at_rows.size(),
                                                   " entries, but the stream has ", longer[0],
                                                   " rows or more; give one for each row"));
  }
  VR_RETURN_IF_ERROR(CheckColumnCount(change_, shape));
  store_.Find(change_.name);  // so that the tensor does not expire during a long upload

  const int64_t overdraft = overwrites ? kOverwriteOverdraft : 0;
  if (draft) {
    VR_RETURN_IF_ERROR(store_.Afford(draft->charge, change_.name, dtype, longer, overdraft));
  } else {
    VR_ASSIGN_OR_RETURN(draft, store_.Reserve(change_.name, dtype, shape, overdraft));
  }
  if (!dtype_) {
    dtype_ = dtype;
    shape_ = shape;
  } else if (!overwrites) {
    shape_[0] += shape[0];
  }
  return store_.OnDevice([&](device::Workspace& workspace) {
    DeviceRows& rows = draft->rows;
    rows.Grow(workspace, longer[0] - rows.count());
    VR_RETURN_IF_ERROR(fill(workspace, rows.data() + first * rows.row_bytes()));
    rows.Measure(workspace, first);
    return absl::OkStatus();
  });
}

absl::StatusOr<TensorInfo> Writer::Commit(const std::atomic<bool>& cancelled, std::string write_id,
                                          uint64_t read_version) {
  if (change_.draft) change_.draft->read_version = read_version;
  if (sent_ && change_.draft) change_.draft->sent.emplace(*std::move(sent_));
  Write write{.id = std::move(write_id)};
  write.changes.push_back(std::move(change_));
  return store_.Commit(std::move(write), cancelled);
}

}  // namespace vecreduce::store
