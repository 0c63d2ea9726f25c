#include "server/store/reader.h"

#include <algorithm>
#include <cstring>
#include <shared_mutex>
#include <span>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "base/status_macros.h"
#include "server/store/internals.h"

namespace vecreduce::store {

// The reader's thread uses it under the storage's shared lock, and writers under the exclusive one.
class Reader::State final : public Watcher {
 public:
  State(Internals& store, const Snapshot& version, std::optional<std::vector<int64_t>> take)
      : store_(store),
        storage_(version.storage),
        rows_(version.rows),
        take_(std::move(take)),
        charge_(store.saved_rows) {
    const std::shared_lock lock(*storage_);
    storage_->Watch(*this);
  }

  ~State() {
    const std::shared_lock lock(*storage_);
    storage_->Unwatch(*this);
  }

  int64_t rows_left() const { return (take_ ? std::ssize(*take_) : rows_.count()) - next_; }

  absl::StatusOr<std::vector<std::byte>> Next(int64_t count) {
    const std::shared_lock lock(*storage_);
    VR_RETURN_IF_ERROR(status_);
    const int64_t row_bytes = rows_.row_bytes();
    std::vector<std::byte> block(count * row_bytes);
    if (!block.empty()) VR_RETURN_IF_ERROR(Download(count, block));
    for (int64_t i = 0; i < count && !saved_.empty(); ++i) {
      const auto old = saved_.find(take_ ? (*take_)[next_ + i] : next_ + i);
      if (old != saved_.end()) std::memcpy(block.data() + i * row_bytes, old->second, row_bytes);
    }
    next_ += count;
    return block;
  }

  void BeforeOverwrite(std::span<const int64_t> rows) override {
    if (!status_.ok() || rows_.row_bytes() == 0) return;
    std::vector<int64_t> needed;
    for (const int64_t row : rows) {
      if (Needs(row) && !saved_.contains(row)) needed.push_back(row);
    }
    if (needed.empty() || Save(needed)) return;
    status_ = absl::UnavailableError(
        "too many of the tensor's rows were overwritten during this Get; retry it");
  }

 private:
  static constexpr int64_t kBytesPerMapEntry = 40;

  absl::Status Download(int64_t count, std::span<std::byte> block) {
    return store_.workspaces.Run([&](device::Workspace& workspace) {
      const std::byte* host =
          take_ ? rows_.Gather(workspace, std::span(*take_).subspan(next_, count))
                : rows_.Download(workspace, next_ * rows_.row_bytes(), std::ssize(block));
      std::memcpy(block.data(), host, block.size());
      return absl::OkStatus();
    });
  }

  bool Needs(int64_t row) {
    if (!take_) return row >= next_ && row < rows_.count();
    if (sorted_take_.empty()) {
      sorted_take_ = *take_;
      std::ranges::sort(sorted_take_);
    }
    return std::ranges::binary_search(sorted_take_, row);
  }

  bool Save(const std::vector<int64_t>& rows) {
    const int64_t row_bytes = rows_.row_bytes();
    if (!charge_.GrowTo(charge_.bytes() + std::ssize(rows) * (row_bytes + kBytesPerMapEntry))) {
      return false;
    }
    const auto save = [&](device::Workspace& workspace) {
      const std::byte* host = rows_.Gather(workspace, rows);
      const auto& copy = copies_.emplace_back(host, host + rows.size() * row_bytes);
      for (size_t i = 0; i < rows.size(); ++i) saved_[rows[i]] = copy.data() + i * row_bytes;
      return absl::OkStatus();
    };
    return store_.workspaces.Run(save).ok();
  }

  Internals& store_;
  const std::shared_ptr<Storage> storage_;
  const Rows rows_;
  const std::optional<std::vector<int64_t>> take_;
  std::vector<int64_t> sorted_take_;  // made when a writer first asks
  int64_t next_ = 0;

  absl::Status status_;
  Charge charge_;
  absl::flat_hash_map<int64_t, const std::byte*> saved_;  // old rows, in copies_
  std::vector<std::vector<std::byte>> copies_;
};

Reader::Reader(Store& store, const Pin& version, std::optional<std::vector<int64_t>> take)
    : state_(std::make_unique<State>(store.internals(), static_cast<const Snapshot&>(*version),
                                     std::move(take))) {}

Reader::~Reader() = default;

int64_t Reader::rows_left() const { return state_->rows_left(); }

absl::StatusOr<std::vector<std::byte>> Reader::Next(int64_t rows) { return state_->Next(rows); }

}  // namespace vecreduce::store
