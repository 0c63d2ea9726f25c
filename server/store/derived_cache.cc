#include "server/store/derived_cache.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "server/device/error.h"

namespace vecreduce::store {

struct DerivedBlock {
  Charge charge;
  Extent memory;
  DerivedKind kind;
  int64_t capacity_rows = 0;
  int64_t current_rows = 0;
  std::vector<int64_t> stale_rows;  // below current_rows; rising, each once
  Clock::Time last_use;
};

namespace {

constexpr int64_t kRowStep = 256;  // capacities are multiples of it

}  // namespace

DerivedCache::Use::Use(DerivedCache& cache, std::shared_ptr<DerivedBlock> block,
                       int64_t tensor_rows)
    : cache_(cache),
      block_(std::move(block)),
      stale_rows_(block_->stale_rows),
      view_{.data = block_->memory->data(),
            .capacity_rows = block_->capacity_rows,
            .rows = std::min(tensor_rows, block_->capacity_rows),
            .current_rows = std::min(tensor_rows, block_->current_rows),
            .stale_rows = stale_rows_},
      filling_(view_.needs_filling()) {}

DerivedCache::Use::~Use() {
  const std::lock_guard lock(cache_.mutex_);
  block_.reset();  // before GiveUpAll goes on
  std::erase(cache_.uses_, this);
  cache_.changed_.notify_all();
}

void DerivedCache::Use::DeclareCurrent() {
  const std::lock_guard lock(cache_.mutex_);
  if (!std::exchange(filling_, false)) return;
  block_->current_rows = std::max(block_->current_rows, view_.rows);
  block_->stale_rows = {};
  cache_.changed_.notify_all();
}

DerivedCache::DerivedCache(device::Device& device, Allocator& allocator, const Budget& resident,
                           const Clock& clock)
    : device_(device), allocator_(allocator), resident_(resident), clock_(clock) {
  device_.device_pool().OnShortage([this] { GiveUpAll(); });
}

DerivedCache::~DerivedCache() { device_.device_pool().OnShortage(nullptr); }

std::unique_ptr<DerivedCache::Use> DerivedCache::Acquire(const Version& tensor,
                                                         const DerivedKind& kind) {
  const int64_t rows = tensor.shape[0];
  if (rows == 0) return nullptr;
  std::unique_lock lock(mutex_);
  std::shared_ptr<DerivedBlock>& block = tensor.storage->derived[kind.key];
  const auto fills_it = [&](const Use* use) { return use->filling_ && use->block_ == block; };
  const auto fills_here = [](const Use* use) {
    return use->filling_ && use->thread_ == std::this_thread::get_id();
  };
  while (std::ranges::any_of(uses_, fills_it) &&
         (block->current_rows < rows || !block->stale_rows.empty())) {
    if (std::ranges::any_of(uses_, fills_here)) return nullptr;  // two could wait for each other
    changed_.wait(lock);
  }
  if (block && block->kind != kind) block.reset();
  if ((!block || block->capacity_rows < rows) && !resting()) Provide(tensor, kind, block);
  if (!block) return nullptr;
  block->last_use = clock_.Now();
  uses_.reserve(uses_.size() + 1);  // so that nothing throws while there is a Use, which locks
  std::unique_ptr<Use> use(new Use(*this, block, rows));
  uses_.push_back(use.get());
  return use;
}

// Replaces `block`, which may be null, with a longer one if there is room. A new block must be
// filled from the start, so each is longer than the last by a share.
void DerivedCache::Provide(const Version& tensor, const DerivedKind& kind,
                           std::shared_ptr<DerivedBlock>& block) {
  // An eighth of the room stays free, or every small write would cost a block its place.
  const auto room = [&] {
    const int64_t own = block ? block->charge.bytes() : 0;
    return ((resident_.limit - resident_.used) / 8 * 7) - (budget_.used - own) - kind.fixed_bytes;
  };
  const int64_t rows = tensor.shape[0];
  const int64_t wanted = (rows + (rows / 4) + kRowStep - 1) / kRowStep * kRowStep;
  const int64_t least = kind.humble ? rows : 1;
  const auto capacity_in = [&](int64_t bytes) {
    const int64_t capacity = std::min(wanted, bytes / kind.bytes_per_row / kRowStep * kRowStep);
    return capacity < least || (block && capacity <= block->capacity_rows / 8 * 9) ? 0 : capacity;
  };
  if (!kind.humble && capacity_in(room()) < wanted) {
    // No block is dropped in vain.
    const std::vector<Place> idle = Oldest(clock_.Now() - kPatience, block.get());
    int64_t freeable = 0;
    for (const Place& place : idle) freeable += (*place.block)->charge.bytes();
    if (capacity_in(room() + freeable) == 0) return;
    Drop(idle, CappedProduct(wanted, kind.bytes_per_row) - room());
  }
  int64_t capacity = capacity_in(room());
  if (capacity == 0 && !kind.humble) return;  // a humble block that is outgrown goes

  block.reset();
  std::erase_if(owners_, [](const std::weak_ptr<Storage>& owner) { return owner.expired(); });
  owners_.insert(tensor.storage);
  allocating_ = std::this_thread::get_id();
  const absl::Cleanup done = [this] { allocating_ = std::thread::id(); };
  // The device may have less than the limits promise.
  for (int tries = 0; tries < 3 && capacity >= least;
       ++tries, capacity = capacity / 2 / kRowStep * kRowStep) {
    const int64_t bytes = kind.fixed_bytes + (kind.bytes_per_row * capacity);
    try {
      DerivedBlock made{Charge(budget_), allocator_.Allocate(bytes, /*will_grow=*/false), kind,
                        capacity};
      allocator_.Grow(made.memory, bytes);
      if (made.charge.GrowTo(bytes)) block = std::make_shared<DerivedBlock>(std::move(made));
      return;
    } catch (const device::Error& error) {
      if (error.kind() != device::Error::Kind::kOutOfMemory) throw;
      rest_until_ = clock_.Now() + kPatience;
    }
  }
}

// The blocks that may go, in the order in which they should: humble ones, and then idle ones.
std::vector<DerivedCache::Place> DerivedCache::Oldest(Clock::Time unused_since,
                                                      const DerivedBlock* spared) {
  std::vector<Place> places;
  for (const std::weak_ptr<Storage>& owner : owners_) {
    const std::shared_ptr<Storage> storage = owner.lock();
    if (!storage) continue;
    for (auto& [key, block] : storage->derived) {
      if (!block || block.get() == spared) continue;
      if (block->kind.humble || block->last_use <= unused_since)
        places.push_back({storage, &block});
    }
  }
  std::ranges::sort(places, {}, [](const Place& place) {
    return std::pair(!(*place.block)->kind.humble, (*place.block)->last_use);
  });
  return places;
}

// Until `bytes` have gone. The memory of a block that is in use follows when its batch ends.
void DerivedCache::Drop(std::span<const Place> places, int64_t bytes) {
  for (const Place& place : places) {
    if (bytes > 0) bytes -= std::exchange(*place.block, nullptr)->charge.bytes();
  }
}

void DerivedCache::NoteOverwrite(Storage& storage, std::span<const int64_t> rows) {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, block] : storage.derived) {
    if (!block) continue;
    std::vector<int64_t>& stale = block->stale_rows;
    const auto before = std::ssize(stale);
    for (const int64_t row : rows) {
      if (row < block->current_rows) stale.push_back(row);
    }
    std::sort(stale.begin() + before, stale.end());
    std::inplace_merge(stale.begin(), stale.begin() + before, stale.end());
    stale.erase(std::unique(stale.begin(), stale.end()), stale.end());
    // The bound keeps the cost of this merge small for a tensor that is written and not searched.
    constexpr int64_t kMostStaleRows = 1 << 16;
    if (std::ssize(stale) <= std::min(block->current_rows / 8, kMostStaleRows)) continue;
    block->current_rows = 0;
    stale = {};
  }
}

void DerivedCache::GiveWayToTensors() {
  const std::lock_guard lock(mutex_);
  const int64_t excess = resident_.used + budget_.used - resident_.limit;
  if (excess > 0) Drop(Oldest(Clock::Time::max()), excess);
}

// Waits for the batches that hold blocks, unless this thread is one: it could wait for itself, or
// for another that waits for it. Its batch then fails, lets go, and runs again.
void DerivedCache::GiveUpAll() {
  const std::thread::id self = std::this_thread::get_id();
  if (allocating_ == self) return;  // one block does not push others out
  if (std::unique_lock lock(mutex_); budget_.used > 0) {
    rest_until_ = clock_.Now() + kPatience;
    Drop(Oldest(Clock::Time::max()), INT64_MAX);
    const bool holds_one =
        std::ranges::any_of(uses_, [&](const Use* use) { return use->thread_ == self; });
    while (!holds_one && !uses_.empty() && resting() && !device_.lost())
      changed_.wait_for(lock, kPollPeriod);
  }
  allocator_.FreeRetired();
}

}  // namespace vecreduce::store
