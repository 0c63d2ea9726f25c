#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>

#include "server/device/error.h"
#include "server/device/region.h"

namespace vecreduce::device {
namespace {

// A huge page, which is also a multiple of every ordinary page size.
constexpr size_t kPageBytes = size_t{2} << 20;

size_t WholePages(size_t bytes) { return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

class HostRegion final : public Region {
 public:
  HostRegion(std::byte* data, size_t capacity) : data_(data), capacity_(capacity) {}
  ~HostRegion() override { munmap(data_, capacity_); }

  std::byte* data() const override { return data_; }
  size_t capacity() const override { return capacity_; }
  size_t backed() const override { return discarded_ > 0 ? 0 : backed_; }

  void Grow(size_t bytes) override {
    const size_t end = WholePages(bytes);
    if (end <= backed_) return;
    if (mprotect(data_ + backed_, end - backed_, PROT_READ | PROT_WRITE) != 0) {
      throw Error(Error::Kind::kOutOfMemory,
                  "the system has no room for " + std::to_string(end - backed_) + " more bytes");
    }
    backed_ = end;
  }

  void Shrink(size_t bytes) override {
    const size_t end = WholePages(bytes);
    if (end >= backed_) return;
    Free(end, backed_);
    backed_ = end;
  }

  void DiscardFront(size_t bytes) override {
    const size_t end = std::min(bytes / kPageBytes * kPageBytes, backed_);
    if (end <= discarded_) return;
    Free(discarded_, end);
    discarded_ = end;
  }

 private:
  void Free(size_t begin, size_t end) {
    madvise(data_ + begin, end - begin, MADV_DONTNEED);
    mprotect(data_ + begin, end - begin, PROT_NONE);
  }

  std::byte* data_;
  size_t capacity_;
  size_t discarded_ = 0;
  size_t backed_ = 0;
};

}  // namespace

std::unique_ptr<Region> ReserveHostRegion(size_t capacity) {
  capacity = WholePages(capacity);
  void* data = mmap(nullptr, capacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  madvise(data, capacity, MADV_HUGEPAGE);  // only a hint: scans miss the TLB less
  return std::make_unique<HostRegion>(static_cast<std::byte*>(data), capacity);
}

}  // namespace vecreduce::device
