#pragma once

#include <cstddef>
#include <span>

namespace vecreduce::device {

// Copies bytes that only the device will read. Where the processor can, it writes them straight to
// memory, which takes less time and leaves the cache to gRPC.
void CopyPastCache(std::span<const std::byte> from, std::byte* to);

}  // namespace vecreduce::device
