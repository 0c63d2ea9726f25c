#include "server/table/dictionary.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "absl/hash/hash.h"

namespace vecreduce::table {
namespace {

constexpr uint32_t kFirstShelf = 8;  // codes

// The shelf of a code, and its place there.
std::pair<int, uint32_t> PlaceOf(int32_t code) {
  const uint32_t shifted = code + kFirstShelf;
  return {std::bit_width(shifted / kFirstShelf) - 1, shifted - std::bit_floor(shifted)};
}

}  // namespace

absl::string_view Dictionary::Text(int32_t code) const {
  const auto [shelf, place] = PlaceOf(code);
  const char* kept = shelves_[shelf][place];
  uint32_t length = 0;
  std::memcpy(&length, kept, sizeof(length));
  return {kept + sizeof(length), length};
}

std::pair<size_t, int32_t> Dictionary::Probe(const Slots& slots, absl::string_view text) const {
  for (size_t at = absl::Hash<absl::string_view>()(text);; ++at) {
    at &= slots.size() - 1;
    const int32_t held = slots[at].load(std::memory_order_acquire);
    if (held == 0 || Text(held - 1) == text) return {at, held};
  }
}

std::optional<int32_t> Dictionary::Find(absl::string_view text) const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Slots> slots = slots_;
  lock.unlock();
  const int32_t held = slots ? Probe(*slots, text).second : 0;
  return held == 0 ? std::nullopt : std::optional(held - 1);
}

std::shared_ptr<const TextOrder> Dictionary::Order() const {
  const std::lock_guard lock(order_mutex_);
  if (!order_) order_ = std::make_shared<TextOrder>();
  const std::vector<int32_t>& known = order_->codes;
  std::vector<int32_t> added(size() - known.size());
  if (added.empty()) return order_;
  std::iota(added.begin(), added.end(), static_cast<int32_t>(known.size()));
  const auto before = [this](int32_t a, int32_t b) { return Text(a) < Text(b); };
  std::sort(added.begin(), added.end(), before);

  auto order = std::make_shared<TextOrder>();
  std::vector<int32_t>& codes = order->codes;
  codes.reserve(known.size() + added.size());
  auto next = known.begin();
  for (const int32_t code : added) {
    const auto end = std::lower_bound(next, known.end(), code, before);
    codes.insert(codes.end(), std::exchange(next, end), end);
    codes.push_back(code);
  }
  codes.insert(codes.end(), next, known.end());
  order->ranks.resize(codes.size());
  for (int32_t rank = 0; rank < std::ssize(codes); ++rank) order->ranks[codes[rank]] = rank;
  return order_ = std::move(order);
}

int32_t Dictionary::Add(absl::string_view text) {
  const int32_t code = size();
  if (!slots_ || code >= std::ssize(*slots_) / 2) Rehash();
  const auto [at, held] = Probe(*slots_, text);
  if (held != 0) return held - 1;

  const auto [shelf, place] = PlaceOf(code);
  if (place == 0) {
    shelves_[shelf] = std::make_unique_for_overwrite<const char*[]>(size_t{kFirstShelf} << shelf);
  }
  shelves_[shelf][place] = Keep(text);
  bytes_ += std::ssize(text) + kBytesPerText;
  size_.store(code + 1, std::memory_order_release);
  (*slots_)[at].store(code + 1, std::memory_order_release);
  return code;
}

// Readers go on with the old slots meanwhile.
void Dictionary::Rehash() {
  auto slots = std::make_shared<Slots>(slots_ ? 2 * slots_->size() : 2 * size_t{kFirstShelf});
  const size_t mask = slots->size() - 1;
  for (int32_t code = 0, end = size(); code < end; ++code) {
    size_t at = absl::Hash<absl::string_view>()(Text(code));
    while ((*slots)[at & mask].load(std::memory_order_relaxed) != 0) ++at;
    (*slots)[at & mask].store(code + 1, std::memory_order_relaxed);
  }
  const std::lock_guard lock(mutex_);
  slots_.swap(slots);
}

const char* Dictionary::Keep(absl::string_view text) {
  const auto length = static_cast<uint32_t>(text.size());
  const size_t needed = sizeof(length) + length;
  const auto chunk_bytes = static_cast<size_t>(std::clamp<int64_t>(bytes_ / 4, 128, 1 << 20));
  const auto new_chunk = [this](size_t bytes) {
    return chunks_.emplace_back(std::make_unique_for_overwrite<char[]>(bytes)).get();
  };
  char* kept = nullptr;
  if (needed > free_bytes_ && needed > chunk_bytes / 8) {
    kept = new_chunk(needed);  // so that no chunk is left with more than an eighth unused
  } else {
    if (needed > free_bytes_) free_ = new_chunk(free_bytes_ = chunk_bytes);
    kept = std::exchange(free_, free_ + needed);
    free_bytes_ -= needed;
  }
  std::memcpy(kept, &length, sizeof(length));
  std::copy_n(text.data(), length, kept + sizeof(length));
  return kept;
}

}  // namespace vecreduce::table
