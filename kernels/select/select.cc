#include "kernels/select/select.h"

#include <algorithm>
#include <cstdint>

#include "kernels/select/select_parts.h"

namespace vecreduce::kernels {

int64_t SelectScratchBytes(int64_t elements, int64_t vectors, int64_t length, int64_t k) {
  constexpr int64_t kEntryBytes = sizeof(select::Entry);
  const int64_t kept = std::clamp<int64_t>(length, 1, k);
  const int64_t shortest_part = select::PartLength(0, length, kept, 1);
  const int64_t windows = length > shortest_part ? CeilDiv(elements, shortest_part) : 0;
  const int64_t partials = 2 * windows * kept * kEntryBytes;
  // A large k is sorted between two buffers with room to spare, beside a histogram.
  const int64_t sorted = kept > 2048 ? vectors * (3 * kept + 6144) * kEntryBytes : 0;
  return partials + sorted;
}

}  // namespace vecreduce::kernels
