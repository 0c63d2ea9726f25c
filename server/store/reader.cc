#include "server/store/reader.h"

#include <algorithm>
#include <shared_mutex>
#include <utility>

#include "base/status_macros.h"

namespace vecreduce::store {

Reader::Reader(Store& store, const Pin& version, std::optional<std::vector<int64_t>> take)
    : store_(store),
      storage_(version->storage),
      rows_(static_cast<const Snapshot&>(*version).rows),
      take_(std::move(take)),
      charge_(store.saved_rows_) {
  const std::shared_lock lock(*storage_);
  storage_->Watch(*this);
  version_ = version->number;
}

Reader::~Reader() {
  const std::shared_lock lock(*storage_);
  storage_->Unwatch(*this);
}

absl::StatusOr<std::vector<std::byte>> Reader::Next(int64_t count) {
  const std::shared_lock lock(*storage_);
  if (overtaken_) {
    return absl::UnavailableError(
        "too many of the tensor's rows were overwritten during this Get; retry it");
  }
  const int64_t row_bytes = rows_.row_bytes();
  std::vector<std::byte> block;
  const auto download = [&](device::Workspace& workspace) {
    const auto host = take_ ? rows_.Gather(workspace, std::span(*take_).subspan(next_, count))
                            : rows_.Download(workspace, next_ * row_bytes, count * row_bytes);
    block.assign(host.begin(), host.end());
    return absl::OkStatus();
  };
  if (count * row_bytes > 0) VR_RETURN_IF_ERROR(store_.OnDevice(download));
  for (int64_t i = 0; i < count && !saved_.empty(); ++i) {
    const auto old = saved_.find(take_ ? (*take_)[next_ + i] : next_ + i);
    if (old != saved_.end()) std::ranges::copy(old->second, block.begin() + i * row_bytes);
  }
  next_ += count;
  return block;
}

void Reader::BeforeOverwrite(std::span<const int64_t> rows) {
  constexpr int64_t kBytesPerMapEntry = 64;
  const int64_t row_bytes = rows_.row_bytes();
  if (overtaken_ || row_bytes == 0) return;
  std::vector<int64_t> needed;
  for (const int64_t row : rows) {
    if (Needs(row) && !saved_.contains(row)) needed.push_back(row);
  }
  if (needed.empty()) return;
  const auto save = [&](device::Workspace& workspace) {
    const std::byte* host = rows_.Gather(workspace, needed).data();
    for (const int64_t row : needed) {
      saved_[row].assign(host, host + row_bytes);
      host += row_bytes;
    }
    return absl::OkStatus();
  };
  const int64_t bytes = charge_.bytes() + std::ssize(needed) * (row_bytes + kBytesPerMapEntry);
  overtaken_ = !charge_.GrowTo(bytes) || !store_.OnDevice(save).ok();
}

bool Reader::Needs(int64_t row) {
  if (!take_) return row >= next_ && row < rows_.count();
  if (sorted_take_.empty()) {
    sorted_take_ = *take_;
    std::ranges::sort(sorted_take_);
  }
  return std::ranges::binary_search(sorted_take_, row);
}

}  // namespace vecreduce::store
